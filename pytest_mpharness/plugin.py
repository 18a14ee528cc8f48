"""The pytest entry point: the options, the marker and the fixtures. It is cheap to import."""

from __future__ import annotations

from collections.abc import Generator, Iterator
from typing import TYPE_CHECKING, Any

import pytest

from . import hookspecs
from ._pytest_side import cases, hosting, internals, lifecycle, markers, settings
from ._pytest_side.keys import RANK, SETTINGS
from ._pytest_side.refusals import refuse

if TYPE_CHECKING:
    from ._toolkit.context import Context
    from ._toolkit.world import World

__tracebackhide__ = True


def pytest_addhooks(pluginmanager: pytest.PytestPluginManager) -> None:
    pluginmanager.add_hookspecs(hookspecs)


def pytest_addoption(parser: pytest.Parser) -> None:
    settings.add_options(parser)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", markers.HELP)
    config.stash[SETTINGS] = settings.read_settings(config)
    config.pluginmanager.register(lifecycle.Lifecycle(config), "mpharness-lifecycle")
    if config.getoption("usepdb", False):
        config.pluginmanager.register(hosting.PostMortemFilter(config), "mpharness-post-mortem")


def pytest_report_header(config: pytest.Config) -> str:
    return config.stash[SETTINGS].header()


@pytest.hookimpl(wrapper=True)
def pytest_generate_tests(metafunc: pytest.Metafunc) -> Generator[None]:
    result = yield  # the others first: their parameters may carry markers
    cases.parametrize(metafunc, metafunc.config.stash[SETTINGS])
    return result


@pytest.fixture(scope="session")
def mp_rank(pytestconfig: pytest.Config) -> int:
    """The number of this rank, from 0, in a test marked with @pytest.mark.mp."""
    if RANK not in pytestconfig.stash:
        refuse(markers.needs_a_rank("mp_rank"))
    return pytestconfig.stash[RANK]


@pytest.fixture(scope="session")
def mp_world(pytestconfig: pytest.Config) -> World:
    """The ranks of a test marked with @pytest.mark.mp: barrier(), broadcast(), all_reduce() and their kin."""
    from ._toolkit.world import current_world

    if RANK not in pytestconfig.stash:
        refuse(markers.needs_a_rank("mp_world"))
    return current_world()


@pytest.fixture(scope="session")
def mp_torch(mp_world: World) -> Iterator[Any]:
    """An initialised default torch.distributed process group in each rank. The value is its torch.device."""
    from ._toolkit.torch_groups import TooFewGpus, torch_process_group

    try:
        with torch_process_group() as device:
            yield device
    except TooFewGpus as error:
        raise internals.skipped_here(str(error)) from None


@pytest.fixture
def mp_start_method(request: pytest.FixtureRequest) -> str:
    """The test's start method. A test that uses it runs once for each selected method."""
    return lifecycle.run_of(request.node).options.start_method


@pytest.fixture
def mp_context(request: pytest.FixtureRequest) -> Iterator[Context]:
    """A multiprocessing context for the test's start method, with start_processes().

    Whatever it has started is gone after the test.
    """
    yield from lifecycle.run_of(request.node).context()
