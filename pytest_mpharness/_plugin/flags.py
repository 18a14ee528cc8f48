"""Declares the plugin's command-line flags and ini keys.

Every pytest session imports this module. The values are parsed in ``settings``, which is imported only if a
value is set or a test uses the harness.
"""

from __future__ import annotations

import pytest

from .._model.option_table import DEFAULTS, OPTIONS, Option
from . import pytest_version


def _help(option: Option) -> str:
    default = str(option.default)
    if option.default is None or isinstance(option.default, bool):
        default = default.lower()
    return f"{option.ini_help} (default: {default})"


# Each of these settings has a flag that takes no value. The value here is the help text.
SWITCHES = {
    "isolate": "run each unmarked test in a fresh process of its own",
    "torch_classes": "run the multi-process test classes of PyTorch in the harness's ranks",
}
# Each key is the name of a setting without the prefix "mp_". Each value holds the flag's metavar and the help
# text. The metavar is None for a switch, and for a setting that has an ini key but no flag.
DECLARED: dict[str, tuple[str | None, str]] = {
    "start_methods": (
        "LIST",
        f"start methods for tests: fork, spawn, forkserver or all (default: {DEFAULTS.start_method})",
    ),
    **{name: (option.flag_value, _help(option)) for name, option in OPTIONS.items() if option.ini_help},
    **{name: (None, f"{text} (default: false)") for name, text in SWITCHES.items()},
    "shared_fixtures": (None, "fixtures that run once, in the controller, for all ranks of a rank test"),
    "per_rank_fixtures": (None, "fixtures that run in each rank of a rank test, whatever their scope"),
}


def declare(parser: pytest.Parser) -> None:
    group = parser.getgroup("mpharness", "tests in many processes")
    for name, (metavar, text) in DECLARED.items():
        parser.addini(f"mp_{name}", text, default=None)
        if metavar:
            group.addoption(flag(name), dest=f"mp_{name}", metavar=metavar, help=text)
    for name, text in SWITCHES.items():
        group.addoption(flag(name), dest=f"mp_{name}", action="store_const", const=True, help=text)
    text = "write an HTML page with a timeline of each failed group"
    group.addoption("--mp-timeline", dest="mp_timeline", metavar="PATH", help=text)
    text = "a number that makes searches try other random orders (default: 0)"
    group.addoption("--mp-explore-seed", dest="mp_explore_seed", metavar="N", type=int, default=0, help=text)
    text = "make only the run of a search that this token from its report describes"
    group.addoption("--mp-replay", dest="mp_replay", metavar="TOKEN", help=text)
    text = "list the N slowest groups, or all for 0, with the time of their start, run and stop"
    group.addoption("--mp-durations", dest="mp_durations", metavar="N", type=int, help=text)


def flag(name: str) -> str:
    """Return the command-line flag of a setting, such as ``--mp-start-methods`` for ``start_methods``."""
    return f"--mp-{name.replace('_', '-')}"


def any_is_set(config: pytest.Config) -> bool:
    """Return whether any setting in ``DECLARED`` is given on the command line or in the ini file."""
    keys = [f"mp_{name}" for name in DECLARED]
    return any(
        pytest_version.raw_ini(config, key) is not None or config.getoption(key, None) is not None
        for key in keys
    )
