"""The one set of options that serves the marker and every launch, and their checks."""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from .._system import affinity
from .._system.signal_names import parse_signal
from .._util.records import light_dataclass
from .._util.text import nearest, suggest
from .expectations import Expectation
from .option_table import KEYWORDS, OPTIONS, OptionValues

if TYPE_CHECKING:
    from .option_table import ParserName

__tracebackhide__ = True

T = TypeVar("T")

START_METHODS = ("fork", "spawn", "forkserver")
AVAILABLE_START_METHODS = START_METHODS if hasattr(os, "fork") else ("spawn",)
ENV_VAR_PARALLEL_START = "MP_PARALLEL_START"
MAX_RANKS = 1024
_LEAK_POLICIES = ("warn", "fail", "ignore")
_spell_name: Callable[[str], str] = str.upper if sys.platform == "win32" else str  # as os.environ does
_TORCH_BACKENDS = ("gloo", "nccl", "ucc", "xccl", "hccl", "cncl")
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
_HINTS = {
    "reuse": "It is for the marker of a rank test. For functions, use RankPool.",
    "world_size": "Did you mean 'nprocs'?",
}
_AGES = 1e12  # seconds: as good as any more, and safe to add to a clock


class Options(OptionValues):
    """The options of one launch. ``option_table`` lists them."""

    def overridden(self, given: Mapping[str, object], source: str) -> Options:
        """These options under a closer layer, which is checked. ``source`` names it in errors."""
        return replace(self, **check_options(given, source))

    def nested(self) -> Options:
        """The defaults of launches inside a rank, where env, cwd and cpus are in force already."""
        defaults: dict[str, Any] = {
            name: row.default for name, row in OPTIONS.items() if not row.is_inherited
        }
        return replace(self, **defaults)

    def reuse_key(self) -> dict[str, object]:
        """Return the values on which tests must agree to share ranks."""
        return {name: getattr(self, name) for name, row in OPTIONS.items() if row.must_match_for_reuse}

    def expectations(self, source: str) -> list[Expectation | None]:
        """By rank. None means that the rank must succeed."""
        if not isinstance(self.expect, Mapping):
            return [self.expect] * self.nprocs
        for rank in self.expect:
            if not 0 <= rank < self.nprocs:
                raise ValueError(
                    f"{source}: expect names rank {rank}, but with nprocs={self.nprocs} "
                    f"the ranks are numbered 0 to {self.nprocs - 1}."
                )
        return [self.expect.get(rank) for rank in range(self.nprocs)]

    def starts_in_parallel(self) -> bool:
        if self.parallel_start is not None:
            return self.parallel_start
        value = os.environ.get(ENV_VAR_PARALLEL_START, "").strip()
        if value not in ("", "0", "1"):
            raise ValueError(
                f"environment: {ENV_VAR_PARALLEL_START}={value!r}: "
                "use 1 to start ranks in parallel, or 0 to start them in turn."
            )
        return value != "0"


# Of the package's own functions and classes, to which markers, flags and the ini file do not apply.
PACKAGE_DEFAULTS = Options(nprocs=1, start_method="spawn", timeout=None, preload=False)


def check_options(given: Mapping[str, object], source: str, also: Collection[str] = ()) -> dict[str, Any]:
    """Checked values by name. ``also`` lists the caller's own keywords, for the spelling hint."""
    checked = {}
    for name, value in given.items():
        if name not in KEYWORDS:
            hint = _HINTS.get(name) or suggest(name, [*KEYWORDS, *also])
            raise TypeError(f"{source}: unknown option {name}={value!r}. {hint}")
        if value is not None or name not in ("nprocs", "start_method"):
            checked[name] = check_option(name, value, f"{source}: {name}={value!r}")
    return checked


def check_option(name: str, value: object, origin: str) -> Any:
    """One checked value. ``origin`` shows the value as the user wrote it, and where."""
    return _checked(PARSERS[OPTIONS[name].parser].check, value, origin)


def parse_setting(name: str, raw: object, origin: str) -> Any:
    """Return the checked value of a flag or an ini key. ``raw`` is text, or a typed value from a TOML file."""
    parser = PARSERS[OPTIONS[name].parser]
    value = raw
    if isinstance(raw, str):
        with contextlib.suppress(KeyError, ValueError):  # the check says what is wrong with the text
            value = parser.from_text(raw.strip().strip("\"'"))
    if parser.zero_means_none and value == 0 and value is not False:
        return None
    return _checked(parser.check, value, origin)


