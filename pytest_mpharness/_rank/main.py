"""The life of a rank, from its first instruction to its exit.

A rank's watch on its lifeline, where the kernel does not keep it.
"""

from __future__ import annotations

import importlib
import pickle
import sys
from collections.abc import Callable
from functools import partial
from typing import NoReturn

from .. import _system as system
from .._protocol import pickling
from .._protocol.coverage import Measurement
from .._protocol.messages import Begin, Finalizing, Report
from .._system import affinity, children, private_fds, process_tags
from .._system.children import Ends
from .._system.signal_names import SIGKILL
from .._util.unpatched import _thread, os
from . import debugger, interpreter
from .connection import Job, Link


def run_spawned() -> NoReturn:
    ends = Ends.from_fds([system.processes.inherit(int(number)) for number in sys.argv[2:]])
    report = _live(ends, None, None, is_forked=False)
    ends.channel.leave_open()
    if report.exit_code >= 0:
        sys.exit(report.exit_code)  # a whole finalisation, in which native code can still crash
    _leave(report)


def run_forked(ends: Ends, job: Job | None = None, restore: Callable[[], object] | None = None) -> NoReturn:
    """``job`` is given under fork. A template's rank reads it from the channel.

    ``restore`` puts back what the template's imports have changed in the rank's surroundings.
    """
    interpreter.forget_parent()
    _leave(_live(ends, job, restore, is_forked=True))


def _live(ends: Ends, job: Job | None, restore: Callable[[], object] | None, *, is_forked: bool) -> Report:
    from_template = is_forked and job is None
    interpreter.redirect_output(ends)
    if not from_template:  # which has done it
        interpreter.renew_streams()
    link = private_fds.private(lambda: Link(ends, is_forked=is_forked))
    lifeline = os.dup(ends.lifeline.fileno())  # open for good: no object closes it at finalisation
    ends.lifeline.close()

    # The controller sends this once the lifeline is armed. If it dies sooner, the channel ends.
    received = link.channel.receive(wait=True)
    assert received is not None
    begin, fds = received
    assert isinstance(begin, Begin)
    process_tags.wear(begin.mark)

    if not from_template:  # a template's handlers are those of the imports that it did for this rank
        interpreter.reset_signals(*system.signals.TO_RESET, begin.stop_signal)
    link.listen(begin)
    if begin.watches_lifeline:
        _watch_parent_death_pipe(lifeline, begin.mark)
    link.when_loaded.append(debugger.install)

    def move_in() -> None:
        system.signals.unblock_all()
        affinity.pin(begin.cpus)
        interpreter.take_surroundings(begin)
        if restore is not None:
            restore()
        interpreter.join_multiprocessing(begin, lifeline, fds.pop() if begin.with_tracker else None)

    _take_turn(link, job, fds, move_in, int if is_forked else interpreter.start_collecting)
    while link.begin.lasts:
        _take_turn(link, None, link.rest(), partial(_move_back_in, link))
    link.leave()
    assert link.report is not None
    # The stop signal would not have waited for threads and children, so a stopped rank does not.
    if link.report.kind != "interrupted":
        with link.around_exit():
            interpreter.wind_down()
            if from_template:
                interpreter.write_out_files()
            if not link.report.success:
                link.send(Finalizing())
    return link.report


def _move_back_in(link: Link) -> None:
    link.baseline.restore(link.begin)
    importlib.invalidate_caches()


def _take_turn(
    link: Link,
    job: Job | None,
    fds: list[int],
    prepare: Callable[[], object],
    when_read: Callable[[], object] = int,
) -> None:
    begin, measurement = link.begin, None
    try:
        prepare()
        measurement = Measurement(begin.coverage) if begin.coverage else None
        if job is None:
            assert begin.job is not None
            interpreter.forget_cached_surroundings()
            pickling.received_fds[:] = fds
            with link.interruptible():
                job = pickle.loads(begin.job)
        when_read()
        job.run(link)
    except BaseException as error:
        link.failed(error)
    if measurement is not None:
        link.send(measurement.finish())


def _leave(report: Report) -> NoReturn:
    children.flush_streams()
    if report.exit_code < 0:
        system.processes.die_of(-report.exit_code)
    os._exit(report.exit_code & 0xFF)


def _watch_parent_death_pipe(read_end: int, mark: int) -> None:
    _thread.start_new_thread(
        _read_parent_death_pipe, (read_end, mark)
    )  # the user's code would see a threading.Thread


def _read_parent_death_pipe(read_end: int, mark: int) -> None:
    with system.signals.blocked(system.signals.ALL):
        try:
            while request := os.read(read_end, 1):
                system.signals.deliver(request[0])
            if not system.HAS_SIGNALS:  # and so no warden
                from .._system import process_tree

                process_tree.kill_wearers({mark})
        finally:
            system.signalling.send_signal(system.getpid(), SIGKILL, to_group=True)
