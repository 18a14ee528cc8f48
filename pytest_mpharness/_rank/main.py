"""The entry points of a rank, and the steps that it runs from its start to its exit.

A spawned rank starts in ``run_spawned``, and a rank that the controller or a fork server has forked starts in
``run_forked``. Both then run the same steps:

1. Redirect the output, and wait for the controller's ``StartJob`` message.
2. Set up signals, the environment and ``multiprocessing`` as that message says.
3. Run the job, and send its result. A persistent rank then waits for its next job.
4. Join threads, run exit handlers, and exit with the code that the result announced.

A rank must die if its controller dies. Usually the kernel kills it when the parent-death pipe closes. Where
the kernel cannot do that, a thread that this module starts watches the pipe.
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
from .._protocol.messages import Finalizing, FinalizingMpi, JobResult, StartJob
from .._system import affinity, children, private_fds, process_tags, stack_files
from .._system.children import ChildFiles
from .._system.signal_names import SIGKILL
from .._util import unpatched
from .._util.callbacks import noop
from .._util.unpatched import _thread, os
from . import child_hooks, debugger, interpreter, mpi
from .connection import ControllerConnection, Job


def run_spawned() -> NoReturn:
    """Run a rank in a new interpreter. The command line lists the files that the rank has inherited."""
    fds = [system.processes.inherit(int(number)) for number in sys.argv[2 : 2 + len(ChildFiles._fields)]]
    child_files = ChildFiles.from_fds(fds)
    result = _run_rank(child_files, None, None, is_forked=False)
    child_files.channel.leave_open()
    if result.exit_code >= 0:
        # Let the interpreter finalise in full, so that a crash in native code at that point is noticed.
        sys.exit(result.exit_code)
    _exit_process(result)


def run_forked(
    child_files: ChildFiles, job: Job | None = None, restore: Callable[[], object] | None = None
) -> NoReturn:
    """Run a rank in a process that has just been forked.

    Args:
        job: The job to run, under the ``fork`` start method. A rank that a fork server has forked gets None,
            and reads its job from the channel.
        restore: Applies the changes that the fork server's imports made to the state of the process. It is
            called after the rank has taken on the controller's environment, which overwrites those changes.
    """
    interpreter.forget_parent()
    result = _run_rank(child_files, job, restore, is_forked=True)
    _exit_process(result)


def _run_rank(
    child_files: ChildFiles, job: Job | None, restore: Callable[[], object] | None, *, is_forked: bool
) -> JobResult:
    """Do everything that a rank does before it exits, and return the result of its last job."""
    from_fork_server = is_forked and job is None
    interpreter.redirect_output(child_files)
    if not from_fork_server:  # The fork server has already replaced the streams.
        interpreter.replace_standard_streams()
    connection = private_fds.private(lambda: ControllerConnection(child_files, is_forked=is_forked))
    # The pipe must stay open until the process is gone. Keep it as a bare descriptor, because a file object
    # would close it when the interpreter finalises.
    parent_death_pipe = os.dup(child_files.parent_death_pipe.fileno())
    child_files.parent_death_pipe.close()

    # The controller sends StartJob only after it has armed the parent-death pipe. If the controller dies
    # before that, the channel closes, which ends this wait.
    received = connection.channel.receive(wait=True)
    assert received is not None
    start_message, fds = received
    assert isinstance(start_message, StartJob)
    process_tags.tag_self(start_message.tag)

    # Keep the signal handlers of a fork server. They come from the imports that it ran for this rank.
    if not from_fork_server:
        interpreter.reset_signals(*system.signals.TO_RESET, start_message.stop_signal)
    connection.listen(start_message)
    if start_message.watches_parent_death_pipe:
        _watch_parent_death_pipe(parent_death_pipe, start_message.tag)
    connection.when_loaded.append(debugger.install)
    if start_message.is_nested:
        name = f"nested rank {start_message.rank}" if start_message.is_rank else stack_files.FORK_SERVER_NAME
        stack_files.create(start_message.children_folder, name)

    def prepare_first_job() -> None:
        system.signals.unblock_all()
        affinity.pin(start_message.cpus)
        interpreter.apply_environment(start_message)
        if restore is not None:
            restore()
        if is_forked and not from_fork_server and start_message.threads is not None:
            interpreter.limit_inherited_threads(start_message.threads)
        tracker_fd = fds.pop() if start_message.with_tracker else None
        interpreter.join_multiprocessing(start_message, parent_death_pipe, tracker_fd)
        if start_message.explore != "off":
            exploring = unpatched.import_part(child_hooks.EXPLORING_MODULE)
            exploring.prepare(start_message.children_folder, start_message.explore)
            connection.when_loaded.append(partial(exploring.hand_over, connection))

    before_run = noop if is_forked else interpreter.enable_garbage_collection
    _run_job(connection, job, fds, prepare_first_job, before_run)
    while connection.start_message.is_persistent:
        next_fds = connection.wait_for_next_job()
        _run_job(connection, None, next_fds, partial(_prepare_next_job, connection))
    connection.leave()
    assert connection.result is not None
    # A rank that was stopped does not wait for its threads and children. It imitates the effect of the stop
    # signal, which would not have waited for them either.
    if connection.result.kind != "interrupted":
        with connection.around_exit():
            interpreter.wind_down()
            if from_fork_server:
                interpreter.flush_open_files()
            if not connection.result.success:
                connection.send(Finalizing())
        if connection.start_message.remote is not None and mpi.is_active():
            children.flush_streams()
            connection.send(FinalizingMpi())
    return connection.result


def _prepare_next_job(connection: ControllerConnection) -> None:
    """Undo the last job's changes, and let the next job import modules that have been written since."""
    connection.saved_state.restore(connection.start_message)
    importlib.invalidate_caches()


