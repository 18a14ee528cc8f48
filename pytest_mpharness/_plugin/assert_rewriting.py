"""Asserts in launched functions show their values. A rank imports pytest only if it needs to."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType
from typing import Any


class AssertRewriter:
    def __init__(self, rewritten: Mapping[str, Path | str]) -> None:
        """In the controller ``rewritten`` is pytest's own record, which grows as it imports."""
        self._rewritten = rewritten
        self._paths: dict[str, str] = {}
        self._seen = 0

    def __reduce__(self) -> tuple[Any, ...]:
        return AssertRewriter, (self.paths(),)

    def paths(self) -> Mapping[str, str]:
        """The user's modules. Installed plugins are rewritten too, but a rank is quicker without."""
        if self._seen != len(self._rewritten):
            self._seen = len(self._rewritten)
            self._paths = {
                name: str(path)
                for name, path in self._rewritten.items()
                if "site-packages" not in str(path) and name.partition(".")[0] != "pytest_mpharness"
            }
        return self._paths

    def loader(self, name: str, path: str) -> SourceFileLoader:
        return _RewritingLoader(name, path)

    def explain(self, left: object, right: object) -> list[str]:
        from . import compat

        return compat.explain_inequality(left, right)

    def arrive(self, needed: Iterable[str]) -> None:
        if "_pytest.assertion.rewrite" in needed:  # a rewritten function has come by value
            from . import compat

            compat.explain_comparisons()


class _RewritingLoader(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        from . import compat

        compat.explain_comparisons()
        return compat.rewritten_code(Path(self.path))
