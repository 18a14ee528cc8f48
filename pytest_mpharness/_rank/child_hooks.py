"""Makes ``multiprocessing`` report what happens to the processes that it starts.

``multiprocessing`` only prints a child's traceback, so a test passes whatever its children do. This module
wraps a few methods of ``BaseProcess``, from which all process classes derive, including those of pools, loky
and PyTorch's data loaders. The wrappers write ``child_events`` for the controller, which judges them.

A parent reports that a child has started, its exit code, and whether the test has read that code or sent a
signal. A child reports its exception and its coverage, and keeps a stack file. It also installs the same
wrappers, so that children are covered at any depth. A forked child inherits what it needs. Any other child
gets it along with its pickled process object.

Runs in ranks and their descendants, where it covers every process. In the controller it covers only the
processes of ``mp_context``.
"""

from __future__ import annotations

import contextlib
import faulthandler
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from types import FrameType, TracebackType
from typing import Any, NamedTuple

from .. import _host as host
from .. import _system as system
from .._protocol import child_events
from .._protocol.child_events import Event, ExitCodeRead, Exited, Measured, Raised, Signalled, Started
from .._protocol.coverage import CoverageConfig, CoverageRecorder
from .._protocol.messages import ExploreSetting
from .._protocol.remote_errors import RemoteError
from .._system import stack_files
from .._util import unpatched
from .._util.code_origins import is_harness_file, is_standard
from .._util.unpatched import os, time

__tracebackhide__ = True

# Only the processes of a search import this module.
EXPLORING_MODULE = "pytest_mpharness._rank.exploring"

# Before it signals a child, a parent waits this many seconds for the child to save its coverage.
_SAVE_TIMEOUT = 1.0
_SAVE_REPEAT_INTERVAL = 0.05


class ChildSettings(NamedTuple):
    """Where children report, and with which settings they measure coverage and take part in a search."""

    folder: str
    coverage: CoverageConfig | None
    explore: ExploreSetting = "off"


class _Child:
    """One child, as its parent sees it. The child itself gets a copy, whose ``pid`` it fills in."""

    def __init__(self, settings: ChildSettings, name: str) -> None:
        self.settings = settings
        self.name = name
        self.pid = 0
        self.polling_calls = 0  # the number of calls that are waiting for the child or polling it
        self.is_exit_code_read = False

    def report(self, event: Event) -> None:
        try:
            child_events.write(self.settings.folder, event)
        except OSError as error:
            if isinstance(event, Raised):
                print(f"pytest-mpharness cannot report this child's failure: {error}", file=sys.stderr)

    def saved_marker(self) -> str:
        """Return the path of the file whose existence says that the child has saved its coverage."""
        return os.path.join(self.settings.folder, f"{self.pid}.saved")


_settings: ChildSettings | None = None  # These apply to all children of this process.
_running: dict[int, _Child] = {}  # These are this process's children whose exit is not yet known, by pid.
# The attribute `settings` is set inside `reporting_to`. `child` is set while the thread starts a process.
_thread_state = threading.local()
_self: _ChildSide | None = None  # This is set in a process that is itself a child.


def report_all_children(settings: ChildSettings | None) -> None:
    """Report every child that this process starts from now on. Pass None to report none."""
    global _settings
    _settings = settings
    if settings is not None:
        _wrap_base_process()


def reports_all_children() -> bool:
    """Return whether this process is a rank, or a descendant of a rank or of an ``mp_context``."""
    return _settings is not None


@contextlib.contextmanager
def reporting_to(settings: ChildSettings) -> Iterator[None]:
    """Report the child that this thread starts in the block."""
    _wrap_base_process()
    _thread_state.settings = settings
    try:
        yield
    finally:
        _thread_state.settings = None


def poll(process: BaseProcess) -> None:
    """Report the child's exit if it has ended. This is safe in a signal handler."""
    popen = vars(process).get("_popen")
    child = _child_of(process)
    # A second call for the same process would take the exit status from the call that it has interrupted.
    if popen is not None and child is not None and not child.polling_calls:
        popen.poll()


def poll_all() -> None:
    """Report the exits of all children that have ended without being joined."""
    if _running:
        for process in list(sys.modules["multiprocessing.process"]._children):
            poll(process)


def announce_stop(process: BaseProcess) -> None:
    """Record that the harness is about to stop the child, so that the consequences are no failure."""
    child = _child_of(process)
    if child is not None and child.pid in _running:
        _before_signal(child, by_test=False)


