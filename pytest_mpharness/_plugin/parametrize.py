"""Parametrises a test by start method and by number of ranks, and works out the options of each item.

A *case* is one combination of a start method and a number of ranks. Normally each case becomes a pytest item
of its own. pytest cannot parametrise some tests, such as the methods of a ``TestCase``, so one item then runs
all of its cases in turn.
"""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import pytest

from .._model.options import AVAILABLE_START_METHODS, Options, check_option
from . import compat
from .common import CONTROLLER_FIXTURES
from .markers import Markers, read_markers
from .settings import Settings

# These are the names of the two parameters that the harness adds to tests.
_METHOD = "mp_start_method"
_NPROCS = "_mp_nprocs"
OWN_PARAMETERS = {_METHOD, _NPROCS}


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    """Parametrise the test by number of ranks and by start method, where its markers and fixtures need it."""
    uses_a_method = any(name in metafunc.fixturenames for name in CONTROLLER_FIXTURES)
    # Each pytest.param may have a marker of its own, so each parameter set is expanded separately.
    for marks, params in compat.each_call(metafunc):
        try:
            markers = read_markers(metafunc.definition, marks)
        except (TypeError, ValueError):
            # The test's set-up reports this error, so that the module's other tests can still run.
            continue
        if isinstance(markers.nprocs, tuple):
            _add_parameter(metafunc, _NPROCS, {f"n{size}": size for size in markers.nprocs})
        is_method_fixed = _METHOD in params or (markers.methods is not None and len(markers.methods) == 1)
        if (markers.present or uses_a_method) and not (is_method_fixed or _has_launcher(markers, settings)):
            _add_parameter(
                metafunc, _METHOD, {method: method for method in markers.methods or settings.methods}
            )


def _has_launcher(markers: Markers, settings: Settings) -> bool:
    return markers.options.get("launcher", settings.defaults.launcher) is not None


def _add_parameter(metafunc: pytest.Metafunc, name: str, values: dict[str, Any]) -> None:
    """Parametrise the test by ``name``. The keys of ``values`` become the ids."""
    # pytest accepts only the names of fixtures that the test uses, so add the name for the duration of the
    # call. The parameter stays after the name has been removed.
    metafunc.fixturenames.append(name)
    metafunc.parametrize(name, list(values.values()), ids=list(values), indirect=True, scope="function")
    metafunc.fixturenames.pop()


def order_for_reuse(items: list[pytest.Item]) -> None:
    """Reorder the tests that reuse ranks, so that those with the same case run one after another.

    pytest would run all cases of one function before the next function. Each test would then follow a test
    with another start method or size, whose ranks it cannot reuse.
    """
    ordered: list[pytest.Item] = []
    for module, consecutive_items in itertools.groupby(items, key=_reusing_module):
        if module is None:
            ordered.extend(consecutive_items)
            continue
        by_case: dict[object, list[pytest.Item]] = {}
        for item in consecutive_items:
            params = _params(item)
            case = (params.get(_METHOD), params.get(_NPROCS))
            by_case.setdefault(case, []).append(item)
        for same_case in by_case.values():
            ordered.extend(same_case)
    items[:] = ordered


def _reusing_module(item: pytest.Item) -> pytest.Module | None:
    """Return the item's module if the item has one of our parameters and reuses ranks, or else None."""
    if OWN_PARAMETERS.isdisjoint(_params(item)):
        return None
    for mark in item.iter_markers("mp"):  # The closest marker comes first.
        if "reuse" in mark.kwargs:
            return item.getparent(pytest.Module) if mark.kwargs["reuse"] else None
    return None


def _params(item: pytest.Item | pytest.Module) -> Mapping[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def cases_of(item: pytest.Function | pytest.Module, markers: Markers, settings: Settings) -> list[Options]:
    """Return the options of each case that the item runs. Skip the test if none of its cases can run.

    There is one case, unless pytest could not parametrise the test.
    """
    params = _params(item)
    methods = markers.methods or settings.methods
    if _METHOD in params:
        methods = (check_option("start_method", params[_METHOD], f"{_METHOD}={params[_METHOD]!r}"),)
    nprocs: Any = params.get(_NPROCS) or markers.nprocs or settings.defaults.nprocs

    skip_reasons = {method: _reason_to_skip(method, settings) for method in methods}
    if _has_launcher(markers, settings):
        # A launcher starts fresh interpreters. The method is left only for a driver test's other processes.
        usable = [method for method in methods if not skip_reasons[method]]
        methods = (usable[0] if usable else settings.defaults.start_method,)
        skip_reasons = dict.fromkeys(methods)
    if all(skip_reasons.values()):
        raise compat.skip_at_test_location("; ".join(filter(None, skip_reasons.values())))
    sizes = nprocs if isinstance(nprocs, tuple) else (nprocs,)
    cases = []
    for size in sizes:
        for method in methods:
            if not skip_reasons[method]:
                cases.append(replace(settings.defaults, **markers.options, nprocs=size, start_method=method))
    return cases


def _reason_to_skip(method: str, settings: Settings) -> str | None:
    if method not in AVAILABLE_START_METHODS:
        return f"this platform has no start method {method}"
    if settings.methods_are_a_filter and method not in settings.methods:
        return f"start method {method} is not in --mp-start-methods={','.join(settings.methods)}"
    return None
