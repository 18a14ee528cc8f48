"""Wraps the private API of pytest and pluggy that the harness uses, for pytest 8.4 and later.

No other module may import ``_pytest``, so a new pytest release should need changes only here. Tests that do
not use the harness never import this module. ``pytest_version.checked`` turns an AttributeError, ImportError
or TypeError that is raised here into a message about the pytest version.

The functions run in the controller, in ranks and in fork servers. Many parameters have the type ``Any``,
because pytest's public types do not declare the private attributes.
"""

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
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from types import CodeType, MethodType, ModuleType, SimpleNamespace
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

# Each pair holds one of pluggy's hook callers, and one implementation that it calls.
Hooks = list[tuple[Any, Any]]
# A location is a file's path and a line number, counted from 1.
Location = tuple[str, int]
# These are the definitions of one fixture name. Each overrides those before it.
Definitions = Sequence[pytest.FixtureDef[object]]

# MonkeyPatch records this as the original value of something that did not exist. pytest 9.2 has only NOTSET.
_NO_ORIGINAL = getattr(_pytest.monkeypatch, "notset", _pytest.compat.NOTSET)

# A forked rank puts here the controller's objects that it has replaced. The references keep those objects
# from being garbage-collected, which would run their cleanup code in the rank.
_kept_alive: list[object] = []
# This key of `item.stash` holds the definitions that `fixture_getter` has set up. The item's own request does
# not know them.
_REQUESTED_BY_GETTER: pytest.StashKey[set[object]] = pytest.StashKey()


# Settings and parametrisation


def each_call(metafunc: Any) -> Iterator[tuple[Sequence[pytest.Mark], Mapping[str, object]]]:
    """Yield the marks and the parameters of each parameter set that the test has so far.

    In the body of the caller's loop, ``metafunc.parametrize`` expands only the current set. A test with no
    parameters counts as one empty set. The caller must run the loop to its end.
    """
    expanded = []
    calls = list(metafunc._calls)
    if not calls:
        metafunc._calls = []
        yield (), {}
        expanded += metafunc._calls
    for call in calls:
        metafunc._calls = [call]
        yield call.marks, call.params
        expanded += metafunc._calls
    metafunc._calls = expanded


def argument_names(item: Any) -> Sequence[str]:
    """Return the names of the fixtures in the test function's signature."""
    names: Sequence[str] = item._fixtureinfo.argnames
    return names


def skip_at_test_location(reason: str) -> BaseException:
    """Return a skip exception that pytest reports at the test's location, and not where it is raised."""
    return pytest.skip.Exception(reason, _use_item_location=True)


# Fixtures and phases


def initial_fixtures(item: Any) -> Sequence[str]:
    """Return the names of the fixtures that are autouse, in ``usefixtures`` or in the test's signature."""
    names: Sequence[str] = item._fixtureinfo.initialnames
    return names


def fixture_requests(item: Any) -> object:
    """Return a value that is equal for two tests if they request the same definitions in the same way."""
    info = item._fixtureinfo
    return tuple(item.fixturenames), info.argnames, info.initialnames, dict(info.name2fixturedefs)


def all_fixture_names(item: Any) -> set[str]:
    """Return the names of all fixtures that pytest has found, in every file that it has collected."""
    manager = item.session._fixturemanager
    tables = [table for name, table in vars(manager).items() if name.startswith("_arg2")]
    return set(item.fixturenames).union(*tables)


def uses_fixture(item: Any, definition: Any) -> bool:
    """Return whether the test has requested this fixture so far, even if only through another one."""
    if definition in item.stash.get(_REQUESTED_BY_GETTER, ()):
        return True
    request = getattr(item, "_request", None)
    return bool(request) and definition in item._request._fixture_defs.values()


def has_fixtures(plugin: object) -> bool:
    """Return whether a plugin defines any fixture. The plugin may be a module, a class or an instance."""
    holder = plugin if isinstance(plugin, ModuleType | type) else type(plugin)
    return any(getfixturemarker(getattr(holder, name, None)) for name in dir(holder))


