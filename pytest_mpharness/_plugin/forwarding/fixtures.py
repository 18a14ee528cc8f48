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

from ..._controller.rank_handle import RankHandle
from ..._controller.supervisor import Listener
from ..._model.failure_summary import Details
from ..._protocol import pickling
from ..._protocol.messages import Request
from ..._protocol.pickling import PickledValues, Unsendable
from ..._protocol.preparations import Preparations
from ..._protocol.remote_errors import RemoteError
from ..._rank.connection import ControllerConnection
from ..._system import environment, resource_limits
from ..._util.records import light_dataclass
from ..._util.text import nearest, suggest
from .. import compat
from ..common import reject
from ..fixture_placement import Fixture, FixturePlan
from ..plain_data import holds_shared_tensor, is_plain
from . import properties
from .patches import findings
from .patches.applying import AppliedChanges, PackedChanges
from .patches.packing import ChangePacker

__tracebackhide__ = True


@light_dataclass
class BuiltInRank:
    """Stands for a fixture's value where a plugin builds the rank's own, in ``pytest_mp_fixture_value``."""

    build: Callable[[pytest.FixtureRequest], object]


def value_for_ranks(item: pytest.Item, definition: pytest.FixtureDef[object], value: object) -> object:
    build = item.ihook.pytest_mp_fixture_value(fixturedef=definition, value=value)
    return value if build is None else BuiltInRank(build)


@light_dataclass
class FixturePayload:
    fixtures: tuple[Fixture, ...]
    pickled: PickledValues  # the values of the changes, and then those of the fixtures
    changes: PackedChanges
    preparations: Preparations
    parameters: tuple[str, ...] = ()  # those that hold shared tensors. Their values come last

    def unpack(self, applied: AppliedChanges, item: pytest.Function) -> dict[Fixture, object]:
        """In a rank: make the changes, and return the values of the fixtures."""
        self.preparations.run()
        applied.undo_outdated(self.changes)
        try:
            values: list[Any] = list(self.pickled.unpack().values())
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


@light_dataclass
class WantFixture(Request):
    """From ``getfixturevalue``. Answered with a Supplied, an Ending or a RemoteError."""

    fixture: Fixture
    held: frozenset[int]  # the serial numbers of the controller's changes that the rank has
    unloadable: frozenset[int]  # those of them that must not be sent again


@light_dataclass
class WantBaseTemp(Request):
    """Answered with the folder of the controller's ``tmp_path_factory``."""


@light_dataclass
class ProvidedFixture:
    payload: FixturePayload
    # What the fixtures that ranks have asked for have changed since the launch.
    environ: dict[str, str | None]
    changed_limits: resource_limits.Limits


@light_dataclass
class FixtureOutcome:
    """The fixture called ``pytest.skip``, ``xfail`` or ``fail``, whose exceptions do not pickle."""

    function: str
    reason: str


