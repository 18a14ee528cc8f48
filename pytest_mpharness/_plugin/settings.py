"""Reads and checks the command line and the ini file."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import pytest

from .._model.options import AVAILABLE_START_METHODS, START_METHODS, Options, check_option
from .._util.records import light_dataclass
from .._util.text import nearest, suggest
from . import pytest_version
from .fixture_options import PLACEMENTS, FixtureLists, check_lists, parse_names, split_words
from .flags import DECLARED, flag

_BACKENDS = ("gloo", "nccl", "ucc", "xccl", "hccl", "cncl")
_TRUTH = {"true": True, "yes": True, "on": True, "1": True}
_TRUTH |= {"false": False, "no": False, "off": False, "0": False}
_READERS: dict[str, Callable[[str], object]] = {"nprocs": int, "leaks": str, "preload": _TRUTH.__getitem__}


@light_dataclass
class Settings:
    defaults: Options
    methods: tuple[str, ...]
    methods_are_a_filter: bool  # they came from the command line, and so skip a marker's others
    fixtures: FixtureLists


SETTINGS: pytest.StashKey[Settings] = pytest.StashKey()  # on the config, once they have been needed


def settings_of(config: pytest.Config) -> Settings:
    """Raises UsageError."""
    if SETTINGS not in config.stash:
        config.stash[SETTINGS] = _read_settings(config)
    return config.stash[SETTINGS]


def _read_settings(config: pytest.Config) -> Settings:
    values: dict[str, Any] = {}
    ini_name = config.inipath.name if config.inipath else "ini setting"
    try:
        for name in DECLARED:
            # An ini value is checked even where the command line hides it.
            if (raw := pytest_version.raw_ini(config, f"mp_{name}")) not in (None, ""):
                values[name] = _parse(name, raw, f"{ini_name}: mp_{name} = {raw!r}")
            if (raw := config.getoption(f"mp_{name}", None)) is not None:
                values[name] = _parse(name, raw, f"{flag(name)}={raw}")
        if "log_dir" in values:  # tests change the working directory
            is_flag = config.getoption("mp_log_dir") is not None
            if not is_flag:
                _reject_a_comment(values["log_dir"] or "", ini_name)
            base = config.inipath.parent if config.inipath and not is_flag else config.invocation_params.dir
            values["log_dir"] = values["log_dir"] and str(base / os.path.expanduser(values["log_dir"]))
        fixtures = {placement: values.pop(f"{placement}_fixtures", ()) for placement in PLACEMENTS}
        check_lists(fixtures, ini_name)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    methods = values.pop("start_methods", (Options.start_method,))
    usable = next((method for method in methods if method in AVAILABLE_START_METHODS), Options.start_method)
    defaults = replace(Options(), start_method=usable, **values)
    return Settings(defaults, methods, config.getoption("mp_start_methods") is not None, fixtures)


def parse_methods(value: object, origin: str) -> tuple[str, ...]:
    """A list of start methods, in any case, with any commas, and with the quotes that TOML would have."""
    methods: list[str] = []
    for part in value if isinstance(value, list | tuple) else [value]:
        words = split_words(part) if isinstance(part, str) else [part]
        for word in words:
            is_all = isinstance(word, str) and word.lower() == "all"
            methods += START_METHODS if is_all else [check_option("start_method", word, origin)]
    if not methods:
        raise ValueError(f"{origin}: name a start method: {', '.join(START_METHODS)} or all.")
    return tuple(dict.fromkeys(methods))


def _parse(name: str, raw: object, origin: str) -> object:
    if name == "start_methods":
        return parse_methods(raw, origin)
    if name.endswith("_fixtures"):
        return parse_names(raw, origin)
    if name == "torch_backend":
        return _parse_backend(raw, origin)
    if name == "log_dir":
        return check_option(name, raw.strip().strip("\"'") or None if isinstance(raw, str) else raw, origin)
    value = raw
    if isinstance(raw, str):
        text = raw.strip().strip("\"'").lower()
        with contextlib.suppress(KeyError, ValueError):
            value = _READERS.get(name, float)(text)
    if name == "timeout" and value == 0 and value is not False:
        return None
    return check_option(name, value, origin)


def _reject_a_comment(log_dir: str, ini_name: str) -> None:
    """pytest leaves it in the value. Other keys fail to parse then, but any text is a path."""
    if not ini_name.endswith(".toml") and re.search(r"\s[#;]", log_dir):
        raise ValueError(f"{ini_name}: mp_log_dir = {log_dir!r}: put the comment on a line of its own.")


def _parse_backend(raw: object, origin: str) -> str:
    """Other packages may register their own, so only a near miss is refused."""
    backend = raw.strip().strip("\"'").lower() if isinstance(raw, str) else ""
    if not re.fullmatch(r"[\w:,]+", backend) or (
        backend not in _BACKENDS and nearest(backend, _BACKENDS[:2])
    ):
        raise ValueError(f"{origin}: there is no such backend. {suggest(backend, _BACKENDS[:2])}")
    return backend
