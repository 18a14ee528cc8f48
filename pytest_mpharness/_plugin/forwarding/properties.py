"""What a rank records for the JUnit report is recorded in the controller."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

import pytest

from ..._rank.connection import ControllerConnection
from ..._util.grouping import group_across_ranks
from ..._util.text import encodable
from .. import compat
from ..plain_data import is_plain

# pytest's fixtures that write straight to its JUnit plugin, which is silent in ranks.
_RELAYED = ("record_testsuite_property", "record_xml_attribute")


@dataclass(frozen=True)
class Property:
    name: str
    value: object
    fixture: str | None = None  # None for the item's user_properties

    @classmethod
    def of(cls, name: str, value: object, fixture: str | None = None) -> Property:
        is_text = isinstance(value, str) or not is_plain(value, builtin=True)
        return cls(compat.escape_for_xml(name), encodable(str(value)) if is_text else value, fixture)


class SentProperties(list[tuple[str, object]]):
    """A rank's ``user_properties``. They are sent at once, so that a crash loses none."""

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
    """What takes the fixture's place in a rank, if it is one of those."""
    if definition.argname not in _RELAYED or not definition.func.__module__.endswith(".junitxml"):
        return None
    return lambda request: lambda name, value: connection.send(Property.of(name, value, definition.argname))


def replay(item: pytest.Function, sent: Mapping[int, Sequence[Property]]) -> None:
    # A hook that records runs in the controller too.
    own = [Property.of(*pair) for pair in item.user_properties]
    for each, by_rank in group_across_ranks({-1: own, **sent}, key=repr):
        if each.fixture is not None:
            compat.fixture_getter(item)(each.fixture, 0)(each.name, each.value)
        elif -1 not in by_rank:
            item.user_properties.append((each.name, each.value))
