"""Runs unedited subclasses of PyTorch's multi-process test classes in the harness's ranks.

Such a test is a driver test. Its ``setUp`` and ``tearDown`` run in the controller, as they do under PyTorch.
While it runs, the few private methods with which PyTorch starts and awaits processes are replaced:

- ``MultiProcessTestCase`` gets new ``_start_processes`` and ``_join_processes``, to launch and join a group.
- ``MultiProcContinuousTest`` gets a new ``_spawn_processes``. That installs ``_ContinuousRanks`` in place of
  the class's processes and queues, and each test becomes a job for persistent ranks.

Those names may change in any release of PyTorch. So a test is rejected if one is missing, or if PyTorch has
handed the test to the ranks and then not asked for its result.

Runs in the controller. ``_rank/torch_classes.py`` is the ranks' part.
"""

from __future__ import annotations

import functools
import sys
import unittest
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pytest

from ..._api.launcher import Launcher
from ..._api.process_group import process_group_of
from ..._controller import watchdog
from ..._controller.groups import Group
from ..._controller.launching import launch, same_job_for_all
from ..._controller.persistent_ranks import PersistentRanks
from ..._controller.rank_handle import RankHandle
from ..._controller.rank_starter import JobSpec
from ..._model.errors import ProcessException
from ..._model.failure_summary import FailureSummary
from ..._model.options import Options
from ..._model.verdicts import Rule, describe
from ..._rank import torch_classes as in_rank
from ..._util.callbacks import noop
from ..._util.unpatched import os, shutil
from .. import compat, notes
from ..common import IMPORT_ENVIRON, RANK_FIXTURES, reject
from ..driver_run import DriverRun
from ..markers import Markers
from ..parametrize import cases_of
from ..settings import Settings

__tracebackhide__ = True

# The module of the base class must have these attributes.
_MODULE_ATTRIBUTES = ("TEST_SKIPS", "get_timeout", "common_utils.set_rng_seed")


def plan(item: pytest.Function, base: Any, markers: Markers, settings: Settings) -> DriverRun:
    """Return the run of a test whose class derives from ``base``. Raise ValueError if it cannot run."""
    run_class = _PerTestRun if base.__name__ == "MultiProcessTestCase" else _ContinuousRun
    source = f"@pytest.mark.mp on {item.name}" if markers.present else "--mp-torch-classes"
    _check_private_names(base, run_class.needed_names, source)
    cases = cases_of(item, replace(markers, nprocs=1), settings)

    overridden = [name for name in run_class.bypassed_names if _is_overridden(item.cls, base, name)]
    if overridden:
        problem = f"{item.cls.__name__} overrides {overridden[0]}, which the harness would not call"
        if markers.present:
            raise ValueError(f"{source}: {problem}. Remove that method or the marker.")
        notes.add(item.config, f"{source}: {problem}. So PyTorch starts the processes of that class itself.")
        return DriverRun(item, cases[:1])

    unsupported = [name for name in ("explore", "launcher", "retries") if markers.options.get(name)]
    unsupported += [name for name in RANK_FIXTURES if name in item.fixturenames]
    if unsupported:
        raise ValueError(
            f"{source}: {unsupported[0]} is not available in a subclass of {base.__name__}, whose set-up "
            "runs only in pytest's own process. Remove it, or derive the class from unittest.TestCase."
        )
    if cases[0].launcher is not None:
        notes.add(
            item.config, f"The subclasses of {base.__name__} run on this machine, without the launcher."
        )
        cases = [replace(case, launcher=None) for case in cases]
    if not (settings.has_timeout or "timeout" in markers.options):
        timeout = sys.modules[base.__module__].get_timeout(item.originalname)
        cases = [replace(case, timeout=timeout) for case in cases]
    return run_class(item, cases, base, markers.nprocs)


