"""What the controller's fixtures give a rank: their values, their changes, and what plugins add."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import pytest

from ..._protocol.pickling import Parcel
from ..._protocol.preparations import Preparations
from ..._util.records import record
from ..fixture_placement import Fixture
from .patches.applying import AppliedChanges, PackedChanges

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