def with_child_setup(reduced: tuple[Any, ...]) -> tuple[Any, ...]:
    """Extend the result of a process's ``__reduce_ex__``, so that a starting child installs the hooks.

    The hooks come first in the pickle. The class and the target are therefore imported with their asserts
    rewritten, and a failure to import them is reported.
    """
    from .._protocol.imports import Modules

    child = getattr(_thread_state, "child", None)
    if child is None:
        return reduced
    function, arguments, *state = reduced
    setup = _CallWhenUnpickled(_set_up_new_interpreter, child, Modules((), {}, host.rewriter))
    return _call_after_setup, (setup, function, arguments), *state


class _CallWhenUnpickled:
    def __init__(self, function: Callable[..., object], *arguments: object) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _call_after_setup(setup: None, function: Callable[..., object], arguments: tuple[object, ...]) -> object:
    return function(*arguments)


# The parent's side


def _child_of(process: BaseProcess) -> _Child | None:
    """Return the record of a started process. It is kept on the ``Popen`` object, which is never pickled."""
    child: _Child | None = getattr(vars(process).get("_popen"), "__dict__", {}).get("_mp_child")
    return child


@functools.cache
def _wrap_base_process() -> None:
    """Wrap the methods of ``BaseProcess``. Each wrapper does nothing for a child that is not reported."""
    base: Any = BaseProcess
    base.start = _reporting_start(base.start)
    base._bootstrap = _reporting_bootstrap(base._bootstrap)
    base.exitcode = property(_reporting_read(base.exitcode.fget), doc=base.exitcode.__doc__)
    base.__reduce_ex__ = _reduce_ex
    for name in ("terminate", "kill", "interrupt"):
        if hasattr(base, name):
            setattr(base, name, _reporting_signal(getattr(base, name)))


def _reduce_ex(process: BaseProcess, protocol: Any) -> Any:
    reduced = object.__reduce_ex__(process, protocol)
    return with_child_setup(reduced) if isinstance(reduced, tuple) else reduced


