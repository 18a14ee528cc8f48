"""The table of options. It has one row for each option of the marker and of the launch functions.

Everything else is derived from it: the keyword arguments and their checks, the flags, the ini keys, the help texts,
what nested groups inherit and which tests can share reused ranks. To add an option, add a row.

Every pytest run imports this module to declare the flags, so it holds only data. The parsers that the rows name are in
``options``, which loads when an option is used.
"""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Mapping
from dataclasses import field, fields
from typing import TYPE_CHECKING, Any, Literal

from .._util.records import light_dataclass

if TYPE_CHECKING:
    from .._system.affinity import Cpus
    from .expectations import Expectation

    ParserName = Literal[
        "boolean",
        "count",
        "cpus",
        "env",
        "expect",
        "folder",
        "leak_policy",
        "rank_count",
        "seconds",
        "signal",
        "start_method",
        "timeout",
        "torch_backend",
    ]

_DEFAULT_START_METHOD = "forkserver" if sys.platform == "linux" and hasattr(os, "fork") else "spawn"


class Option:
    """One row of the table.

    Args:
        default: The value under ``mp_context`` and the marker. ``PACKAGE_DEFAULTS`` in ``options`` has the few that
            differ for the package's own functions.
        parser: The entry of ``options.PARSERS`` that checks a value, and reads it from a flag or an ini file.
        ini_help: The help text. With one, the option has the ini key ``mp_<name>``.
        flag_value: What ``--help`` calls the flag's value. With one, the option has the flag ``--mp-<name>``. It
            then needs ``ini_help`` too.
        is_keyword: Whether the marker and the launch functions take it.
        is_inherited: Whether a group that is launched inside a rank has that rank's value as its default.
        must_match_for_reuse: Whether tests must agree on it to share ranks under ``reuse=True``. That holds for any
            option that affects how a rank is started.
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
        return field(default_factory=lambda: self.default, metadata={"option": self})


@light_dataclass
class OptionValues:
    """A value for each option. ``Options`` adds the methods."""

    nprocs: int = Option(2, "rank_count", ini_help="ranks in a group", flag_value="N").as_field()
    # Its flag and its ini key take a list of methods, and so `_plugin/flags.py` declares them.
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
        "leak_policy",
        ini_help="for a process that outlives its rank: warn, fail or ignore",
        flag_value="POLICY",
    ).as_field()
    env: Mapping[str, str | None] = Option({}, "env", is_inherited=False).as_field()
    cwd: str | None = Option(None, "folder", is_inherited=False).as_field()
    # With None, the variable MP_PARALLEL_START decides at each launch.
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
    torchrun_env: bool = Option(False, "boolean").as_field()
    torch_backend: str = Option(
        "gloo", "torch_backend", ini_help="the backend of mp_torch and torch_process_group", is_keyword=False
    ).as_field()


OPTIONS: dict[str, Option] = {each.name: each.metadata["option"] for each in fields(OptionValues)}
KEYWORDS = [name for name, option in OPTIONS.items() if option.is_keyword]
DEFAULTS = OptionValues()
