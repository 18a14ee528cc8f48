"""Checks the values of options, and combines the places where they can be set.

The marker and all launch functions share one set of options, which ``option_table`` declares. A value can
come from the ini file, a flag, a marker or a call. Each of those overrides the ones before it, and all go
through the same checks.

A check raises TypeError or ValueError with a message that says what is allowed. The functions that call it
add the value and the place where it was set.

Runs in the controller, and in ranks that run a test or launch a nested group.
"""

from __future__ import annotations

import contextlib
import math
import os
import re
import sys
from collections.abc import Callable, Collection, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, TypeVar

from .._protocol.machine_bound import REMOTE
from .._system import HAS_SIGNALS, affinity
from .._system.signal_names import parse_signal
from .._util.records import light_dataclass
from .._util.text import nearest, suggest
from .expectations import Expectation
from .option_table import AUTOMATIC, KEYWORDS, OPTIONS, OptionValues

if TYPE_CHECKING:
    from .option_table import ParserName

__tracebackhide__ = True

T = TypeVar("T")

START_METHODS = ("fork", "spawn", "forkserver")
AVAILABLE_START_METHODS = START_METHODS if hasattr(os, "fork") else ("spawn",)
ENV_VAR_PARALLEL_START = "MP_PARALLEL_START"
MAX_RANKS = 1024
EXPLORE_MODES = ("orders", "kills", "errors", "pauses")
_POLICIES = ("warn", "fail", "ignore")
# On Windows, `os.environ` converts the names of variables to upper case, so the `env` option does too.
_UPPER_CASE_VARIABLES = sys.platform == "win32"
_TORCH_BACKENDS = ("gloo", "nccl", "ucc", "xccl", "hccl", "cncl")
_LAUNCHERS = {
    "mpiexec": ("mpiexec", "-n", "${nprocs}"),
    # Without the flag, srun would keep the other agents waiting after one has failed to start.
    "srun": ("srun", "--kill-on-bad-exit=1", "-n", "${nprocs}"),
}
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "on", "1"), True),
    **dict.fromkeys(("false", "no", "off", "0"), False),
}
# These hints replace the spelling suggestion for keywords that users are likely to try.
_UNKNOWN_OPTION_HINTS = {
    "reuse": "It is for the marker of a rank test. For functions, use RankPool.",
    "listen": "Use --mp-listen, or the ini key mp_listen.",
    "world_size": "Did you mean 'nprocs'?",
}
# Longer durations are reduced to this one. It is as good as forever, and is still safe to add to a clock.
_MAX_SECONDS = 1e12


