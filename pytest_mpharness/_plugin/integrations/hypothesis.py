"""Makes Hypothesis draw the same examples in all ranks of a test. This module runs in the ranks."""

from __future__ import annotations

import sys
import warnings

import pytest


def seed_hypothesis(item: pytest.Function, seed: int, patch: pytest.MonkeyPatch) -> None:
    """Force Hypothesis to use ``seed`` until ``patch`` is undone, as ``--hypothesis-seed`` does.

    A forced seed also turns off the example database, which the ranks would otherwise race to write. The seed
    is not forced if the user has passed ``--hypothesis-seed``, or if the test is derandomized.
    """
    core = sys.modules.get("hypothesis.core")
    if core is None:
        return
    # On first use, Hypothesis asks gc which objects refer to its random generator, and warns if there are
    # none. gc does not see the objects that were frozen for a fork, so trigger that first use silently.
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        with sys.modules["hypothesis.internal.entropy"].deterministic_PRNG():
            pass
    if core.global_force_seed is not None:
        return
    default_settings = sys.modules["hypothesis"].settings.default
    settings = getattr(item.obj, "_hypothesis_internal_use_settings", default_settings)
    if settings.derandomize:
        return
    patch.setattr(core, "global_force_seed", seed)
    # Only a Hypothesis test has this attribute. It is None unless the test has its own @seed.
    explicit_seed = getattr(item.obj, "_hypothesis_internal_use_seed", "not a Hypothesis test")
    if explicit_seed is None:
        item.add_report_section("call", "seed", f"To draw these examples again: --hypothesis-seed={seed}")
