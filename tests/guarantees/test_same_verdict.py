"""Tests that ``forkserver`` gives the same verdict as ``spawn``, whatever modules do at import time."""

import generated_modules
import pytest


def test_generated_modules(project, monkeypatch):
    generated_modules.compare(project, monkeypatch, seed=0, modules=10, alone=1)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(1, 7))
def test_more_generated_modules(project, monkeypatch, seed):
    """Spread the behaviours over more modules.

    A behaviour that stops its module from being preloaded hides the other behaviours in that module. The more
    modules there are, the fewer behaviours are hidden.
    """
    generated_modules.compare(project, monkeypatch, seed, modules=30 if seed % 2 else 12, alone=12)
