"""Uses of the public API for mypy to check. ``installs.py`` runs mypy on this file, which is never executed.

In strict mode, mypy rejects an ignore comment that is not needed. Each one below therefore asserts that mypy
finds the mistake on its line.
"""

import re
import signal
import sys
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path

import pytest
from typing_extensions import assert_type

import pytest_mpharness as mph


def launching(folder: Path) -> None:
    group = mph.spawn(lambda rank, x: x, args=(1,), nprocs=2, join=False, expect={0: mph.Exits(3)})
    assert_type(group, mph.ProcessGroup)
    assert_type(group.join(timeout=1, grace_period=0.5), bool)
    assert_type(group.wait(), list[mph.Outcome])
    assert_type(group.wait()[0].exit_code, int | None)
    assert_type(group.pids(), list[int])
    assert_type(group.log_dir, Path | None)
    assert_type(group.wait_for_output("up"), re.Match[str])
    assert_type(group.lines(), list[str])
    assert_type(group[0].lines(follow=True), Iterator[str])
    assert_type(group["server", 0].stdout, str)
    group[0].send_signal(signal.SIGTERM)
    mph.start_processes(abs, nprocs="2")  # type: ignore[arg-type]
    group.join(timeout="1")  # type: ignore[arg-type]
    _ = group.state == "done"  # type: ignore[comparison-overlap]
    _ = group.wait()[0].kind == "crashed"  # type: ignore[comparison-overlap]

    server = mph.Role("server", [sys.executable, folder, 80], ready="up", expect=mph.Stopped(graceful=True))
    with mph.launch(server, mph.Role("client", abs, nprocs=3)) as cast:
        assert_type(cast, mph.ProcessGroup)


def context() -> None:
    context = mph.get_context("spawn")
    assert_type(context.start_method, str)
    assert_type(context.free_port(), int)
    assert_type(context.plan(mph.Role("it", ["true"]))[0].argv, list[str] | None)
    assert_type(context.compare_start_times(abs).speedup, float)
    assert_type(context.executor(2), mph.Executor)
    context.assert_dead([1234], within=1)
    context.Process(target=context.Queue().put, args=(1,)).start()


def reused_ranks() -> None:
    with mph.Executor(2, job_timeout=5) as executor:
        assert_type(executor.submit(len, "abc"), Future[int])
        executor.submit(len, 5)  # type: ignore[arg-type]
    with mph.RankPool(2, initializer=print) as pool:
        assert_type(pool, mph.RankPool)


def in_a_rank() -> None:
    world = mph.current_world()
    assert_type(world.is_main, bool)
    assert_type(world.broadcast("text"), str)
    assert_type(world.gather(1.5), list[float] | None)
    assert_type(world.all_gather(world.rank), list[int])
    world.barier()  # type: ignore[attr-defined]
    mph.die_with_parent("SIGTERM")
    with mph.torch_process_group("gloo"):
        pass


def annotated(mp_context: mph.Context, mp_world: mph.World, refused: mph.PeerRefused) -> mph.CollectiveError:
    assert_type(mp_context.free_port(), int)
    assert_type(mp_world.rank, int)
    return refused


def failures(
    error: mph.ProcessExitedException, late: mph.ProcessTimeoutException, lost: mph.PeerLost
) -> None:
    assert_type(error.exit_code, int)
    assert_type(error.outcomes, list[mph.Outcome])
    _bases: tuple[mph.ProcessException, TimeoutError, RuntimeError] = error, late, lost
    mph.Killed("SIGABRT", stderr=re.compile("abort"))
    mph.Raises(ValueError, match="bad")
    mph.Raises(ValueError())  # type: ignore[arg-type]
    mph.Exited(1)  # type: ignore[attr-defined]


@mph.shared
@pytest.fixture
def one_for_all() -> int:
    return 1


@mph.per_rank
@pytest.fixture(scope="session")
def one_for_each() -> str:
    return mph.ENV_VAR_PARALLEL_START
