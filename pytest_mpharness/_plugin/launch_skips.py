"""The exception that ``join`` raises under pytest when a launched function has called ``pytest.skip``."""

from __future__ import annotations

from typing import Any

import pytest

from .._model.errors import ProcessException, ProcessRaisedException
from . import compat


class Skipped(ProcessRaisedException, pytest.skip.Exception):  # type: ignore[name-defined, misc]
    """Skips the test, unless the caller catches it as the ``ProcessRaisedException`` that it also is."""

    # With this module and name, pytest shows the reason as it does for its own exception.
    __module__ = "builtins"

    def __init__(self, error: ProcessException, reason: str) -> None:
        super().__init__(reason, error.error_index, error.pid)
        self.__dict__.update(vars(compat.skip_at_test_location(self.msg)))
        self.outcomes = error.outcomes
        self.exception = error.outcomes[error.error_index].exception
        self._error = error

    def __reduce__(self) -> tuple[Any, ...]:
        return self._error.__reduce__()

    def __copy__(self) -> Skipped:
        return Skipped(self._error, self.msg)
