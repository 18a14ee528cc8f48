"""A rank's side of fixtures. Its own start afresh, and each of the controller's gets a stand-in."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Container, Iterator, Mapping, Sequence

import pytest

from ..._model.failure_summary import Details
from ..._protocol import pickling
from ..._protocol.remote_errors import RemoteError
from ..._rank.connection import Link
from ..._system import environment, resource_limits
from .. import compat
from ..fixture_placement import Fixture, Placement
from . import properties
from .cargo import BuiltInRank, value_for_ranks
from .fixtures import Ending, WantBaseTemp, WantFixture
from .patches.applying import AppliedChanges

__tracebackhide__ = True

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