def conftests(node: Any) -> Sequence[ModuleType]:
    """Return the conftest modules that apply to a node in a file, the outermost first."""
    modules: Sequence[ModuleType] = node.config.pluginmanager._getconftestmodules(node.path)
    return modules


def definition_finder(item: Any) -> Callable[[str], Definitions]:
    """Return a function that finds the definitions of a fixture name that apply to the item.

    The function still finds pytest's original definitions if ``definitions_replaced`` is entered later.
    """
    known = dict(item._fixtureinfo.name2fixturedefs)
    look_up = item.session._fixturemanager.getfixturedefs

    @functools.cache
    def find(name: str) -> Definitions:
        definitions: Definitions | None = known.get(name)
        if not definitions:
            definitions = look_up(name, item)
        return definitions or ()

    return find


@contextlib.contextmanager
def definitions_replaced(
    item: Any, originals_of: Callable[[str], Definitions], find: Callable[[str], Definitions]
) -> Iterator[None]:
    """Make the item use other fixture definitions inside the block.

    Args:
        item: The test.
        originals_of: Returns pytest's original definitions of a name.
        find: Returns the replacements for those definitions, in the same order.
    """
    manager = item.session._fixturemanager
    known = item._fixtureinfo.name2fixturedefs
    look_up = manager.getfixturedefs
    originals = dict(known)
    known.update({name: find(name) for name in known})

    def look_up_replaced(name: str, node: object) -> Definitions | None:
        found: Definitions | None = look_up(name, node)
        if node is not item or not found:
            return found
        # Plugins such as pytest-bdd define fixtures while the test runs. Those belong to the rank and have no
        # replacement, so they are returned unchanged.
        replaced = dict(zip(originals_of(name), find(name), strict=True))
        return tuple(replaced.get(definition, definition) for definition in found)

    manager.getfixturedefs = look_up_replaced
    item._initrequest()
    try:
        yield
    finally:
        del manager.getfixturedefs
        known.update(originals)  # All items of a parametrised function share this dict.
        item._initrequest()  # This drops the item's references to the fixture values.


def fresh_definition(definition: Any, get: Callable[..., object] | None = None) -> pytest.FixtureDef[object]:
    """Return a copy of a fixture definition that has not been set up.

    With ``get``, the copy depends on no other fixture, and its value is ``get(request)``.
    """
    fresh = copy.copy(definition)
    fresh.cached_result = None
    fresh._finalizers = []
    if get is not None:
        fresh.func = get
        fresh.argnames = ("request",)
    return fresh  # type: ignore[no-any-return]


def cached_values(definition: Any) -> list[object]:
    """Return a list that holds the fixture's value, or an empty list if it has no value."""
    cached = definition.cached_result  # This is None, or a tuple of the value, the parameter and the error.
    if cached is None or cached[2] is not None:
        return []
    return [cached[0]]


def is_pytests_own(definition: Any) -> bool:
    """Return whether pytest itself defines the fixture."""
    return str(definition.func.__module__).startswith("_pytest.")


def setup_token(definition: Any) -> object:
    """Return an object whose identity changes each time the fixture is set up."""
    return definition.cached_result


def tear_down_fixture(definition: Any, item: Any) -> None:
    """Tear down a fixture and the fixtures that depend on it. Do nothing if it is not set up."""
    if definition.cached_result is not None:
        definition.finish(item._request)


def tear_down_to(item: Any, node: pytest.Collector | None) -> None:
    """Tear down everything that is set up, except for ``node`` and its parents."""
    __tracebackhide__ = True
    item.session._setupstate.teardown_exact(node)


def has_cached_parameter(definition: Any) -> bool:
    """Return whether the fixture is currently set up with a parameter."""
    return definition.cached_result is not None and definition.cached_result[1] is not None


