"""What other plugins need in a rank. None of them is imported here."""

from __future__ import annotations

import sys
import warnings

import pytest

# They time, measure or repeat the test from the controller.
_CONTROLLERS_OWN = ("_cov", "_cov_contexts", "TestmonCollect")
_CONTROLLERS_MODULES = ("pytest_timeout", "pytest_rerunfailures")

_kept: list[object] = []


def before_configure() -> None:
    """pytest-rerunfailures would start a thread to serve xdist, and no template could then be forked."""
    if reruns := sys.modules.get("pytest_rerunfailures"):
        vars(reruns)["HAS_PYTEST_HANDLECRASHITEM"] = False


def controllers_own(config: pytest.Config) -> list[object]:
    """The plugins that must do nothing in a rank."""
    named = map(config.pluginmanager.get_plugin, _CONTROLLERS_OWN)
    return [plugin for plugin in (*named, *map(sys.modules.get, _CONTROLLERS_MODULES)) if plugin is not None]


def forget_controller() -> None:
    """In a forked rank: anyio would run the test on the loop of a fixture that lives in the controller."""
    if anyio := sys.modules.get("anyio.pytest_plugin"):
        _kept.append(dict(vars(anyio)))
        vars(anyio).update(_current_runner=None, _runner_stack=None, _runner_leases=0)
    if trio := sys.modules.get("trio._core._run"):
        _kept.append(dict(vars(trio.GLOBAL_RUN_CONTEXT)))
        vars(trio.GLOBAL_RUN_CONTEXT).clear()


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
