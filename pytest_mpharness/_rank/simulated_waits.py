"""Makes Python's sleeps and timed waits last in simulated time, and makes ``multiprocessing`` locks points.

A real timeout would expire at a different step in each run. So a thread that must wait never blocks in the
real call. It tries the call without blocking, and tells the scheduler that it waits. After each step, the
scheduler lets it try again, until the call succeeds or the simulated time is up. While no scheduler is in
control, the real call is made.

Runs in the ranks of a search, and in their ``multiprocessing`` children.
"""

from __future__ import annotations

import _multiprocessing  # type: ignore[import-not-found]
import _thread
import functools
import multiprocessing.util
import os
import select
import sys
import time
from collections.abc import Callable
from types import BuiltinFunctionType, MethodType
from typing import Any, TypeVar

from .._protocol.scheduling import TIME_IS_UP, Question
from .._util import unpatched
from .builtin_patches import redirect, replace_method
from .simulated_clock import now_for_harness

__tracebackhide__ = True

T = TypeVar("T")

_MAX_SECONDS = 1e9  # The real call is made for a longer timeout, which it may reject.
# A thread that checks for something without waiting, and finds nothing this many times in succession, then
# waits for a moment. Otherwise it would never come to rest, and the thread that it waits for would stay held.
_MAX_EMPTY_CHECKS = 100
_SPIN_WAIT_SECONDS = 0.001

_empty_checks = unpatched._thread._local()  # Its attribute `count` is for the current thread.


def install() -> None:
    redirect(time.sleep, _sleep)
    redirect(select.select, _select)
    redirect(os.waitpid, _waitpid)
    # gevent and eventlet remove or replace these two, and then wait in ways that stay in real time.
    if isinstance(getattr(select, "poll", None), BuiltinFunctionType):
        _simulate_poll(type(vars(select)["poll"]()), units_per_second=1000)
    if hasattr(select, "epoll"):
        _simulate_poll(vars(select)["epoll"], units_per_second=1)
    _simulate_thread_lock(_thread.LockType)
    _simulate_thread_lock(_thread.RLock)  # type: ignore[attr-defined, unused-ignore]
    if sys.version_info >= (3, 13):
        _simulate_join(_thread._ThreadHandle)
    _simulate_semaphores(_multiprocessing.SemLock)


def _is_timeout(seconds: Any) -> bool:
    """Return whether the value is a valid timeout that is neither zero nor infinite."""
    return isinstance(seconds, int | float) and 0 < seconds < _MAX_SECONDS


def _wait(
    call: Callable[[Any], T],
    seconds: float | None,
    question: Question,
    has_succeeded: Callable[[T], bool] = bool,
) -> T:
    """Do what ``call(seconds)`` does, in simulated time. ``call(0)`` must not block."""
    result = call(0)
    if has_succeeded(result):
        return result
    if seconds is not None:
        duration = round(seconds * 1e9)
        question = question._replace(deadline=now_for_harness() + duration, duration=duration)
    while True:
        answer = question.ask()
        if answer is None:
            return call(None if seconds is None else max(0, question.deadline - now_for_harness()) / 1e9)
        result = call(0)
        if has_succeeded(result) or answer == TIME_IS_UP:
            return result


def _check(call: Callable[[], T], has_succeeded: Callable[[T], bool] = bool) -> T:
    """Make a call that does not block. If the thread is spinning on it, also wait for a moment."""
    result = call()
    _empty_checks.count = 0 if has_succeeded(result) else getattr(_empty_checks, "count", 0) + 1
    if _empty_checks.count < _MAX_EMPTY_CHECKS:
        return result
    _empty_checks.count = 0
    return _wait(lambda seconds: call(), _SPIN_WAIT_SECONDS, Question("wait", "spin"), has_succeeded)


def _waitpid(pid: int, options: int) -> tuple[int, int]:
    posix: Any = unpatched.os
    call: Callable[[], tuple[int, int]] = functools.partial(posix.waitpid, pid, options)
    # With WNOHANG the result is (0, 0) until a child has changed its state, so `any` tests for success.
    return _check(call, any) if options & posix.WNOHANG else call()


