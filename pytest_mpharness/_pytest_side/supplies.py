"""The controller's side of fixtures: it sets up its own, and sends the values that ranks ask for."""

from __future__ import annotations

import unittest
from collections import deque
from collections.abc import Sequence

import pytest

from .._core import environment
from .._core.messages import Question
from .._core.ranks import Rank
from .._core.records import record
from .._core.remote_errors import RemoteError
from .._core.supervisor import Listener
from .._core.travel import Parcel, Unsendable
from .._core.wording import nearest, suggest
from . import internals
from .placement import Fixture, Placement
from .refusals import refuse

__tracebackhide__ = True


@record
class WantFixture(Question):
    """From ``getfixturevalue``. Answered with a Supplied, an Ending or a RemoteError."""

    fixture: Fixture


@record
class WantBaseTemp(Question):
    """Answered with the folder of the controller's ``tmp_path_factory``."""


@record
class Supplied:
    parcel: Parcel
    environ: dict[str, str | None]  # what such fixtures have changed since the launch


@record
class Ending:
    """The fixture called ``pytest.skip``, ``xfail`` or ``fail``, whose exceptions do not pickle."""

    function: str
    reason: str


class Supplier:
    def __init__(self, placement: Placement, start_method: str) -> None:
        self._placement = placement
        self._item = placement.item
        self._start_method = start_method
        self._get = internals.fixture_getter(placement.item)
        self._values: dict[Fixture, object] = {}
        self._environ: dict[str, str] = {}  # before the first question
        self._line: deque[tuple[Rank, WantFixture]] = deque()
        self.listeners: dict[type, Listener] = {WantFixture: self._queue, WantBaseTemp: self._give_base_temp}

    def set_up(self) -> None:
        placement, item = self._placement, self._item
        _check_names(placement)
        values = self._values = {fixture: self._get(*fixture) for fixture in placement.in_controller}
        item.funcargs.update({f.name: value for f, value in values.items() if f.depth == 0})
        internals.set_up_without_fixtures(item)

    def pack(self, fixtures: Sequence[Fixture]) -> Parcel | None:
        """None if a value cannot be pickled, and fresh ranks would inherit it."""
        try:
            return self._pack({fixture: self._values[fixture] for fixture in fixtures})
        except Unsendable as error:
            if self._start_method == "fork":
                return None
            advice = error.advice or (
                "Put @pytest_mpharness.per_rank above it to build one in each rank, "
                "or use a fixture that returns plain data, such as its address."
            )
            refuse(
                f"{error.label} cannot be sent to {self._start_method} ranks: {error.explanation}.\n{advice}"
            )

    def _pack(self, values: dict[Fixture, object]) -> Parcel:
        labelled = {self._placement.describe(fixture): value for fixture, value in values.items()}
        return Parcel.pack(labelled, "spawn", internals.conftests(self._item))

    def _queue(self, rank: Rank, question: WantFixture) -> None:
        """In turn: a fixture that waits on processes lets the supervisor hand over the next question."""
        self._line.append((rank, question))
        if len(self._line) > 1:
            return
        while self._line:
            try:
                self._answer(*self._line[0])
            finally:
                self._line.popleft()

    def _answer(self, rank: Rank, question: WantFixture) -> None:
        if not rank.running or rank.history.stop_reason == "cancel":
            return
        fixture = question.fixture
        self._environ = self._environ or environment.current()
        try:
            parcel = self._pack({fixture: self._get(*fixture)})
        except pytest.exit.Exception:
            raise
        except Unsendable as error:
            advice = error.advice or "Put @pytest_mpharness.per_rank above it to build one in each rank."
            reason = (
                f"{error.label} cannot be sent to ranks that already run: {error.explanation}.\n"
                f"{advice} Or make it an argument of the test, which fork ranks inherit."
            )
            rank.answer(question, Ending("fail", reason))
        except pytest.FixtureLookupError as error:
            rank.answer(question, Ending("fail", str(error.formatrepr())))
        except (pytest.skip.Exception, unittest.SkipTest) as skip:
            rank.answer(question, Ending("skip", str(skip)))
        except pytest.fail.Exception as failure:
            function = "xfail" if isinstance(failure, pytest.xfail.Exception) else "fail"
            rank.answer(question, Ending(function, str(failure)))
        except Exception as error:
            rank.answer(question, RemoteError.capture(error))
        else:
            changes = environment.changes_in(environment.current(), self._environ)
            rank.answer(question, Supplied(parcel, changes), parcel.fds)

    def _give_base_temp(self, rank: Rank, question: WantBaseTemp) -> None:
        rank.answer(question, internals.base_temp(self._item.config))


def _check_names(placement: Placement) -> None:
    """A misspelt name would leave a lock in each rank, and its test would pass."""
    item, choices = placement.item, placement.choices
    if not any(choices.marked.values()) and not any(choices.configured.values()):
        return
    known = internals.all_fixture_names(item)
    for side, names in choices.marked.items():
        for name in _unknown(names, known):
            hint = suggest(name, [fixture.name for fixture in placement.used] or known)
            refuse(f"@pytest.mark.mp on {item.name}: {side} lists {name!r}, which is no fixture. {hint}")
    # The ini file may name fixtures of folders that this run has not collected.
    for side, names in choices.configured.items():
        for name in _unknown(names, known):
            if meant := nearest(name, [fixture.name for fixture in placement.used]):
                text = f"mp_{side}_fixtures lists {name!r}, which is no fixture here. Did you mean {meant!r}?"
                item.warn(pytest.PytestWarning(text))


def _unknown(names: Sequence[str], known: set[str]) -> list[str]:
    return [name for name in names if name not in known]
