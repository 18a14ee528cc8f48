"""Property tests that ``assert_same`` is never less strict than ``==``, except that NaN equals NaN."""

import collections
import copy
import dataclasses
import math
import pickle
import types

import numpy as np
from hypothesis import example, given, settings
from hypothesis import strategies as st

from pytest_mpharness._rank.world_ops.comparison import describe_differences

NAN = "nan"  # This stands for NaN in a recipe.


@dataclasses.dataclass
class Generated:
    value: object


@dataclasses.dataclass(eq=False)
class ByIdentity:
    value: object


@dataclasses.dataclass
class OwnEq:
    value: object

    def __eq__(self, other):
        return False


class NeverEqualList(list):
    def __eq__(self, other):
        return False

    def __ne__(self, other):
        return True


class Key(int):
    def __repr__(self):
        return "key"


def object_array(parts):
    array = np.empty(len(parts), object)
    for index, part in enumerate(parts):
        array[index] = part
    return array


def named(parts):
    return zip("abc", parts, strict=False)


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "deque": collections.deque,
    "dict": lambda parts: dict(named(parts)),
    "ordered": lambda parts: collections.OrderedDict(named(parts)),
    "reversed": lambda parts: collections.OrderedDict(reversed(list(named(parts)))),
    "keys that look alike": lambda parts: {Key(index): part for index, part in enumerate(parts)},
    "other keys": lambda parts: {Key(index + 1): part for index, part in enumerate(parts)},
    "generated": Generated,
    "namespace": lambda parts: types.SimpleNamespace(**dict(named(parts))),
    "by identity": ByIdentity,
    "own eq": OwnEq,
    "never equal": NeverEqualList,
}
WITH_USUAL_EQUALITY = ["list", "tuple", "deque", "dict", "ordered", "keys that look alike", "generated"]
NUMBERS = {
    "float": lambda first, second: first,
    "complex": complex,
    "array": lambda *pair: np.array([pair[0]]),
    "complex array": lambda *pair: np.array([complex(*pair)]),
    "structured array": lambda *pair: np.array([pair], "f8,f8"),
    "object array": lambda *pair: object_array([list(pair)]),
}


def recipes(containers):
    numbers = st.sampled_from([0, 1, NAN])
    leaves = st.tuples(st.sampled_from(list(NUMBERS)), st.lists(numbers, min_size=2, max_size=2))
    return st.recursive(
        leaves,
        lambda inner: st.tuples(st.sampled_from(containers), st.lists(inner, max_size=3)),
        max_leaves=4,
    )


def build(recipe, nan):
    """Build the value that a recipe describes. Arrays have one element, so that ``==`` has a truth value."""
    kind, parts = recipe
    if kind in NUMBERS:
        return NUMBERS[kind](*(nan if part == NAN else float(part) for part in parts))
    return CONTAINERS[kind]([build(part, nan) for part in parts])


@st.composite
def near_pairs(draw):
    """Draw a recipe, and a copy of it in which one container type or one leaf may have been changed."""

    def changed(recipe):
        kind, parts = recipe
        if kind in NUMBERS:
            return kind, [draw(st.sampled_from([part, part, 0, 1, NAN])) for part in parts]
        if parts and draw(st.booleans()):
            index = draw(st.integers(0, len(parts) - 1))
            return kind, [*parts[:index], changed(parts[index]), *parts[index + 1 :]]
        return draw(st.sampled_from([kind, *CONTAINERS])), parts

    recipe = draw(recipes(list(CONTAINERS)))
    return recipe, changed(copy.deepcopy(recipe))


def are_same(left, right):
    return (
        describe_differences([pickle.loads(pickle.dumps(build(each, math.nan))) for each in (left, right)])
        is None
    )


@settings(derandomize=True, database=None, deadline=None, max_examples=1500)
@given(near_pairs())
@example((("complex", [NAN, 0]), ("complex", [NAN, 1])))
@example((("structured array", [NAN, 0]), ("structured array", [NAN, 1])))
def test_values_judged_the_same_are_equal_once_nan_is_replaced_by_a_number(pair):
    left, right = pair
    if are_same(left, right):
        assert build(left, 0.5) == build(right, 0.5)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(recipes(WITH_USUAL_EQUALITY))
def test_a_copy_is_the_same(recipe):
    assert are_same(recipe, recipe)


def test_what_counts_as_nan():
    for kind in (collections.Counter, types.SimpleNamespace):
        assert describe_differences([kind(a=float("nan")), kind(a=float("nan"))]) is None
    assert describe_differences([np.float32("nan"), math.nan]) is None
    assert describe_differences([np.datetime64("NaT", "s"), math.nan]) is not None
