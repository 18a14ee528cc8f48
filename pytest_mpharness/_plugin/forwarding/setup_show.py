"""``--setup-show`` for rank tests: pytest's lines, each with the place where it happened."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence

import pytest

from ..._util.grouping import group_across_ranks
from ..._util.records import light_dataclass
from ..._util.text import first_line, name_ranks
from .. import compat
from ..fixture_placement import SCOPES, FixturePlan


@light_dataclass
class FixtureAction:
    line: str
    stage: str  # the rank's, at the time

    @classmethod
    def of(
        cls, verb: str, definition: pytest.FixtureDef[object], request: pytest.FixtureRequest, stage: str
    ) -> FixtureAction:
        indent = "  " * SCOPES.index(definition.scope)
        line = f"{indent}{verb:<8} {definition.scope[0].upper()} {definition.argname}"
        if verb == "SETUP" and (used := sorted(set(definition.argnames) - {"request"})):
            line += f" (fixtures used: {', '.join(used)})"
        if hasattr(request, "param"):
            line += f"[{first_line(compat.safe_repr(request.param), 42)}]"
        return cls(line, stage)


def show_actions(
    config: pytest.Config, actions: Mapping[int, Sequence[FixtureAction]], *, setup: bool
) -> None:
    """Those of the ranks' set-up, or all others."""
    chosen = {rank: [a.line for a in own if (a.stage == "setup") == setup] for rank, own in actions.items()}
    for line, ranks in group_across_ranks(chosen, key=str):
        _write(config, f"\n{line} [{name_ranks(ranks)}]")


@contextlib.contextmanager
def places_shown(plan: FixturePlan) -> Iterator[None]:
    """In the block, the lines that pytest writes for the controller's fixtures say where they run."""
    config = plan.item.config
    if not config.getoption("setupshow", False):
        yield
        return
    plugin = _PlaceWriter(plan)
    config.pluginmanager.register(plugin)
    try:
        yield
    finally:
        config.pluginmanager.unregister(plugin)


class _PlaceWriter:
    def __init__(self, plan: FixturePlan) -> None:
        self._config = plan.item.config
        # Under --setup-plan the controller goes through the ranks' fixtures too.
        planned = plan.in_ranks if self._config.getoption("setupplan", False) else ()
        self._in_ranks = [plan.definition(fixture) for fixture in planned]

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_fixture_setup(self, fixturedef: pytest.FixtureDef[object]) -> Generator[None, object, object]:
        try:
            return (yield)
        finally:
            _write(self._config, " [each rank]" if fixturedef in self._in_ranks else " [controller]")


def _write(config: pytest.Config, text: str) -> None:
    with compat.uncaptured(config):
        config.get_terminal_writer().write(text, flush=True)
