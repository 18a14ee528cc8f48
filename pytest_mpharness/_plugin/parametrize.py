"""One test for each start method and each number of ranks."""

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

_METHOD = "mp_start_method"
_NPROCS = "_mp_nprocs"
OWN_PARAMETERS = {_METHOD, _NPROCS}


def parametrize(metafunc: pytest.Metafunc, settings: Settings) -> None:
    uses_a_method = any(name in metafunc.fixturenames for name in CONTROLLER_FIXTURES)
    # Each pytest.param may have a marker of its own, so each is expanded by itself.
    for marks, params in compat.each_call(metafunc):
        try:
            markers = read_markers(metafunc.definition, marks)
        except (TypeError, ValueError):
            continue  # that test's set-up reports it, so that the module's other tests still run
        if isinstance(markers.nprocs, tuple):
            _add(metafunc, _NPROCS, {f"n{size}": size for size in markers.nprocs})
        is_settled = _METHOD in params or (markers.methods is not None and len(markers.methods) == 1)
        if (markers.present or uses_a_method) and not is_settled:
            _add(metafunc, _METHOD, {method: method for method in markers.methods or settings.methods})


def _add(metafunc: pytest.Metafunc, name: str, values: dict[str, Any]) -> None:
    # pytest parametrises only names that the test uses, but keeps the parameter if the name goes.
    metafunc.fixturenames.append(name)
    metafunc.parametrize(name, list(values.values()), ids=list(values), indirect=True, scope="function")
    metafunc.fixturenames.pop()


def order_for_reuse(items: list[pytest.Item]) -> None:
    """Our own parameters would make each test that reuses ranks follow one with other options."""
    ordered: list[pytest.Item] = []
    for module, run in itertools.groupby(items, key=_reusing_module):
        by_case: dict[object, list[pytest.Item]] = {}
        for item in run:
            case = module and tuple(_params(item).get(name) for name in (_METHOD, _NPROCS))
            by_case.setdefault(case, []).append(item)
        ordered += itertools.chain(*by_case.values())
    items[:] = ordered


def _reusing_module(item: pytest.Item) -> pytest.Module | None:
    if not OWN_PARAMETERS.isdisjoint(_params(item)):
        flags = (mark.kwargs["reuse"] for mark in item.iter_markers("mp") if "reuse" in mark.kwargs)
        if next(flags, False):
            return item.getparent(pytest.Module)
    return None


def _params(item: pytest.Item) -> Mapping[str, Any]:
    return item.callspec.params if hasattr(item, "callspec") else {}


def cases_of(item: pytest.Function, markers: Markers, settings: Settings) -> list[Options]:
    """What the item runs with: one case or, where it could not be parametrised, each of them in turn."""
    params = _params(item)
    methods = markers.methods or settings.methods
    if _METHOD in params:
        methods = (check_option("start_method", params[_METHOD], f"{_METHOD}={params[_METHOD]!r}"),)
    nprocs: Any = params.get(_NPROCS) or markers.nprocs or settings.defaults.nprocs

    reasons = {method: _reason_to_skip(method, settings) for method in methods}
    if all(reasons.values()):
        raise compat.skipped_here("; ".join(filter(None, reasons.values())))
    return [
        replace(settings.defaults, **markers.options, nprocs=size, start_method=method)
        for size in (nprocs if isinstance(nprocs, tuple) else [nprocs])
        for method in methods
        if not reasons[method]
    ]


def _reason_to_skip(method: str, settings: Settings) -> str | None:
    if method not in AVAILABLE_START_METHODS:
        return f"this platform has no start method {method}"
    if settings.methods_are_a_filter and method not in settings.methods:
        return f"start method {method} is not in --mp-start-methods={','.join(settings.methods)}"
    return None
