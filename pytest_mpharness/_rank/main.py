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
from .._protocol.coverage import CoverageRecorder
from .._protocol.messages import Finalizing, JobResult, StartJob
from .._system import affinity, children, private_fds, process_tags
from .._system.children import ChildFiles
from .._system.signal_names import SIGKILL
from .._util.callbacks import noop
from .._util.unpatched import _thread, os
from . import debugger, interpreter
from .connection import ControllerConnection, Job


def run_spawned() -> NoReturn:
    child_files = ChildFiles.from_fds([system.processes.inherit(int(number)) for number in sys.argv[2:]])
    result = _live(child_files, None, None, is_forked=False)
    child_files.channel.leave_open()
    if result.exit_code >= 0:
        sys.exit(result.exit_code)  # a whole finalisation, in which native code can still crash
    _leave(result)


def run_forked(
    child_files: ChildFiles, job: Job | None = None, restore: Callable[[], object] | None = None
) -> NoReturn:
    """``job`` is given under fork. A template's rank reads it from the channel.

    ``restore`` puts back what the template's imports have changed in the rank's surroundings.
    """
    interpreter.forget_parent()
    _leave(_live(child_files, job, restore, is_forked=True))


def _live(
    child_files: ChildFiles, job: Job | None, restore: Callable[[], object] | None, *, is_forked: bool
) -> JobResult:
    from_fork_server = is_forked and job is None
    interpreter.redirect_output(child_files)
    if not from_fork_server:  # which has done it
        interpreter.renew_streams()
    connection = private_fds.private(lambda: ControllerConnection(child_files, is_forked=is_forked))
    parent_death_pipe = os.dup(
        child_files.parent_death_pipe.fileno()
    )  # open for good: no object closes it at finalisation
    child_files.parent_death_pipe.close()

    # The controller sends this once the lifeline is armed. If it dies sooner, the channel ends.
    received = connection.channel.receive(wait=True)
    assert received is not None
    start_message, fds = received
    assert isinstance(start_message, StartJob)
    process_tags.tag_self(start_message.tag)

    if not from_fork_server:  # a template's handlers are those of the imports that it did for this rank
        interpreter.reset_signals(*system.signals.TO_RESET, start_message.stop_signal)
    connection.listen(start_message)
    if start_message.watches_parent_death_pipe:
        _watch_parent_death_pipe(parent_death_pipe, start_message.tag)
    connection.when_loaded.append(debugger.install)

    def move_in() -> None:
        system.signals.unblock_all()
        affinity.pin(start_message.cpus)
        interpreter.apply_environment(start_message)
        if restore is not None:
            restore()
        interpreter.join_multiprocessing(
            start_message, parent_death_pipe, fds.pop() if start_message.with_tracker else None
        )

    _run_job(connection, job, fds, move_in, noop if is_forked else interpreter.start_collecting)
    while connection.start_message.is_persistent:
        _run_job(connection, None, connection.wait_for_next_job(), partial(_move_back_in, connection))
    connection.leave()
    assert connection.result is not None
    # The stop signal would not have waited for threads and children, so a stopped rank does not.
    if connection.result.kind != "interrupted":
        with connection.around_exit():
            interpreter.wind_down()
            if from_fork_server:
                interpreter.write_out_files()
            if not connection.result.success:
                connection.send(Finalizing())
    return connection.result


def _move_back_in(connection: ControllerConnection) -> None:
    connection.saved_state.restore(connection.start_message)
    importlib.invalidate_caches()


def _run_job(
    connection: ControllerConnection,
    job: Job | None,
    fds: list[int],
    prepare: Callable[[], object],
    when_read: Callable[[], object] = noop,
) -> None:
    start_message, recorder = connection.start_message, None
    try:
        prepare()
        recorder = CoverageRecorder(start_message.coverage) if start_message.coverage else None
        if job is None:
            assert start_message.job is not None
            interpreter.forget_cached_environment()
            pickling.set_received_fds(fds)
            with connection.interruptible():
                job = pickle.loads(start_message.job)
        when_read()
        job.run(connection)
    except BaseException as error:
        connection.failed(error)
    if recorder is not None:
        connection.send(recorder.finish())


def _leave(result: JobResult) -> NoReturn:
    children.flush_streams()
    if result.exit_code < 0:
        system.processes.die_of(-result.exit_code)
    os._exit(result.exit_code & 0xFF)


def _watch_parent_death_pipe(read_end: int, tag: int) -> None:
    _thread.start_new_thread(
        _read_parent_death_pipe, (read_end, tag)
    )  # the user's code would see a threading.Thread


def _read_parent_death_pipe(read_end: int, tag: int) -> None:
    with system.signals.blocked(system.signals.ALL):
        try:
            while request := os.read(read_end, 1):
                system.signals.deliver(request[0])
            if not system.HAS_SIGNALS:  # and so no warden
                from .._system import process_tree

                process_tree.kill_tagged({tag})
        finally:
            system.signalling.send_signal(system.getpid(), SIGKILL, to_group=True)