def fixture_getter(item: Any) -> Callable[[str, int], Any]:
    """Return a function ``get(name, depth)`` that sets up one of the item's fixtures and returns its value.

    The function uses a request object of its own. Depth 0 is the definition that the test sees, depth 1 is
    the one that it overrides, and so on.
    """
    request = type(item._request)(item, _ispytest=True)
    requested = item.stash[_REQUESTED_BY_GETTER] = set()

    def get_through(a_request: Any, name: str) -> Any:
        try:
            return a_request.getfixturevalue(name)
        finally:
            requested.update(a_request._fixture_defs.values())

    def get(name: str, depth: int) -> Any:
        if depth == 0:
            return get_through(request, name)
        # Use a copy of the request that knows neither the overriding definitions nor their value.
        restricted = copy.copy(request)
        overridden = definition_finder(item)(name)[:-depth]
        restricted._arg2fixturedefs = {**request._arg2fixturedefs, name: overridden}
        restricted._fixture_defs = dict(request._fixture_defs)
        restricted._fixture_defs.pop(name, None)
        return get_through(restricted, name)

    return get


def raise_outcome(function: str, reason: str) -> NoReturn:
    """End the test as if a fixture had called ``pytest.<function>``: ``skip``, ``xfail`` or ``fail``."""
    if function == "skip":
        raise skip_at_test_location(reason)
    raise getattr(pytest, function).Exception(reason, pytrace=False)


def set_up_without_fixtures(item: Any) -> None:
    """Make the item look as if ``item.setup`` had run, which other plugins rely on.

    No fixture is run. Each fixture that has no value yet gets the value None.
    """
    for name in item.fixturenames:
        if name in item.funcargs:
            continue
        definitions = item._fixtureinfo.name2fixturedefs.get(name)
        if definitions:
            placeholder: Any = fresh_definition(definitions[-1])
            placeholder.cached_result = (None, None, None)
            item._request._fixture_defs[name] = placeholder
        item.funcargs[name] = None


def prepare_for_teardown(item: Any) -> None:
    """Set the attributes that a TestCase item's teardown needs, since ``item.setup`` may never set them."""
    item._instance = item.instance
    item._explicit_tearDown = None


def end_case(item: Any) -> bool:
    """Tear down the item's function-scoped fixtures between two cases, and return whether that succeeded.

    If it failed, the error is raised later, in the item's own teardown phase.
    """
    call = pytest.CallInfo.from_call(
        lambda: tear_down_function_fixtures(item), "teardown", (KeyboardInterrupt, pytest.exit.Exception)
    )
    if call.excinfo is None:
        return True
    finalizers = [functools.partial(_raise, call.excinfo.value)]
    item.session._setupstate.stack[item] = (finalizers, None)
    return False


def tear_down_function_fixtures(item: Any) -> None:
    """Tear down the item's function fixtures during its call phase. ``begin_case`` sets them up again."""
    __tracebackhide__ = True
    # The teardown of tmp_path reads this key. pytest sets it only when it makes a report.
    item.stash.setdefault(tmppath_result_key, {})
    item.session._setupstate.teardown_exact(item.parent)


def drop_finished_finalizers(item: Any) -> None:
    """Make wide fixtures forget the function fixtures that have depended on them and have been torn down.

    pytest keeps a finalizer for each such set-up until the wide fixture ends, and with it the request.
    """

    def is_finished(finalizer: Any) -> bool:
        definition = getattr(getattr(finalizer, "func", None), "__self__", None)
        return isinstance(definition, pytest.FixtureDef) and definition.cached_result is None

    for name in item.fixturenames:
        for definition in item._fixtureinfo.name2fixturedefs.get(name, ()):
            definition._finalizers[:] = [each for each in definition._finalizers if not is_finished(each)]


def _raise(error: BaseException) -> NoReturn:
    __tracebackhide__ = True
    raise error


def begin_case(item: Any) -> None:
    """Set up the item again for its next case, after ``end_case``."""
    __tracebackhide__ = True
    item._initrequest()
    if isinstance(item.obj, MethodType) and item.obj.__self__ is item.instance:
        # Each case gets a new instance of the test's class, as a test of its own would.
        del item._instance
        item.obj = MethodType(item.obj.__func__, item.instance)
    prepare_for_teardown(item)
    item.session._setupstate.setup(item)


