"""Makes failed asserts in launched functions show their values, as they do in a test.

pytest rewrites the asserts of a module when it imports that module. A rank that runs a launched function has
no pytest session to do this. So the controller sends it the list of modules that pytest has rewritten, and
the rank imports those through a loader that rewrites them too.

Importing pytest is slow, so a rank does it only when it needs rewritten code or an explanation of a failed
comparison. That is why ``compat`` is imported inside the functions.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any


class AssertRewriter:
    """The ``_host.Rewriter`` that lists the modules which pytest has rewritten, and loads them in a rank."""

    def __init__(self, rewritten: Mapping[str, Path | str]) -> None:
        """Take the paths of the rewritten modules, by module name.

        In the controller, ``rewritten`` is pytest's own mapping, which grows as pytest imports more modules.
        """
        self._rewritten = rewritten
        self._paths: dict[str, str] = {}
        self._cached_count = 0  # The size of `_rewritten` when `_paths` was last computed.

    def __reduce__(self) -> tuple[Any, ...]:
        return AssertRewriter, (self.paths(),)

    def paths(self) -> Mapping[str, str]:
        """Return the paths of the user's rewritten modules, by module name.

        pytest also rewrites installed plugins. They are left out, because a rank starts faster that way.
        """
        if self._cached_count != len(self._rewritten):
            self._cached_count = len(self._rewritten)
            self._paths = {
                name: str(path)
                for name, path in self._rewritten.items()
                if "site-packages" not in str(path) and name.partition(".")[0] != "pytest_mpharness"
            }
        return self._paths

    def loader(self, name: str, path: str) -> SourceFileLoader:
        """Return a loader that imports the module with its asserts rewritten."""
        return _RewritingLoader(name, path)

    def explain(self, left: object, right: object) -> list[str]:
        """Return the lines that a failed ``assert left == right`` would show."""
        from . import compat

        return compat.explain_inequality(left, right)

    def prepare_for_imports(self, needed: Iterable[str]) -> None:
        """Prepare a rank that is about to import the modules in ``needed``."""
        # A rewritten function that was pickled by value needs this module. Such a function does not pass
        # through our loader, which would otherwise turn on the explanations.
        if "_pytest.assertion.rewrite" in needed:
            from . import compat

            compat.explain_comparisons()


class _RewritingLoader(SourceFileLoader):
    """Loads a module's source with its asserts rewritten by pytest."""

    def get_code(self, fullname: str) -> CodeType:
        from . import compat

        compat.explain_comparisons()
        return compat.rewritten_code(Path(self.path))
