"""Declares the command line's options and the ini file's keys. ``settings`` reads them, if any is set."""

from __future__ import annotations

import pytest

from .._model import defaults
from . import pytest_version

# option: (its value's name on the command line, if that has it too; help)
DECLARED = {
    "start_methods": (
        "LIST",
        f"start methods for tests: fork, spawn, forkserver or all (default: {defaults.START_METHOD})",
    ),
    "nprocs": ("N", f"ranks in a group (default: {defaults.NPROCS})"),
    "timeout": (
        "SECONDS",
        f"seconds from a launch to its last exit, or 0 for no limit (default: {defaults.TIMEOUT})",
    ),
    "grace_period": ("SECONDS", "seconds that peers may go on after a failure (default: 0)"),
    "kill_after": (None, "seconds from the soft stop to SIGKILL (default: 2)"),
    "leaks": ("POLICY", "for a process that outlives its rank: warn, fail or ignore (default: warn)"),
    "log_dir": ("DIR", "a folder in which to keep each group's output and manifest (default: none)"),
    "preload": (None, "whether the forkserver template imports test modules (default: true)"),
    "torch_backend": (None, "the backend of mp_torch and torch_process_group (default: gloo)"),
    "shared_fixtures": (None, "fixtures that run once, in the controller, for all ranks of a rank test"),
    "per_rank_fixtures": (None, "fixtures that run in each rank of a rank test, whatever their scope"),
}


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpharness", "tests in many processes")
    for name, (metavar, text) in DECLARED.items():
        parser.addini(f"mp_{name}", text, default=None)
        if metavar:
            group.addoption(flag(name), dest=f"mp_{name}", metavar=metavar, help=text)
    text = "list the N slowest groups, or all for 0, with the time of their start, run and stop"
    group.addoption("--mp-durations", dest="mp_durations", metavar="N", type=int, help=text)


def flag(name: str) -> str:
    return f"--mp-{name.replace('_', '-')}"


def any_is_set(config: pytest.Config) -> bool:
    keys = [f"mp_{name}" for name in DECLARED]
    return any(
        pytest_version.raw_ini(config, key) is not None or config.getoption(key, None) is not None
        for key in keys
    )
