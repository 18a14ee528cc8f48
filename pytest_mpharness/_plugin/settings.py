"""Reads and checks the command line and the ini file."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from typing import Any

import pytest

from .._model.option_table import DEFAULTS, OPTIONS
from .._model.options import AVAILABLE_START_METHODS, START_METHODS, Options, check_option, parse_setting
from .._util.records import light_dataclass
from . import pytest_version
from .fixture_options import PLACEMENTS, FixtureLists, check_lists, parse_names, split_words
from .flags import DECLARED, flag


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
        for name, option in OPTIONS.items():
            if option.parser == "folder" and values.get(name):
                values[name] = _absolute_folder(config, name, values[name], ini_name)
        fixtures = {placement: values.pop(f"{placement}_fixtures", ()) for placement in PLACEMENTS}
        check_lists(fixtures, ini_name)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    methods = values.pop("start_methods", (DEFAULTS.start_method,))
    usable = next((method for method in methods if method in AVAILABLE_START_METHODS), DEFAULTS.start_method)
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
    return parse_setting(name, raw, origin)


def _absolute_folder(config: pytest.Config, name: str, path: str, ini_name: str) -> str:
    """Resolve the path of a flag or an ini key now, because tests change the working directory."""
    base = config.invocation_params.dir
    if config.getoption(f"mp_{name}", None) is None:
        # pytest leaves a trailing comment in the value. Other keys then fail to parse, but any text is a path.
        if not ini_name.endswith(".toml") and re.search(r"\s[#;]", path):
            raise ValueError(f"{ini_name}: mp_{name} = {path!r}: put the comment on a line of its own.")
        if config.inipath is not None:
            base = config.inipath.parent
    return str(base / os.path.expanduser(path))
