"""Hypothesis: all ranks of a test draw the same examples."""

from __future__ import annotations

import sys
import warnings

import pytest


def seed_hypothesis(item: pytest.Function, seed: int, patch: pytest.MonkeyPatch) -> None:
    """As ``--hypothesis-seed`` does, which also turns off the database that the ranks would race for."""
    core = sys.modules.get("hypothesis.core")
    if core is None:
        return
    # On first use it asks gc who holds its generator, and warns: gc does not see what a fork has frozen.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with sys.modules["hypothesis.internal.entropy"].deterministic_PRNG():
            pass
    if core.global_force_seed is not None:
        return
    default = sys.modules["hypothesis"].settings.default
    if getattr(item.obj, "_hypothesis_internal_use_settings", default).derandomize:
        return
    patch.setattr(core, "global_force_seed", seed)
    if getattr(item.obj, "_hypothesis_internal_use_seed", "not a Hypothesis test") is None:
        item.add_report_section("call", "seed", f"To draw these examples again: --hypothesis-seed={seed}")
