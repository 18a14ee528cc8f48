"""Line coverage of ranks, wherever coverage.py measures their controller.

A rank measures in memory and sends what it found, which joins the controller's own data. So there is nothing
to configure or to combine. All use of coverage.py's private state is here.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import warnings
from collections.abc import Iterator
from typing import Any

from .._util.records import light_dataclass
from .._util.unpatched import os

_CORES = {"CTracer": "ctrace", "PyTracer": "pytrace", "SysMonitor": "sysmon"}


@light_dataclass
class CoverageConfig:
    settings: dict[str, Any]
    folder: str  # that the paths in the settings are relative to
    unimported: bool  # the controller has not imported all packages that it measures


@light_dataclass
class CoverageData:
    by_file: dict[str, set[Any]]  # lines or arcs, in the form that the tracer keeps them in
    tracers: dict[str, str]
    unimported: list[str]
    unexecuted: list[str]  # the files of packages that only the rank has imported, and so can list


class CoverageMerger:
    """The controller's side."""

    def __init__(self, coverage: Any) -> None:
        self._coverage = coverage
        settings = {**vars(coverage.config), "core": _CORES.get(coverage._collector.tracer_name())}
        folder = sys.modules["coverage.files"].relative_directory()
        self.config = CoverageConfig(settings, folder, bool(coverage._inorout.source_pkgs_unmatched))

    def add(self, coverage_data: CoverageData) -> None:
        """To the data in memory, since a test may have mocked sqlite3 or the file system."""
        coverage = self._coverage
        for file, found in coverage_data.by_file.items():
            coverage._collector.data.setdefault(file, set()).update(found)
        coverage._collector.file_tracers.update(coverage_data.tracers)
        unimported = coverage._inorout.source_pkgs_unmatched
        if any(name not in coverage_data.unimported for name in unimported):
            add = coverage._data.add_arcs if coverage.config.branch else coverage._data.add_lines
            with contextlib.suppress(Exception):  # the next rank tries again
                add({})  # which settles the kind of data
                coverage._data.touch_files(coverage_data.unexecuted)
                unimported[:] = [name for name in unimported if name in coverage_data.unimported]


def current_merger() -> CoverageMerger | None:
    coverage = _running()
    return None if coverage is None else CoverageMerger(coverage)


class CoverageRecorder:
    """A rank's side."""

    def __init__(self, config: CoverageConfig) -> None:
        import coverage  # type: ignore[import-not-found, unused-ignore]

        self._config = config
        # One that came with the fork, or that coverage.py's own support for subprocesses has started.
        while (other := _running()) is not None:
            other.stop()
        if isinstance(getattr(signal.getsignal(signal.SIGTERM), "__self__", None), coverage.Coverage):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._coverage: Any = coverage.Coverage(data_file=None, config_file=False)
        vars(self._coverage.config).update(config.settings, sigterm=False, dynamic_context=None)
        with _quietly_in(config.folder):
            self._coverage.start()

    def finish(self) -> CoverageData:
        coverage = self._coverage
        while coverage in coverage._instances:  # with any that the target has left running above it
            coverage.current().stop()
        unexecuted = []
        if self._config.unimported:
            with (
                _quietly_in(self._config.folder),
                contextlib.suppress(Exception),
            ):  # mocks may be left in force
                files = coverage._inorout.find_possibly_unexecuted_files()
                unexecuted = [coverage._file_mapper(file) for file, plugin in files if not plugin]
        collector = coverage._collector
        by_file = {file: found.copy() for file, found in collector.data.copy().items()}  # threads may run on
        return CoverageData(
            by_file, collector.file_tracers, coverage._inorout.source_pkgs_unmatched, unexecuted
        )


def _running() -> Any:
    kind = getattr(sys.modules.get("coverage"), "Coverage", None)
    return kind.current() if hasattr(kind, "current") else None  # type: ignore[union-attr]


@contextlib.contextmanager
def _quietly_in(folder: str) -> Iterator[None]:
    """The controller has given the warnings that the settings deserve."""
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        with contextlib.suppress(OSError):
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        yield
