"""``forkserver`` gives the verdict that ``spawn`` gives, whatever modules do as they are imported."""

import generated_modules
import pytest


def test_generated_modules(project, monkeypatch):
    generated_modules.compare(project, monkeypatch, seed=0, modules=10, alone=1)


@pytest.mark.thorough
@pytest.mark.parametrize("seed", range(1, 7))
def test_more_generated_modules(project, monkeypatch, seed):
    """With as many modules as behaviours, none hides behind another that keeps its module from preloading."""
    generated_modules.compare(project, monkeypatch, seed, modules=30 if seed % 2 else 12, alone=12)
