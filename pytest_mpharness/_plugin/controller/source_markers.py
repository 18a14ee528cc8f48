"""Finds the rank tests in a file that has not been imported, by reading its source.

The result is a guess, for ``early_start``. It misses a marker that has an alias or that a hook adds, and it
leaves out the options whose values are not literals.

Runs in the controller.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pytest

from ..common import RANK_FIXTURES

# If one of these options is not a literal, it is unknown whether the test uses a fork server at all. The same
# goes for `**options`, whose keyword has no name.
_DECISIVE_OPTIONS = ("start_method", "launcher", "driver")


class MarkedTest(NamedTuple):
    marks: list[pytest.Mark]  # the `mp` markers of its module, its classes and itself, in that order
    arguments: list[str]


def rank_tests(source: bytes) -> Iterator[MarkedTest]:
    """Yield the functions that appear to be rank tests. Raise SyntaxError or ValueError for invalid code."""
    return _rank_tests_in(ast.parse(source).body, [])


def _rank_tests_in(body: Sequence[ast.stmt], outer_markers: Sequence[ast.expr]) -> Iterator[MarkedTest]:
    """Do the same for the body of a module or a class, to which ``outer_markers`` apply."""
    markers = [*outer_markers, *_pytestmark(body)]
    for statement in body:
        if isinstance(statement, ast.ClassDef):
            yield from _rank_tests_in(statement.body, [*markers, *statement.decorator_list])
        elif isinstance(statement, ast.FunctionDef | ast.AsyncFunctionDef):
            marks = _mp_marks([*markers, *statement.decorator_list])
            arguments = [argument.arg for argument in statement.args.args]
            is_driver = "mp_context" in arguments and set(arguments).isdisjoint(RANK_FIXTURES)
            if marks and statement.name.startswith("test") and not is_driver:
                yield MarkedTest(marks, arguments)


def _pytestmark(body: Sequence[ast.stmt]) -> list[ast.expr]:
    """Return the markers that the statements assign to ``pytestmark``."""
    for statement in body:
        if isinstance(statement, ast.Assign) and ast.unparse(statement.targets[0]) == "pytestmark":
            value = statement.value
            return value.elts if isinstance(value, ast.List | ast.Tuple) else [value]
    return []


def _mp_marks(markers: Sequence[ast.expr]) -> list[pytest.Mark]:
    """Return the ``mp`` markers among these expressions, or none if a decisive option cannot be read."""
    marks = []
    for marker in markers:
        name, keywords = (marker.func, marker.keywords) if isinstance(marker, ast.Call) else (marker, [])
        if ast.unparse(name) not in ("pytest.mark.mp", "mark.mp"):
            continue
        options: dict[str, Any] = {}
        for keyword in keywords:
            try:
                value = ast.literal_eval(keyword.value)
            except ValueError:
                if keyword.arg is None or keyword.arg in _DECISIVE_OPTIONS:
                    return []
            else:
                options.update(value if keyword.arg is None else {keyword.arg: value})
        marks.append(pytest.mark.mp(**options).mark)
    return marks