def unittest_errors(item: Any) -> list[pytest.ExceptionInfo[BaseException]]:
    """Return the list in which a TestCase item records its failures and skips. Other tests raise theirs.

    A list that is not empty is pytest's own, so removing an entry keeps it out of the report.
    """
    return getattr(item, "_excinfo", None) or []


def take_unittest_error(item: Any) -> BaseException | None:
    """Remove the failures and skips that a TestCase item has recorded, and return the first."""
    recorded = unittest_errors(item)
    first = recorded[0].value if recorded else None
    recorded.clear()
    return first


def wrap_test_method(item: Any, around: Callable[[], AbstractContextManager[object]]) -> None:
    """Run a TestCase's test method inside the context manager ``around()``.

    Wrapping ``item.runtest`` would not do, because that also calls ``setUp`` and ``tearDown``.
    """
    call = item.instance._callTestMethod

    def call_wrapped(method: object) -> None:
        __tracebackhide__ = True
        with around():
            call(method)

    item.instance._callTestMethod = call_wrapped


def base_temp(config: Any) -> Path:
    """Return the base folder of ``tmp_path_factory``."""
    path: Path = config._tmp_path_factory.getbasetemp()
    return path


def existing_base_temp(config: Any) -> str | None:
    """Return the base folder of ``tmp_path_factory``, or None if no test has needed it."""
    path = getattr(getattr(config, "_tmp_path_factory", None), "_basetemp", None)
    return None if path is None else str(path)


def use_base_temp(config: Any, path: Path) -> None:
    """Set the base folder of ``tmp_path_factory``. Unlike ``--basetemp``, this does not empty the folder."""
    config._tmp_path_factory._basetemp = path


# MonkeyPatch


def count_patches(patch: Any) -> tuple[int, int]:
    """Return how many attributes and how many items a MonkeyPatch has patched so far."""
    return len(patch._setattr), len(patch._setitem)


def patches_since(
    patch: Any, counts: tuple[int, int], *, missing: object
) -> list[tuple[Any, Any, object, bool]]:
    """Return the patches that a MonkeyPatch has made since ``count_patches`` returned ``counts``.

    Each tuple holds the patched object, the name or key, the original value, and whether an item was patched
    rather than an attribute. The original value is ``missing`` if there was none.
    """
    attribute_count, item_count = counts
    newer = [(*entry, False) for entry in patch._setattr[attribute_count:]]
    newer += [(*entry, True) for entry in patch._setitem[item_count:]]
    patches = []
    for owner, key, original, is_item in newer:
        patches.append((owner, key, missing if original is _NO_ORIGINAL else original, is_item))
    return patches


# pytest in a rank


def parse_config(args: list[str], plugins: list[object]) -> pytest.Config:
    """Load the plugins and parse the arguments, as ``pytest.main`` does first."""
    return _pytest.config._prepareconfig(args, plugins)


def configure(config: pytest.Config) -> pytest.Session:
    """Do what ``pytest.main`` does after parsing, up to but not including ``pytest_sessionstart``."""
    session = pytest.Session.from_config(config)
    config._do_configure()
    return session


def allow_imported_plugins(patch: pytest.MonkeyPatch) -> None:
    """Turn off pytest's warning that it cannot rewrite the asserts of a plugin that is already imported.

    A fork server may have imported a plugin before its pytest session starts.
    """
    patch.setattr(rewrite.AssertionRewritingHook, "_warn_already_imported", lambda *args: None)


def load_conftests(config: Any, folder: Path) -> None:
    """Import the conftest files that apply to ``folder``."""
    config.pluginmanager._loadconftestmodules(
        folder,
        config.getoption("importmode"),
        rootpath=config.rootpath,
        consider_namespace_packages=config.getini("consider_namespace_packages"),
    )