def _check_private_names(base: Any, names: Sequence[str], source: str) -> None:
    missing = [f"{base.__name__}.{name}" for name in names if not hasattr(base, name)]
    for name in _MODULE_ATTRIBUTES:
        try:
            functools.reduce(getattr, name.split("."), sys.modules[base.__module__])
        except AttributeError:
            missing.append(f"{base.__module__}.{name}")
    if missing:
        raise ValueError(_unsupported_torch(source, f"has no {', '.join(missing)}"))


def _unsupported_torch(source: str, problem: str) -> str:
    version = getattr(sys.modules.get("torch"), "__version__", "")
    return (
        f"{source}: PyTorch {version} {problem}, so the harness cannot run this class. It is tested with "
        "PyTorch 2.13. Without --mp-torch-classes and the mp marker, PyTorch runs the class itself."
    )


def _is_overridden(test_class: Any, base: type, name: str) -> bool:
    subclasses = test_class.__mro__[: test_class.__mro__.index(base)]
    return any(name in vars(subclass) for subclass in subclasses)


class _TorchRun(DriverRun):
    """The run of one test of a PyTorch class. Each of PyTorch's two base classes has a subclass here."""

    # The base class must have these attributes.
    needed_names: tuple[str, ...]
    # The harness does not call these methods, so a subclass must not override them.
    bypassed_names: tuple[str, ...]

    def __init__(self, item: pytest.Function, cases: Sequence[Options], base: Any, nprocs: object) -> None:
        """Create the run. ``nprocs`` is the marker's value, over which ``world_size`` takes priority."""
        super().__init__(item, cases, has_time_limit=True)
        self.base = base
        self.is_result_due = False  # PyTorch has handed the test to the ranks, and not asked for the result.
        self._marker_nprocs = nprocs
        self._own_groups: list[Group] = []  # `run_case` closes these groups at its end.
        self._failure: tuple[ProcessException, Group] | None = None

    def replace_methods(self, patch: pytest.MonkeyPatch) -> None:
        """Replace the private methods with which PyTorch's base class starts and awaits its processes."""
        raise NotImplementedError

    def run_case(self) -> None:
        self.is_result_due = False
        with pytest.MonkeyPatch.context() as patch:
            self.replace_methods(patch)
            try:
                super().run_case()
            finally:
                # `setUp` may have started the ranks and then failed or skipped.
                while self._own_groups:
                    group = self._own_groups.pop()
                    group.cancel()
                    group.report_findings(may_raise=False)
        if self.is_result_due and not compat.unittest_errors(self.item):
            reject(_unsupported_torch(self.item.name, "has started the test, but not waited for its result"))

    def use_world_size(self, world_size: object) -> None:
        """Make the class's ``world_size`` the ``nprocs`` of the current case. Skip the test if it is 0."""
        name = self.item.cls.__name__
        if world_size == 0:  # Many classes have one rank for each device.
            raise unittest.SkipTest(f"{name}.world_size is 0")
        options = self.options.overridden({"nprocs": world_size}, f"{name}.world_size")
        if self._marker_nprocs not in (None, options.nprocs):
            text = f"{name} runs in its world_size of {world_size} ranks, and not in its marker's nprocs."
            notes.add(self.item.config, text)
        self.options = options

    def job_spec(self, fn: Callable[..., object], args: Sequence[object], options: Options) -> JobSpec:
        """Return the job that calls ``fn`` with the rank, the two classes and ``args``."""
        launcher = Launcher(options, import_environ=self.item.config.stash.get(IMPORT_ENVIRON, None))
        return launcher.job_spec(fn, (self.base, self.item.cls, *args), {}, options, self.item.cls.__module__)

    def rules(self) -> list[Rule]:
        return [Rule(expectation) for expectation in self.options.expectations(self.item.name)]

    def join(self, group: Group) -> None:
        """Wait for the ranks, and raise their failure or their skip."""
        self.is_result_due = False
        try:
            process_group_of(group).join()
        except pytest.skip.Exception as skip:
            raise unittest.SkipTest(str(skip)) from None
        except ProcessException as error:
            self._failure = error, group
            raise
        group.close()
        group.report_findings()

    def amend_report(self, call: pytest.CallInfo[None], report: pytest.TestReport) -> None:
        """Show the ranks' failure as a rank test would, in place of the controller's traceback."""
        error, group = self._failure or (None, None)
        if report.failed and group and group.failures() and call.excinfo and call.excinfo.value is error:
            summary = FailureSummary(group.records, group.failures(), group.timeout)
            lead, *later = summary.similar_failures
            sections = [(each.title, summary.text(each)) for each in later]
            report.longrepr = compat.compose_failure(  # type: ignore[assignment]
                summary.headline(),
                summary.text(lead),
                summary.line(lead),
                compat.location(self.item),
                sections,
            )
        super().amend_report(call, report)


