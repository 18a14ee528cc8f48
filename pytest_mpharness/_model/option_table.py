"""Declares the options of the marker and of the launch functions, in a table with one row for each.

Everything else is derived from the table: the keyword arguments and their checks, the flags, the ini keys,
the help texts, what nested groups inherit and which tests can share reused ranks. To add an option, add a row
to ``OptionValues``. ``docs/reference/options.md`` explains what each option means.

Every pytest run imports this module to declare the flags, so it holds only data. The parsers that the rows
name are in ``options``, which is imported only when an option is used.

Runs in every pytest process, and in any other process that launches ranks.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import field, fields
from typing import TYPE_CHECKING, Any, Final, Literal

from .._util.records import light_dataclass

if TYPE_CHECKING:
    from .._system.affinity import Cpus
    from .expectations import Expectation

    ParserName = Literal[
        "address",
        "boolean",
        "count",
        "cpus",
        "env",
        "expect",
        "explore",
        "folder",
        "gpus",
        "launcher",
        "paths",
        "policy",
        "positive_count",
        "rank_count",
        "seconds",
        "signal",
        "start_method",
        "threads",
        "timeout",
        "torch_backend",
    ]

_DEFAULT_START_METHOD = "forkserver" if sys.platform == "linux" and hasattr(os, "fork") else "spawn"
# This is the default of an option whose value depends on the other options. Users cannot give it.
AUTOMATIC: Final = "automatic"


class Option:
    """One row of the table, which declares one option.

    Args:
        default: The default under ``mp_context`` and the marker. The package's own functions have a few
            different defaults, which are in ``options.PACKAGE_DEFAULTS``.
        parser: The key in ``options.PARSERS`` of the parser that checks a value, and that reads it from a
            flag or an ini file.
        ini_help: The help text. If it is given, the option has the ini key ``mp_<name>``.
        flag_value: The placeholder that ``--help`` shows for the flag's value. If it is given, the option has
            the flag ``--mp-<name>``, and also needs ``ini_help``.
        is_keyword: Whether the marker and the launch functions accept the option as a keyword argument.
        is_inherited: Whether a group that is launched inside a rank has that rank's value as its default.
        must_match_for_reuse: Whether tests must have the same value to share ranks under ``reuse=True``. That
            is so for any option that affects how a rank is started.
    """

    def __init__(
        self,
        default: object,
        parser: ParserName,
        *,
        ini_help: str | None = None,
        flag_value: str | None = None,
        is_keyword: bool = True,
        is_inherited: bool = True,
        must_match_for_reuse: bool = True,
    ) -> None:
        self.default = default
        self.parser = parser
        self.ini_help = ini_help
        self.flag_value = flag_value
        self.is_keyword = is_keyword
        self.is_inherited = is_inherited
        self.must_match_for_reuse = must_match_for_reuse

    def as_field(self) -> Any:
        """Return a dataclass field that has this option's default, and this row in its metadata."""
        # A dataclass accepts a mutable default, such as that of `env`, only from a factory.
        return field(default_factory=lambda: self.default, metadata={"option": self})


@light_dataclass
class OptionValues:
    """Holds a value for each option. Its fields are the table's rows. ``Options`` adds the methods."""

    nprocs: int = Option(2, "rank_count", ini_help="ranks in a group", flag_value="N").as_field()
    # This option's flag and ini key take a list of methods, so `_plugin/flags.py` declares them itself.
    start_method: str = Option(_DEFAULT_START_METHOD, "start_method").as_field()
    timeout: float | None = Option(
        300,
        "timeout",
        ini_help="seconds from a launch to its last exit, or 0 for no limit",
        flag_value="SECONDS",
        must_match_for_reuse=False,
    ).as_field()
    grace_period: float = Option(
        0,
        "seconds",
        ini_help="seconds that peers may go on after a failure",
        flag_value="SECONDS",
        must_match_for_reuse=False,
    ).as_field()
    stop_signal: int = Option(int(signal.SIGTERM), "signal").as_field()
    kill_after: float = Option(
        2, "seconds", ini_help="seconds from the soft stop to SIGKILL", must_match_for_reuse=False
    ).as_field()
    expect: Expectation | Mapping[int, Expectation] | None = Option(
        None, "expect", is_inherited=False, must_match_for_reuse=False
    ).as_field()
    leaks: str = Option(
        "warn",
        "policy",
        ini_help="for a process that outlives its rank: warn, fail or ignore",
        flag_value="POLICY",
    ).as_field()
    children: str = Option(
        "warn",
        "policy",
        ini_help="for a multiprocessing child that raises, crashes or exits non-zero: warn, fail or ignore",
        flag_value="POLICY",
    ).as_field()
    env: Mapping[str, str | None] = Option({}, "env", is_inherited=False).as_field()
    cwd: str | None = Option(None, "folder", is_inherited=False).as_field()
    # If this is None, the environment variable MP_PARALLEL_START decides at each launch.
    parallel_start: bool | None = Option(None, "boolean").as_field()
    preload: bool = Option(
        True, "boolean", ini_help="whether the fork server imports test modules"
    ).as_field()
    retries: int = Option(0, "count", is_inherited=False, must_match_for_reuse=False).as_field()
    log_dir: str | None = Option(
        None,
        "folder",
        ini_help="a folder in which to keep each group's output and manifest",
        flag_value="DIR",
    ).as_field()
    cpus: Cpus = Option(None, "cpus", is_inherited=False).as_field()
    threads: int | Literal["automatic"] | None = Option(AUTOMATIC, "threads").as_field()
    gpus: int | Literal["automatic"] | None = Option(AUTOMATIC, "gpus").as_field()
    torchrun_env: bool = Option(False, "boolean").as_field()
    # This is a command, in which the harness replaces "${nprocs}".
    launcher: tuple[str, ...] | None = Option(
        None,
        "launcher",
        ini_help="the program that starts the ranks: mpiexec, srun, or a command with ${nprocs}",
        flag_value="COMMAND",
        is_inherited=False,
    ).as_field()
    listen: str = Option(
        "127.0.0.1",
        "address",
        ini_help="the address at which the ranks of a launcher reach pytest",
        flag_value="ADDRESS",
        is_keyword=False,
    ).as_field()
    explore: str | None = Option(None, "explore", is_inherited=False).as_field()
    explore_runs: int = Option(
        200,
        "positive_count",
        ini_help="the most runs that a search makes",
        flag_value="N",
        must_match_for_reuse=False,
    ).as_field()
    explore_paths: tuple[str, ...] = Option(
        (), "paths", is_inherited=False, must_match_for_reuse=False
    ).as_field()
    torch_backend: str = Option(
        "gloo", "torch_backend", ini_help="the backend of mp_torch and torch_process_group"
    ).as_field()
    # This is true if a marker or a call has given `torch_backend`, and false if the ini file has.
    has_own_backend: bool = Option(False, "boolean", is_keyword=False).as_field()


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(OptionValues)}
KEYWORDS = [name for name, option in OPTIONS.items() if option.is_keyword]
DEFAULTS = OptionValues()