def _sleep(seconds: float) -> None:
    real_sleep = unpatched.time.sleep

    def sleep_unless_zero(remaining: float) -> None:
        if remaining:
            real_sleep(remaining)

    if not isinstance(seconds, int | float) and hasattr(seconds, "__float__"):
        seconds = float(seconds)
    if seconds == 0 or _is_timeout(seconds):
        _wait(sleep_unless_zero, seconds, Question("sleep"))
    else:
        real_sleep(seconds)


def _select(readers: Any, writers: Any, others: Any, timeout: float | None = None) -> object:
    real_select = unpatched.select.select
    if timeout == 0:
        files = list(readers), list(writers), list(others)
        return _check(lambda: real_select(*files, 0), any)
    if not _is_timeout(timeout):
        return real_select(readers, writers, others, timeout)
    files = list(readers), list(writers), list(others)
    return _wait(lambda seconds: real_select(*files, seconds), timeout, Question("wait", "select"), any)


def _simulate_poll(poll_class: Any, units_per_second: int) -> None:
    real_poll = poll_class.poll

    def poll(self: object, timeout: Any = None, *args: object, **kwargs: object) -> object:
        if timeout == 0:
            return _check(lambda: real_poll(self, 0, *args, **kwargs))
        if not _is_timeout(timeout):
            return real_poll(self, timeout, *args, **kwargs)
        return _wait(
            lambda seconds: real_poll(self, seconds * units_per_second, *args, **kwargs),
            timeout / units_per_second,
            Question("wait", "poll"),
        )

    replace_method(poll_class, "poll", poll)


def _simulate_thread_lock(lock_class: Any) -> None:
    """Simulate the timeouts of a lock, on which those of ``Event``, ``Condition`` and ``Queue`` are built."""
    real_acquire = lock_class.acquire

    def acquire(self: object, blocking: bool = True, timeout: float = -1) -> object:
        if timeout == -1 or not blocking or not _is_timeout(timeout):
            return real_acquire(self, blocking, timeout)
        return _wait(lambda seconds: real_acquire(self, True, seconds), timeout, Question("wait", "wait"))

    replace_method(lock_class, "acquire", acquire)


def _simulate_join(handle_class: Any) -> None:
    """Simulate the timeout of ``Thread.join``, which has not used a lock since Python 3.13."""
    real_join = handle_class.join

    def join(self: Any, timeout: float | None = None) -> None:
        if _is_timeout(timeout):
            question = Question("wait", "join")
            _wait(lambda seconds: real_join(self, seconds), timeout, question, lambda _: self.is_done())
        else:
            real_join(self, timeout)

    replace_method(handle_class, "join", join)


def _simulate_semaphores(semaphore_class: Any) -> None:
    """Add a point to each call of the class behind all of multiprocessing's locks, queues and events.

    The kernel cannot hold those calls, because taking a free semaphore needs no system call.
    """
    real_acquire = semaphore_class.acquire
    real_release = semaphore_class.release

    def name_of(semaphore: Any) -> str:
        # A semaphore of the `fork` start method has no name, but has the same address in every process.
        kind = "lock" if semaphore.maxvalue == 1 else "semaphore"
        return f"{kind}:{semaphore.name or semaphore.handle}".replace("/", "")

    def acquire(self: object, block: bool = True, timeout: float | None = None) -> object:
        Question("point", "acquire" if block else "try to acquire", name_of(self)).ask()
        if not block or not (timeout is None or _is_timeout(timeout)):
            return real_acquire(self, block, timeout)

        def call(seconds: float | None) -> object:
            return real_acquire(self, seconds != 0, seconds)

        return _wait(call, timeout, Question("wait", "acquire", name_of(self)))

    def release(self: object, *exception: object) -> None:
        Question("point", "release", name_of(self)).ask()
        real_release(self)

    methods = {"acquire": acquire, "__enter__": acquire, "release": release, "__exit__": release}
    for name, method in methods.items():
        replace_method(semaphore_class, name, method)
    # A lock that this process has inherited has already bound the original methods, and may have shared them.
    for lock in list(vars(multiprocessing.util)["_afterfork_registry"].values()):
        semaphore = getattr(lock, "_semlock", None)
        if type(semaphore) is semaphore_class:
            redirect(vars(lock).get("acquire"), MethodType(acquire, semaphore))
            redirect(vars(lock).get("release"), MethodType(release, semaphore))