def rewrite_initial_paths(session: Any) -> None:
    """Make pytest's import hook read the session's initial paths again.

    pytest rewrites the asserts of any file that it is asked to collect, whatever the file's name. But the
    hook reads those paths only once.
    """
    hook = session.config.pluginmanager.rewrite_hook
    if hasattr(hook, "set_session"):
        hook.set_session(session)


def rename(item: Any, name: str, nodeid: str) -> None:
    """Change the item's name and node id. Where the id is stored depends on the version of pytest."""
    item.name = name
    if hasattr(item, "_id"):
        item._id = type(item._id).parse(nodeid)
    else:
        item._nodeid = nodeid


def hooks_of(config: pytest.Config, plugin: object | None = None, hook: str | None = None) -> Hooks:
    """Return the hook implementations of a plugin, those of a named hook, or those that match both."""
    callers: Any = [getattr(config.hook, hook)] if hook else config.pluginmanager.get_hookcallers(plugin)
    hooks: Hooks = []
    for caller in callers or ():
        for impl in caller.get_hookimpls():
            if plugin is None or impl.plugin is plugin:
                hooks.append((caller, impl))
    return hooks


def unhook(hooks: Hooks) -> None:
    """Stop pluggy from calling these hook implementations. Their plugins stay registered."""
    for caller, impl in hooks:
        if impl in caller.get_hookimpls():
            caller._remove_plugin(impl.plugin)


def rehook(hooks: Hooks) -> None:
    """Make pluggy call these hook implementations again, after ``unhook``."""
    # pluggy puts each new `trylast` implementation before the others, so add those in reverse to keep their
    # order.
    last = [(caller, impl) for caller, impl in hooks if impl.trylast]
    for caller, impl in [*reversed(last), *(hook for hook in hooks if hook not in last)]:
        caller._add_hookimpl(impl)


@contextlib.contextmanager
def report_hooks_replaced(config: pytest.Config, replace: Callable[..., object]) -> Iterator[None]:
    """Replace the ``pytest_runtest_makereport`` hooks of other plugins inside the block.

    Each hook function is replaced by ``replace(function, is_wrapper=...)``. The hooks of pytest itself and of
    the harness are left alone.
    """
    with contextlib.ExitStack() as stack:
        for _, impl in hooks_of(config, hook="pytest_runtest_makereport"):
            if not str(impl.function.__module__).startswith(("_pytest.", "pytest_mpharness.")):
                stack.callback(setattr, impl, "function", impl.function)
                impl.function = replace(impl.function, is_wrapper=impl.wrapper or impl.hookwrapper)
        yield


def forget_controller(item: Any) -> None:
    """Drop the finalizers and the captured output that a forked rank has inherited from the controller."""
    stack = item.session._setupstate.stack
    _kept_alive.append(dict(stack))
    stack.clear()
    cleanups = getattr(item.cls, "_class_cleanups", None)  # `TestCase.addClassCleanup` fills this list.
    if cleanups:
        _kept_alive.append(list(cleanups))
        cleanups.clear()
    item._report_sections.clear()
    forget_captures(item.config)


def warning_filters_of(item: pytest.Item) -> AbstractContextManager[object]:
    """Return a context manager that applies the item's warning filters, as pytest does while it runs."""
    if not item.config.pluginmanager.has_plugin("warnings"):
        return contextlib.nullcontext()
    return catch_warnings_for_item(item.config, item.ihook, "runtest", item)


def warn_of_unhandled_exceptions(config: pytest.Config) -> None:
    """Warn about unhandled exceptions in threads and finalizers, as pytest does after each phase.

    This raises an exception if a filter turns such a warning into an error.
    """
    __tracebackhide__ = True
    with contextlib.ExitStack() as stack:
        if config.pluginmanager.has_plugin("unraisableexception"):
            stack.callback(collect_unraisable, config)
        if config.pluginmanager.has_plugin("threadexception"):
            stack.callback(collect_thread_exception, config)


