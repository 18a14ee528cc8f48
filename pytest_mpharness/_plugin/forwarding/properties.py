"""Forwards the properties that a rank records for the JUnit report to the controller.

Only the controller writes that report. A rank therefore sends each property as a message, and the controller
records it when the ranks have ended. A property that is the same in several ranks is recorded once.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pytest

from ..._rank.connection import ControllerConnection
from ..._util.grouping import group_across_ranks
from ..._util.text import encodable
from .. import compat
from ..plain_data import is_plain

# These fixtures of pytest write directly to its JUnit plugin, which writes no report in a rank.
_RELAYED_FIXTURES = ("record_testsuite_property", "record_xml_attribute")

_CONTROLLER = -1  # This is used in place of a rank's number for the controller's own properties.


@dataclass(frozen=True)
class Property:
    """A name and a value that a rank has recorded."""

    name: str
    value: object
    fixture: str | None = None  # the fixture that recorded it, or None for the item's `user_properties`

    @classmethod
    def of(cls, name: str, value: object, fixture: str | None = None) -> Property:
        """Build the message. A value that is not plain data of built-in types is converted to text."""
        if isinstance(value, str) or not is_plain(value, builtin=True):
            value = encodable(str(value))
        return cls(compat.escape_for_xml(name), value, fixture)


class SentProperties(list[tuple[str, object]]):
    """Replaces ``item.user_properties`` in a rank. It sends each new entry at once, so a crash loses none."""

    def __init__(self, collected: Iterable[tuple[str, object]], connection: ControllerConnection) -> None:
        super().__init__(collected)
        self._connection = connection

    def append(self, pair: tuple[str, object]) -> None:
        super().append(pair)
        self._connection.send(Property.of(*pair))

    def extend(self, pairs: Iterable[tuple[str, object]]) -> None:
        for pair in pairs:
            self.append(pair)

    def __iadd__(self, pairs: Iterable[tuple[str, object]]) -> SentProperties:  # type: ignore[override, misc]
        self.extend(pairs)
        return self


def relay(
    definition: pytest.FixtureDef[object], connection: ControllerConnection
) -> Callable[..., object] | None:
    """Return the function that replaces this fixture in a rank, or None if it is not a JUnit fixture."""
    if definition.argname not in _RELAYED_FIXTURES or not definition.func.__module__.endswith(".junitxml"):
        return None

    def record(name: str, value: object) -> None:
        connection.send(Property.of(name, value, definition.argname))

    def fixture_function(request: pytest.FixtureRequest) -> Callable[[str, object], None]:
        return record

    return fixture_function


def replay(item: pytest.Function, sent: Mapping[int, Sequence[Property]]) -> None:
    """Record in the controller the properties that the ranks have sent."""
    # A hook that records a property runs in the controller too. Its property must not be added a second time.
    already_recorded = [Property.of(*pair) for pair in item.user_properties]
    for entry, by_rank in group_across_ranks({_CONTROLLER: already_recorded, **sent}, key=repr):
        if entry.fixture is not None:
            get_fixture = compat.fixture_getter(item)
            record = get_fixture(entry.fixture, 0)
            record(entry.name, entry.value)
        elif _CONTROLLER not in by_rank:
            item.user_properties.append((entry.name, entry.value))
