"""What the controller's fixtures give a rank: their values, their changes, and what plugins add.

The controller's side of fixtures: it sets up its own, and sends the values that ranks ask for.

A rank's side of fixtures. Its own start afresh, and each of the controller's gets a stand-in.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import unittest
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import Any

import pytest

from ..._controller.rank_handle import Rank
from ..._controller.supervisor import Listener
from ..._model.failure_summary import Details
from ..._protocol import pickling
from ..._protocol.messages import Question
from ..._protocol.pickling import Parcel, Unsendable
from ..._protocol.preparations import Preparations
from ..._protocol.remote_errors import RemoteError
from ..._rank.connection import Link
from ..._system import environment, resource_limits
from ..._util.records import record
from ..._util.text import nearest, suggest
from .. import compat
from ..common import refuse
from ..fixture_placement import Fixture, Placement
from ..plain_data import holds_shared_tensor, is_plain
from . import properties
from .patches import findings
from .patches.applying import AppliedChanges, PackedChanges
from .patches.packing import ChangePacker

__tracebackhide__ = True


@record
class BuiltInRank:
    """Stands for a fixture's value where a plugin builds the rank's own, in ``pytest_mp_fixture_value``."""

    build: Callable[[pytest.FixtureRequest], object]


def value_for_ranks(item: pytest.Item, definition: pytest.FixtureDef[object], value: object) -> object:
    build = item.ihook.pytest_mp_fixture_value(fixturedef=definition, value=value)
    return value if build is None else BuiltInRank(build)


@record
class Cargo:
    fixtures: tuple[Fixture, ...]
    parcel: Parcel  # the values of the changes, and then those of the fixtures
    changes: PackedChanges
    preparations: Preparations
    parameters: tuple[str, ...] = ()  # those that hold shared tensors. Their values come last

    def unpack(self, applied: AppliedChanges, item: pytest.Function) -> dict[Fixture, object]:
        """In a rank: make the changes, and return the values of the fixtures."""
        self.preparations.run()
        applied.undo_outdated(self.changes)
        try:
            values: list[Any] = list(self.parcel.unpack().values())
        except Exception:
            patches = applied.load_one_by_one(self.changes)
            if patches is None:
                raise
            applied.apply(self.changes, patches)
            return {}  # the rank asks for each fixture as it needs it
        for name in reversed(self.parameters):
            item.callspec.params[name] = values.pop()
        count = len(values) - len(self.fixtures)
        applied.apply(self.changes, dict(enumerate(values[:count])))
        return dict(zip(self.fixtures, values[count:], strict=True))


@record
class WantFixture(Question):
    """From ``getfixturevalue``. Answered with a Supplied, an Ending or a RemoteError."""

    fixture: Fixture
    held: frozenset[int]  # the serial numbers of the controller's changes that the rank has
    unloadable: frozenset[int]  # those of them that must not be sent again


@record
class WantBaseTemp(Question):
    """Answered with the folder of the controller's ``tmp_path_factory``."""


