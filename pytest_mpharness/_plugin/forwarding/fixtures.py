"""Gives the ranks of a rank test the values and patches of the fixtures that run in the controller.

In the controller, ``FixtureProvider`` sets up the fixtures that belong there. At the launch it builds a
``FixturePayload`` with the values that the ranks are known to need, the changes that wide fixtures have made
(see ``patches``) and the functions that plugins want each rank to call. While the ranks run, it answers their
requests for further fixtures, which come from ``request.getfixturevalue``.

In a rank, ``FixtureProxies`` replaces the test's fixture definitions. A fixture that runs in the controller
becomes a proxy, which returns the controller's value and asks for it if necessary. Every other fixture
becomes a copy that has not been set up, so that a forked rank reuses nothing that an earlier test has left
cached in the controller.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import unittest
from collections import deque
from collections.abc import Callable, Collection, Container, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import pytest

from ..._model.errors import Details
from ..._protocol import pickling
from ..._protocol.machine_bound import REMOTE
from ..._protocol.messages import Request
from ..._protocol.pickling import PackError, PickledValues
from ..._protocol.preparations import Preparations
from ..._protocol.remote_errors import RemoteError
from ..._rank import remote_host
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

if TYPE_CHECKING:
    from ..._controller.rank_handle import RankHandle
    from ..._controller.supervisor import Listener

__tracebackhide__ = True


@light_dataclass
class BuiltInRank:
    """Replaces a fixture's value when a plugin's ``pytest_mp_fixture_value`` hook builds one in each rank."""

    build: Callable[[pytest.FixtureRequest], object]


def value_for_ranks(item: pytest.Item, definition: pytest.FixtureDef[object], value: object) -> object:
    """Return a ``BuiltInRank`` if a plugin wants to build this fixture's value in each rank, or the value."""
    build = item.ihook.pytest_mp_fixture_value(fixturedef=definition, value=value)
    return value if build is None else BuiltInRank(build)


@light_dataclass
class FixturePayload:
    """The fixture values, changes and plugin preparations that a rank gets at a launch or in a reply."""

    fixtures: tuple[Fixture, ...]
    # This holds the values of the changes, then those of `fixtures`, and then those of `parameters`.
    pickled: PickledValues
    changes: PackedChanges
    preparations: Preparations
    parameters: tuple[str, ...] = ()  # the names of the test's parameters that hold tensors in shared memory

    def unpack(self, applied: AppliedChanges, item: pytest.Function) -> dict[Fixture, object]:
        """Run the preparations in this rank, apply the changes, and return the values of the fixtures.

        If a patch cannot be unpickled, the fixtures' values are lost too, because they are in the same
        pickle. The result is then empty, and the rank asks for each fixture when it needs it.
        """
        self.preparations.run()
        applied.undo_outdated(self.changes)
        try:
            values: list[Any] = list(self.pickled.unpack().values())
        except Exception:
            patches = applied.load_one_by_one(self.changes)
            if patches is None:
                raise  # Every patch loads, so some other value has caused the error.
            applied.apply(self.changes, patches)
            return {}
        for name in reversed(self.parameters):
            item.callspec.params[name] = values.pop()
        patch_count = len(values) - len(self.fixtures)
        applied.apply(self.changes, dict(enumerate(values[:patch_count])))
        return dict(zip(self.fixtures, values[patch_count:], strict=True))


@light_dataclass
class WantFixture(Request):
    """A rank's request for a fixture whose value it does not have, as after a call of ``getfixturevalue``.

    The reply is a ``ProvidedFixture``, a ``FixtureOutcome`` or a ``RemoteError``.
    """

    fixture: Fixture
    held: frozenset[int]  # the serial numbers of the controller's changes that the rank already has
    unloadable: frozenset[int]  # the ones that the rank could not unpickle, which must not be sent again


@light_dataclass
class WantBaseTemp(Request):
    """A rank's request for the base folder of the controller's ``tmp_path_factory``."""


