"""Tests a lock between processes, and shows that the same test fails when the lock is broken."""

import contextlib

import pytest

fcntl = pytest.importorskip("fcntl")


@contextlib.contextmanager
def try_lock(path, mode):
    """Try to lock the file without waiting, and yield whether that worked. This is the code under test."""
    with open(path, "w") as file:
        try:
            fcntl.flock(file, mode | fcntl.LOCK_NB)
        except BlockingIOError:
            yield False
        else:
            yield True


BROKEN = pytest.mark.xfail(reason="a shared lock keeps nobody out", raises=AssertionError, strict=True)


@pytest.mark.mp(nprocs=3)
@pytest.mark.parametrize(
    "mode", [fcntl.LOCK_EX, pytest.param(fcntl.LOCK_SH, marks=BROKEN)], ids=["sound", "broken"]
)
def test_one_rank_holds_the_lock(mp_world, tmp_path, mode):
    with try_lock(tmp_path / "lock", mode) as has_lock:
        # all_reduce waits for every rank, so no rank releases the lock before all have tried to take it.
        holders = mp_world.all_reduce(int(has_lock))
    assert holders == 1
