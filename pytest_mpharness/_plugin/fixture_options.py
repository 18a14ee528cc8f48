"""How users choose the side on which a fixture runs: the two decorators, and lists of names."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

Placement = Literal["shared", "per_rank"]
PLACEMENTS: tuple[Placement, Placement] = ("shared", "per_rank")

# The two options, as one marker or the ini file gives them.
FixtureLists = Mapping[Placement, tuple[str, ...]]

_Fixture = TypeVar("_Fixture", bound=Callable[..., object])
_ATTRIBUTE = "_mpharness_side"


def shared(fixture: _Fixture) -> _Fixture:
    """Above ``@pytest.fixture``: in a rank test it runs in the controller, and the ranks get its value."""
    return _decorate(fixture, "shared")


def per_rank(fixture: _Fixture) -> _Fixture:
    """Above ``@pytest.fixture``: in a rank test it runs in each rank, whatever its scope."""
    return _decorate(fixture, "per_rank")


def _decorate(fixture: _Fixture, placement: Placement) -> _Fixture:
    __tracebackhide__ = True
    function: Any = inspect.unwrap(fixture)
    if not inspect.isfunction(function):
        raise TypeError(
            f"@{placement} takes no arguments, and got {fixture!r}. Put it above @pytest.fixture."
        )
    if vars(function).setdefault(_ATTRIBUTE, placement) != placement:
        raise TypeError(f"fixture {function.__name__!r} has both @shared and @per_rank. Remove one of them.")
    return fixture


def decorated_placement(function: Callable[..., object]) -> Placement | None:
    placement: Placement | None = getattr(inspect.unwrap(function), _ATTRIBUTE, None)
    return placement


def parse_names(value: object, origin: str) -> tuple[str, ...]:
    """A list, or text with any commas, spaces and quotes between the names."""
    parts: Any = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"{origin}: give a list of fixture names, as text.")
    return tuple(word for part in parts for word in split_words(part))


def split_words(text: str) -> list[str]:
    return re.findall(r"""[^\s,"'[\]]+""", text)


def check_lists(lists: FixtureLists, source: str) -> None:
    if both := sorted(set(lists.get("shared", ())) & set(lists.get("per_rank", ()))):
        raise ValueError(f"{source}: fixture {both[0]!r} is listed as shared and as per rank. Choose one.")


def overridden(farther: FixtureLists, closer: FixtureLists) -> FixtureLists:
    """A closer list replaces the farther one of its kind, and takes its names out of the other."""
    taken = {name for names in closer.values() for name in names}
    rest = {
        placement: tuple(name for name in names if name not in taken) for placement, names in farther.items()
    }
    return {**rest, **closer}
