"""Reads the import statements at the top of a module, so that a template can run them ahead of it.

They run before any other code of the module, so running them earlier changes nothing. Modules that begin
with the same imports can then share the template that has run them.
"""

from __future__ import annotations

import ast
import functools
import itertools
import sys
from io import FileIO
from types import ModuleType
from typing import NamedTuple

from .._util.code_origins import ProjectCode


class LeadingImports(NamedTuple):
    libraries: tuple[str, ...] = ()  # those that come before any module of the project
    packages: tuple[str, ...] = ()  # the project's top-level packages and modules, other than its own


def leading_imports(module: ModuleType | None, project: ProjectCode) -> LeadingImports:
    """Call it in the controller, which has imported the module and can so tell where each name leads."""
    file = getattr(module, "__file__", None)
    if module is None or not isinstance(file, str):
        return LeadingImports()
    own_package = module.__name__.partition(".")[0]
    libraries: list[str] = []
    packages: dict[str, None] = {}
    for name, members in _leading_names(file):
        top = name.partition(".")[0]
        if top == own_package or name not in sys.modules:
            break
        if not project.is_library(sys.modules[name]):
            packages[top] = None
            if name != top or any(f"{name}.{member}" in sys.modules for member in members):
                break  # the submodule is not run ahead, so what follows it must not be either
        elif not packages:
            libraries.append(name)
    return LeadingImports(tuple(libraries), tuple(packages))


@functools.lru_cache(maxsize=64)
def _leading_names(file: str) -> list[tuple[str, list[str]]]:
    """Return each imported module, with the names that a ``from`` statement takes from it."""
    try:
        with FileIO(file) as source:
            statements = ast.parse(source.readall()).body
    except (OSError, SyntaxError, ValueError):
        return []
    names: list[tuple[str, list[str]]] = []
    for statement in itertools.dropwhile(_is_a_docstring, statements):
        if isinstance(statement, ast.Import):
            names += [(alias.name, []) for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            names.append((statement.module, [alias.name for alias in statement.names]))
        else:
            break
    return names


def _is_a_docstring(statement: ast.stmt) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
