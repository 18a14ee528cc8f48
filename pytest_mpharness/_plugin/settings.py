"""Reads and validates the plugin's settings from the command line and the ini file.

A flag overrides the ini key of the same name. ``flags`` declares both.
"""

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
from .flags import DECLARED, SWITCHES, flag


@light_dataclass
class Settings:
    """The session's settings, which a test's markers can override."""

    defaults: Options
    methods: tuple[str, ...]  # The start methods of a test whose markers name none.
    # This is true if `methods` came from the command line. Any other method that a marker names is skipped.
    methods_are_a_filter: bool
    fixtures: FixtureLists  # The ini keys `mp_shared_fixtures` and `mp_per_rank_fixtures`.
    isolate: bool  # Whether each unmarked test runs in a rank of its own.
    torch_classes: bool  # Whether the harness runs PyTorch's test classes even if they have no marker.
    has_timeout: bool  # Whether a flag or the ini file gives the timeout.


# `settings_of` caches the settings under this key of `config.stash`.
SETTINGS: pytest.StashKey[Settings] = pytest.StashKey()


def settings_of(config: pytest.Config) -> Settings:
    """Return the session's settings, which are read on first use. Raise UsageError for an invalid value."""
    if SETTINGS not in config.stash:
        config.stash[SETTINGS] = _read_settings(config)
    return config.stash[SETTINGS]


def _read_settings(config: pytest.Config) -> Settings:
    values: dict[str, Any] = {}
    ini_name = config.inipath.name if config.inipath else "ini setting"
    try:
        for name in DECLARED:
            # An ini value is validated even if the command line overrides it.
            ini_value = pytest_version.raw_ini(config, f"mp_{name}")
            if ini_value not in (None, ""):
                values[name] = _parse(name, ini_value, f"{ini_name}: mp_{name} = {ini_value!r}")
            flag_value = config.getoption(f"mp_{name}", None)
            if flag_value is not None:
                values[name] = _parse(name, flag_value, f"{flag(name)}={flag_value}")
        for name, option in OPTIONS.items():
            if option.parser == "folder" and values.get(name):
                values[name] = _absolute_folder(config, name, values[name], ini_name)
        fixtures = {placement: values.pop(f"{placement}_fixtures", ()) for placement in PLACEMENTS}
        check_lists(fixtures, ini_name)
    except (TypeError, ValueError) as error:
        raise pytest.UsageError(str(error)) from None
    isolate = values.pop("isolate", False)
    torch_classes = values.pop("torch_classes", False)
    methods = values.pop("start_methods", (DEFAULTS.start_method,))
    available = [method for method in methods if method in AVAILABLE_START_METHODS]
    default_method = available[0] if available else DEFAULTS.start_method
    defaults = replace(Options(), start_method=default_method, **values)
    methods_are_a_filter = config.getoption("mp_start_methods") is not None
    return Settings(
        defaults, methods, methods_are_a_filter, fixtures, isolate, torch_classes, "timeout" in values
    )


def parse_methods(value: object, origin: str) -> tuple[str, ...]:
    """Return the distinct start methods that a string, or a list of strings, names.

    The names may be in upper or lower case, and may have commas and TOML's quotes around them. ``all`` stands
    for every method. ``origin`` says where the value was written, for error messages.
    """
    methods: list[str] = []
    parts = value if isinstance(value, list | tuple) else [value]
    for part in parts:
        words = split_words(part) if isinstance(part, str) else [part]
        for word in words:
            if isinstance(word, str) and word.lower() == "all":
                methods.extend(START_METHODS)
            else:
                methods.append(check_option("start_method", word, origin))
    if not methods:
        raise ValueError(f"{origin}: name a start method: {', '.join(START_METHODS)} or all.")
    return tuple(dict.fromkeys(methods))


def _parse(name: str, raw: object, origin: str) -> object:
    if name == "start_methods":
        return parse_methods(raw, origin)
    if name.endswith("_fixtures"):
        return parse_names(raw, origin)
    parser = "boolean" if name in SWITCHES else OPTIONS[name].parser
    return parse_setting(parser, raw, origin)


def _absolute_folder(config: pytest.Config, name: str, path: str, ini_name: str) -> str:
    """Return the absolute form of a setting's path. This is done early, because tests change directory.

    A flag's path is relative to the folder in which pytest was started. An ini key's path is relative to the
    folder of the ini file.
    """
    base = config.invocation_params.dir
    if config.getoption(f"mp_{name}", None) is None:
        # pytest leaves a trailing comment in an ini value. Other keys then fail to parse, but any text is a
        # valid path, so this key needs a check of its own.
        if not ini_name.endswith(".toml") and re.search(r"\s[#;]", path):
            raise ValueError(f"{ini_name}: mp_{name} = {path!r}: put the comment on a line of its own.")
        if config.inipath is not None:
            base = config.inipath.parent
    return str(base / os.path.expanduser(path))