def wrap_finalizers(item: Any, run: Callable[[Callable[[], object]], object]) -> None:
    """Make pytest call ``run(finalizer)`` for each finalizer of the set-up nodes and the item's fixtures.

    A wide fixture's finalizers outlast the test, and are left alone if an earlier test has wrapped them.
    """

    def wrapped(finalizer: Callable[[], object]) -> Callable[[], object]:
        return finalizer if getattr(finalizer, "func", None) == run else functools.partial(run, finalizer)

    finalizer_lists = [finalizers for finalizers, _ in item.session._setupstate.stack.values()]
    if item._request:
        finalizer_lists += [definition._finalizers for definition in item._request._fixture_defs.values()]
    for finalizers in finalizer_lists:
        finalizers[:] = map(wrapped, finalizers)


# Capture, logs and the debugger


class LogHandlers(NamedTuple):
    """The handlers of pytest's logging plugin."""

    report: logging.Handler  # This handler collects the "Captured log" section of a report.
    # These are the handlers of the live log and the log file, if they are turned on.
    live_handlers: list[logging.Handler]
    root_level: int  # The highest level that the root logger may have while tests run.


def log_handlers(config: pytest.Config) -> LogHandlers | None:
    """Return the handlers of pytest's logging plugin, or None if that plugin is disabled."""
    plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    if plugin is None:
        return None
    live_handlers = [plugin.log_cli_handler] if plugin._log_cli_enabled() else []
    if plugin.log_file_handler.baseFilename != os.devnull:
        live_handlers.append(plugin.log_file_handler)
    levels = [level for level in (plugin.log_cli_level, plugin.log_file_level) if level is not None]
    return LogHandlers(plugin.report_handler, live_handlers, min(levels, default=sys.maxsize))


def logging_to(handler: logging.Handler) -> AbstractContextManager[object]:
    """Return a context manager in which ``handler`` gets every record that pytest's own handlers get."""
    return catching_logs(handler)


def detach_live_log_handlers(config: pytest.Config) -> None:
    """Remove the handlers of the live log and the log file from all loggers.

    A forked rank calls this, because those handlers would write to the controller's terminal and file.
    """
    handlers = log_handlers(config)
    if handlers is None or not handlers.live_handlers:
        return
    for logger in (logging.root, *logging.root.manager.loggerDict.values()):
        if isinstance(logger, logging.Logger):
            logger.handlers = [
                handler for handler in logger.handlers if handler not in handlers.live_handlers
            ]


def stop_recording(config: pytest.Config) -> None:
    """Send log records and unhandled exceptions to stderr, instead of letting pytest keep them for a report.

    This is for a forked rank that runs a launched function, and so never makes a report.
    """
    detach_live_log_handlers(config)
    handlers = log_handlers(config)
    if handlers is not None:
        vars(handlers.report)["stream"] = sys.stderr
    for module, name in ((threading, "excepthook"), (sys, "unraisablehook")):
        hook = getattr(module, name)
        # pytest installs its hooks as functools.partial objects. Python keeps the defaults in `__<name>__`.
        if hasattr(hook, "func") and hook.func.__module__.startswith("_pytest."):
            setattr(module, name, getattr(module, f"__{name}__"))


def forget_captures(config: pytest.Config) -> None:
    """Turn off pytest's capturing in a forked rank, whose streams are not the ones that pytest captures."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if capture is not None:
        _kept_alive.append((capture._global_capturing, capture._capture_fixture))
        capture._method = "no"
        capture._capture_fixture = None
        capture._global_capturing = MultiCapture(None, None, None)


@contextlib.contextmanager
def uncaptured(config: pytest.Config, *, stdin: bool = False) -> Iterator[None]:
    """Suspend pytest's capturing of output inside the block. With ``stdin``, also restore standard input."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    with contextlib.ExitStack() as stack:
        if capture is not None:
            stack.enter_context(capture.global_and_fixture_disabled())
            streams = capture._global_capturing
            if stdin and streams is not None and streams.in_ and not streams._in_suspended:
                streams.in_.suspend()
                stack.callback(streams.in_.resume)
        yield