@record
class Supplied:
    cargo: Cargo
    # What the fixtures that ranks have asked for have changed since the launch.
    environ: dict[str, str | None]
    changed_limits: resource_limits.Limits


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
        self._get = compat.fixture_getter(placement.item)
        self._values: dict[Fixture, object] = {}
        self._environ: dict[str, str] = {}  # before the first question
        self._limits: resource_limits.Limits = {}
        self._line: deque[tuple[Rank, WantFixture]] = deque()
        self.listeners: dict[type, Listener] = {WantFixture: self._queue, WantBaseTemp: self._give_base_temp}

    def set_up(self, before_function_fixtures: Callable[[Placement], None]) -> None:
        placement, item = self._placement, self._item
        _check_names(placement)
        # Wide fixtures come first, so that Django's databases can be prepared before a function fixture runs.
        for fixture in placement.in_controller:
            if placement.definition(fixture).scope != "function":
                self._get(*fixture)
        before_function_fixtures(placement)
        values = self._values = {fixture: self._get(*fixture) for fixture in placement.in_controller}
        item.funcargs.update({f.name: value for f, value in values.items() if f.depth == 0})
        compat.set_up_without_fixtures(item)
        findings.note_lost_effects(placement)

    def inherited_cargo(self) -> Cargo:
        """For ranks that are about to be forked, and so have the values and the changes already."""
        preparations = self._preparations("fork")
        return Cargo((), Parcel({}), ChangePacker(self._placement, "fork").inherited(), preparations)

    def pack(self, fixtures: Sequence[Fixture], held: Collection[int] = ()) -> Cargo | None:
        """Return None if something cannot be pickled, and fresh ranks would inherit it."""
        values = {fixture: self._values[fixture] for fixture in fixtures}
        try:
            cargo = self._pack(values, held, self._start_method)
        except Unsendable as error:
            if self._start_method == "fork":
                return None
            advice = self._advice(
                error, values, ", or use a fixture that returns plain data, such as its address"
            )
            refuse(
                f"{error.label} cannot be sent to {self._start_method} ranks: {error.explanation}.\n{advice}"
            )
        has_tripwires = any(change.reason for change in cargo.changes.new)
        return None if has_tripwires and self._start_method == "fork" else cargo

    def _pack(
        self,
        values: Mapping[Fixture, object],
        held: Collection[int],
        ranks_description: str,
        unloadable: Collection[int] = (),
    ) -> Cargo:
        placement, item = self._placement, self._item
        preparations = self._preparations("spawn")
        packer = ChangePacker(placement, ranks_description)
        changes = packer.pack(held, [placement.definition(fixture) for fixture in values], unloadable)
        labelled = {f"patch {number}": value for number, value in enumerate(packer.values, 1)}
        for fixture, value in values.items():
            labelled[placement.describe(fixture)] = value_for_ranks(
                item, placement.definition(fixture), value
            )
        parameters = _with_shared_tensors(item)
        labelled |= {f"the parameter {name!r}": item.callspec.params[name] for name in parameters}
        parcel = Parcel.pack(
            labelled,
            "spawn",
            compat.conftests(item),
            packer.reduce,
            share_tensors=False,
            may_use_a_file=True,
        )
        return Cargo(tuple(values), parcel, changes, preparations, parameters)

    def _preparations(self, start_method: str) -> Preparations:
        functions = self._item.ihook.pytest_mp_prepare_rank(item=self._item, is_rank_test=True)
        return Preparations.pack(functions, start_method)

    def _advice(self, error: Unsendable, fixtures: Collection[Fixture], alternative: str) -> str:
        placement = self._placement
        for fixture in fixtures:
            if error.advice is None and placement.describe(fixture) == error.label:
                move = placement.advice(placement.definition(fixture), "per_rank")
                return f"{move} to build one in each rank{alternative}."
        return error.advice or "Use plain data in its place."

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
        self._limits = self._limits or resource_limits.current()
        try:
            cargo = self._pack({fixture: self._get(*fixture)}, question.held, "running", question.unloadable)
            findings.note_lost_effects(self._placement)
        except pytest.exit.Exception:
            raise
        except Unsendable as error:
            advice = self._advice(error, [fixture], "")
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
            new_limits = resource_limits.changed_since(self._limits)
            rank.answer(question, Supplied(cargo, changes, new_limits), cargo.parcel.fds)

    def _give_base_temp(self, rank: Rank, question: WantBaseTemp) -> None:
        rank.answer(question, compat.base_temp(self._item.config))


def _with_shared_tensors(item: pytest.Function) -> tuple[str, ...]:
    """Return the names of such parameters. A rank copies other plain data, or collects its own."""
    if "torch" not in sys.modules or not hasattr(item, "callspec"):
        return ()
    return tuple(name for name, x in item.callspec.params.items() if is_plain(x) and holds_shared_tensor(x))


def _check_names(placement: Placement) -> None:
    """A misspelt name would leave a lock in each rank, and its test would pass."""
    item, choices = placement.item, placement.choices
    if not any(choices.marked.values()) and not any(choices.configured.values()):
        return
    known = compat.all_fixture_names(item)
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


Definition = pytest.FixtureDef[object]

_TEMP_FACTORIES = ("tmp_path_factory", "tmpdir_factory")


