"""Measures the code coverage of ranks whenever coverage.py is measuring their controller.

The controller sends its settings to each rank as a ``CoverageConfig``. The rank's ``CoverageRecorder``
measures in memory, and sends back a ``CoverageData`` when the job ends. The controller's ``CoverageMerger``
adds that to its own data. The user therefore has nothing to configure, and no data files to combine.

This is the only module that uses the private state of coverage.py.
"""

from __future__ import annotations

import contextlib
import signal
import sys
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

from .._util.records import light_dataclass
from .._util.unpatched import os

# This maps the name of each of coverage.py's tracers to the value of the setting `core` that selects it.
_CORES = {"CTracer": "ctrace", "PyTracer": "pytrace", "SysMonitor": "sysmon"}


@light_dataclass
class CoverageConfig:
    """The controller's coverage settings, which it sends to a rank.

    Attributes:
        settings: The attributes of coverage.py's configuration object.
        folder: The folder to which the paths in the settings are relative.
        has_unimported_packages: Whether the controller measures any package that it has not imported.
    """

    settings: dict[str, Any]
    folder: str
    has_unimported_packages: bool


@light_dataclass
class CoverageData:
    """A rank's message with the coverage that it has measured during one job.

    Attributes:
        by_file: The lines or arcs that ran in each file, in the form in which the tracer stores them.
        tracers: For each file that a coverage.py plugin has traced, the name of that plugin.
        unimported_packages: The packages that are to be measured, and that the rank has not imported.
        unexecuted_files: The source files that belong in the report even if they never ran. coverage.py can
            list a package's files only after it has been imported, which may have happened only in the rank.
    """

    by_file: dict[str, set[Any]]
    tracers: dict[str, str]
    unimported_packages: list[str]
    unexecuted_files: list[str]


class CoverageMerger:
    """Adds the ranks' data to the controller's ``Coverage`` object. ``config`` is what the ranks are sent."""

    def __init__(self, coverage: Any) -> None:
        self._coverage = coverage
        settings = {**vars(coverage.config), "core": _CORES.get(coverage._collector.tracer_name())}
        folder = sys.modules["coverage.files"].relative_directory()
        self.config = CoverageConfig(settings, folder, bool(coverage._inorout.source_pkgs_unmatched))

    def add(self, coverage_data: CoverageData) -> None:
        """Add a rank's data to the controller's data in memory.

        The lines do not go to the data file yet, because a test may have mocked sqlite3 or the file system.
        """
        coverage = self._coverage
        for file, found in coverage_data.by_file.items():
            coverage._collector.data.setdefault(file, set()).update(found)
        coverage._collector.file_tracers.update(coverage_data.tracers)
        # If the rank has imported a package that the controller has not, add that package's files to the
        # report. Also take it off the list, or coverage.py would warn that it was never imported.
        unimported = coverage._inorout.source_pkgs_unmatched
        if any(name not in coverage_data.unimported_packages for name in unimported):
            add = coverage._data.add_arcs if coverage.config.branch else coverage._data.add_lines
            # This does write to the data file. If that fails, it is tried again with the next rank's data.
            with contextlib.suppress(Exception):
                add({})  # `touch_files` works only once the file is marked as holding lines or arcs.
                coverage._data.touch_files(coverage_data.unexecuted_files)
                unimported[:] = [name for name in unimported if name in coverage_data.unimported_packages]


def current_merger() -> CoverageMerger | None:
    """Return a merger for this process's measurement, or None if coverage.py is not measuring."""
    coverage = _running_coverage()
    return None if coverage is None else CoverageMerger(coverage)


class CoverageRecorder:
    """Measures coverage in a rank, from the moment when it is created until ``finish`` is called."""

    def __init__(self, config: CoverageConfig) -> None:
        import coverage  # type: ignore[import-not-found, unused-ignore]

        self._config = config
        # Stop any other measurement, and remove its SIGTERM handler. The rank may have inherited one through
        # a fork, or coverage.py's own support for subprocesses may have started one.
        other = _running_coverage()
        while other is not None:
            other.stop()
            other = _running_coverage()
        sigterm_handler = signal.getsignal(signal.SIGTERM)
        if isinstance(getattr(sigterm_handler, "__self__", None), coverage.Coverage):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        self._coverage: Any = coverage.Coverage(data_file=None, config_file=False)
        vars(self._coverage.config).update(config.settings, sigterm=False, dynamic_context=None)
        with _in_folder_without_warnings(config.folder):
            self._coverage.start()

    def finish(self) -> CoverageData:
        """Stop measuring, and return the data to send to the controller."""
        coverage = self._coverage
        # Measurements form a stack. First stop any that the user's code has started and left running.
        while coverage in coverage._instances:
            coverage.current().stop()
        unexecuted = []
        if self._config.has_unimported_packages:
            # Listing the files may fail, because the user's code may have left mocks in place.
            with _in_folder_without_warnings(self._config.folder), contextlib.suppress(Exception):
                files = coverage._inorout.find_possibly_unexecuted_files()
                unexecuted = [coverage._file_mapper(file) for file, plugin in files if not plugin]
        return self.data(unexecuted)

    def data(self, unexecuted_files: Sequence[str] = ()) -> CoverageData:
        """Return what has been measured so far."""
        coverage = self._coverage
        collector = coverage._collector
        # Copy the data, because other threads may still be running and adding to it.
        by_file = {file: found.copy() for file, found in collector.data.copy().items()}
        return CoverageData(
            by_file, collector.file_tracers, coverage._inorout.source_pkgs_unmatched, list(unexecuted_files)
        )


def _running_coverage() -> Any:
    """Return the ``Coverage`` object that is measuring this process, or None. This imports nothing."""
    coverage_class: Any = getattr(sys.modules.get("coverage"), "Coverage", None)
    return coverage_class.current() if hasattr(coverage_class, "current") else None


@contextlib.contextmanager
def _in_folder_without_warnings(folder: str) -> Iterator[None]:
    """Run the block with ``folder`` as the working directory, if that is possible, and ignore warnings.

    The controller has already shown any warnings about the settings, so the ranks need not repeat them.
    """
    with warnings.catch_warnings(), contextlib.ExitStack() as stack:
        warnings.simplefilter("ignore")
        with contextlib.suppress(OSError):
            stack.callback(os.chdir, os.getcwd())
            os.chdir(folder)
        yield