class Options(OptionValues):
    """The options of one launch. ``option_table`` lists them."""

    def overridden(self, given: Mapping[str, object], source: str) -> Options:
        """Return a copy in which the ``given`` values, once checked, replace the current ones.

        ``source`` says where the values were given, such as ``"RankPool"``. Error messages start with it.
        """
        return replace(self, **check_options(given, source))

    def nested(self) -> Options:
        """Return the defaults for groups that are launched inside a rank which has these options.

        Options that are not inherited are reset. For example, ``env``, ``cwd`` and ``cpus`` are already in
        force in the rank, so they must not be applied again. A nested group uses the rank's GPUs, and needs
        no lease even under ``nccl``.
        """
        defaults: dict[str, Any] = {
            name: row.default for name, row in OPTIONS.items() if not row.is_inherited
        }
        return replace(self, gpus=None, **defaults)

    def for_launcher(self, source: str) -> Options:
        """Return the options that take effect if there is a launcher, and otherwise these.

        Raises ValueError, with a message that starts with ``source``, for an option that needs local ranks.
        """
        if self.launcher is None:
            return self
        if not HAS_SIGNALS:
            raise ValueError(f"{source}: launcher is not available on this platform.")
        conflicts = {
            "explore": (self.explore, "a search must hold all ranks on this machine"),
            "cpus": (self.cpus, "the launcher places the ranks, and has flags that bind them to CPUs"),
            "gpus": (
                self.gpus not in (AUTOMATIC, None),
                "the launcher places the ranks, and gives them GPUs",
            ),
        }
        for name, (is_set, reason) in conflicts.items():
            if is_set:
                raise ValueError(
                    f"{source}: {name} cannot be combined with launcher, because {reason}. "
                    f"Remove {name}, or pass launcher=None."
                )
        return replace(self, start_method="spawn", gpus=None)

    def without_launcher(self, given: Mapping[str, object], source: str) -> Options:
        """Return the options for a launch of local ranks. Raise ValueError if it was given a launcher."""
        if given.get("launcher") is not None:
            raise ValueError(
                f"{source}: launcher={given['launcher']!r}: a launcher starts all ranks of a group "
                "together, with one function. Use a rank test or start_processes."
            )
        return replace(self, launcher=None)

    def packing_method(self) -> str:
        """Return the start method for which to pack the ranks' values."""
        return self.start_method if self.launcher is None else REMOTE

    def reuse_key(self) -> dict[str, object]:
        """Return the values on which tests must agree to share ranks."""
        return {name: getattr(self, name) for name, row in OPTIONS.items() if row.must_match_for_reuse}

    def expectations(self, source: str) -> list[Expectation | None]:
        """Return the expectation of each rank, in order. None means that the rank must succeed.

        Raises ValueError, with a message that starts with ``source``, if ``expect`` names a rank that does
        not exist.
        """
        if not isinstance(self.expect, Mapping):
            return [self.expect] * self.nprocs
        for rank in self.expect:
            if not 0 <= rank < self.nprocs:
                raise ValueError(
                    f"{source}: expect names rank {rank}, but with nprocs={self.nprocs} "
                    f"the ranks are numbered 0 to {self.nprocs - 1}."
                )
        return [self.expect.get(rank) for rank in range(self.nprocs)]

    def thread_count(self, cpus: Collection[int] | None) -> int | None:
        """Return the number of threads for a rank that is pinned to ``cpus``, or None for no limit."""
        if self.threads != AUTOMATIC:
            return self.threads
        if self.start_method == "fork":
            return None  # The rank inherits libraries that have already chosen their number.
        if cpus is not None:
            return len(cpus)
        return 1 if self.nprocs > 1 else None

    def gpu_count(self) -> int | None:
        """Return the number of GPUs to lease, or None if the group takes no lease."""
        if self.gpus != AUTOMATIC:
            return self.gpus
        has_chosen_devices = "CUDA_VISIBLE_DEVICES" in self.env
        return self.nprocs if "nccl" in self.torch_backend and not has_chosen_devices else None

    def requires_gpus(self) -> bool:
        """Return whether the launch has itself asked for GPUs, and so cannot go ahead without them.

        The ini file's backend also applies to tests that never use it, which must not be skipped.
        """
        return bool(self.gpu_count()) and (self.gpus != AUTOMATIC or self.has_own_backend)

    def starts_in_parallel(self) -> bool:
        """Return whether ranks start in parallel. If the option is not set, the environment decides."""
        if self.parallel_start is not None:
            return self.parallel_start
        value = os.environ.get(ENV_VAR_PARALLEL_START, "").strip()
        if value not in ("", "0", "1"):
            raise ValueError(
                f"environment: {ENV_VAR_PARALLEL_START}={value!r}: "
                "use 1 to start ranks in parallel, or 0 to start them in turn."
            )
        return value != "0"


# These are the defaults of the package's own functions and classes, such as `spawn` and `RankPool`. Markers,
# flags and the ini file do not apply to those.
PACKAGE_DEFAULTS = Options(nprocs=1, start_method="spawn", timeout=None, preload=False, threads=None)


def check_options(given: Mapping[str, object], source: str, also: Collection[str] = ()) -> dict[str, Any]:
    """Check options that were given as keyword arguments, and return the values to use, by name.

    Args:
        given: The keyword arguments.
        source: Where they were given. Error messages start with it.
        also: Other keywords that the caller accepts and has already removed from ``given``. They are used
            only to suggest a spelling.
    """
    checked = {}
    for name, value in given.items():
        if name not in KEYWORDS:
            hint = _UNKNOWN_OPTION_HINTS.get(name) or suggest(name, [*KEYWORDS, *also])
            raise TypeError(f"{source}: unknown option {name}={value!r}. {hint}")
        # For these options, None means "not set", so the current value stays.
        if value is not None or name not in ("nprocs", "start_method", "torch_backend"):
            checked[name] = check_option(name, value, f"{source}: {name}={value!r}")
    if "torch_backend" in checked:
        checked["has_own_backend"] = True
    return checked