def _reporting_start(original: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    @functools.wraps(original)
    def start(process: BaseProcess) -> None:
        settings = _settings or getattr(_thread_state, "settings", None)
        if settings is None:
            original(process)
            return
        child = _Child(settings, _name_of(process))
        started_at = system.now()
        _thread_state.child = child
        try:
            original(process)
        finally:
            _thread_state.child = None

        popen: Any = vars(process).get("_popen")
        pid: Any = getattr(popen, "pid", None)
        if system.signalling.is_real_pid(pid) and hasattr(type(popen), "poll"):  # It may be a mock.
            child.pid = pid
            child.report(Started(pid, started_at, child.name, system.getpid()))
            _wrap_popen_class(popen.__class__)
            _listen_for_signals()
            _running[pid] = vars(popen)["_mp_child"] = child
            _report_exit_if_known(popen)  # Another thread may have polled the child already.

    return start


def _name_of(process: BaseProcess) -> str:
    """Return the process's name with that of the function that it runs, as in ``Process-1 (worker)``."""
    target = vars(process).get("_target")
    while isinstance(target, functools.partial):
        target = target.func
    if target is None:
        return f"{process.name} ({type(process).__name__}.run)"
    return f"{process.name} ({getattr(target, '__name__', type(target).__name__)})"


@functools.cache
def _wrap_popen_class(popen_class: Any) -> None:
    """Wrap the methods through which a ``Popen`` class of multiprocessing sees or causes a child's end."""
    original_terminate = popen_class.terminate

    @functools.wraps(original_terminate)
    def terminate(popen: Any) -> None:
        # multiprocessing's exit handler ends daemonic children without calling `Process.terminate`.
        child = vars(popen).get("_mp_child")
        is_at_exit = sys._getframe(1).f_globals.get("__name__") == "multiprocessing.util"
        if is_at_exit and child is not None and child.pid in _running:
            _before_signal(child, by_test=False)
        original_terminate(popen)

    def reporting_exit(original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def method(popen: Any, *args: object, **kwargs: object) -> object:
            child = vars(popen).get("_mp_child")
            if child is None:
                return original(popen, *args, **kwargs)
            child.polling_calls += 1
            try:
                return original(popen, *args, **kwargs)
            finally:
                child.polling_calls -= 1
                _report_exit_if_known(popen)

        return method

    popen_class.terminate = terminate
    popen_class.poll = reporting_exit(popen_class.poll)
    popen_class.wait = reporting_exit(popen_class.wait)


def _report_exit_if_known(popen: Any) -> None:
    child: _Child = popen._mp_child
    if popen.returncode is not None and _running.get(child.pid) is child:
        _running.pop(child.pid, None)
        child.report(Exited(child.pid, system.now(), popen.returncode))


def _reporting_read(original: Callable[[BaseProcess], int | None]) -> Callable[[BaseProcess], int | None]:
    def exitcode(process: BaseProcess) -> int | None:
        code = original(process)
        child = _child_of(process)
        # A read while the child runs gives None, which tells the test nothing about how it ends.
        if code is None or child is None or child.is_exit_code_read:
            return code
        if _is_test_code(sys._getframe(1)):
            child.is_exit_code_read = True
            child.report(ExitCodeRead(child.pid, system.now()))
        return code

    return exitcode


def _reporting_signal(original: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    @functools.wraps(original)
    def send(process: BaseProcess) -> None:
        child = _child_of(process)
        caller = sys._getframe(1)
        if child is not None:
            if caller.f_globals.get("__name__") == "concurrent.futures.process":
                # A ProcessPoolExecutor terminates all workers after one has died. It has then raised
                # BrokenProcessPool in the test, which is as good as giving it the exit code.
                child.report(ExitCodeRead(child.pid, system.now()))
            if child.pid in _running:
                _before_signal(child, by_test=_is_test_code(caller))
        original(process)

    return send


@functools.cache
def _listen_for_signals() -> None:
    """Notice the signals that this process sends with ``os.kill``, however that function was imported."""

    def on_audit_event(event: str, arguments: tuple[Any, ...]) -> None:
        if event not in ("os.kill", "os.killpg") or not _running:
            return
        target, number = arguments
        if number != 0 and _is_test_code(sys._getframe(1)):
            _before_kill(-target if event == "os.killpg" else target)

    sys.addaudithook(on_audit_event)


def _before_kill(target: int) -> None:
    """Report the signal that the test is about to send with ``os.kill(target, ...)``."""
    children = list(_running.values())
    if target <= 0:
        with contextlib.suppress(OSError):
            group = -target or system.processes.group_of(0)
            for child in children:
                if system.processes.group_of(child.pid) == group:
                    _before_signal(child, by_test=True)
    elif target in _running:
        _before_signal(_running[target], by_test=True)
    else:
        # The target may be a grandchild, which reports to the same folder as its parent.
        for child in {child.settings.folder: child for child in children}.values():
            child.report(Signalled(target, system.now(), by_test=True))


def _before_signal(child: _Child, *, by_test: bool) -> None:
    if child.settings.coverage is not None:
        _save_coverage_of(child)
    child.report(Signalled(child.pid, system.now(), by_test))


def _save_coverage_of(child: _Child) -> None:
    """Ask a child to save its coverage, and wait briefly until it has.

    A pool ends its workers with SIGTERM, which would lose their coverage. A handler for SIGTERM would change
    how the child dies, and could make the pool hang.
    """
    with contextlib.suppress(FileNotFoundError):
        os.unlink(child.saved_marker())
    give_up_at = system.now() + _SAVE_TIMEOUT
    ask_at = 0.0
    while system.now() < give_up_at and not os.path.exists(child.saved_marker()):
        if system.now() >= ask_at:
            if stack_files.find(child.pid) is None:  # The child has ended, or has not yet set itself up.
                return
            ask_at = system.now() + _SAVE_REPEAT_INTERVAL
            with contextlib.suppress(ProcessLookupError, PermissionError):
                request = system.signals.DESCENDANT_STACK_REQUEST
                system.signalling.send_signal(child.pid, request, has_our_tag=_running.__contains__)
        time.sleep(system.TICK)


def _is_test_code(frame: FrameType) -> bool:
    """Return whether the frame belongs to the test or to the code that it tests, not to multiprocessing."""
    filename = frame.f_code.co_filename
    is_multiprocessing = str(frame.f_globals.get("__name__")).startswith("multiprocessing.")
    return not is_harness_file(filename) and not (is_multiprocessing and is_standard(filename))


# The child's side


class _ChildSide:
    """Reports the exception and the coverage of this process, which is a child."""

    def __init__(self, child: _Child) -> None:
        self._child = child
        self._recorder: CoverageRecorder | None = None
        child.pid = system.getpid()
        report_all_children(child.settings)

        if child.settings.coverage is not None:
            self._recorder = CoverageRecorder(child.settings.coverage)
            if system.HAS_SIGNALS:
                # faulthandler calls this handler after it has dumped the stacks.
                stack_files.close()
                system.signals.set_handler(system.signals.DESCENDANT_STACK_REQUEST, self._save_coverage)
        file = stack_files.create(child.settings.folder, child.name)
        if file is not None:
            faulthandler.enable(file)

    def report_exception(self, error: BaseException) -> None:
        if not isinstance(error, SystemExit) and system.getpid() == self._child.pid:
            self._child.report(Raised(self._child.pid, system.now(), RemoteError.capture(error)))

    def report_exit(self, code: object) -> None:
        """Report the end of the child. Its parent may be blocked, and so may not see the exit for long."""
        if system.getpid() != self._child.pid:
            return  # The user's code has forked this process.
        recorder, self._recorder = self._recorder, None
        if recorder is not None:
            self._child.report(Measured(self._child.pid, system.now(), recorder.finish()))
        if isinstance(code, int) and code & 0xFF:
            self._child.report(Exited(self._child.pid, system.now(), code & 0xFF))

    def _save_coverage(self, number: int, frame: FrameType | None) -> None:
        if self._recorder is not None and system.getpid() == self._child.pid:
            self._child.report(Measured(self._child.pid, system.now(), self._recorder.data()))
            with contextlib.suppress(OSError):
                os.close(os.open(self._child.saved_marker(), os.O_CREAT | os.O_WRONLY))


def _set_up_new_interpreter(child: _Child, modules: Any) -> None:
    """Install the hooks in a child that ``spawn`` or ``forkserver`` has started."""
    global _self
    own_side = _self = _ChildSide(child)
    if child.settings.explore != "off":
        unpatched.import_part(EXPLORING_MODULE).prepare(child.settings.folder, child.settings.explore)
    modules.install()
    previous_hook = sys.excepthook

    def on_exception(kind: type[BaseException], error: BaseException, entry: TracebackType | None) -> None:
        """Report an exception from before the child runs, such as a target that cannot be imported."""
        own_side.report_exception(error)
        previous_hook(kind, error, entry)

    sys.excepthook = on_exception


def _reporting_bootstrap(original: Callable[..., object]) -> Callable[..., object]:
    @functools.wraps(original)
    def _bootstrap(process: BaseProcess, *args: object, **kwargs: object) -> object:
        global _self
        inherited = getattr(_thread_state, "child", None)
        if inherited is not None:  # This child was forked inside `start`.
            vars(_thread_state).clear()
            _self = _ChildSide(inherited)
        own_side = _self
        if own_side is None:
            return original(process, *args, **kwargs)

        vars(process)["run"] = functools.partial(run_child, process.run, own_side)
        code = original(process, *args, **kwargs)
        poll_all()
        own_side.report_exit(code)
        return code

    return _bootstrap


def run_child(run: Callable[[], object], own_side: _ChildSide) -> None:
    """Call the child's ``run`` method. ``_protocol/stacks.py`` looks for this function's name in stacks."""
    try:
        run()
    except BaseException as error:
        # multiprocessing prints the traceback, so remove this frame. The report also omits its `run`.
        entry = error.__traceback__.tb_next if error.__traceback__ else None
        starts_in_run = entry is not None and entry.tb_frame.f_code is BaseProcess.run.__code__
        own_side.report_exception(error.with_traceback(entry.tb_next if entry and starts_in_run else entry))
        error.with_traceback(entry)
        raise


def _after_fork() -> None:
    """Forget the parent's children, and give a process that the user's code has forked a stack file."""
    global _self
    _self = None
    _running.clear()
    if _settings is None or getattr(_thread_state, "child", None) is not None:
        return
    caller = sys._getframe().f_back
    if caller is not None and not is_harness_file(caller.f_code.co_filename):
        place = f"{os.path.basename(caller.f_code.co_filename)}:{caller.f_lineno}"
        stack_files.create(_settings.folder, f"forked in {caller.f_code.co_name} at {place}")


system.at_fork(after_in_child=_after_fork)
