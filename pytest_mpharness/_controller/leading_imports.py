"""Finds the import statements at the top of a module, so that a fork server can run them in advance.

Those statements run before any other code of the module, so running them earlier changes nothing. Modules
that begin with the same imports can then share the fork server that has run them.

Runs in the controller.
"""

from __future__ import annotations

import ast
import functools
import itertools
import sys
from importlib.machinery import PathFinder
from io import FileIO
from types import ModuleType
from typing import NamedTuple

from .._util.code_origins import ProjectCode


class LeadingImports(NamedTuple):
    """The modules that a fork server can import before the module that names them."""

    libraries: tuple[str, ...] = ()  # the libraries that are imported before any module of the project
    packages: tuple[str, ...] = ()  # the project's top-level packages and modules, except the module's own


def leading_imports(module: ModuleType | None, project: ProjectCode) -> LeadingImports:
    """Return the imports at the top of the module that can be run in advance.

    Call this in the controller. It has already imported the module, so ``sys.modules`` shows whether each
    name refers to a library or to the project's code.
    """
    file = getattr(module, "__file__", None)
    if module is None or not isinstance(file, str):
        return LeadingImports()
    own_package = module.__name__.partition(".")[0]
    libraries: list[str] = []
    packages: dict[str, None] = {}  # an ordered set
    for name, members in _leading_names(file):
        top_level = name.partition(".")[0]
        if top_level == own_package or name not in sys.modules:
            break
        if not project.is_library(sys.modules[name]):
            packages[top_level] = None
            imports_submodule = name != top_level or any(
                f"{name}.{member}" in sys.modules for member in members
            )
            if imports_submodule:
                # Only the top-level package is imported in advance. Stop here, or later imports would run
                # before the submodule.
                break
        elif not packages:
            libraries.append(name)
    return LeadingImports(tuple(libraries), tuple(packages))


def leading_libraries(file: str, sys_path: list[str], project: ProjectCode) -> list[str]:
    """Return the libraries at the top of a file that has not been imported, except for standard ones.

    The list ends at the first module that is not known to be a library.
    """
    libraries = []
    for name, _ in _leading_names(file):
        top_level = name.partition(".")[0]
        spec = PathFinder.find_spec(top_level, sys_path)
        if spec is not None and spec.origin is not None and project.owns_file(spec.origin):
            break
        if top_level in sys.stdlib_module_names or top_level == "pytest_mpharness":
            continue
        if spec is None or spec.origin is None:
            break
        libraries.append(name)
    return libraries


@functools.lru_cache(maxsize=64)
def _leading_names(file: str) -> list[tuple[str, list[str]]]:
    """Return each module that the file's leading statements import, with the names taken from it.

    The list ends at the first statement that is not an absolute import.
    """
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
