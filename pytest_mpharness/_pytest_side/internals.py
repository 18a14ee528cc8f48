"""All use of pytest's and pluggy's private API. It covers pytest 8.4 and later."""

from __future__ import annotations

import functools
import io
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType
from typing import Any

import _pytest.config
import pytest
from _pytest._code.code import ExceptionChainRepr, ExceptionRepr, ReprFileLocation, ReprTracebackNative
from _pytest.assertion import rewrite, truncate, util
from _pytest.capture import MultiCapture

Location = tuple[str, int]

_kept: list[object] = []  # replaced in a forked rank, and not to be finalised there


# Settings and parametrisation


def raw_ini(config: Any, name: str) -> object:
    """The value as written. pytest 9 would refuse a TOML value of any but one declared type."""
    if not hasattr(config, "_inicfg"):
        return config.getini(name)
    entry = config._inicfg.get(name)
    return getattr(entry, "value", entry)


def each_call(metafunc: Any) -> Iterator[tuple[Sequence[pytest.Mark], Mapping[str, object]]]:
    """The marks and parameters of each call. Meanwhile ``metafunc.parametrize`` expands that call alone."""
    expanded = []
    for call in list(metafunc._calls) or [None]:
        metafunc._calls = [] if call is None else [call]
        yield ((), {}) if call is None else (call.marks, call.params)
        expanded += metafunc._calls
    metafunc._calls = expanded


def own_arguments(item: Any) -> Sequence[str]:
    names: Sequence[str] = item._fixtureinfo.argnames
    return names


def skipped_here(reason: str) -> BaseException:
    """A skip that is reported at the test, and not at the line that raises it."""
    return pytest.skip.Exception(reason, _use_item_location=True)


# Fixtures and phases


def fixture_definitions(item: Any) -> Mapping[str, Sequence[pytest.FixtureDef[object]]]:
    """By name. The last of each overrides those before it."""
    definitions: Mapping[str, Sequence[pytest.FixtureDef[object]]] = item._fixtureinfo.name2fixturedefs
    return definitions


def fixture_value(item: Any, name: str) -> object:
    return item._request.getfixturevalue(name)


def supply_fixture(definition: Any, value: object) -> None:
    definition.func, definition.argnames, definition.cached_result = (lambda: value), (), None


def set_up_without_fixtures(item: Any) -> None:
    """The little that ``item.teardown`` needs ``item.setup`` to have done."""
    item.funcargs.update({name: None for name in item.fixturenames if name not in item.funcargs})
    item._instance = item.instance
    item._explicit_tearDown = None


def start_over(item: Any) -> None:
    """Tear down the item's function-scoped fixtures, and set it up anew."""
    state = item.session._setupstate
    state.teardown_exact(item.parent)
    item._initrequest()
    state.setup(item)


def unittest_errors(item: Any) -> list[pytest.ExceptionInfo[BaseException]]:
    """A TestCase records its failures and skips in this list, where other tests raise theirs."""
    return getattr(item, "_excinfo", None) or []


def wrap_test_method(item: Any, around: Callable[[], AbstractContextManager[object]]) -> None:
    """Of a TestCase, whose ``runtest`` also holds setUp and tearDown."""
    call = item.instance._callTestMethod

    def call_wrapped(method: object) -> None:
        __tracebackhide__ = True
        with around():
            call(method)

    item.instance._callTestMethod = call_wrapped


def base_temp(config: Any) -> Path | None:
    factory = getattr(config, "_tmp_path_factory", None)
    return factory and factory.getbasetemp()


def use_base_temp(config: Any, path: Path) -> None:
    """Unlike ``--basetemp``, this does not empty the folder."""
    config._tmp_path_factory._basetemp = path


# pytest in a rank


def start_session(args: list[str], plugins: list[object], prepare: Callable[[pytest.Config], None]) -> Any:
    """``pytest.main`` as far as the start of the session. ``prepare`` sees the configured plugins."""
    config = _pytest.config._prepareconfig(args, plugins)
    session = pytest.Session.from_config(config)
    config._do_configure()
    prepare(config)
    config.hook.pytest_sessionstart(session=session)
    return session