class StandIns:
    """They serve one test after another, so that a fixture of wider scope lives on in a reused rank."""

    def __init__(self, link: Link, changes: AppliedChanges) -> None:
        self._changes = changes
        self.placement: Placement  # of the test that runs
        self._link = link
        self._is_first_test = True
        self._values: dict[Definition, object] = {}
        self._copies: dict[tuple[Definition, bool], Definition] = {}  # and whether it stands in
        self._fixtures: dict[Definition, Fixture] = {}
        self._environ: set[tuple[str, str | None]] = set()  # taken over already, and now the test's to change
        self.own: dict[Definition, Fixture] = {}  # those that run in this rank

    @contextlib.contextmanager
    def installed(self, placement: Placement, values: Mapping[Fixture, object]) -> Iterator[None]:
        self.placement, item = placement, placement.item
        self._values |= {placement.definition(fixture): value for fixture, value in values.items()}
        self._environ.clear()
        with compat.definitions_replaced(
            item, lambda name: placement.definitions(name)[::-1], functools.cache(self._definitions)
        ):
            # pytest sets up no fixture that has an entry here.
            wanted = {*placement.in_ranks, *placement.sent}
            item.funcargs.update({f.name: None for f in placement.used if f.depth == 0 and f not in wanted})
            yield
        self._is_first_test = False

    def finish(self, names: Container[str]) -> None:
        for definition in self._copies.values():
            if definition.argname in names:
                compat.finish(definition, self.placement.item)

    def before_set_up(self, definition: Definition) -> None:
        if definition.argname in _TEMP_FACTORIES:
            compat.use_base_temp(self.placement.item.config, self._link.ask(WantBaseTemp())[0])

    def _definitions(self, name: str) -> Sequence[Definition]:
        depths = reversed(range(len(self.placement.definitions(name))))
        return tuple(self._definition(Fixture(name, depth)) for depth in depths)

    def _definition(self, fixture: Fixture) -> Definition:
        original = self.placement.definition(fixture)
        self._fixtures[original] = fixture
        get: Callable[..., object] | None = properties.relay(original, self._link)
        if get is None and self.placement.is_in_controller(fixture):
            get = functools.partial(self._stand_in, original)
        key = original, get is not None
        if key not in self._copies:
            self._copies[key] = compat.fresh_definition(original, get)
        if get is None:
            self.own[self._copies[key]] = fixture
        return self._copies[key]

    def _stand_in(self, original: Definition, request: pytest.FixtureRequest) -> object:
        value = self._value(original)
        return value.build(request) if isinstance(value, BuiltInRank) else value

    def _value(self, original: Definition) -> object:
        fixture = self._fixtures[original]
        # In a later test, what came earlier is up to date only if the controller has seen to that.
        if self._is_first_test or fixture in self.placement.sent:
            for value in [self._values[original]] if original in self._values else self._inherited(fixture):
                return value
        answer, fds = self._link.ask(WantFixture(fixture, self._changes.serials, self._changes.unloadable))
        if isinstance(answer, Ending):
            compat.end_test(answer.function, answer.reason)
        if isinstance(answer, RemoteError):
            cause = Details(
                f"{self.placement.describe(fixture)} failed in the controller\n{answer.traceback}"
            )
            raise answer.rebuild() or RuntimeError(answer.summary) from cause
        pickling.received_fds[:] = fds
        environment.change({name: x for name, x in answer.environ.items() if (name, x) not in self._environ})
        self._environ = set(answer.environ.items())
        resource_limits.apply(answer.changed_limits)
        values = answer.cargo.unpack(self._changes, self.placement.item)
        # No values means that a patch failed to unpickle. It is a tripwire now, so ask again without it.
        return values[fixture] if values else self._value(original)

    def _inherited(self, fixture: Fixture) -> list[object]:
        """Under fork: the controller's value, unless it was built for another test's parameter."""
        placement = self.placement
        leftovers = (each for each in placement.closure([fixture]) if each not in placement.used)
        if any(compat.has_cached_parameter(placement.definition(each)) for each in leftovers):
            return []
        definition = placement.definition(fixture)
        return [value_for_ranks(placement.item, definition, x) for x in compat.cached_values(definition)]
