"""Makes ``--setup-show`` say where each fixture of a rank test runs.

pytest writes the lines for the controller's fixtures itself, and ``places_shown`` appends a label to them.
Each rank sends the lines for its own fixtures as ``FixtureAction`` messages. The controller writes a line
that several ranks have sent only once, and labels it with those ranks.
"""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Iterator, Mapping, Sequence

import pytest

from ..._util.grouping import group_across_ranks
from ..._util.records import light_dataclass
from ..._util.text import first_line, name_ranks
from .. import compat
from ..fixture_placement import SCOPES, FixturePlan

_MAX_PARAMETER_LENGTH = 42  # the limit that pytest uses in its own lines


@light_dataclass
class FixtureAction:
    """A rank's message that it sets up or tears down a fixture."""

    line: str  # in the format of pytest's `--setup-show`
    stage: str  # the stage of the test that the rank was in

    @classmethod
    def of(
        cls, verb: str, definition: pytest.FixtureDef[object], request: pytest.FixtureRequest, stage: str
    ) -> FixtureAction:
        """Build the message for a fixture. ``verb`` is "SETUP" or "TEARDOWN"."""
        indent = "  " * SCOPES.index(definition.scope)
        line = f"{indent}{verb:<8} {definition.scope[0].upper()} {definition.argname}"
        if verb == "SETUP":
            used = sorted(set(definition.argnames) - {"request"})
            if used:
                line += f" (fixtures used: {', '.join(used)})"
        if hasattr(request, "param"):
            line += f"[{first_line(compat.safe_repr(request.param), _MAX_PARAMETER_LENGTH)}]"
        return cls(line, stage)


def show_actions(
    config: pytest.Config, actions: Mapping[int, Sequence[FixtureAction]], *, setup: bool
) -> None:
    """Write the lines from the ranks' set-up stage if ``setup`` is true, and otherwise all other lines."""
    lines_by_rank = {}
    for rank, rank_actions in actions.items():
        if setup:
            lines_by_rank[rank] = [action.line for action in rank_actions if action.stage == "setup"]
        else:
            lines_by_rank[rank] = [action.line for action in rank_actions if action.stage != "setup"]
    for line, ranks in group_across_ranks(lines_by_rank, key=lambda line: line):
        _write(config, f"\n{line} [{name_ranks(ranks)}]")


@contextlib.contextmanager
def places_shown(plan: FixturePlan) -> Iterator[None]:
    """Label the lines that pytest writes for fixtures that the controller sets up in the block."""
    config = plan.item.config
    if not config.getoption("setupshow", False):
        yield
        return
    plugin = _LabelWriter(plan)
    config.pluginmanager.register(plugin)
    try:
        yield
    finally:
        config.pluginmanager.unregister(plugin)


class _LabelWriter:
    """A plugin that appends "[controller]" or "[each rank]" to pytest's line for a fixture's set-up."""

    def __init__(self, plan: FixturePlan) -> None:
        self._config = plan.item.config
        # `--setup-plan` starts no ranks, so the controller goes through the ranks' fixtures too.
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
