"""The pytest entry point, which declares the options, the marker and the fixtures.

pytest imports this module in every session, in the controller and in ranks, even if no test uses the harness.
It must be cheap to import, so the heavy modules are imported inside the functions that need them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from . import hookspecs
from ._model.option_table import DEFAULTS, KEYWORDS
from ._plugin import flags, late_markers, notes, pytest_version
from ._plugin.common import DURATIONS_PLUGIN_NAME, RANK, REPLAY_PLUGIN_NAME, TIMELINE_PLUGIN_NAME, reject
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
_GPUS_MARKER_HELP = "mp_gpus: selects, with -m or -k, the tests whose mp marker or backend needs GPUs."


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    flags.declare(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", _MARKER_HELP)
    config.addinivalue_line("markers", _GPUS_MARKER_HELP)
    # Read the settings at start-up, so that an invalid value is reported as a usage error.
    settings = _explicit_settings(config)
    isolates = settings is not None and settings.isolate
    runs_torch_classes = settings is not None and settings.torch_classes
    hooks = lifecycle.Lifecycle(config, isolates=isolates, runs_torch_classes=runs_torch_classes)
    config.pluginmanager.register(hooks, "mpharness-lifecycle")
    config.pluginmanager.register(notes.Summary(), "mpharness-notes")
    count = config.getoption("mp_durations")
    if count is not None:
        from ._plugin.durations import Durations

        if count < 0:
            raise pytest.UsageError(
                f"--mp-durations={count}: give the number of groups to list, or 0 for all."
            )
        config.pluginmanager.register(Durations(count), DURATIONS_PLUGIN_NAME)
    if config.getoption("mp_timeline") is not None:
        from ._plugin.timeline import Timeline

        config.pluginmanager.register(Timeline(config), TIMELINE_PLUGIN_NAME)
    if config.getoption("mp_replay") is not None:
        from ._plugin.replay import Replay

        config.pluginmanager.register(Replay(config), REPLAY_PLUGIN_NAME)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    # At this module's place among the plugins, the hook runs after a conftest has added its markers, and
    # before pytest applies -m and -k.
    if config.getoption("markexpr", None) or config.getoption("keyword", None):
        marked = [item for item in items if late_markers.count(item)]
        if marked:
            with contextlib.suppress(pytest_version.UnsupportedPytest), pytest_version.checked():
                from ._plugin.markers import mark_gpu_tests

                mark_gpu_tests(marked)


def pytest_report_header(config: pytest.Config) -> str:
    settings = _explicit_settings(config)
    methods = (DEFAULTS.start_method,) if settings is None else settings.methods
    defaults = DEFAULTS if settings is None else settings.defaults
    nprocs, timeout = defaults.nprocs, defaults.timeout
    limit = "none" if timeout is None else f"{timeout:g}s"
    header = f"mpharness: start_methods={','.join(methods)}, nprocs={nprocs}, timeout={limit}"
    if defaults.launcher is not None:
        header += f", launcher={defaults.launcher[0]}, listen={defaults.listen}"
    return ", ".join([header, *(name for name in flags.SWITCHES if getattr(settings, name, False))])


@pytest.fixture(scope="session")
def mp_rank(pytestconfig: pytest.Config) -> int:
    """Return the number of the current rank, counted from 0. Use it in a test marked ``@pytest.mark.mp``.

    It is an error to request this fixture outside the ranks of a rank test. A fixture that depends on it runs
    in each rank, whatever its scope.

    Returns:
        An integer from 0 to ``nprocs - 1``.
    """
    _require_rank(pytestconfig, "mp_rank")
    return pytestconfig.stash[RANK]


@pytest.fixture(scope="session")
def mp_world(pytestconfig: pytest.Config) -> World:
    """Return the object through which the ranks of a ``@pytest.mark.mp`` test wait and exchange values.

    It is an error to request this fixture outside the ranks of a rank test. A fixture that depends on it runs
    in each rank, whatever its scope.

    Returns:
        The rank's ``World``, which has collectives such as ``barrier()``, ``broadcast()`` and
            ``all_reduce()``.
    """
    from ._rank.world import current_world

    _require_rank(pytestconfig, "mp_world")
    return current_world()


@pytest.fixture(scope="session")
def mp_torch(mp_world: World) -> Iterator[Any]:
    """Initialise the default ``torch.distributed`` process group in each rank, and return the rank's device.

    The option ``torch_backend`` selects the backend, which is gloo by default. The test is skipped if the
    backend needs a GPU for each rank and the machine has too few. It is an error to request this fixture
    outside the ranks of a rank test.

    Returns:
        The ``torch.device`` that this rank should use.
    """
    from ._plugin import compat
    from ._rank.torch_distributed import TooFewGpus, keep_open_until_exit, torch_process_group

    try:
        with torch_process_group() as device:
            yield device
            keep_open_until_exit()
    except TooFewGpus as error:
        raise compat.skip_at_test_location(str(error)) from None


@pytest.fixture
def mp_start_method(request: pytest.FixtureRequest) -> str:
    """Return the test's start method. A test that uses this fixture runs once for each selected method.

    Returns:
        ``"fork"``, ``"spawn"`` or ``"forkserver"``.
    """
    method: str = lifecycle.planning().run_of(request.node).options.start_method
    return method


@pytest.fixture
def mp_context(request: pytest.FixtureRequest) -> Iterator[Context]:
    """Return a multiprocessing context that launches processes with the test's start method.

    A test that takes this fixture is a driver test by default: its body runs once, in the controller. Any
    process that the context has started is stopped when the test ends. If a group has failed and the test
    never joined, waited for or cancelled it, that failure is reported for the test.

    Returns:
        A ``Context``. It has the usual methods of a multiprocessing context, and also ``start_processes()``,
            ``launch()`` and ``executor()``.
    """
    yield from lifecycle.planning().run_of(request.node).context()


def _explicit_settings(config: pytest.Config) -> Settings | None:
    """Return the settings, or None if no flag or ini key is set.

    Most sessions set none, and so never import the code that parses them.
    """
    if not flags.any_is_set(config):
        return None
    from ._plugin.settings import settings_of

    return settings_of(config)


def _require_rank(config: pytest.Config, fixture: str) -> None:
    """Fail the test that has requested ``fixture``, unless this process is a rank of a rank test."""
    if RANK not in config.stash:
        with pytest_version.checked():
            from ._plugin.driver_run import amend_reports
            from ._plugin.markers import needs_a_rank

        amend_reports(config)  # This keeps an xfail marker from hiding the error.
        reject(needs_a_rank(fixture))
