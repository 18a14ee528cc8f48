"""The pytest entry point: the options, the marker and the fixtures. It is cheap to import."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from . import hookspecs
from ._model.option_table import DEFAULTS, KEYWORDS
from ._plugin import flags, notes, pytest_version
from ._plugin.common import DURATIONS, RANK, reject
from ._plugin.controller import lifecycle

if TYPE_CHECKING:
    from ._api.context import Context
    from ._plugin.settings import Settings
    from ._rank.world import World

__tracebackhide__ = True

_MARKER_HELP = (
    "mp(nprocs=2, start_method=None, driver=None, **options): run the test's body in every rank or, "
    "if it takes mp_context, set the defaults of its launches. The other options are "
    + ", ".join(name for name in KEYWORDS if name not in ("nprocs", "start_method"))
    + ", reuse, and the lists of fixture names shared and per_rank."
)


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER_HELP)
    _explicit_settings(config)  # so that a wrong value is a usage error
    config.pluginmanager.register(lifecycle.Lifecycle(config), "mpharness-lifecycle")
    config.pluginmanager.register(notes.Summary(), "mpharness-notes")
    if (count := config.getoption("mp_durations")) is not None:
        from ._plugin.durations import Durations

        if count < 0:
            raise pytest.UsageError(
                f"--mp-durations={count}: give the number of groups to list, or 0 for all."
            )
        config.pluginmanager.register(Durations(count), DURATIONS)


def pytest_report_header(config: pytest.Config) -> str:
    settings = _explicit_settings(config)
    methods = (DEFAULTS.start_method,) if settings is None else settings.methods
    defaults = DEFAULTS if settings is None else settings.defaults
    nprocs, timeout = defaults.nprocs, defaults.timeout
    limit = "none" if timeout is None else f"{timeout:g}s"
    return f"mpharness: start_methods={','.join(methods)}, nprocs={nprocs}, timeout={limit}"


@pytest.fixture(scope="session")
def mp_rank(pytestconfig: pytest.Config) -> int:
    """The number of this rank, from 0, in a test marked with @pytest.mark.mp."""
    _insist_on_a_rank(pytestconfig, "mp_rank")
    return pytestconfig.stash[RANK]


@pytest.fixture(scope="session")
def mp_world(pytestconfig: pytest.Config) -> World:
    """The ranks of a test marked with @pytest.mark.mp: barrier(), broadcast(), all_reduce() and their kin."""
    from ._rank.world import current_world

    _insist_on_a_rank(pytestconfig, "mp_world")
    return current_world()


@pytest.fixture(scope="session")
def mp_torch(mp_world: World) -> Iterator[Any]:
    """An initialised default torch.distributed process group in each rank. The value is its torch.device."""
    from ._plugin import compat
    from ._rank.torch_distributed import TooFewGpus, leave_to_the_exit, torch_process_group

    try:
        with torch_process_group() as device:
            yield device
            leave_to_the_exit()
    except TooFewGpus as error:
        raise compat.skipped_here(str(error)) from None


@pytest.fixture
def mp_start_method(request: pytest.FixtureRequest) -> str:
    """The test's start method. A test that uses it runs once for each selected method."""
    method: str = lifecycle.planning().run_of(request.node).options.start_method
    return method


@pytest.fixture
def mp_context(request: pytest.FixtureRequest) -> Iterator[Context]:
    """A multiprocessing context for the test's start method, with start_processes(), launch() and
    executor(). The body of a test that takes it runs once, and what these start is gone afterwards.
    """
    yield from lifecycle.planning().run_of(request.node).context()


def _explicit_settings(config: pytest.Config) -> Settings | None:
    """Return the settings, or None if no flag or ini key is set. Most runs then import no parser."""
    if not flags.any_is_set(config):
        return None
    from ._plugin.settings import settings_of

    return settings_of(config)


def _insist_on_a_rank(config: pytest.Config, fixture: str) -> None:
    if RANK not in config.stash:
        with pytest_version.checked():
            from ._plugin.driver_run import amend_reports
            from ._plugin.markers import needs_a_rank

        amend_reports(config)
        reject(needs_a_rank(fixture))