class FixtureProvider:
    def __init__(self, plan: FixturePlan, start_method: str) -> None:
        self._plan = plan
        self._item = plan.item
        self._start_method = start_method
        self._get = compat.fixture_getter(plan.item)
        self._values: dict[Fixture, object] = {}
        self._environ: dict[str, str] = {}  # before the first question
        self._limits: resource_limits.Limits = {}
        self._line: deque[tuple[RankHandle, WantFixture]] = deque()
        self.listeners: dict[type, Listener] = {WantFixture: self._queue, WantBaseTemp: self._give_base_temp}

    def set_up(self, before_function_fixtures: Callable[[FixturePlan], None]) -> None:
        plan, item = self._plan, self._item
        _check_names(plan)
        # Wide fixtures come first, so that Django's databases can be prepared before a function fixture runs.
        for fixture in plan.in_controller:
            if plan.definition(fixture).scope != "function":
                self._get(*fixture)
        before_function_fixtures(plan)
        values = self._values = {fixture: self._get(*fixture) for fixture in plan.in_controller}
        item.funcargs.update({f.name: value for f, value in values.items() if f.depth == 0})
        compat.set_up_without_fixtures(item)
        findings.note_lost_effects(plan)

    def inherited_payload(self) -> FixturePayload:
        """For ranks that are about to be forked, and so have the values and the changes already."""
        preparations = self._preparations("fork")
        return FixturePayload(
            (), PickledValues({}), ChangePacker(self._plan, "fork").inherited(), preparations
        )

    def pack(self, fixtures: Sequence[Fixture], held: Collection[int] = ()) -> FixturePayload | None:
        """Return None if something cannot be pickled, and fresh ranks would inherit it."""
        values = {fixture: self._values[fixture] for fixture in fixtures}
        try:
            payload = self._pack(values, held, self._start_method)
        except Unsendable as error:
            if self._start_method == "fork":
                return None
            advice = self._advice(
                error, values, ", or use a fixture that returns plain data, such as its address"
            )
            reject(
                f"{error.label} cannot be sent to {self._start_method} ranks: {error.explanation}.\n{advice}"
            )
        has_tripwires = any(change.reason for change in payload.changes.new)
        return None if has_tripwires and self._start_method == "fork" else payload

    def _pack(
        self,
        values: Mapping[Fixture, object],
        held: Collection[int],
        ranks_description: str,
        unloadable: Collection[int] = (),
    ) -> FixturePayload:
        plan, item = self._plan, self._item
        preparations = self._preparations("spawn")
        packer = ChangePacker(plan, ranks_description)
        changes = packer.pack(held, [plan.definition(fixture) for fixture in values], unloadable)
        labelled = {f"patch {number}": value for number, value in enumerate(packer.values, 1)}
        for fixture, value in values.items():
            labelled[plan.describe(fixture)] = value_for_ranks(item, plan.definition(fixture), value)
        parameters = _with_shared_tensors(item)
        labelled |= {f"the parameter {name!r}": item.callspec.params[name] for name in parameters}
        pickled = PickledValues.pack(
            labelled,
            "spawn",
            compat.conftests(item),
            packer.reduce,
            share_tensors=False,
            may_use_a_file=True,
        )
        return FixturePayload(tuple(values), pickled, changes, preparations, parameters)

    def _preparations(self, start_method: str) -> Preparations:
        functions = self._item.ihook.pytest_mp_prepare_rank(item=self._item, is_rank_test=True)
        return Preparations.pack(functions, start_method)

    def _advice(self, error: Unsendable, fixtures: Collection[Fixture], alternative: str) -> str:
        plan = self._plan
        for fixture in fixtures:
            if error.advice is None and plan.describe(fixture) == error.label:
                move = plan.advice(plan.definition(fixture), "per_rank")
                return f"{move} to build one in each rank{alternative}."
        return error.advice or "Use plain data in its place."

    def _queue(self, rank: RankHandle, request: WantFixture) -> None:
        """In turn: a fixture that waits on processes lets the supervisor hand over the next question."""
        self._line.append((rank, request))
        if len(self._line) > 1:
            return
        while self._line:
            try:
                self._reply(*self._line[0])
            finally:
                self._line.popleft()

    def _reply(self, rank: RankHandle, request: WantFixture) -> None:
        if not rank.running or rank.record.stop_reason == "cancel":
            return
        fixture = request.fixture
        self._environ = self._environ or environment.current()
        self._limits = self._limits or resource_limits.current()
        try:
            payload = self._pack({fixture: self._get(*fixture)}, request.held, "running", request.unloadable)
            findings.note_lost_effects(self._plan)
        except pytest.exit.Exception:
            raise
        except Unsendable as error:
            advice = self._advice(error, [fixture], "")
            reason = (
                f"{error.label} cannot be sent to ranks that already run: {error.explanation}.\n"
                f"{advice} Or make it an argument of the test, which fork ranks inherit."
            )
            rank.reply(request, FixtureOutcome("fail", reason))
        except pytest.FixtureLookupError as error:
            rank.reply(request, FixtureOutcome("fail", str(error.formatrepr())))
        except (pytest.skip.Exception, unittest.SkipTest) as skip:
            rank.reply(request, FixtureOutcome("skip", str(skip)))
        except pytest.fail.Exception as failure:
            function = "xfail" if isinstance(failure, pytest.xfail.Exception) else "fail"
            rank.reply(request, FixtureOutcome(function, str(failure)))
        except Exception as error:
            rank.reply(request, RemoteError.capture(error))
        else:
            changes = environment.changes_in(environment.current(), self._environ)
            new_limits = resource_limits.changed_since(self._limits)
            rank.reply(request, ProvidedFixture(payload, changes, new_limits), payload.pickled.fds)

    def _give_base_temp(self, rank: RankHandle, request: WantBaseTemp) -> None:
        rank.reply(request, compat.base_temp(self._item.config))


def _with_shared_tensors(item: pytest.Function) -> tuple[str, ...]:
    """Return the names of such parameters. A rank copies other plain data, or collects its own."""
    if "torch" not in sys.modules or not hasattr(item, "callspec"):
        return ()
    return tuple(name for name, x in item.callspec.params.items() if is_plain(x) and holds_shared_tensor(x))


def _check_names(plan: FixturePlan) -> None:
    """A misspelt name would leave a lock in each rank, and its test would pass."""
    item, placement_options = plan.item, plan.placement_options
    if not any(placement_options.marked.values()) and not any(placement_options.configured.values()):
        return
    known = compat.all_fixture_names(item)
    for placement, names in placement_options.marked.items():
        for name in _unknown(names, known):
            hint = suggest(name, [fixture.name for fixture in plan.used] or known)
            reject(
                f"@pytest.mark.mp on {item.name}: {placement} lists {name!r}, which is not a fixture. {hint}"
            )
    # The ini file may name fixtures of folders that this run has not collected.
    for placement, names in placement_options.configured.items():
        for name in _unknown(names, known):
            if meant := nearest(name, [fixture.name for fixture in plan.used]):
                text = f"mp_{placement}_fixtures lists {name!r}, which is not a fixture here. Did you mean {meant!r}?"
                item.warn(pytest.PytestWarning(text))


