"""The thread behind an ``Executor``. It hands jobs to workers, and replaces workers that end.

The workers are the ranks of one group, which gets a new rank for each replacement. Each job is a message to a
worker, because a group for each job would cost more than a short job does. A worker asks for a job with a
``TaskDone`` request, and stays idle until the dispatcher replies to it.

If a worker dies, the dispatcher must know whether the worker had taken its job. Each worker therefore counts
the jobs that it has taken in the offset of a file that it shares with the dispatcher. A job that was taken
fails, and any other goes to the next worker.

Runs in the controller. The workers' side is in ``_rank/executor_worker.py``.
"""

from __future__ import annotations

import contextlib
import logging
import math
import pickle
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass, field, replace
from io import FileIO
from typing import Any

from .. import _system as system
from .._controller.cleanup_scope import CleanupScope
from .._controller.groups import Group
from .._controller.launching import LaunchPlan, launch
from .._controller.output import LiveOutput
from .._controller.pauses import Pauses
from .._controller.rank_environment import RankEnvironment
from .._controller.rank_handle import RankHandle
from .._controller.rank_starter import JobSpec, RankSpec, RankStarter
from .._controller.supervisor import Supervisor
from .._model.errors import Details, ProcessException, ProcessRaisedException
from .._model.failure_summary import FailureSummary
from .._model.options import Options
from .._model.verdicts import Failure, Rule
from .._protocol.pickling import PickledValues
from .._rank.executor_worker import TaskDone, WorkerReady
from .._system import affinity, private_fds

__tracebackhide__ = True


@dataclass(eq=False)
class Submission:
    """A submitted job, with its future."""

    future: Future[Any]
    pickled: PickledValues
    has_started: bool = False  # Whether the future is marked as running. That remains so if it is requeued.

    def finish(self, result: object, error: BaseException | None) -> None:
        """Give the future its exception, or its result if ``error`` is None. This runs its callbacks."""
        try:
            if error is None:
                self.future.set_result(result)
            else:
                self.future.set_exception(error)
        except BaseException:
            # The future catches and logs an Exception from a callback, but not other kinds, such as the one
            # that pytest.fail raises. Log those in the same way.
            logging.getLogger("concurrent.futures").exception(
                "exception calling callback for %r", self.future
            )


@dataclass(eq=False)
class _Worker:
    """The dispatcher's record of one worker.

    Attributes:
        spec: The specification from which the worker was started, and from which its replacement starts.
        deadline: The time by which the worker must have started, finished its job, or exited.
        task_counter: The file whose offset counts the jobs that the worker has taken. It is None until the
            worker has run its initializer.
        jobs_sent: The number of jobs that the dispatcher has sent to the worker.
        job: The job that the worker has been sent and has not finished.
        request: The worker's latest request for a job. The next job is sent as the reply to it.
        modules: The names of the modules whose locations the worker has been sent.
    """

    rank: RankHandle
    spec: RankSpec
    deadline: float
    task_counter: FileIO | None = None
    jobs_sent: int = 0
    job: Submission | None = None
    request: TaskDone | None = None
    modules: set[str] = field(default_factory=set)


