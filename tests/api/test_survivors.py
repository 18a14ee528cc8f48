"""Tests for ``World.survivors``."""

import signal

import pytest
from support import die_of

import pytest_mpharness as mph

KILLED = mph.Killed("SIGKILL")


@pytest.mark.mp(nprocs=4, expect={0: KILLED, 2: KILLED})
def test_survivors_recover_twice(mp_world):
    if mp_world.rank == 0:
        die_of(signal.SIGKILL)
    if mp_world.rank == 1:  # The other survivors go straight to the next call.
        with pytest.raises(mph.PeerLost):
            mp_world.barrier()
    world = mp_world.survivors()
    assert (world.ranks, world.size, world.rank) == ([1, 2, 3], 3, mp_world.rank - 1)
    assert world.gather(mp_world.rank, root=1) == ([1, 2, 3] if mp_world.rank == 2 else None)
    assert world.broadcast(b"x" * 100_000 * mp_world.rank) == b"x" * 100_000

    if mp_world.rank == 2:
        die_of(signal.SIGKILL)
    world = world.survivors()
    assert (world.ranks, world.is_main) == ([1, 3], mp_world.rank == 1)
    assert world.all_reduce(mp_world.rank) == 4
    with pytest.raises(mph.PeerLost):
        mp_world.barrier()


@pytest.mark.mp(nprocs=3, start_method="fork")
def test_a_rank_that_has_returned_is_left_out(mp_world):
    assert mp_world.survivors().ranks == mp_world.ranks == [0, 1, 2]
    if mp_world.rank != 1:
        assert mp_world.survivors().all_gather(mp_world.rank) == [0, 2]


@pytest.mark.mp(start_method="fork")
def test_a_different_call_is_an_error_and_not_a_hang(mp_world):
    call = mp_world.barrier if mp_world.rank else mp_world.survivors
    with pytest.raises(mph.CollectiveError, match=r"rank 0: survivors\(\) at .*\n.*rank 1: barrier"):
        call()


@pytest.mark.mp(nprocs=3, start_method="fork", expect={1: KILLED})
def test_errors_stay_within_the_new_world(mp_world):
    if mp_world.rank == 1:
        die_of(signal.SIGKILL)
    world = mp_world.survivors()
    with pytest.raises(mph.CollectiveError, match="different collectives") as caught:
        world.barrier(world.rank)
    assert "not there yet" not in str(caught.value)
    with pytest.raises(ValueError if world.is_main else mph.PeerRefused):
        world.broadcast(1, root=2 if world.is_main else 0)
    assert world.all_reduce(1) == 2
