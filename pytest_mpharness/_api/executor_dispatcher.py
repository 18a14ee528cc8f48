"""The thread behind an executor. It hands jobs to workers, and replaces those that end."""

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
from .._model.errors import ProcessException, ProcessRaisedException
from .._model.failure_summary import Details, FailureSummary
from .._model.options import Options
from .._model.verdicts import Failure, Rule
from .._protocol.pickling import PickledValues
from .._rank.executor_worker import TaskDone, WorkerReady
from .._system import affinity, private_fds

__tracebackhide__ = True


@dataclass(eq=False)
class Submission:
    future: Future[Any]
    pickled: PickledValues
    has_started: bool = False  # as a future

    def finish(self, result: object, error: BaseException | None) -> None:
        try:
            self.future.set_result(result) if error is None else self.future.set_exception(error)
        except BaseException:  # from a callback, such as pytest.fail. The future logs the other kinds
            logging.getLogger("concurrent.futures").exception(
                "exception calling callback for %r", self.future
            )


@dataclass(eq=False)
class _Worker:
    rank: RankHandle
    spec: RankSpec
    deadline: float  # of its start, or of its job
    task_counter: FileIO | None = None  # once it has started
    given: int = 0
    job: Submission | None = None
    request: TaskDone | None = None
    modules: set[str] = field(default_factory=set)


