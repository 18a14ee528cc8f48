"""pytest as the host of the core: its capture, its debugger and our hook."""

from __future__ import annotations

import contextlib
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TextIO

import pytest

from .._host import Host
from . import notes, pytest_version
from .common import DURATIONS, RANK

if TYPE_CHECKING:
    from pdb import Pdb

    from .._controller.groups import Group

__tracebackhide__ = True


class PytestHost(Host):
    def __init__(
        self,
        config: pytest.Config,
        prepare_launch: Callable[[pytest.Item, str], None],
        command_variables: Callable[[pytest.Item, Mapping[str, str]], dict[str, str]],
    ) -> None:
        super().__init__()
        self._prepare_launch = prepare_launch
        self._command_variables = command_variables
        self._config = config
        self.item: pytest.Item | None = None  # the test that runs
        self._hook_errors: list[BaseException] = []

    def own_streams(self) -> contextlib.AbstractContextManager[object]:
        from . import compat

        return compat.uncaptured(self._config, stdin=True)

    def captures_output(self) -> bool:
        return RANK not in self._config.stash and self._config.getoption("capture", "no") != "no"

    @contextlib.contextmanager
    def debugging(self) -> Iterator[None]:
        """These hooks stop the timers of pytest-timeout and of faulthandler."""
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

    def note(self, text: str, *, is_detail: bool = False) -> None:
        config = self._config
        if not is_detail or config.get_verbosity() > 0 or config.pluginmanager.has_plugin(DURATIONS):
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
        if self.item is not None and RANK not in self._config.stash:
            from .._api.process_group import process_group_of

            if durations := self._config.pluginmanager.get_plugin(DURATIONS):
                durations.add(group)
            try:
                self.item.ihook.pytest_mp_group_finished(item=self.item, group=process_group_of(group))
            except (Exception, pytest.fail.Exception) as error:
                self._hook_errors.append(error)  # a group may finish where nothing can fail, as in a report

    def end_test(self) -> None:
        errors, self._hook_errors, self.item = self._hook_errors, [], None
        if errors:
            raise errors[0]

    def leave(self) -> None:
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
    """What Python does where no pytest records."""
    (file or sys.stderr).write(warnings.formatwarning(message, category, filename, lineno, line))