def take_report_sections(item: Any) -> list[tuple[str, str, str]]:
    """Remove and return the item's captured output and logs, and its other sections since the set-up."""
    config = item.config
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if capture is not None and capture.is_globally_capturing():
        out, err = capture.read_global_capture()
        item.add_report_section("call", "stdout", out)
        item.add_report_section("call", "stderr", err)
    logging_plugin: Any = config.pluginmanager.get_plugin("logging-plugin")
    if logging_plugin is not None:
        item.add_report_section("call", "log", logging_plugin.report_handler.stream.getvalue().strip())
        logging_plugin.report_handler.clear()
        logging_plugin.caplog_handler.clear()
    taken = [section for section in item._report_sections if section[0] != "setup"]
    item._report_sections[:] = [section for section in item._report_sections if section[0] == "setup"]
    return taken


def drop_repeated_warnings() -> None:
    """Keep one of each distinct warning in the list in which pytest records those of the running test."""
    recorded = getattr(vars(warnings)["_showwarnmsg_impl"], "__self__", None)
    if isinstance(recorded, list):
        distinct = {(each.category, str(each.message), each.filename, each.lineno): each for each in recorded}
        recorded[:] = distinct.values()


def write_to_terminal(config: pytest.Config, text: str) -> None:
    """Write to the terminal, without letting pytest count the text as part of its current line."""
    with uncaptured(config):
        file = config.get_terminal_writer()._file
        file.write(text)
        file.flush()


def pytest_debugger(**options: Any) -> Pdb:
    """Return the debugger that ``pytest.set_trace`` would use."""
    debugger: Pdb = pytestPDB._init_pdb("set_trace", **options)  # type: ignore[no-untyped-call]
    return debugger


def is_interactive_exception(call: pytest.CallInfo[Any], report: pytest.TestReport) -> bool:
    """Return whether pytest would call ``pytest_exception_interact`` for this phase."""
    return check_interactive_exception(call, report)


def post_mortem(node: Any, call: pytest.CallInfo[Any], report: pytest.TestReport) -> None:
    """Open the post-mortem debugger on a failure, as ``--pdb`` does."""
    PdbInvoke().pytest_exception_interact(node, call, report)


# Reports


def location(item: pytest.Item) -> Location:
    return str(item.path), (item.location[1] or 0) + 1


def escape_for_xml(value: object) -> str:
    """Escape the characters that are illegal in JUnit XML.

    pytest does this for the value of a property, but not for its name.
    """
    return bin_xml_escape(value)


def safe_repr(value: object) -> str:
    """Return a ``repr`` of limited length, even if the value's ``__repr__`` raises."""
    return saferepr(value)


def portable_failure(longrepr: object) -> object:
    """Return a report's ``longrepr`` in a form that can be pickled."""
    if longrepr is None or isinstance(longrepr, ExceptionRepr | tuple):
        return longrepr
    return str(longrepr)


def failure_message(longrepr: object) -> str | None:
    """Return the message that pytest's short summary shows for a failure, or None if there is none."""
    crash = getattr(longrepr, "reprcrash", None)
    if crash is not None:
        return str(crash.message)
    for line in str(longrepr).splitlines():
        if line.startswith("E "):
            return line.removeprefix("E").strip()
    return None