def check_option(name: str, value: object, origin: str) -> Any:
    """Check the value of one option, and return the value to use.

    ``origin`` shows the value as the user wrote it, and where. Error messages start with it.
    """
    return _checked(PARSERS[OPTIONS[name].parser].check, value, origin)


def parse_setting(parser_name: ParserName, raw: object, origin: str) -> Any:
    """Return the checked value of a flag or an ini key. ``raw`` is text, or a typed value from TOML."""
    parser = PARSERS[parser_name]
    value = raw
    if isinstance(raw, str):
        # Text that cannot be converted is passed on as it is, so that the check explains what is wrong.
        with contextlib.suppress(KeyError, ValueError):
            value = parser.from_text(raw.strip() if parser.keeps_quotes else raw.strip().strip("\"'"))
    if parser.zero_means_none and value == 0 and value is not False:
        return None
    return _checked(parser.check, value, origin)


def check_seconds(value: object, origin: str) -> float:
    """Check a duration that is not an option, such as a method's argument, and return the value to use."""
    return _checked(_seconds, value, origin)


def _checked(check: Callable[[object], T], value: object, origin: str) -> T:
    """Return the result of the check. If it rejects the value, put ``origin`` before its message."""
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
    if not value >= 0:  # Unlike `value < 0`, this also rejects NaN.
        raise ValueError("give a number of seconds that is not negative.")
    return min(value, _MAX_SECONDS)


def _timeout(value: object) -> float | None:
    if value is None or value == math.inf:
        return None
    seconds = _seconds(value)
    if seconds == 0:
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


def _policy(value: object) -> str:
    if not isinstance(value, str):
        raise TypeError(f"give one of {', '.join(_POLICIES)}.")
    policy = value.strip().lower()
    if policy not in _POLICIES:
        raise ValueError(f"there is no such policy. {suggest(policy, _POLICIES)}")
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
        # `str.__str__` gives the text of an enum member, where `str` would give the member's name.
        key = name.upper() if _UPPER_CASE_VARIABLES else str.__str__(name)
        env[key] = None if text is None else str.__str__(os.fsdecode(text))
        if "\0" in (env[key] or ""):
            raise ValueError(f"the value of {name} holds a null character.")
    return env


def _count(value: object) -> int:
    if isinstance(value, bool) or not isinstance(value, int) or value < 0:
        error_type = ValueError if type(value) is int else TypeError
        raise error_type("give a whole number from 0 up.")
    return value


def _positive_count(value: object) -> int:
    if type(value) is not int or value < 1:
        error_type = ValueError if type(value) is int else TypeError
        raise error_type("give a whole number from 1 up.")
    return value


def _threads(value: object) -> int | None:
    return None if value is None else _positive_count(value)


def _gpus(value: object) -> int | None:
    return None if value is None else _count(value)


def _explore(value: object) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str):
        raise TypeError(f"give one of {', '.join(EXPLORE_MODES)}. To try several, parametrise the test.")
    mode = value.strip().lower()
    if mode not in EXPLORE_MODES:
        raise ValueError(f"there is no such search. {suggest(mode, EXPLORE_MODES)}")
    return mode


def _paths(value: Any) -> tuple[str, ...]:
    if value is None:
        return ()
    paths = value if isinstance(value, list | tuple | set | frozenset) else [value]
    if not all(isinstance(path, str | os.PathLike) and os.fspath(path) for path in paths):
        raise TypeError("give the path of a file or a folder, or a list of such paths.")
    return tuple(os.fsdecode(path) for path in paths)


