"""Connects the lower layers of the harness to pytest's capture, debugger, warnings and hooks.

The lower layers do not import pytest. They call the current ``Host`` instead, and each pytest session
installs a ``PytestHost``. The base class documents what each method is for.
"""

from __future__ import annotations

import contextlib
import os
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TextIO

import pytest

from .._host import Host
from . import notes, pytest_version
from .common import DURATIONS_PLUGIN_NAME, RANK, TIMELINE_PLUGIN_NAME

if TYPE_CHECKING:
    from pdb import Pdb

    from .._controller.groups import Group
    from .._model.errors import ProcessException

__tracebackhide__ = True


class PytestHost(Host):
    """The ``Host`` of a process that runs a pytest session."""

    def __init__(
        self,
        config: pytest.Config,
        prepare_launch: Callable[[pytest.Item, str], None],
        command_variables: Callable[[pytest.Item, Mapping[str, str]], dict[str, str]],
    ) -> None:
        """Create the host. The two callbacks come from subpackages that this module may not import.

        Args:
            config: The session's configuration.
            prepare_launch: Called with the test and the start method, when a test launches a function.
            command_variables: Returns the environment variables to add for a command that a test launches.
        """
        super().__init__()
        self._prepare_launch = prepare_launch
        self._command_variables = command_variables
        self._config = config
        self._environ_at_start = dict(os.environ)
        self.item: pytest.Item | None = None  # The test that is running.
        self._hook_errors: list[BaseException] = []  # What `pytest_mp_group_finished` has raised for it.

    def own_streams(self) -> contextlib.AbstractContextManager[object]:
        from . import compat

        return compat.uncaptured(self._config, stdin=True)

    def captures_output(self) -> bool:
        return RANK not in self._config.stash and self._config.getoption("capture", "no") != "no"

    def test_reads_output(self) -> bool:
        return self._descriptor_capture() is not None

    def call_before_output_is_read(self, callback: Callable[[], object]) -> None:
        capture = self._descriptor_capture()
        read = capture.readouterr

        def readouterr() -> object:
            callback()
            return read()

        capture.readouterr = readouterr

    def _descriptor_capture(self) -> Any:
        """Return the value of the running test's ``capfd`` or ``capfdbinary`` fixture, or None."""
        values = getattr(self.item, "funcargs", None) or {}
        return values.get("capfd") or values.get("capfdbinary")

    def wants_output_times(self) -> bool:
        return self._timeline() is not None

    def group_launched(self, group: Group) -> None:
        timeline = self._timeline()
        if timeline is not None:
            timeline.add(group)

    def _timeline(self) -> Any:
        """Return the plugin that collects the timeline, or None if there is none or this is a rank."""
        if RANK in self._config.stash:
            return None
        return self._config.pluginmanager.get_plugin(TIMELINE_PLUGIN_NAME)

    @contextlib.contextmanager
    def debugging(self) -> Iterator[None]:
        """Call pytest's debugger hooks around the block, in which a rank is at a debugger's prompt.

        Those hooks stop the timers of pytest-timeout and of faulthandler.
        """
        import pdb

        debugger = pdb.Pdb(readrc=False)
        self._config.hook.pytest_enter_pdb(config=self._config, pdb=debugger)
        try:
            yield
        finally:
            self._config.hook.pytest_leave_pdb(config=self._config, pdb=debugger)

    def debugger(self, header: str | None = None, **options: Any) -> Pdb:
        from . import compat

        return compat.pytest_debugger(header=header, **options)

    def test_id(self) -> str | None:
        return self.item.nodeid if self.item else None

    def preparations(self, start_method: str) -> list[Callable[[], object]]:
        if self.item is None:
            return []
        self._prepare_launch(self.item, start_method)
        functions: list[Callable[[], object]] = self.item.ihook.pytest_mp_prepare_rank(
            item=self.item, is_rank_test=False
        )
        return functions

    def command_variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        return {} if self.item is None else self._command_variables(self.item, environ)

    def project_root(self) -> str:
        return str(self._config.rootpath)

    def listen_address(self) -> str:
        from .settings import settings_of

        return settings_of(self._config).defaults.listen

    def temporary_root(self) -> str | None:
        from . import compat

        has_factory = self._config.pluginmanager.has_plugin("tmpdir") and RANK not in self._config.stash
        return str(compat.base_temp(self._config)) if has_factory else None

    def environ_at_start(self) -> Mapping[str, str] | None:
        return None if RANK in self._config.stash else self._environ_at_start

    def skip_test(self, reason: str) -> None:
        from . import compat

        if self.item is not None:
            raise compat.skip_at_test_location(reason)

    def as_skip(self, error: ProcessException, reason: str) -> ProcessException:
        from .launch_skips import Skipped

        return error if self.item is None else Skipped(error, reason)

    def note(self, text: str, *, is_detail: bool = False) -> None:
        """Add a note to the terminal summary. A detail is shown only under ``-v`` or ``--mp-durations``."""
        config = self._config
        if (
            not is_detail
            or config.get_verbosity() > 0
            or config.pluginmanager.has_plugin(DURATIONS_PLUGIN_NAME)
        ):
            notes.add(config, text)

    def warn(self, message: str) -> None:
        self._warn(pytest.PytestWarning, message)

    def warn_of_exception(self, message: str, *, in_thread: bool) -> None:
        if in_thread:
            self._warn(pytest.PytestUnhandledThreadExceptionWarning, message)
        else:
            self._warn(pytest.PytestUnraisableExceptionWarning, message)

    def _warn(self, category: type[pytest.PytestWarning], message: str) -> None:
        from .._util.text import encodable

        if self.item is None:
            warnings.warn(category(encodable(message)), stacklevel=1)
        else:
            self.item.warn(category(encodable(message)))

    def group_finished(self, group: Group) -> None:
        """Record the group's timing and call ``pytest_mp_group_finished``, except inside a rank."""
        if self.item is not None and RANK not in self._config.stash:
            from .._api.process_group import process_group_of

            durations = self._config.pluginmanager.get_plugin(DURATIONS_PLUGIN_NAME)
            if durations is not None:
                durations.add(group)
            hook = self.item.ihook.pytest_mp_group_finished
            try:
                if hook.get_hookimpls():
                    hook(item=self.item, group=process_group_of(group))
            except (Exception, pytest.fail.Exception) as error:
                # A group may finish at a point where the test cannot fail, such as while its report is being
                # made. So `end_test` raises the error later.
                self._hook_errors.append(error)

    def end_test(self) -> None:
        """Forget the current test, and raise the first error of ``pytest_mp_group_finished``, if any."""
        errors = self._hook_errors
        self._hook_errors = []
        self.item = None
        if errors:
            raise errors[0]

    def stop_capturing(self) -> None:
        """Stop pytest from capturing output, logs and warnings in a forked rank that runs a function."""
        with pytest_version.checked():
            from . import compat

            compat.forget_captures(self._config)
            compat.stop_recording(self._config)
        warnings.showwarning = print_warning


def print_warning(
    message: Warning | str,
    category: type[Warning],
    filename: str,
    lineno: int,
    file: TextIO | None = None,
    line: str | None = None,
) -> None:
    """Print a warning, as ``warnings.showwarning`` does by default when pytest is not recording warnings."""
    (file or sys.stderr).write(warnings.formatwarning(message, category, filename, lineno, line))