def check_seconds(value: object, origin: str) -> float:
    return _checked(_seconds, value, origin)


def _checked(check: Callable[[object], T], value: object, origin: str) -> T:
    try:
        return check(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{origin}: {error}") from None


def _rank_count(value: object) -> int:
    rule = f"the number of ranks is a whole number from 1 to {MAX_RANKS}."
    if isinstance(value, bool) or not isinstance(value, int):
        raise TypeError(rule)
    if not 1 <= value <= MAX_RANKS:
        raise ValueError(rule)
    return value


def _start_method(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"a start method is one of {', '.join(START_METHODS)}.")
    method = value.strip().lower()
    if method not in START_METHODS:
        raise ValueError(f"there is no start method {value!r}. {suggest(method, START_METHODS)}")
    return method


def _seconds(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float):
        raise TypeError("give a number of seconds.")
    if not value >= 0:  # also catches NaN
        raise ValueError("give a number of seconds that is not negative.")
    return min(value, _AGES)


def _timeout(value: object) -> float | None:
    if value is None or value == math.inf:
        return None
    if (seconds := _seconds(value)) == 0:
        raise ValueError("a timeout must be longer than zero. For no limit, use timeout=None.")
    return seconds


def _boolean(value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError("give true or false.")
    return value


def _expect(value: object) -> object:
    if value is None or isinstance(value, Expectation):
        return value
    if isinstance(value, Mapping) and all(
        type(rank) is int and isinstance(each, Expectation) for rank, each in value.items()
    ):
        return dict(value)
    raise TypeError("give Exits(...), Killed(...), Raises(...) or Stopped(), or a dict of them by rank.")


def _leak_policy(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"give one of {', '.join(_LEAK_POLICIES)}.")
    if (policy := value.strip().lower()) not in _LEAK_POLICIES:
        raise ValueError(f"there is no such policy. {suggest(policy, _LEAK_POLICIES)}")
    return policy


def _env(value: object) -> dict[str, str | None]:
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError("give a dict of variables.")
    env: dict[str, str | None] = {}
    for name, text in value.items():
        if not isinstance(name, str) or not name or "=" in name or "\0" in name:
            raise ValueError(f"{name!r} cannot be the name of a variable.")
        if text is not None and not isinstance(text, str | os.PathLike):
            raise TypeError(f"the value of {name} must be text, or None to remove it. Use {str(text)!r}.")
        key = _spell_name(name)
        env[key] = None if text is None else os.fsdecode(text)
        if "\0" in (env[key] or ""):
            raise ValueError(f"the value of {name} holds a null character.")
    return env


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        raise (ValueError if type(value) is int else TypeError)("give a whole number from 0 up.")
    return value


def _folder(value: object) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise TypeError("give the path of a folder.")
    return None if value is None else os.fsdecode(value)


def _torch_backend(value: object) -> str:
    """Other packages may register backends of their own, so this rejects only a near miss of a common one."""
    backend = value.lower() if isinstance(value, str) else ""
    common = _TORCH_BACKENDS[:2]
    is_near_miss = backend not in _TORCH_BACKENDS and nearest(backend, common) is not None
    if is_near_miss or not re.fullmatch(r"[\w:,]+", backend):
        raise ValueError(f"there is no such backend. {suggest(backend, common)}")
    return backend


@light_dataclass
class Parser:
    """How the values of one kind of option are read."""

    check: Callable[[object], object]  # returns the value to use, or raises TypeError or ValueError
    from_text: Callable[[str], object]  # converts the text of a flag or an ini key, for `check`
    zero_means_none: bool = False  # in a flag or an ini key, which cannot say None


PARSERS: dict[ParserName, Parser] = {
    "boolean": Parser(_boolean, lambda text: _BOOLEANS[text.lower()]),
    "count": Parser(_count, int),
    "cpus": Parser(affinity.parse, str),
    "env": Parser(_env, str),
    "expect": Parser(_expect, str),
    "folder": Parser(_folder, lambda text: text or None),
    "leak_policy": Parser(_leak_policy, str),
    "rank_count": Parser(_rank_count, int),
    "seconds": Parser(_seconds, float),
    "signal": Parser(parse_signal, str),
    "start_method": Parser(_start_method, str),
    "timeout": Parser(_timeout, float, zero_means_none=True),
    "torch_backend": Parser(_torch_backend, str),
}