def _unknown(names: Sequence[str], known: set[str]) -> list[str]:
    return [name for name in names if name not in known]


Definition = pytest.FixtureDef[object]

_TEMP_FACTORIES = ("tmp_path_factory", "tmpdir_factory")


class FixtureProxies:
    """They serve one test after another, so that a fixture of wider scope lives on in a reused rank."""

    def __init__(self, connection: ControllerConnection, changes: AppliedChanges) -> None:
        self._changes = changes
        self.plan: FixturePlan  # of the test that runs
        self._connection = connection
        self._is_first_test = True
        self._values: dict[Definition, object] = {}
        self._copies: dict[tuple[Definition, bool], Definition] = {}  # and whether it stands in
        self._fixtures: dict[Definition, Fixture] = {}
        self._environ: set[tuple[str, str | None]] = set()  # taken over already, and now the test's to change
        self.own: dict[Definition, Fixture] = {}  # those that run in this rank

    @contextlib.contextmanager
    def installed(self, plan: FixturePlan, values: Mapping[Fixture, object]) -> Iterator[None]:
        self.plan, item = plan, plan.item
        self._values |= {plan.definition(fixture): value for fixture, value in values.items()}
        self._environ.clear()
        with compat.definitions_replaced(
            item, lambda name: plan.definitions(name)[::-1], functools.cache(self._definitions)
        ):
            # pytest sets up no fixture that has an entry here.
            wanted = {*plan.in_ranks, *plan.sent}
            item.funcargs.update({f.name: None for f in plan.used if f.depth == 0 and f not in wanted})
            yield
        self._is_first_test = False

    def finish(self, names: Container[str]) -> None:
        for definition in self._copies.values():
            if definition.argname in names:
                compat.finish(definition, self.plan.item)

    def before_set_up(self, definition: Definition) -> None:
        if definition.argname in _TEMP_FACTORIES:
            compat.use_base_temp(self.plan.item.config, self._connection.ask(WantBaseTemp())[0])

    def _definitions(self, name: str) -> Sequence[Definition]:
        depths = reversed(range(len(self.plan.definitions(name))))
        return tuple(self._definition(Fixture(name, depth)) for depth in depths)

    def _definition(self, fixture: Fixture) -> Definition:
        original = self.plan.definition(fixture)
        self._fixtures[original] = fixture
        get: Callable[..., object] | None = properties.relay(original, self._connection)
        if get is None and self.plan.is_in_controller(fixture):
            get = functools.partial(self._proxy, original)
        key = original, get is not None
        if key not in self._copies:
            self._copies[key] = compat.fresh_definition(original, get)
        if get is None:
            self.own[self._copies[key]] = fixture
        return self._copies[key]

    def _proxy(self, original: Definition, request: pytest.FixtureRequest) -> object:
        value = self._value(original)
        return value.build(request) if isinstance(value, BuiltInRank) else value

    def _value(self, original: Definition) -> object:
        fixture = self._fixtures[original]
        # In a later test, what came earlier is up to date only if the controller has seen to that.
        if self._is_first_test or fixture in self.plan.sent:
            for value in [self._values[original]] if original in self._values else self._inherited(fixture):
                return value
        reply, fds = self._connection.ask(
            WantFixture(fixture, self._changes.serials, self._changes.unloadable)
        )
        if isinstance(reply, FixtureOutcome):
            compat.end_test(reply.function, reply.reason)
        if isinstance(reply, RemoteError):
            cause = Details(f"{self.plan.describe(fixture)} failed in the controller\n{reply.traceback}")
            raise reply.rebuild() or RuntimeError(reply.summary) from cause
        pickling.set_received_fds(fds)
        environment.change({name: x for name, x in reply.environ.items() if (name, x) not in self._environ})
        self._environ = set(reply.environ.items())
        resource_limits.apply(reply.changed_limits)
        values = reply.payload.unpack(self._changes, self.plan.item)
        # No values means that a patch failed to unpickle. It is a tripwire now, so ask again without it.
        return values[fixture] if values else self._value(original)

    def _inherited(self, fixture: Fixture) -> list[object]:
        """Under fork: the controller's value, unless it was built for another test's parameter."""
        plan = self.plan
        unused = (each for each in plan.closure([fixture]) if each not in plan.used)
        if any(compat.has_cached_parameter(plan.definition(each)) for each in unused):
            return []
        definition = plan.definition(fixture)
        return [value_for_ranks(plan.item, definition, x) for x in compat.cached_values(definition)]