@light_dataclass
class ProvidedFixture:
    """The reply to a ``WantFixture`` when the fixture has been set up and its value can be sent."""

    payload: FixturePayload
    # These two hold all changes to the controller's environment and resource limits since the first request,
    # so they cover every fixture that any rank has asked for.
    environ: dict[str, str | None]
    changed_limits: resource_limits.Limits


@light_dataclass
class FixtureOutcome:
    """A reply that makes the rank skip, xfail or fail its test.

    The exceptions of ``pytest.skip``, ``xfail`` and ``fail`` cannot be pickled, so the rank raises a new one.
    """

    function: str  # "skip", "xfail" or "fail"
    reason: str


class FixtureProvider:
    """Sets up the controller's fixtures for one rank test, and sends their values to the ranks."""

    def __init__(self, plan: FixturePlan, start_method: str) -> None:
        self._plan = plan
        self._item = plan.item
        self._start_method = start_method
        self._get_fixture = compat.fixture_getter(plan.item)
        self._values: dict[Fixture, object] = {}
        # These two are recorded just before the first request for a fixture is answered.
        self._initial_environ: dict[str, str] = {}
        self._initial_limits: resource_limits.Limits = {}
        self._requests: deque[tuple[RankHandle, WantFixture]] = deque()  # The first one is being answered.
        self.listeners: dict[type, Listener] = {
            WantFixture: self._queue_request,
            WantBaseTemp: self._send_base_temp,
        }

    def set_up(self, before_function_fixtures: Callable[[FixturePlan], None]) -> None:
        """Set up the fixtures that run in the controller. This takes the place of ``item.setup``."""
        plan, item = self._plan, self._item
        _check_fixture_names(plan)
        # Wide fixtures come first, so that Django's databases can be prepared before a function fixture runs.
        for fixture in plan.in_controller:
            if plan.definition(fixture).scope != "function":
                self._get_fixture(fixture.name, fixture.depth)
        before_function_fixtures(plan)
        self._values = {
            fixture: self._get_fixture(fixture.name, fixture.depth) for fixture in plan.in_controller
        }
        for fixture, value in self._values.items():
            if fixture.depth == 0:
                item.funcargs[fixture.name] = value
        compat.set_up_without_fixtures(item)
        findings.note_lost_effects(plan)

    def inherited_payload(self) -> FixturePayload:
        """Return the payload for ranks that are about to be forked, and so inherit the values and changes."""
        preparations = self._preparations("fork")
        changes = ChangePacker(self._plan, "fork").inherited()
        return FixturePayload((), PickledValues({}), changes, preparations)

    def pack(self, fixtures: Sequence[Fixture], held: Collection[int] = ()) -> FixturePayload | None:
        """Return a pickled payload with ``fixtures``, for ranks that already have the changes in ``held``.

        Under ``fork`` this is needed only for reused ranks. There the result is None if a value or a patch
        cannot be pickled, because newly forked ranks would inherit it. Under the other start methods, a
        fixture value that cannot be pickled makes the test invalid.
        """
        values = {fixture: self._values[fixture] for fixture in fixtures}
        try:
            payload = self._pack(values, held, self._start_method)
        except PackError as error:
            if self._start_method == "fork":
                return None
            advice = self._advice(
                error, values, ", or use a fixture that returns plain data, such as its address"
            )
            reject(
                f"{error.label} cannot be sent to {self._start_method} ranks: {error.explanation}.\n{advice}"
            )
        has_tripwires = any(change.tripwire_reason for change in payload.changes.new)
        if has_tripwires and self._start_method == "fork":
            return None
        return payload

    def _pack(
        self,
        values: Mapping[Fixture, object],
        held: Collection[int],
        ranks_description: str,
        unloadable: Collection[int] = (),
    ) -> FixturePayload:
        """Pickle the changes, the values and the shared tensor parameters together, or raise ``PackError``.

        ``ranks_description`` is the word that messages put before "ranks". The start method that is passed on
        is never "fork", because that would turn the pickling off.
        """
        plan, item = self._plan, self._item
        method = REMOTE if self._start_method == REMOTE else "spawn"
        preparations = self._preparations(method)
        packer = ChangePacker(plan, ranks_description)
        changes = packer.pack(held, [plan.definition(fixture) for fixture in values], unloadable)
        # The labels name a value in error messages. `FixturePayload.unpack` relies only on the order.
        labelled = {f"patch {number}": value for number, value in enumerate(packer.values, 1)}
        for fixture, value in values.items():
            labelled[plan.describe(fixture)] = value_for_ranks(item, plan.definition(fixture), value)
        parameters = _parameters_with_shared_tensors(item)
        for name in parameters:
            labelled[f"the parameter {name!r}"] = item.callspec.params[name]
        pickled = PickledValues.pack(
            labelled,
            method,
            compat.conftests(item),
            packer.reduce,
            share_tensors=False,
            may_use_a_file=True,
        )
        return FixturePayload(tuple(values), pickled, changes, preparations, parameters)

    def _preparations(self, start_method: str) -> Preparations:
        """Collect and pack the functions that plugins want each rank to call."""
        functions = self._item.ihook.pytest_mp_prepare_rank(item=self._item, is_rank_test=True)
        return Preparations.pack(functions, start_method)

    def _advice(self, error: PackError, fixtures: Collection[Fixture], alternative: str) -> str:
        """Return a sentence that tells the user what to do about a value that cannot be pickled.

        The error's own advice wins, since it concerns a lock, which must not be built in each rank.
        """
        plan = self._plan
        for fixture in fixtures:
            if error.advice is None and plan.describe(fixture) == error.label:
                how_to_move = plan.advice(plan.definition(fixture), "per_rank")
                return f"{how_to_move} to build one in each rank{alternative}."
        return error.advice or "Use plain data in its place."

    def _queue_request(self, rank: RankHandle, request: WantFixture) -> None:
        """Answer requests for fixtures one at a time, in the order of their arrival.

        A fixture that waits for processes runs the supervisor, which may then call this method again with the
        next request. That nested call only queues its request, and the outer call answers it.
        """
        self._requests.append((rank, request))
        if len(self._requests) > 1:
            return
        while self._requests:
            next_rank, next_request = self._requests[0]
            try:
                self._reply(next_rank, next_request)
            finally:
                self._requests.popleft()

    def _reply(self, rank: RankHandle, request: WantFixture) -> None:
        """Set up the requested fixture, and send the rank its value or the reason why there is none."""
        if not rank.running or rank.record.stop_reason == "cancel":
            return
        fixture = request.fixture
        if not self._initial_environ:
            self._initial_environ = environment.current()
        if not self._initial_limits:
            self._initial_limits = resource_limits.current()
        try:
            value = self._get_fixture(fixture.name, fixture.depth)
            payload = self._pack({fixture: value}, request.held, "running", request.unloadable)
            findings.note_lost_effects(self._plan)
        except pytest.exit.Exception:
            raise
        except PackError as error:
            advice = self._advice(error, [fixture], "")
            reason = f"{error.label} cannot be sent to ranks that already run: {error.explanation}.\n{advice}"
            if self._start_method != REMOTE:
                reason += " Or make it an argument of the test, which fork ranks inherit."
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
            environ_changes = environment.changes_in(environment.current(), self._initial_environ)
            new_limits = resource_limits.changed_since(self._initial_limits)
            rank.reply(request, ProvidedFixture(payload, environ_changes, new_limits), payload.pickled.fds)

    def _send_base_temp(self, rank: RankHandle, request: WantBaseTemp) -> None:
        rank.reply(request, compat.base_temp(self._item.config))