class _PerTestRun(_TorchRun):
    """The run of a test of a ``MultiProcessTestCase``, which has ranks of its own."""

    needed_names = (
        "_spawn_processes",
        "_start_processes",
        "join_or_run",
        "_join_processes",
        "_run",
        "run_test",
        "_current_test_name",
        "destroy_pg_upon_exit",
    )
    bypassed_names = ("_start_processes", "_join_processes", "_check_return_codes")
    _has_own_exit_codes = False  # The class has said with which code the current test's ranks may end.

    def replace_methods(self, patch: pytest.MonkeyPatch) -> None:
        self._has_own_exit_codes = False
        # These must be plain functions. A bound method would not receive the test case as an argument.
        patch.setattr(self.base, "_spawn_processes", lambda test: self._start(test))
        patch.setattr(self.base, "_start_processes", lambda test, process_class: self._start(test))
        patch.setattr(self.base, "_join_processes", lambda test, method: self._join(test, method))

    def _start(self, test: Any) -> None:
        """Take the place of ``_spawn_processes`` and ``_start_processes``."""
        self.use_world_size(test.world_size)
        options = self.options
        args = (test._current_test_name(), test.file_name, getattr(test, "fake_pg", False))
        job_spec = replace(self.job_spec(in_rank.run_test, args, options), runs_in_background=True)
        group = launch(
            same_job_for_all(job_spec, options, self.rules()),
            options,
            self.live_output,
            self._scope,
            logs_stops=False,
            is_reported_elsewhere=self._is_judged_by_exit_code,
        )
        self._own_groups.append(group)
        self.is_result_due = True
        test.processes = process_group_of(group).processes

    def _join(self, test: Any, method: object) -> None:
        """Take the place of ``_join_processes``, and apply the exit codes that the class allows."""
        if not self._own_groups:
            reject(
                f"{self.item.name} has not run, because its class has started no processes. "
                "Call self._spawn_processes() in setUp."
            )
        group = self._own_groups[-1]
        expected_code = getattr(test, "special_return_code_checks", {}).get(method)
        allows_any_code = method in getattr(test, "skip_return_code_checks", ())
        self._has_own_exit_codes = allows_any_code or expected_code is not None
        self.join(group)
        first = group.records[0]
        if expected_code not in (None, first.exit_code) and not allows_any_code:
            pytest.fail(
                f"rank 0: expected exit code {expected_code}, but it {describe(first)}", pytrace=False
            )

    def _is_judged_by_exit_code(self, rank: RankHandle) -> bool:
        """Return whether the class has allowed for this rank's exit or death. An exception still fails."""
        record = rank.record
        is_exiting = rank.running and record.result is not None and record.result.kind == "exited"
        return self._has_own_exit_codes and (is_exiting or record.kind in ("exited", "killed"))


