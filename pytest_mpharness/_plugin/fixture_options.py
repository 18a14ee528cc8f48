"""The ways in which a user chooses where a fixture of a rank test runs.

There are two decorators, ``shared`` and ``per_rank``, and two lists of fixture names with the same meanings,
which come from the marker or the ini file. ``fixture_placement`` applies these choices.
"""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Mapping
from typing import Any, Literal, TypeVar

Placement = Literal["shared", "per_rank"]
PLACEMENTS: tuple[Placement, Placement] = ("shared", "per_rank")

# The fixture names that one marker, or the ini file, lists as "shared" and as "per_rank".
FixtureLists = Mapping[Placement, tuple[str, ...]]

_Fixture = TypeVar("_Fixture", bound=Callable[..., object])
# The decorators store their choice in this attribute of the fixture's function.
_PLACEMENT_ATTRIBUTE = "_mpharness_side"


def shared(fixture: _Fixture) -> _Fixture:
    """Make a fixture of a rank test run once, in the controller, and give its value to all ranks.

    Put this decorator above ``@pytest.fixture``. The fixtures that it depends on also run in the controller,
    so none of them may be ``mp_rank``, ``mp_world`` or a per-rank fixture. The ranks inherit the value under
    ``fork``, and otherwise it is pickled. It may include queues and locks. The fixture's patches are not
    sent.

    A ``per_rank`` list on the test's marker overrides this decorator.

    Args:
        fixture: The fixture to decorate.

    Returns:
        The same fixture.

    Raises:
        TypeError: The argument is not a fixture function, or it also has ``@per_rank``.
    """
    return _decorate(fixture, "shared")


def per_rank(fixture: _Fixture) -> _Fixture:
    """Make a fixture of a rank test run separately in each rank, whatever its scope.

    Put this decorator above ``@pytest.fixture``. Use it for a value that cannot be pickled, or for an effect
    that each rank needs in its own process. The fixtures that depend on this one also run in each rank. It is
    built again for each test, unless the ranks are reused.

    A ``shared`` list on the test's marker overrides this decorator.

    Args:
        fixture: The fixture to decorate.

    Returns:
        The same fixture.

    Raises:
        TypeError: The argument is not a fixture function, or it also has ``@shared``.
    """
    return _decorate(fixture, "per_rank")


def _decorate(fixture: _Fixture, placement: Placement) -> _Fixture:
    __tracebackhide__ = True
    function: Any = inspect.unwrap(fixture)
    if not inspect.isfunction(function):
        raise TypeError(
            f"@{placement} takes no arguments, and got {fixture!r}. Put it above @pytest.fixture."
        )
    stored_placement = vars(function).setdefault(_PLACEMENT_ATTRIBUTE, placement)
    if stored_placement != placement:
        raise TypeError(f"fixture {function.__name__!r} has both @shared and @per_rank. Remove one of them.")
    return fixture


def decorated_placement(function: Callable[..., object]) -> Placement | None:
    """Return the placement that ``@shared`` or ``@per_rank`` has given a fixture's function, if any."""
    placement: Placement | None = getattr(inspect.unwrap(function), _PLACEMENT_ATTRIBUTE, None)
    return placement


def parse_names(value: object, origin: str) -> tuple[str, ...]:
    """Return the fixture names in a string, or in a collection of strings.

    ``origin`` says where the value was written, for the message of the TypeError that any other value raises.
    """
    parts: Any = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(part, str) for part in parts):
        raise TypeError(f"{origin}: give a list of fixture names, as text.")
    names: list[str] = []
    for part in parts:
        names += split_words(part)
    return tuple(names)


def split_words(text: str) -> list[str]:
    """Split text at whitespace, commas, quotes and square brackets, so that TOML lists work too."""
    return re.findall(r"""[^\s,"'[\]]+""", text)


def check_lists(lists: FixtureLists, source: str) -> None:
    """Raise ValueError if a fixture is listed both as shared and as per rank."""
    both = sorted(set(lists.get("shared", ())) & set(lists.get("per_rank", ())))
    if both:
        raise ValueError(f"{source}: fixture {both[0]!r} is listed as shared and as per rank. Choose one.")


def merge_lists(outer: FixtureLists, inner: FixtureLists) -> FixtureLists:
    """Combine the lists of two markers, of which ``inner`` is closer to the test.

    An inner list replaces the outer list of the same kind. Its names are also removed from the outer list of
    the other kind.
    """
    inner_names: set[str] = set()
    for names in inner.values():
        inner_names.update(names)
    merged: dict[Placement, tuple[str, ...]] = {}
    for placement, names in outer.items():
        merged[placement] = tuple(name for name in names if name not in inner_names)
    merged.update(inner)
    return merged
