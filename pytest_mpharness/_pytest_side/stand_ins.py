"""A rank's side of fixtures. Its own start afresh, and each of the controller's gets a stand-in."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import pytest

from .._core import travel
from .._core.accounts import Details
from .._core.interpreter import change_environ
from .._core.link import Link
from .._core.remote_errors import RemoteError
from . import internals, properties
from .placement import Fixture, Placement
from .supplies import Ending, WantBaseTemp, WantFixture

__tracebackhide__ = True

_TEMP_FACTORIES = ("tmp_path_factory", "tmpdir_factory")


class StandIns:
    def __init__(self, placement: Placement, values: Mapping[Fixture, object], link: Link) -> None:
        self.placement = placement
        self._values = values
        self._link = link
        self._environ: set[tuple[str, str | None]] = set()  # taken over already, and now the test's to change
        self._by_name: dict[str, Sequence[pytest.FixtureDef[object]]] = {}
        self.own: dict[pytest.FixtureDef[object], Fixture] = {}  # those that run in this rank

    def install(self) -> None:
        placement, item = self.placement, self.placement.item
        internals.replace_definitions(item, self._definitions)
        # pytest sets up no fixture that has an entry here.
        wanted = {*placement.in_ranks, *placement.sent}
        item.funcargs.update({f.name: None for f in placement.used if f.depth == 0 and f not in wanted})

    def before_set_up(self, definition: pytest.FixtureDef[object]) -> None:
        if definition.argname in _TEMP_FACTORIES:
            internals.use_base_temp(self.placement.item.config, self._link.ask(WantBaseTemp())[0])

    def _definitions(self, name: str) -> Sequence[pytest.FixtureDef[object]]:
        if name not in self._by_name:
            depths = reversed(range(len(self.placement.definitions(name))))
            self._by_name[name] = tuple(self._definition(Fixture(name, depth)) for depth in depths)
        return self._by_name[name]

    def _definition(self, fixture: Fixture) -> pytest.FixtureDef[object]:
        original = self.placement.definition(fixture)
        get: Callable[[], object] | None = properties.relay(original, self._link)
        if get is None and self.placement.is_in_controller(fixture):
            get = functools.partial(self._value, fixture)
        definition = internals.fresh_definition(original, get)
        if get is None:
            self.own[definition] = fixture
        return definition

    def _value(self, fixture: Fixture) -> object:
        if fixture in self._values:
            return self._values[fixture]
        for inherited in self._inherited(fixture):
            return inherited
        answer, fds = self._link.ask(WantFixture(fixture))
        if isinstance(answer, Ending):
            internals.end_test(answer.function, answer.reason)
        if isinstance(answer, RemoteError):
            cause = Details(
                f"{self.placement.describe(fixture)} failed in the controller\n{answer.traceback}"
            )
            raise answer.rebuild() or RuntimeError(answer.summary) from cause
        travel.received_fds[:] = fds
        change_environ({name: x for name, x in answer.environ.items() if (name, x) not in self._environ})
        self._environ = set(answer.environ.items())
        [value] = answer.parcel.unpack().values()
        return value

    def _inherited(self, fixture: Fixture) -> list[object]:
        """Under fork: the controller's value, unless it was built for another test's parameter."""
        placement = self.placement
        leftovers = (each for each in placement.closure([fixture]) if each not in placement.used)
        if any(internals.has_cached_parameter(placement.definition(each)) for each in leftovers):
            return []
        return internals.cached_values(placement.definition(fixture))
