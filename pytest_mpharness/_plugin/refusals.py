"""Ends a test's phase with a message and no traceback."""

from __future__ import annotations

from typing import NoReturn

import pytest


class Refused(pytest.fail.Exception):  # type: ignore[name-defined, misc]
    """The test cannot run as it is written. No xfail mark covers that."""

    __module__ = "builtins"  # as pytest's own outcomes do, for a short name in reports


def refuse(message: str) -> NoReturn:
    """Our other frames are hidden, and pytest adds a remark to a failure in which all are."""
    raise Refused(message, pytrace=False) from None
