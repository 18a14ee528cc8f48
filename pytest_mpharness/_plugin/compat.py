"""The use of pytest's and pluggy's private API, from pytest 8.4 on. Plain tests never import this."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import io
import logging
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, ModuleType
from typing import TYPE_CHECKING, Any, NamedTuple, NoReturn

import _pytest.compat
import _pytest.config
import _pytest.monkeypatch
import pytest
from _pytest._code.code import ExceptionChainRepr, ExceptionRepr, ReprFileLocation, ReprTracebackNative
from _pytest._io.saferepr import saferepr
from _pytest.assertion import rewrite, truncate, util
from _pytest.capture import MultiCapture
from _pytest.debugging import PdbInvoke, pytestPDB
from _pytest.fixtures import getfixturemarker
from _pytest.junitxml import bin_xml_escape
from _pytest.logging import catching_logs
from _pytest.runner import check_interactive_exception
from _pytest.threadexception import collect_thread_exception
from _pytest.tmpdir import tmppath_result_key
from _pytest.unraisableexception import collect_unraisable
from _pytest.warnings import catch_warnings_for_item

from .._util.text import encodable

if TYPE_CHECKING:
    from pdb import Pdb

Hooks = list[tuple[Any, Any]]  # each a caller, and one implementation that it calls
Location = tuple[str, int]
Definitions = Sequence[pytest.FixtureDef[object]]  # of one name. The last overrides those before it

_NO_ORIGINAL = getattr(_pytest.monkeypatch, "notset", _pytest.compat.NOTSET)  # pytest 9.2 has only NOTSET

_kept: list[object] = []  # replaced in a forked rank, and not to be finalised there


# Settings and parametrisation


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


def initial_fixtures(item: Any) -> Sequence[str]:
    """Those that are autouse, in ``usefixtures`` or in the signature."""
    names: Sequence[str] = item._fixtureinfo.initialnames
    return names


def all_fixture_names(item: Any) -> set[str]:
    """Of every file that has been collected."""
    manager = item.session._fixturemanager
    tables = [table for name, table in vars(manager).items() if name.startswith("_arg2")]
    return set(item.fixturenames).union(*tables)


def has_fixtures(plugin: object) -> bool:
    holder = plugin if isinstance(plugin, ModuleType | type) else type(plugin)
    return any(getfixturemarker(getattr(holder, name, None)) for name in dir(holder))


def conftests(node: Any) -> Sequence[ModuleType]:
    """Those that apply to a node in a file, the outermost first."""
    modules: Sequence[ModuleType] = node.config.pluginmanager._getconftestmodules(node.path)
    return modules


def definition_finder(item: Any) -> Callable[[str], Definitions]:
    """It finds pytest's own definitions, also in ``definitions_replaced``."""
    known = dict(item._fixtureinfo.name2fixturedefs)
    look_up = item.session._fixturemanager.getfixturedefs
    return functools.cache(lambda name: known.get(name) or look_up(name, item) or ())


@contextlib.contextmanager
def definitions_replaced(
    item: Any, originals_of: Callable[[str], Definitions], find: Callable[[str], Definitions]
) -> Iterator[None]:
    manager, known = item.session._fixturemanager, item._fixtureinfo.name2fixturedefs
    look_up, originals = manager.getfixturedefs, dict(known)
    known.update({name: find(name) for name in known})

    def look_up_replaced(name: str, node: object) -> Definitions | None:
        found: Definitions | None = look_up(name, node)
        if node is not item or not found:
            return found
        # Plugins such as pytest-bdd define fixtures while the test runs. Those are the rank's own.
        replaced = dict(zip(originals_of(name), find(name), strict=True))
        return tuple(replaced.get(definition, definition) for definition in found)

    manager.getfixturedefs = look_up_replaced
    item._initrequest()
    try:
        yield
    finally:
        del manager.getfixturedefs
        known.update(originals)  # which the other parameters of its function share
        item._initrequest()  # and its values are free to go


def fresh_definition(definition: Any, get: Callable[..., object] | None = None) -> pytest.FixtureDef[object]:
    """A copy that has not been set up. With ``get``, it needs no fixture, and gives ``get(request)``."""
    fresh = copy.copy(definition)
    fresh.cached_result, fresh._finalizers = None, []
    if get is not None:
        fresh.func, fresh.argnames = get, ("request",)
    return fresh  # type: ignore[no-any-return]