def unhook(config: pytest.Config, plugin: object | None = None, hook: str | None = None) -> None:
    """Stop calling a plugin's hooks, a hook's plugins, or one hook of one plugin. Plugins stay registered."""
    callers: Any = [getattr(config.hook, hook)] if hook else config.pluginmanager.get_hookcallers(plugin)
    for caller in callers or ():
        for owner in {id(impl.plugin): impl.plugin for impl in caller.get_hookimpls()}.values():
            if plugin is None or owner is plugin:
                caller._remove_plugin(owner)


def forget_controller(item: Any, keep: Iterable[str]) -> None:
    """In a forked rank: drop the controller's finalizers, captures, and fixtures other than ``keep``."""
    stack = item.session._setupstate.stack
    _kept.append(dict(stack))
    stack.clear()
    kept = set(keep)
    for name, definitions in item._fixtureinfo.name2fixturedefs.items():
        for definition in definitions:
            _kept.append((definition.cached_result, list(definition._finalizers)))
            definition._finalizers.clear()
            if name not in kept:
                definition.cached_result = None
    item._initrequest()
    item._report_sections.clear()
    if capture := item.config.pluginmanager.get_plugin("capturemanager"):
        _kept.append((capture._global_capturing, capture._capture_fixture))
        capture._method, capture._capture_fixture = "no", None
        capture._global_capturing = MultiCapture(None, None, None)


# Reports


def portable_failure(longrepr: object) -> object:
    """A report's ``longrepr``, in a form that pickles."""
    return longrepr if longrepr is None or isinstance(longrepr, ExceptionRepr | tuple) else str(longrepr)


def failure_message(longrepr: object) -> str | None:
    """What the short summary shows."""
    crash = getattr(longrepr, "reprcrash", None)
    if crash is not None:
        return str(crash.message)
    return next((line[1:].strip() for line in str(longrepr).splitlines() if line.startswith("E ")), None)


def compose_failure(
    preface: str, longrepr: object, message: str, location: Location, sections: Iterable[tuple[str, str]]
) -> object:
    """``longrepr`` under a preface, in the one form that xdist and every reporter understand."""
    if isinstance(longrepr, ExceptionChainRepr):
        *chain, (last, crash, _) = longrepr.chain
    elif isinstance(longrepr, ExceptionRepr):
        chain, last, crash = [], longrepr.reprtraceback, longrepr.reprcrash
    else:
        chain, last, crash = [], ReprTracebackNative([f"\n{longrepr}\n"]), None
    crash = ReprFileLocation(*((crash.path, crash.lineno) if crash else location), message)
    top = ReprTracebackNative([f"{preface}\n"])
    composed = ExceptionChainRepr([(top, None, None), *chain, (last, crash, None)])
    composed.sections += getattr(longrepr, "sections", ())
    for title, text in sections:
        composed.addsection(title, text)
    return composed


# Assertion rewriting, in a rank that has no pytest session


def rewritten_modules(config: Any) -> Mapping[str, Path]:
    names: Mapping[str, Path] = getattr(config.pluginmanager.rewrite_hook, "_rewritten_names", {})
    return names


def rewritten_code(path: Path) -> CodeType:
    cached = rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL)
    no_config: Any = None
    return rewrite._read_pyc(path, cached) or rewrite._rewrite_test(path, no_config)[1]


def explain_comparisons() -> None:
    """Give failed asserts the diffs that they have in a session."""
    util._reprcompare = util._reprcompare or _explain


def _explain(op: str, left: object, right: object) -> str | None:
    try:
        config = _bare_config()
        explanations = config.hook.pytest_assertrepr_compare(config=config, op=op, left=left, right=right)
        lines = next(filter(None, explanations))
        if hasattr(truncate, "truncate_if_required"):  # newer versions truncate in the hook
            lines = truncate.truncate_if_required(lines, type("Item", (), {"config": config}))
    except Exception:
        return None  # the assert still shows its values
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")


@functools.cache
def _bare_config() -> pytest.Config:
    config = _pytest.config.get_config()
    args = ["-s", "--noconftest", "--disable-plugin-autoload", "--assert=plain", "--color=no", "-c"]
    config.parse([*args, os.devnull], addopts=False)
    config.pluginmanager.register(pytest.TerminalReporter(config, io.StringIO()), "terminalreporter")
    return config
