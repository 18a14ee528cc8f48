"""Ends a test's phase with a message and no traceback."""

from __future__ import annotations

from typing import NoReturn

import pytest


def refuse(message: str) -> NoReturn:
    """Our other frames are hidden, and pytest adds a remark to a failure in which all are."""
    raise pytest.fail.Exception(message, pytrace=False) from None