def cached_values(definition: Any) -> list[object]:
    """Its value, if it has been set up."""
    cached = definition.cached_result
    return [cached[0]] if cached is not None and cached[2] is None else []


def instance_of(definition: Any) -> object:
    """An object that is another one each time the fixture is set up."""
    return definition.cached_result


def finish(definition: Any, item: Any) -> None:
    """Tear it down, with the fixtures that need it."""
    if definition.cached_result is not None:
        definition.finish(item._request)


def tear_down_to(item: Any, node: pytest.Collector | None) -> None:
    """All that is set up, but for ``node`` and its parents."""
    __tracebackhide__ = True
    item.session._setupstate.teardown_exact(node)


def has_cached_parameter(definition: Any) -> bool:
    return definition.cached_result is not None and definition.cached_result[1] is not None


def fixture_getter(item: Any) -> Callable[[str, int], Any]:
    """A request of its own for the item. With a depth, it gets a fixture that others override."""
    request = type(item._request)(item, _ispytest=True)

    def get(name: str, depth: int) -> Any:
        if depth == 0:
            return request.getfixturevalue(name)
        below = copy.copy(request)
        below._arg2fixturedefs = {**request._arg2fixturedefs, name: definition_finder(item)(name)[:-depth]}
        below._fixture_defs = {other: x for other, x in request._fixture_defs.items() if other != name}
        return below.getfixturevalue(name)

    return get


def end_test(function: str, reason: str) -> NoReturn:
    """As ``pytest.skip``, ``xfail`` or ``fail`` in a fixture does."""
    if function == "skip":
        raise skipped_here(reason)
    raise getattr(pytest, function).Exception(reason, pytrace=False)


def set_up_without_fixtures(item: Any) -> None:
    """What other plugins need ``item.setup`` to have done. Missing values are None."""
    for name in item.fixturenames:
        if name not in item.funcargs and (definitions := item._fixtureinfo.name2fixturedefs.get(name)):
            blank = item._request._fixture_defs[name] = fresh_definition(definitions[-1])
            blank.cached_result = (None, None, None)
        item.funcargs.setdefault(name, None)


def prepare_for_teardown(item: Any) -> None:
    """That of a TestCase needs these, and ``item.setup`` may never get to set them."""
    item._instance = item.instance
    item._explicit_tearDown = None


def end_case(item: Any) -> bool:
    """Tear down the item's function fixtures. False if that fails: its own teardown then raises the error."""
    state = item.session._setupstate
    item.stash.setdefault(tmppath_result_key, {})  # which tmp_path's teardown reads, and a report sets
    call = pytest.CallInfo.from_call(
        lambda: state.teardown_exact(item.parent), "teardown", (KeyboardInterrupt, pytest.exit.Exception)
    )
    if call.excinfo is not None:
        state.stack[item] = [functools.partial(_raise, call.excinfo.value)], None
    return call.excinfo is None


def _raise(error: BaseException) -> NoReturn:
    __tracebackhide__ = True
    raise error


def begin_case(item: Any) -> None:
    __tracebackhide__ = True
    item._initrequest()
    prepare_for_teardown(item)
    item.session._setupstate.setup(item)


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


def base_temp(config: Any) -> Path:
    path: Path = config._tmp_path_factory.getbasetemp()
    return path


def use_base_temp(config: Any, path: Path) -> None:
    """Unlike ``--basetemp``, this does not empty the folder."""
    config._tmp_path_factory._basetemp = path


# MonkeyPatch


def count_patches(patch: Any) -> tuple[int, int]:
    return len(patch._setattr), len(patch._setitem)


def patches_since(
    patch: Any, counts: tuple[int, int], *, missing: object
) -> list[tuple[Any, Any, object, bool]]:
    """Return the owner, the key and the original value of each newer patch, and whether it is of an item."""
    newer = [(*entry, False) for entry in patch._setattr[counts[0] :]]
    newer += [(*entry, True) for entry in patch._setitem[counts[1] :]]
    return [
        (owner, key, missing if old is _NO_ORIGINAL else old, is_item) for owner, key, old, is_item in newer
    ]


# pytest in a rank


def parse_config(args: list[str], plugins: list[object]) -> pytest.Config:
    return _pytest.config._prepareconfig(args, plugins)


