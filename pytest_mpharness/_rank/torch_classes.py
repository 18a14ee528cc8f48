"""The functions that ranks run for the tests of PyTorch's own test classes.

They call the class's own entry points, so that whatever a subclass does there still happens. They differ
from PyTorch's workers in how a test ends. PyTorch turns a failure or a skip into an exit code, and these
functions raise an exception, which the harness can report in full.

Runs in a rank. ``_plugin/controller/torch_classes.py`` is the controller's part.
"""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import re
import sys
import unittest
from collections.abc import Iterator
from typing import Any

from . import torch_distributed
from .connection import rank_connection

__tracebackhide__ = True

# A continuous class has this attribute in a rank that has called its `_init_pg`. The value is the reason for
# which that method has skipped the class's tests, or None.
_INIT_SKIP = "_mpharness_init_skip"


def run_test(rank: int, base: Any, test_class: Any, name: str, file_name: str, fake_pg: object) -> None:
    """Run one test of a subclass of ``MultiProcessTestCase``, which is ``base``."""
    base.run_test = functools.partialmethod(_run_method, sys.modules[base.__module__])
    # Only a subclass that has its own `run_test` uses the pipe.
    parent_end, child_end = multiprocessing.Pipe()
    with parent_end, child_end, _raising_skips(base):
        test_class._run(rank, name, file_name, child_end, fake_pg=fake_pg)


def _run_method(test: Any, torch_module: Any, name: str, parent_pipe: object) -> None:
    """Take the place of ``MultiProcessTestCase.run_test``."""
    torch_module.common_utils.set_rng_seed()
    getattr(test, name)()
    if test.destroy_pg_upon_exit:
        destroy_process_group(test.rank)


def run_continuous_test(
    rank: int, base: Any, test_class: Any, test_id: str, size: int, file_name: str
) -> None:
    """Run one test of a subclass of ``MultiProcContinuousTest``, which is ``base``.

    The rank's first test also creates the process group, whose ranks meet in ``file_name``.
    """
    if _INIT_SKIP not in vars(test_class):
        test_class.rank, test_class.world_size, test_class.rdvz_file = rank, size, file_name
        setattr(test_class, _INIT_SKIP, None)
        try:
            with rank_connection().saved_state.keeping(), _raising_skips(base):
                test_class._init_pg(rank, size, file_name)
        except unittest.SkipTest as skip:
            setattr(test_class, _INIT_SKIP, str(skip))
    if getattr(test_class, _INIT_SKIP) is not None:
        raise unittest.SkipTest(getattr(test_class, _INIT_SKIP))
    with _raising_skips(base):
        test_class._run_test_given_id(test_id)


def destroy_process_group(rank: int) -> None:
    """Destroy the default process group, if there is one."""
    if not torch_distributed.is_missing():
        sys.modules["torch.distributed"].destroy_process_group()


@contextlib.contextmanager
def _raising_skips(base: Any) -> Iterator[None]:
    """Turn an exit with one of PyTorch's skip codes into a ``SkipTest``."""
    try:
        yield
    except SystemExit as error:
        for skip in sys.modules[base.__module__].TEST_SKIPS.values():
            if skip.exit_code == error.code:
                raise unittest.SkipTest(skip.message) from None
        raise
    except KeyError as error:
        # PyTorch has codes for up to 8 devices. For more, it fails as it looks up the code for its skip.
        needed = re.match(r"'multi-gpu-(\d+)", str(error))
        if needed:
            raise unittest.SkipTest(f"needs at least {needed[1]} GPUs") from None
        raise