def _run_job(
    connection: ControllerConnection,
    job: Job | None,
    fds: list[int],
    prepare: Callable[[], object],
    before_run: Callable[[], object] = noop,
) -> None:
    """Run one job, and report any exception to the controller.

    Args:
        job: The job, or None to unpickle it from the current ``StartJob`` message.
        fds: The descriptors that came with that message, to which the pickled values refer.
        prepare: Called first, to set up the process for the job.
        before_run: Called after the job has been unpickled, and before any of the user's code runs.
    """
    start_message = connection.start_message
    recorder = None
    try:
        prepare()
        if start_message.coverage:
            recorder = CoverageRecorder(start_message.coverage)
        child_hooks.report_all_children(_child_settings(start_message))
        if job is None:
            assert start_message.job is not None
            interpreter.forget_cached_environment()
            pickling.set_received_fds(fds)
            with connection.interruptible():
                job = pickle.loads(start_message.job)
        before_run()
        job.run(connection)
    except BaseException as error:
        connection.failed(error)
    child_hooks.poll_all()
    if recorder is not None:
        connection.send(recorder.finish())


def _child_settings(start_message: StartJob) -> child_hooks.ChildSettings | None:
    if not start_message.is_rank:
        return None
    return child_hooks.ChildSettings(
        start_message.children_folder, start_message.coverage, start_message.explore
    )


def _exit_process(result: JobResult) -> NoReturn:
    """Exit without finalising the interpreter. A negative exit code names a signal to die from."""
    children.flush_streams()
    if result.exit_code < 0:
        system.processes.die_of(-result.exit_code)
    os._exit(result.exit_code & 0xFF)


def _watch_parent_death_pipe(read_end: int, tag: int) -> None:
    # Use the low-level API, because the user's code would see a `threading.Thread` in its list of threads.
    _thread.start_new_thread(_read_parent_death_pipe, (read_end, tag))


def _read_parent_death_pipe(read_end: int, tag: int) -> None:
    """Wait until the controller's end of the pipe closes, and then kill this rank's process group.

    On a platform without signals, the controller also writes its requests to this pipe, as one byte each.
    """
    with system.signals.blocked(system.signals.ALL):
        try:
            while request := os.read(read_end, 1):
                system.signals.deliver(request[0])
            if not system.HAS_SIGNALS:
                # Such a platform has no watchdog process, so the rank must kill its own descendants.
                from .._system import process_tree

                process_tree.kill_tagged({tag})
        finally:
            system.signalling.send_signal(system.getpid(), SIGKILL, to_group=True)
