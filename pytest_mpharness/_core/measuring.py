"""Line coverage of ranks, wherever coverage.py measures their launcher.

A rank measures in memory and sends what it found, which joins the launcher's own data. So there is nothing
to configure or to combine. All use of coverage.py's private state is here.
"""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Plan:
    settings: dict[str, Any]
    folder: str  # that the paths in the settings are relative to
    unimported: bool  # the launcher has not imported all packages that it measures


@dataclass(frozen=True)
class Measured:
    by_file: dict[str, list[Any]]  # lines, or arcs under branch coverage
    tracers: dict[str, str]
    unimported: list[str]


class Meter:
    """The launcher's side."""

    def __init__(self, coverage: Any) -> None:
        self._coverage = coverage
        folder = sys.modules["coverage.files"].relative_directory()
        self.plan = Plan(vars(coverage.config), folder, bool(coverage._inorout.source_pkgs_unmatched))

    def add(self, measured: Measured) -> None:
        coverage = self._coverage
        data = coverage._data  # get_data() would walk the source tree, and warn of what is still to run
        (data.add_arcs if coverage.config.branch else data.add_lines)(measured.by_file)
        data.add_file_tracers(measured.tracers)
        unimported = coverage._inorout.source_pkgs_unmatched
        unimported[:] = [name for name in unimported if name in measured.unimported]


def current_meter() -> Meter | None:
    coverage = _running()
    return None if coverage is None else Meter(coverage)


class Measurement:
    """A rank's side."""

    def __init__(self, plan: Plan) -> None:
        import coverage  # type: ignore[import-not-found, unused-ignore]

        self._plan = plan
        # One that came with the fork, or that coverage.py's own support for subprocesses has started.
        while (other := _running()) is not None:
            other.stop()
        if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), coverage.Coverage):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._coverage: Any = coverage.Coverage(data_file=None, config_file=False)
        vars(self._coverage.config).update(plan.settings, sigterm=False, dynamic_context=None)
        with _quietly_in(plan.folder):
            self._coverage.start()

    def finish(self) -> Measured:
        coverage = self._coverage
        while coverage in coverage._instances:  # with any that the target has left running above it
            coverage.current().stop()
        if self._plan.unimported:
            with _quietly_in(self._plan.folder):
                coverage.get_data()  # lists the files that never ran, which the launcher cannot find
        coverage._collector.flush_data()
        data = coverage._data
        read = data.arcs if coverage.config.branch else data.lines
        files = data.measured_files()
        tracers = {file: tracer for file in files if (tracer := data.file_tracer(file))}
        return Measured(
            {file: read(file) for file in files}, tracers, coverage._inorout.source_pkgs_unmatched
        )


def _running() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if hasattr(kind, "current") else None  # type: ignore[union-attr]


@contextlib.contextmanager
def _quietly_in(folder: str) -> Iterator[None]:
    """The launcher has given the warnings that the settings deserve."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        with contextlib.suppress(OSError):
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        yield