class Dispatcher:
    """Starts an executor's workers, and runs the thread that gives them jobs.

    Attributes:
        broken: The exception for all futures and later calls, once the executor cannot run any more jobs.
        is_shut_down: Whether ``shutdown`` has been called.
        lock: Guards those two attributes, so that no job is queued after either has been set.
    """

    # These are set as the launch begins.
    group: Group
    _starter: RankStarter
    _supervisor: Supervisor

    def __init__(
        self,
        job_spec: JobSpec,
        options: Options,
        live_output: LiveOutput,
        scope: CleanupScope | None,
        loads: Callable[[bytes], Any],
        job_timeout: float | None,
    ) -> None:
        self.broken: BaseException | None = None
        self.is_shut_down = False
        self.lock = threading.RLock()
        self._timeout = options.timeout  # This limits the start and the exit of each worker.
        self._job_timeout = job_timeout
        self._loads = loads
        self._queue: deque[Submission] = deque()
        self._workers: dict[RankHandle, _Worker] = {}
        self._inbox: deque[tuple[RankHandle, WorkerReady | TaskDone]] = deque()
        self._idle: deque[_Worker] = deque()
        self._told_to_exit: set[RankHandle] = set()  # No future reports a failure of one of these workers.
        self._are_workers_exiting = False
        self._pauses = Pauses()
        listeners: dict[type, Any] = {WorkerReady: self._add_to_inbox, TaskDone: self._add_to_inbox}
        self._job_spec = replace(job_spec, listeners=listeners, has_world=False)
        self._rank_env = RankEnvironment.at_launch(options, job_spec.import_environ)
        rank_specs = [RankSpec(Rule(), cpus) for cpus in affinity.assign_cpus(options.cpus, options.nprocs)]
        self._timed_out: set[RankHandle] = set()  # The workers that were stopped at their own deadline.
        self.thread = threading.Thread(target=self._run, name="mpharness-executor", daemon=True)

        def start(starter: RankStarter) -> None:
            self._starter = starter
            self.group = starter.group
            self._supervisor = starter.group.supervisor
            for spec in rank_specs:
                self._start_worker(spec)
            self.thread.start()

        plan = LaunchPlan(rank_specs, start, can_grow=True)
        # The group as a whole has no timeout, because each worker has its own deadline.
        launch(
            plan,
            replace(options, timeout=None),
            live_output,
            scope,
            is_reported_elsewhere=self._is_reported_elsewhere,
        )

    def add(self, job: Submission) -> None:
        """Queue a job. The caller must hold ``lock``."""
        self._queue.append(job)
        if self._idle:
            self._supervisor.wake()

    def shut_down(self, *, cancel: bool) -> None:
        """Make the workers exit once the queue is empty. With ``cancel``, cancel the queued jobs first."""
        with self.lock:
            self.is_shut_down = True
        if cancel:
            for job in list(self._queue):
                job.future.cancel()
        self._supervisor.wake()

    def _add_to_inbox(self, rank: RankHandle, request: WorkerReady | TaskDone) -> None:
        """Keep a worker's request for the dispatcher's thread to handle."""
        self._inbox.append((rank, request))

    def _run(self) -> None:
        """Run the dispatcher's thread, until no worker is left."""
        try:
            while self._workers:
                next_deadline = min(worker.deadline for worker in self._workers.values())
                self._supervisor.run_until(self._has_events, next_deadline)
                self._handle_events()
        except BaseException as error:
            self._fail_pending_jobs("the executor has failed", error)
            self.group.close("cancel")
        finally:
            self._fail_pending_jobs("its workers were stopped, as they are at the end of a test", None)
            self.group.end_launch()

    def _has_events(self) -> bool:
        """Return whether ``_handle_events`` has something to do."""
        if self._idle:
            can_exit = self.is_shut_down and len(self._idle) == len(self._workers)
            if self._queue or can_exit:
                return True
        has_worker_ended = not all(rank.running for rank in self._workers)
        return bool(self._inbox) or has_worker_ended or self._is_next_job_cancelled()

    def _is_next_job_cancelled(self) -> bool:
        """Return whether the executor is shut down, and the first job in the queue has been cancelled."""
        return self.is_shut_down and bool(self._queue) and self._queue[0].future.cancelled()

    def _handle_events(self) -> None:
        """Handle requests and ended workers, hand out jobs, enforce deadlines, and carry out a shutdown."""
        # Read the clock first, just after the supervisor has read the workers' messages. Callbacks and
        # replacements take time, and a job whose result arrives meanwhile must not count as timed out.
        now = system.now()
        # Time spent suspended or under a debugger does not count towards a deadline.
        pause = self._pauses.take()
        if pause:
            for worker in self._workers.values():
                worker.deadline += pause
        ended = [worker for worker in self._workers.values() if not worker.rank.running]
        while self._inbox:
            rank, request = self._inbox.popleft()
            self._handle_request(rank, request)
        for worker in ended:
            self._remove_worker(worker)
        while self._is_next_job_cancelled():
            self._queue.popleft().future.set_running_or_notify_cancel()
        self._assign_jobs()
        for worker in self._workers.values():
            if now >= worker.deadline:
                worker.deadline = math.inf
                self._timed_out.add(worker.rank)
                self._supervisor.stop([worker.rank], "timeout")
        if self.is_shut_down and not self._queue and len(self._idle) == len(self._workers):
            self._are_workers_exiting = True
            while self._idle:
                worker = self._idle.popleft()
                self._told_to_exit.add(worker.rank)
                self._tell_to_exit(worker)

    def _handle_request(self, rank: RankHandle, request: WorkerReady | TaskDone) -> None:
        """Handle a worker's message that it is ready, or that it has finished a job and wants another."""
        worker = self._workers.get(rank)
        if worker is None or rank.record.stop_reason is not None:
            return
        if isinstance(request, WorkerReady):
            worker.task_counter = private_fds.private(system.files.in_memory)
            self._supervisor.reply(rank, request, None, [worker.task_counter.fileno()])
            return
        job = worker.job
        worker.job = None
        worker.request = request
        worker.deadline = math.inf
        result = None
        error = None
        must_be_replaced = request.must_be_replaced
        if request.error is not None:
            error = request.error.rebuild() or ProcessRaisedException(
                request.error.summary, rank.record.rank, rank.record.pid
            )
            error.__cause__ = Details(f"in worker {rank.record.pid}:\n{request.error.traceback}")
        elif request.result is not None:
            try:
                result = self._loads(request.result)
            except Exception as cause:
                error = pickle.UnpicklingError(f"the job's result cannot be rebuilt: {cause!r}")
                must_be_replaced = True
        if must_be_replaced:
            self._supervisor.stop([rank], "cancel")
        elif rank.running:
            self._idle.append(worker)
            # Send the next job before finishing this one, because the future's callbacks may be slow.
            self._assign_jobs()
        if job is not None:
            job.finish(result, error)

    def _assign_jobs(self) -> None:
        """Send queued jobs to idle workers, and drop the jobs that have been cancelled."""
        while self._idle and self._queue:
            job = self._queue.popleft()
            if not job.has_started and not job.future.set_running_or_notify_cancel():
                continue  # The future has been cancelled.
            worker = self._idle.popleft()
            job.has_started = True
            worker.job = job
            worker.jobs_sent += 1
            worker.deadline = system.now() + (self._job_timeout or math.inf)
            # After a worker's first job, send the locations of modules only if it lacks some of them.
            modules = job.pickled.modules
            if modules is not None and worker.jobs_sent > 1 and worker.modules.issuperset(modules.needed):
                modules = None
            if modules is not None:
                worker.modules.update(modules.needed)
            assert worker.request is not None
            self._supervisor.reply(worker.rank, worker.request, (job.pickled.data, modules), job.pickled.fds)

    def _tell_to_exit(self, worker: _Worker) -> None:
        assert worker.request is not None
        worker.deadline = system.now() + (self._timeout or math.inf)
        self._supervisor.reply(worker.rank, worker.request, None)

    def _start_worker(self, spec: RankSpec) -> None:
        self._starter.start(self._job_spec, self._rank_env, 1)
        rank = self.group.ranks[-1]
        self._workers[rank] = _Worker(rank, spec, system.now() + (self._timeout or math.inf))

    def _remove_worker(self, worker: _Worker) -> None:
        """Fail or requeue the job of a worker that has ended, and start a replacement if one is needed."""
        rank = worker.rank
        job = worker.job
        with contextlib.suppress(ValueError):
            self._idle.remove(worker)
        is_ending = self.group.is_ending or self._are_workers_exiting or self.broken is not None
        if worker.task_counter is None and not is_ending:
            self._fail_pending_jobs(
                "a worker has failed to start, or in its initializer", self._exception_for(worker)
            )
            is_ending = True
        if job is not None and worker.task_counter is not None:
            has_taken_job = worker.task_counter.tell() >= worker.jobs_sent
            if not has_taken_job and not is_ending and rank not in self._timed_out:
                # The job did not cause this worker's death, so give it to another worker.
                self._queue.appendleft(job)
            else:
                job.finish(None, self._exception_for(worker))
        private_fds.close(worker.task_counter)
        del self._workers[rank]
        may_get_more_jobs = not self.is_shut_down or bool(self._queue)
        if may_get_more_jobs and not is_ending:
            self._starter.add_rank_spec(worker.spec)
            self._start_worker(worker.spec)

    def _exception_for(self, worker: _Worker) -> BaseException:
        """Return the exception that describes how a worker has ended."""
        record = worker.rank.record
        child = record.failed_child if record.stop_reason == "child" else None
        if record.kind == "stopped" and child is None:
            return BrokenProcessPool("the job's worker was stopped, as it is at the end of a test")
        # Choose the limit that the message names if the worker has timed out.
        if worker.rank not in self._timed_out:
            limit = self.group.timeout
        elif worker.task_counter is None:
            limit = self._timeout
        else:
            limit = self._job_timeout
        summary = FailureSummary([record], [Failure(record, None, child)], limit)
        error: ProcessException = summary.exception(
            worker.rank.stderr.tail(), self.group.log_note(), alone=True
        )
        return error

    def _fail_pending_jobs(self, reason: str, cause: BaseException | None) -> None:
        """Mark the executor as broken, stop its workers, and fail every future that is still pending.

        This also runs after a normal shutdown, which does not count as broken.
        """
        with self.lock:
            is_normal_shutdown = cause is None and self.is_shut_down and not self._queue
            if self.broken is None and not is_normal_shutdown:
                self.broken = BrokenProcessPool(f"{reason}: {cause}" if cause else reason)
                self.broken.__cause__ = cause
        jobs = [worker.job for worker in self._workers.values() if worker.job]
        for worker in self._workers.values():
            worker.job = None
        self._idle.clear()
        self._supervisor.stop(list(self._workers), "cancel")
        while self._queue:
            jobs.append(self._queue.popleft())
        for job in jobs:
            if job.has_started or job.future.set_running_or_notify_cancel():
                job.finish(None, self.broken)

    def _is_reported_elsewhere(self, rank: RankHandle) -> bool:
        """Return whether this worker's exit is reported through a future, and so must not fail the group.

        That is true except for a worker that was told to shut down, and for one that was stopped by the
        test's timeout.
        """
        is_test_timeout = rank.record.stop_reason == "timeout" and rank not in self._timed_out
        return not (is_test_timeout or rank in self._told_to_exit)