def configure(config: pytest.Config) -> pytest.Session:
    """``pytest.main`` from the parsed options up to ``pytest_sessionstart``."""
    session = pytest.Session.from_config(config)
    config._do_configure()
    return session


def allow_imported_plugins(patch: pytest.MonkeyPatch) -> None:
    """pytest would warn of a plugin that a template has imported, since it cannot rewrite its asserts."""
    patch.setattr(rewrite.AssertionRewritingHook, "_warn_already_imported", lambda *args: None)


def load_conftests(config: Any, folder: Path) -> None:
    config.pluginmanager._loadconftestmodules(
        folder,
        config.getoption("importmode"),
        rootpath=config.rootpath,
        consider_namespace_packages=config.getini("consider_namespace_packages"),
    )


def rewrite_initial_paths(session: Any) -> None:
    """pytest rewrites the asserts of a file that it is given, whatever its name, but looks only once."""
    hook = session.config.pluginmanager.rewrite_hook
    if hasattr(hook, "set_session"):
        hook.set_session(session)


def rename(item: Any, name: str, nodeid: str) -> None:
    item.name = name
    if hasattr(item, "_id"):
        item._id = type(item._id).parse(nodeid)
    else:
        item._nodeid = nodeid


def hooks_of(config: pytest.Config, plugin: object | None = None, hook: str | None = None) -> Hooks:
    """A plugin's hooks, a hook's plugins, or one hook of one plugin."""
    callers: Any = [getattr(config.hook, hook)] if hook else config.pluginmanager.get_hookcallers(plugin)
    return [
        (caller, impl)
        for caller in callers or ()
        for impl in caller.get_hookimpls()
        if plugin is None or impl.plugin is plugin
    ]


def unhook(hooks: Hooks) -> None:
    """Stop calling them. Their plugins stay registered."""
    for caller, impl in hooks:
        if impl in caller.get_hookimpls():
            caller._remove_plugin(impl.plugin)


def hook_up(hooks: Hooks) -> None:
    for caller, impl in hooks:
        caller._add_hookimpl(impl)


@contextlib.contextmanager
def report_hooks_replaced(config: pytest.Config, replace: Callable[..., object]) -> Iterator[None]:
    """In the block, other plugins' ``pytest_runtest_makereport`` hooks are what ``replace`` makes of them."""
    with contextlib.ExitStack() as stack:
        for _, impl in hooks_of(config, hook="pytest_runtest_makereport"):
            if not str(impl.function.__module__).startswith(("_pytest.", "pytest_mpharness.")):
                stack.callback(setattr, impl, "function", impl.function)
                impl.function = replace(impl.function, is_wrapper=impl.wrapper or impl.hookwrapper)
        yield


def forget_controller(item: Any) -> None:
    """In a forked rank: drop the controller's finalizers, and what it has captured."""
    stack = item.session._setupstate.stack
    _kept.append(dict(stack))
    stack.clear()
    if cleanups := getattr(item.cls, "_class_cleanups", None):  # a TestCase's
        _kept.append(list(cleanups))
        cleanups.clear()
    item._report_sections.clear()
    forget_captures(item.config)


def warning_filters_of(item: pytest.Item) -> AbstractContextManager[object]:
    if not item.config.pluginmanager.has_plugin("warnings"):
        return contextlib.nullcontext()
    return catch_warnings_for_item(item.config, item.ihook, "runtest", item)


def warn_of_unhandled_exceptions(config: pytest.Config) -> None:
    """Do for those of threads and finalizers what pytest does after each phase. A filter may raise."""
    __tracebackhide__ = True
    with contextlib.ExitStack() as stack:
        if config.pluginmanager.has_plugin("unraisableexception"):
            stack.callback(collect_unraisable, config)
        if config.pluginmanager.has_plugin("threadexception"):
            stack.callback(collect_thread_exception, config)


def wrap_finalizers(item: Any, wrap: Callable[[Callable[[], object]], Callable[[], object]]) -> None:
    """Of the nodes that are set up, and of the item's fixtures."""
    of_nodes = [finalizers for finalizers, _ in item.session._setupstate.stack.values()]
    of_fixtures = [each._finalizers for each in item._request._fixture_defs.values()] if item._request else []
    for finalizers in (*of_nodes, *of_fixtures):
        finalizers[:] = map(wrap, finalizers)