class _ContinuousRun(_TorchRun):
    """The run of a test of a ``MultiProcContinuousTest``, which shares ranks with the class's other tests."""

    needed_names = (
        "_spawn_processes",
        "_processes_spawned",
        "_worker_run_main_wait",
        "_init_pg",
        "_run_test_given_id",
    )
    bypassed_names = ("_spawn_processes", "_worker_loop")

    def replace_methods(self, patch: pytest.MonkeyPatch) -> None:
        node = self.item.getparent(pytest.Class)
        assert node is not None
        if _RANKS not in node.stash:
            node.stash[_RANKS] = _ContinuousRanks(node)
            node.addfinalizer(node.stash[_RANKS].close)
            # A class that has already run under PyTorch would pass its flag on to this subclass.
            self.item.cls._processes_spawned = False
        ranks = node.stash[_RANKS]
        ranks.run = self
        patch.setattr(self.base, "_spawn_processes", classmethod(ranks.install))

    def launch(self, ranks: PersistentRanks, job_spec: JobSpec) -> Group:
        group = ranks.launch(
            job_spec,
            self.options,
            self.rules(),
            self.live_output,
            self._scope,
            is_persistent=True,
            logs_stops=False,
        )
        self._own_groups.append(group)
        return group


class _ContinuousRanks:
    """The ranks of a continuous class. PyTorch uses this object as its task and completion queues."""

    run: _ContinuousRun  # This is the run of the class's latest test.

    def __init__(self, node: pytest.Class) -> None:
        self._node = node
        self._ranks = PersistentRanks()
        self._options: Options | None = None  # The ranks were started with these options.
        self._folder = ""  # This holds the file in which the ranks meet.
        self._world_size = 0
        self._test_id = ""

    def install(self, test_class: Any, world_size: int) -> None:
        """Take the place of ``_spawn_processes``. The ranks start only when a test needs them."""
        self._world_size = world_size
        test_class.processes = test_class.task_queues = test_class.completion_queues = [self]

    def put(self, test_id: str) -> None:
        """Take the id of the next test. PyTorch calls this in ``setUp``."""
        self._test_id = test_id
        self.run.is_result_due = True

    def get(self, timeout: object = None) -> str:
        """Run the test, and return its id as a worker would. PyTorch calls this in place of the body."""
        self.run.use_world_size(self._world_size)
        options = self.run.options
        has_same_options = self._options is not None and self._options.reuse_key() == options.reuse_key()
        if not (has_same_options and self._ranks.can_be_reused()):
            self._shut_down(may_raise=self._ranks.has_lost_an_idle_rank())
            self._options = options
            self._folder = watchdog.current.make_folder(Group.new_id())
        args = (self._test_id, options.nprocs, os.path.join(self._folder, "store"))
        job_spec = self.run.job_spec(in_rank.run_continuous_test, args, self._ranks.packing_options(options))
        self.run.join(self.run.launch(self._ranks, job_spec))
        return self._test_id

    def close(self) -> None:
        """End the ranks after the class's last test, and leave nothing for ``tearDownClass`` to end."""
        del self._node.stash[_RANKS]
        if self._world_size:
            self._node.obj._processes_spawned = False
        self._shut_down(may_raise=self._ranks.can_be_reused() or self._ranks.has_lost_an_idle_rank())

    def _shut_down(self, *, may_raise: bool) -> None:
        """Let the idle ranks exit.

        They first destroy their process group, except after a failure, when that could hang.
        """
        try:
            if self._options is not None and self._ranks.has_idle_ranks():
                fn = in_rank.destroy_process_group if self._ranks.can_be_reused() else noop
                job_spec = Launcher(self._options).job_spec(
                    fn, (), {}, self._ranks.packing_options(self._options)
                )
                self._ranks.shut_down(job_spec, self._options, None, may_raise=may_raise)
        finally:
            self._ranks.kill_idle_ranks()
            if self._folder:
                shutil.rmtree(self._folder, ignore_errors=True)


# This key of a class node's stash is present from the class's first test to its teardown.
_RANKS: pytest.StashKey[_ContinuousRanks] = pytest.StashKey()
