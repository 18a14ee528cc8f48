"""Names, stash keys and small helpers that several modules of the plugin share.

Every pytest session imports this module, so it must be cheap to import.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, NoReturn, cast

import pytest

if TYPE_CHECKING:
    import threading

    from .._controller.cleanup_scope import CleanupScope
    from .._util.code_origins import ProjectCode

# These fixtures exist only in the ranks of a rank test.
RANK_FIXTURES = ("mp_torch", "mp_world", "mp_rank")
# These fixtures also work in the controller. A test that uses one runs once for each start method.
CONTROLLER_FIXTURES = ("mp_context", "mp_start_method")

# These are PyTorch's base classes for tests in several processes. The last is an older spelling.
_TORCH_CLASSES = ("MultiProcessTestCase", "MultiProcContinuousTest", "MultiProcContinousTest")

# These are the names under which some of our plugin objects are registered with pytest.
DURATIONS_PLUGIN_NAME = "mpharness-durations"
RECORDER_NAME = "mpharness-recorder"
REPLAY_PLUGIN_NAME = "mpharness-replay"
TIMELINE_PLUGIN_NAME = "mpharness-timeline"

# The next four keys are for `config.stash`.

# The number of this rank. The key is present only in the ranks of a rank test.
RANK: pytest.StashKey[int] = pytest.StashKey()
# This key is present in a pytest session that a spawn rank or a fork server has started.
IS_RANK_SESSION: pytest.StashKey[bool] = pytest.StashKey()
# The environment before any test has changed it. A fork server imports modules in this environment, because
# its imports serve many tests.
IMPORT_ENVIRON: pytest.StashKey[dict[str, str]] = pytest.StashKey()
# The threads that ran before the first test, and so belong to plugins or libraries.
EARLY_THREADS: pytest.StashKey[list[threading.Thread]] = pytest.StashKey()

# The next two keys are for `item.stash`.

# The item's latest report whose text came from its ranks. `--pdb` does not debug that failure again.
FAILED_IN_RANKS: pytest.StashKey[pytest.TestReport] = pytest.StashKey()
# The scope that cleans up what the test launches with the package-level functions, such as `start_processes`.
# The key is present from the item's set-up to its teardown.
TEST_SCOPE: pytest.StashKey[CleanupScope] = pytest.StashKey()


def is_main_process(config: pytest.Config) -> bool:
    """Return whether this is pytest's main process, and not an xdist worker, a rank or a fork server."""
    return not (RANK in config.stash or IS_RANK_SESSION in config.stash or hasattr(config, "workerinput"))


def project_code(config: pytest.Config) -> ProjectCode:
    """Return the object that distinguishes the code of the user's project from that of libraries."""
    from .._util.code_origins import project_at

    return project_at(str(config.rootpath))


def torch_base_class(item: pytest.Function) -> type | None:
    """Return the multi-process test class of PyTorch from which the test's class derives, or None."""
    for base in getattr(item.cls, "__mro__", ()):
        if base.__name__ in _TORCH_CLASSES and base.__module__.startswith("torch."):
            return cast(type, base)
    return None


class InvalidTest(pytest.fail.Exception):  # type: ignore[name-defined, misc]
    """The test cannot run as it is written. An xfail marker does not hide this failure."""

    # pytest's own outcome exceptions do the same, so that reports show a short class name.
    __module__ = "builtins"


def reject(message: str) -> NoReturn:
    """Fail the current phase of the test with a message and no traceback.

    This frame is deliberately not hidden with ``__tracebackhide__``. The harness's other frames are hidden,
    and pytest adds a remark to a failure in which all frames are hidden.
    """
    raise InvalidTest(message, pytrace=False) from None