def _parameters_with_shared_tensors(item: pytest.Function) -> tuple[str, ...]:
    """Return the names of the test's parameters that are plain data with a tensor in shared memory.

    Only these go into the payload. A rank gets a copy of other plain data, and collects the rest itself.
    """
    if "torch" not in sys.modules or not hasattr(item, "callspec"):
        return ()
    parameters = item.callspec.params
    return tuple(name for name, value in parameters.items() if is_plain(value) and holds_shared_tensor(value))


def _check_fixture_names(plan: FixturePlan) -> None:
    """Reject or warn about names in the ``shared`` and ``per_rank`` lists that are not fixtures.

    A misspelt name could otherwise leave each rank with its own lock, and a test of that lock would pass.
    """
    item, placement_options = plan.item, plan.placement_options
    if not any(placement_options.from_marker.values()) and not any(placement_options.from_ini.values()):
        return
    known = compat.all_fixture_names(item)
    for placement, names in placement_options.from_marker.items():
        for name in _unknown_names(names, known):
            hint = suggest(name, [fixture.name for fixture in plan.used] or known)
            reject(
                f"@pytest.mark.mp on {item.name}: {placement} lists {name!r}, which is not a fixture. {hint}"
            )
    # The ini file may name fixtures of folders that this run has not collected. An unknown name there gets
    # only a warning, and only if it resembles a fixture that the test uses.
    for placement, names in placement_options.from_ini.items():
        for name in _unknown_names(names, known):
            similar_name = nearest(name, [fixture.name for fixture in plan.used])
            if similar_name:
                text = (
                    f"mp_{placement}_fixtures lists {name!r}, which is not a fixture here. "
                    f"Did you mean {similar_name!r}?"
                )
                item.warn(pytest.PytestWarning(text))