class Dispatcher:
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
        self.lock = threading.RLock()  # keeps a job from being queued after either
        self._timeout, self._job_timeout, self._loads = options.timeout, job_timeout, loads
        self._queue: deque[Submission] = deque()
        self._workers: dict[RankHandle, _Worker] = {}
        self._inbox: deque[tuple[RankHandle, WorkerReady | TaskDone]] = deque()
        self._idle: deque[_Worker] = deque()
        self._told_to_exit: set[RankHandle] = set()  # whose ends are no future's news
        self._is_leaving = False
        self._pauses = Pauses()
        listeners: dict[type, Any] = dict.fromkeys(
            (WorkerReady, TaskDone), lambda *letter: self._inbox.append(letter)
        )
        self._job_spec = replace(job_spec, listeners=listeners, has_world=False)
        self._rank_env = RankEnvironment.at_launch(options, job_spec.import_environ)
        rank_specs = [RankSpec(Rule(), cpus) for cpus in affinity.assign_cpus(options.cpus, options.nprocs)]
        self._late: set[RankHandle] = set()
        self.thread = threading.Thread(target=self._run, name="mpharness-executor", daemon=True)

        def start(starter: RankStarter) -> None:
            self._starter = starter
            self.group = starter.group
            self._supervisor = starter.group.supervisor
            for spec in rank_specs:
                self._start_worker(spec)
            self.thread.start()

        plan = LaunchPlan(rank_specs, start, can_grow=True)
        launch(
            plan,
            replace(options, timeout=None),
            live_output,
            scope,
            is_reported_elsewhere=self._is_reported_elsewhere,
        )

    def add(self, job: Submission) -> None:
        self._queue.append(job)
        if self._idle:
            self._supervisor.wake()

    def shut_down(self, *, cancel: bool) -> None:
        with self.lock:
            self.is_shut_down = True
        for job in list(self._queue) if cancel else ():
            job.future.cancel()
        self._supervisor.wake()

    def _run(self) -> None:
        try:
            while self._workers:
                due = min(worker.deadline for worker in self._workers.values())
                self._supervisor.run_until(self._has_news, due)
                self._act()
        except BaseException as error:
            self._break("the executor has failed", error)
            self.group.close("cancel")
        finally:
            self._break("its workers were stopped, as they are at the end of a test", None)
            self.group.end_launch()

    def _has_news(self) -> bool:
        can_move = self._idle and (
            self._queue or (self.is_shut_down and len(self._idle) == len(self._workers))
        )
        has_ended = not all(rank.running for rank in self._workers)
        return bool(self._inbox or can_move or has_ended or self._has_cancelled())

    def _has_cancelled(self) -> bool:
        return self.is_shut_down and bool(self._queue) and self._queue[0].future.cancelled()

    def _act(self) -> None:
        now = system.now()  # of the last look. Callbacks and replacements take time in which results come
        if pause := self._pauses.take():
            for worker in self._workers.values():
                worker.deadline += pause
        ended = [worker for worker in self._workers.values() if not worker.rank.running]
        while self._inbox:
            self._take(*self._inbox.popleft())
        for worker in ended:
            self._remove_worker(worker)
        while self._has_cancelled():
            self._queue.popleft().future.set_running_or_notify_cancel()
        self._hand_out()
        for worker in self._workers.values():
            if now >= worker.deadline:
                worker.deadline = math.inf
                self._late.add(worker.rank)
                self._supervisor.stop([worker.rank], "timeout")
        if self.is_shut_down and not self._queue and len(self._idle) == len(self._workers):
            self._is_leaving = True
            while self._idle:
                self._told_to_exit.add(self._idle[0].rank)
                self._tell_to_exit(self._idle.popleft())

    def _take(self, rank: RankHandle, request: WorkerReady | TaskDone) -> None:
        if (worker := self._workers.get(rank)) is None or rank.record.stop_reason is not None:
            return
        if isinstance(request, WorkerReady):
            worker.task_counter = private_fds.private(system.files.in_memory)
            self._supervisor.reply(rank, request, None, [worker.task_counter.fileno()])
            return
        job, worker.job, worker.request, worker.deadline = worker.job, None, request, math.inf
        result, error, must_be_replaced = None, None, request.must_be_replaced
        if request.error is not None:
            error = request.error.rebuild() or ProcessRaisedException(
                request.error.summary, rank.record.rank, rank.record.pid
            )
            error.__cause__ = Details(f"in worker {rank.record.pid}:\n{request.error.traceback}")
        elif request.result is not None:
            try:
                result = self._loads(request.result)
            except Exception as cause:
                error, must_be_replaced = (
                    pickle.UnpicklingError(f"the job's result cannot be rebuilt: {cause!r}"),
                    True,
                )
        if must_be_replaced:
            self._supervisor.stop([rank], "cancel")
        elif rank.running:
            self._idle.append(worker)
            self._hand_out()  # before the future's callbacks, which may take their time
        if job is not None:
            job.finish(result, error)

    def _hand_out(self) -> None:
        while self._idle and self._queue:
            job = self._queue.popleft()
            if not (job.has_started or job.future.set_running_or_notify_cancel()):
                continue
            worker, modules = self._idle.popleft(), job.pickled.modules
            job.has_started, worker.job = True, job
            worker.given += 1
            worker.deadline = system.now() + (self._job_timeout or math.inf)
            if modules is not None and worker.given > 1 and worker.modules.issuperset(modules.needed):
                modules = None
            worker.modules.update(modules.needed if modules else ())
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
        rank, job = worker.rank, worker.job
        with contextlib.suppress(ValueError):
            self._idle.remove(worker)
        is_over = self.group.is_ending or self._is_leaving or self.broken is not None
        if worker.task_counter is None and not is_over:
            self._break("a worker has failed to start, or in its initializer", self._explain(worker))
            is_over = True
        if job is not None and worker.task_counter is not None:
            if worker.task_counter.tell() < worker.given and not (is_over or rank in self._late):
                self._queue.appendleft(job)  # it had died before it took this one
            else:
                job.finish(None, self._explain(worker))
        private_fds.close(worker.task_counter)
        del self._workers[rank]
        if not is_over and not (self.is_shut_down and not self._queue):
            self._starter.add_rank_spec(worker.spec)
            self._start_worker(worker.spec)

    def _explain(self, worker: _Worker) -> BaseException:
        record = worker.rank.record
        if record.kind == "stopped":
            return BrokenProcessPool("the job's worker was stopped, as it is at the end of a test")
        limit = self._timeout if worker.task_counter is None else self._job_timeout
        summary = FailureSummary(
            [record], [Failure(record, None)], limit if worker.rank in self._late else self.group.timeout
        )
        error: ProcessException = summary.exception(
            worker.rank.stderr.tail(), self.group.log_note(), alone=True
        )
        return error

    def _break(self, reason: str, cause: BaseException | None) -> None:
        """No future is left pending."""
        with self.lock:
            if self.broken is None and (cause is not None or not self.is_shut_down or self._queue):
                self.broken = BrokenProcessPool(f"{reason}{f': {cause}' if cause else ''}")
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
        """Its end is a future's news. A crash on the way out is not, nor is the timeout of the test."""
        is_tests_timeout = rank.record.stop_reason == "timeout" and rank not in self._late
        return not (is_tests_timeout or rank in self._told_to_exit)
