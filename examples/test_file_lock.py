"""A test of a cross-process lock, and the proof that it fails when the lock is broken."""

import contextlib

import pytest

fcntl = pytest.importorskip("fcntl")


@contextlib.contextmanager
def try_lock(path, mode):
    """The code under test. It gives whether this process has got the lock."""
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
    with try_lock(tmp_path / "lock", mode) as has_it:
        holders = mp_world.all_reduce(int(has_it))  # nobody lets go before all have tried
    assert holders == 1