def _launcher(value: Any) -> tuple[str, ...] | None:
    usage = (
        'Give "mpiexec", "srun" or a command: a list such as ["mpirun", "-n", "${nprocs}"] or, in a flag '
        "or an ini key, words such as 'mpirun -n ${nprocs}'."
    )
    if value is None:
        return None
    if isinstance(value, str):
        if value not in _LAUNCHERS:
            has_quotes = "'" in value or '"' in value
            problem = "a quote or a bracket is not closed" if has_quotes else "there is no such launcher"
            raise ValueError(f"{problem}. {usage}")
        return _LAUNCHERS[value]
    if not isinstance(value, list | tuple) or not value:
        raise TypeError(f"that is not a launcher. {usage}")
    for argument in value:
        if not isinstance(argument, str | os.PathLike):
            raise TypeError(f"each argument must be text. Use {str(argument)!r}.")
        if "\0" in os.fsdecode(argument):
            raise ValueError("an argument holds a null character.")
    return tuple(str.__str__(os.fsdecode(argument)) for argument in value)


def _launcher_from_text(text: str) -> object:
    """Split a command as a shell would, or read a list in brackets. A single word is a launcher's name."""
    import json
    import shlex

    if text.startswith("["):
        return json.loads(text)
    words = shlex.split(text)
    if len(words) != 1:
        return words or None
    if len(words[0].split()) > 1 and text[0] in "\"'":  # The whole command is in quotes.
        return _launcher_from_text(words[0])
    if words[0].lower() == "none":
        return None
    return words if os.sep in words[0] else words[0]


def _address(value: object) -> str:
    text = value if isinstance(value, str) else ""
    if not re.fullmatch(r"[\w.-]+|[\da-fA-F.]*:[\da-fA-F.]*:[\da-fA-F.:]*", text):
        raise ValueError("give an IP address or a host name of this machine, without a port.")
    return text


def _folder(value: object) -> str | None:
    if value is not None and not isinstance(value, str | os.PathLike):
        raise TypeError("give the path of a folder.")
    return None if value is None else os.fsdecode(value)


def _torch_backend(value: object) -> str:
    """Check the name of a ``torch.distributed`` backend, and return it in lower case.

    Other packages may register backends of their own, so an unknown name is allowed. It is rejected only if
    it is malformed, or looks like a misspelling of a common backend.
    """
    backend = value.lower() if isinstance(value, str) else ""
    common = _TORCH_BACKENDS[:2]
    is_misspelt = backend not in _TORCH_BACKENDS and nearest(backend, common) is not None
    # The pattern allows a backend for each device, as in "cpu:gloo,cuda:nccl".
    if is_misspelt or not re.fullmatch(r"[\w:,]+", backend):
        raise ValueError(f"there is no such backend. {suggest(backend, common)}")
    return backend


@light_dataclass
class Parser:
    """Reads and checks the values of one kind of option.

    Attributes:
        check: Returns the value to use, or raises TypeError or ValueError.
        from_text: Converts the text of a flag or an ini key to a value for ``check``.
        zero_means_none: Whether 0 stands for None in a flag or an ini key, which cannot express None.
        keeps_quotes: Whether ``from_text`` gets the quotes at the ends of the text too.
    """

    check: Callable[[object], object]
    from_text: Callable[[str], object]
    zero_means_none: bool = False
    keeps_quotes: bool = False


PARSERS: dict[ParserName, Parser] = {
    "address": Parser(_address, str),
    "boolean": Parser(_boolean, lambda text: _BOOLEANS[text.lower()]),
    "count": Parser(_count, int),
    "cpus": Parser(affinity.parse, str),
    "env": Parser(_env, str),
    "expect": Parser(_expect, str),
    "explore": Parser(_explore, str),
    "folder": Parser(_folder, lambda text: text or None),
    "gpus": Parser(_gpus, int),
    "launcher": Parser(_launcher, _launcher_from_text, keeps_quotes=True),
    "paths": Parser(_paths, str),
    "policy": Parser(_policy, str),
    "positive_count": Parser(_positive_count, int),
    "rank_count": Parser(_rank_count, int),
    "seconds": Parser(_seconds, float),
    "signal": Parser(parse_signal, str),
    "start_method": Parser(_start_method, str),
    "threads": Parser(_threads, int),
    "timeout": Parser(_timeout, float, zero_means_none=True),
    "torch_backend": Parser(_torch_backend, str),
}