# Capture, logs and the debugger


class LogHandlers(NamedTuple):
    report: logging.Handler
    outlets: list[logging.Handler]  # the live log and the log file, where they are on
    root_level: int  # the most that the root logger may have while tests run


def log_handlers(config: pytest.Config) -> LogHandlers | None:
    plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        return None
    outlets = [plugin.log_cli_handler] if plugin._log_cli_enabled() else []
    if plugin.log_file_handler.baseFilename != os.devnull:
        outlets.append(plugin.log_file_handler)
    levels = [level for level in (plugin.log_cli_level, plugin.log_file_level) if level is not None]
    return LogHandlers(plugin.report_handler, outlets, min(levels, default=sys.maxsize))


def logging_to(handler: logging.Handler) -> AbstractContextManager[object]:
    """Every record that pytest's own handlers get."""
    return catching_logs(handler)


def detach_log_outlets(config: pytest.Config) -> None:
    """In a forked rank, where they would write to the controller's terminal and file."""
    handlers = log_handlers(config)
    if handlers is None or not handlers.outlets:
        return
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers = [handler for handler in logger.handlers if handler not in handlers.outlets]


def stop_recording(config: pytest.Config) -> None:
    """In a forked rank that makes no report: what pytest would keep for one goes to stderr."""
    detach_log_outlets(config)
    if handlers := log_handlers(config):
        vars(handlers.report)["stream"] = sys.stderr
    for module, name in ((threading, "excepthook"), (sys, "unraisablehook")):
        if getattr(getattr(module, name), "func", print).__module__.startswith("_pytest."):
            setattr(module, name, getattr(module, f"__{name}__"))


def forget_captures(config: pytest.Config) -> None:
    """In a forked rank, whose streams are no longer those that pytest captures."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if capture is not None:
        _kept.append((capture._global_capturing, capture._capture_fixture))
        capture._method, capture._capture_fixture = "no", None
        capture._global_capturing = MultiCapture(None, None, None)


@contextlib.contextmanager
def uncaptured(config: pytest.Config, *, stdin: bool = False) -> Iterator[None]:
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    with contextlib.ExitStack() as stack:
        if capture is not None:
            stack.enter_context(capture.global_and_fixture_disabled())
            streams = capture._global_capturing
            if stdin and streams is not None and streams.in_ and not streams._in_suspended:
                streams.in_.suspend()
                stack.callback(streams.in_.resume)
        yield


def pytest_debugger(**options: Any) -> Pdb:
    debugger: Pdb = pytestPDB._init_pdb("set_trace", **options)  # type: ignore[no-untyped-call]
    return debugger


def is_worth_debugging(call: pytest.CallInfo[Any], report: pytest.TestReport) -> bool:
    return check_interactive_exception(call, report)


def post_mortem(node: Any, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
    """What ``--pdb`` does."""
    PdbInvoke().pytest_exception_interact(node, call, report)


# Reports


def location(item: pytest.Item) -> Location:
    return str(item.path), (item.location[1] or 0) + 1


def escape_for_xml(value: object) -> str:
    """pytest does this for a property's value, but not for its name."""
    return bin_xml_escape(value)


def safe_repr(value: object) -> str:
    return saferepr(value)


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
    return make_encodable(composed)


def make_encodable(part: Any) -> Any:
    """Return a part of a report without the lone surrogates that xdist cannot send."""
    if isinstance(part, str):
        return encodable(part)
    if type(part) in (list, tuple):
        return type(part)(map(make_encodable, part))
    if dataclasses.is_dataclass(part):
        vars(part).update({name: make_encodable(value) for name, value in vars(part).items()})
    return part


# Assertion rewriting, in a rank that has no pytest session


def rewritten_code(path: Path) -> CodeType:
    cached = rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL)
    no_config: Any = None
    return rewrite._read_pyc(path, cached) or rewrite._rewrite_test(path, no_config)[1]


def explain_comparisons() -> None:
    """Give failed asserts the diffs that they have in a session."""
    util._reprcompare = util._reprcompare or _explain


def explain_inequality(left: object, right: object) -> list[str]:
    explain_comparisons()
    assert util._reprcompare is not None
    text = util._reprcompare("==", left, right)
    return util.format_explanation(text.replace("%%", "%")).splitlines() if text else []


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