def _unknown_names(names: Sequence[str], known: set[str]) -> list[str]:
    return [name for name in names if name not in known]


Definition = pytest.FixtureDef[object]

_TEMP_FACTORIES = ("tmp_path_factory", "tmpdir_factory")


class FixtureProxies:
    """Replaces a test's fixture definitions in a rank with proxies and with copies that are not set up.

    One instance serves all tests of a rank and keeps its copies between them. That lets a per-rank fixture of
    wider scope stay set up in a reused rank.
    """

    def __init__(self, connection: ControllerConnection, changes: AppliedChanges) -> None:
        self._changes = changes
        self.plan: FixturePlan  # the plan of the current test
        self._connection = connection
        self._is_first_test = True
        self._values: dict[Definition, object] = {}  # the values that came with the jobs, by original
        # The key is the original definition, and whether the copy is a proxy. That may differ between tests.
        self._copies: dict[tuple[Definition, bool], Definition] = {}
        self._fixtures: dict[Definition, Fixture] = {}  # by original definition
        # These changes to the controller's environment have been applied during the current test. Later
        # replies repeat them, but they are not applied again, since the test may have changed the variables.
        self._applied_environ: set[tuple[str, str | None]] = set()
        self.own: dict[Definition, Fixture] = {}  # the copies that really run in this rank

    @contextlib.contextmanager
    def installed(self, plan: FixturePlan, values: Mapping[Fixture, object]) -> Iterator[None]:
        """Make the plan's test use the replaced definitions in the block. ``values`` came with its job."""
        self.plan = plan
        item = plan.item
        for fixture, value in values.items():
            self._values[plan.definition(fixture)] = value
        self._applied_environ.clear()
        with compat.definitions_replaced(item, self._originals, functools.cache(self._replacements)):
            # pytest does not set up a fixture that already has an entry in `funcargs`. An entry of None
            # therefore keeps it from setting up the fixtures that only the controller needs.
            wanted = {*plan.in_ranks, *plan.sent}
            for fixture in plan.used:
                if fixture.depth == 0 and fixture not in wanted:
                    item.funcargs[fixture.name] = None
            yield
        self._is_first_test = False

    def finish(self, names: Container[str]) -> None:
        """Tear down this rank's fixtures with these names, and the fixtures that depend on them."""
        for definition in self._copies.values():
            if definition.argname in names:
                compat.tear_down_fixture(definition, self.plan.item)

    def before_set_up(self, definition: Definition) -> None:
        """Switch to the controller's base temporary folder before a fixture such as ``tmp_path_factory``."""
        if definition.argname in _TEMP_FACTORIES:
            remote_host.require_temporary_folder(self._connection.start_message)
            base_temp, _ = self._connection.ask(WantBaseTemp())
            compat.use_base_temp(self.plan.item.config, base_temp)

    def _originals(self, name: str) -> Sequence[Definition]:
        """Return a name's original definitions in pytest's order, where the last overrides the others."""
        return list(reversed(self.plan.definitions(name)))

    def _replacements(self, name: str) -> Sequence[Definition]:
        """Return the replacements for ``_originals(name)``, in the same order."""
        depths = reversed(range(len(self.plan.definitions(name))))
        return tuple(self._replacement(Fixture(name, depth)) for depth in depths)

    def _replacement(self, fixture: Fixture) -> Definition:
        """Return the definition that this rank uses for a fixture, and create it if it is new."""
        original = self.plan.definition(fixture)
        self._fixtures[original] = fixture
        proxy: Callable[..., object] | None = properties.relay(original, self._connection)
        if proxy is None and self.plan.is_in_controller(fixture):
            proxy = functools.partial(self._proxy, original)
        key = (original, proxy is not None)
        if key not in self._copies:
            self._copies[key] = compat.fresh_definition(original, proxy)
        if proxy is None:
            self.own[self._copies[key]] = fixture
        return self._copies[key]

    def _proxy(self, original: Definition, request: pytest.FixtureRequest) -> object:
        """Return the value of a controller's fixture. pytest calls this as the fixture's function."""
        value = self._value(original)
        return value.build(request) if isinstance(value, BuiltInRank) else value

    def _value(self, original: Definition) -> object:
        """Return the controller's value of a fixture, and ask for it unless this rank has a current one."""
        fixture = self._fixtures[original]
        # In a reused rank, a value that was sent or inherited for an earlier test may be out of date. The
        # controller keeps only the fixtures in `plan.sent` up to date.
        if self._is_first_test or fixture in self.plan.sent:
            if original in self._values:
                return self._values[original]
            inherited = self._inherited_values(fixture)
            if inherited:
                return inherited[0]
        reply, fds = self._connection.ask(
            WantFixture(fixture, self._changes.serials, self._changes.unloadable)
        )
        if isinstance(reply, FixtureOutcome):
            compat.raise_outcome(reply.function, reply.reason)
        if isinstance(reply, RemoteError):
            cause = Details(f"{self.plan.describe(fixture)} failed in the controller\n{reply.traceback}")
            raise reply.rebuild() or RuntimeError(reply.summary) from cause
        pickling.set_received_fds(fds)
        new_environ = {
            name: value for name, value in reply.environ.items() if (name, value) not in self._applied_environ
        }
        environment.change(new_environ)
        self._applied_environ = set(reply.environ.items())
        resource_limits.apply(reply.changed_limits)
        remote_host.check_paths_in(reply.payload.pickled, self._connection.start_message)
        values = reply.payload.unpack(self._changes, self.plan.item)
        if not values:
            # A patch could not be unpickled and has become a tripwire. The next reply will leave it out.
            return self._value(original)
        return values[fixture]

    def _inherited_values(self, fixture: Fixture) -> list[object]:
        """Return a list with the value that this rank has inherited through ``fork``, or an empty list.

        A value that was built for another test's parameter does not count. The result is a list because None
        is a valid value.
        """
        plan = self.plan
        for needed in plan.closure([fixture]):
            if needed not in plan.used and compat.has_cached_parameter(plan.definition(needed)):
                return []
        definition = plan.definition(fixture)
        return [value_for_ranks(plan.item, definition, value) for value in compat.cached_values(definition)]
