"""The names of the plugin's parts, and the keys of what it keeps in pytest's stashes.

Ends a test's phase with a message and no traceback.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn

import pytest

if TYPE_CHECKING:
    from .._controller.cleanup_scope import CleanupScope
    from .._util.code_origins import ProjectCode

RANK_FIXTURES = ("mp_torch", "mp_world", "mp_rank")
CONTROLLER_FIXTURES = ("mp_context", "mp_start_method")
DURATIONS = "mpharness-durations"  # the name of a plugin
RECORDER_NAME = "mpharness-recorder"  # the name of a plugin

# On the config.
RANK: pytest.StashKey[int] = pytest.StashKey()  # only in the ranks of a rank test
IS_RANK_SESSION: pytest.StashKey[bool] = pytest.StashKey()  # in the session of a spawn rank or a template
# The environment before any test has changed it. A template's imports serve many tests, and see this.
IMPORT_ENVIRON: pytest.StashKey[dict[str, str]] = pytest.StashKey()

# On an item: the last of its reports that tells of a rank's failure.
FAILED_IN_RANKS: pytest.StashKey[pytest.TestReport] = pytest.StashKey()

# On an item, from its set-up to its teardown.
TEST_SCOPE: pytest.StashKey[CleanupScope] = pytest.StashKey()  # owns what the package's functions launch


def project_code(config: pytest.Config) -> ProjectCode:
    from .._util.code_origins import project_at

    return project_at(str(config.rootpath))


class InvalidTest(pytest.fail.Exception):  # type: ignore[name-defined, misc]
    """The test cannot run as it is written. No xfail mark covers that."""

    __module__ = "builtins"  # as pytest's own outcomes do, for a short name in reports


def reject(message: str) -> NoReturn:
    """Our other frames are hidden, and pytest adds a remark to a failure in which all are."""
    raise InvalidTest(message, pytrace=False) from None