def compose_failure(
    preface: str, longrepr: object, message: str, location: Location, sections: Iterable[tuple[str, str]]
) -> object:
    """Return a new ``longrepr`` that shows a preface, then the given failure, and then extra sections.

    The result is an ExceptionChainRepr, the one form that xdist and every reporter understand.

    Args:
        preface: The text to show first.
        longrepr: The failure, as a report's ``longrepr`` or as text.
        message: The message for pytest's short summary.
        location: The location to report if ``longrepr`` has none of its own.
        sections: The title and the text of each extra section.
    """
    if isinstance(longrepr, ExceptionChainRepr):
        causes = longrepr.chain[:-1]
        last_traceback, crash, _ = longrepr.chain[-1]
    elif isinstance(longrepr, ExceptionRepr):
        causes = []
        last_traceback = longrepr.reprtraceback
        crash = longrepr.reprcrash
    else:
        causes = []
        last_traceback = ReprTracebackNative([f"\n{longrepr}\n"])
        crash = None
    path, line = (crash.path, crash.lineno) if crash else location
    crash = ReprFileLocation(path, line, message)
    top = ReprTracebackNative([f"{preface}\n"])
    composed = ExceptionChainRepr([(top, None, None), *causes, (last_traceback, crash, None)])
    composed.sections += getattr(longrepr, "sections", ())
    for title, text in sections:
        composed.addsection(title, text)
    return make_encodable(composed)


def add_section_to_failure(report: pytest.TestReport, title: str, text: str) -> None:
    """Add a section after the traceback. Unlike ``report.sections``, it is shown whatever is captured."""
    if isinstance(report.longrepr, ExceptionRepr):
        report.longrepr.addsection(title, text)
    else:
        report.longrepr = f"{report.longrepr}\n\n{title}:\n{text}"


def make_encodable(part: Any) -> Any:
    """Return a part of a report without the lone surrogates that xdist cannot send.

    Lists and tuples are copied. Dataclasses are changed in place.
    """
    if isinstance(part, str):
        return encodable(part)
    if type(part) in (list, tuple):
        return type(part)(map(make_encodable, part))
    if dataclasses.is_dataclass(part):
        vars(part).update({name: make_encodable(value) for name, value in vars(part).items()})
    return part


# Assertion rewriting, in a rank that has no pytest session


def rewritten_code(path: Path) -> CodeType:
    """Return a module's code with its asserts rewritten. Use pytest's cached bytecode if it is up to date."""
    cached = rewrite.get_cache_dir(path) / (path.stem + rewrite.PYC_TAIL)
    code = rewrite._read_pyc(path, cached)
    if code is None:
        no_config: Any = None
        _, code = rewrite._rewrite_test(path, no_config)
    return code


def explain_comparisons() -> None:
    """Make failed asserts show the same diffs as they do in a pytest session."""
    if util._reprcompare is None:
        util._reprcompare = _explain


def explain_inequality(left: object, right: object) -> list[str]:
    """Return the lines that a failed ``assert left == right`` would show."""
    explain_comparisons()
    assert util._reprcompare is not None
    text = util._reprcompare("==", left, right)
    return util.format_explanation(text.replace("%%", "%")).splitlines() if text else []


def _explain(op: str, left: object, right: object) -> str | None:
    """Explain a failed comparison in pytest's internal format, or return None if that is not possible.

    In that format, a newline followed by ``~`` separates the lines, and ``%`` is doubled.
    """
    try:
        config = _bare_config()
        explanations = config.hook.pytest_assertrepr_compare(config=config, op=op, left=left, right=right)
        lines = next(filter(None, explanations), None)
        if lines is None:
            return None
        # Newer versions of pytest lack this function, because they truncate in the hook.
        if hasattr(truncate, "truncate_if_required"):
            fake_item: Any = SimpleNamespace(config=config)
            lines = truncate.truncate_if_required(lines, fake_item)
    except Exception:
        return None  # The assert still shows its values, only without a diff.
    return "\n~".join(line.replace("\n", "\\n") for line in lines).replace("%", "%%")


@functools.cache
def _bare_config() -> pytest.Config:
    """Return a minimal configuration, with no ini file, conftest files or third-party plugins.

    pytest's code for explaining comparisons needs a configuration and a terminal reporter.
    """
    config = _pytest.config.get_config()
    args = ["-s", "--noconftest", "--disable-plugin-autoload", "--assert=plain", "--color=no", "-c"]
    config.parse([*args, os.devnull], addopts=False)
    config.pluginmanager.register(pytest.TerminalReporter(config, io.StringIO()), "terminalreporter")
    return config
