"""Shows how to choose whether a fixture runs in each rank, or once for all ranks."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import pytest_mpharness as mph


@mph.per_rank
@pytest.fixture(scope="session")
def executor():
    """Give each rank its own thread pool.

    A session fixture normally runs once, in pytest's own process. Threads cannot be sent to ranks, so this
    one needs ``@per_rank``.
    """
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.mark.mp(nprocs=2)
def test_each_rank_has_its_own_threads(executor):
    assert executor.submit(os.getpid).result() == os.getpid()


@mph.shared
@pytest.fixture
def queue(mp_context):
    """Create one queue for all ranks. Without ``@shared``, each rank would create its own."""
    return mp_context.SimpleQueue()


@pytest.mark.mp(nprocs=2)
def test_ranks_talk_through_a_shared_queue(mp_rank, queue):
    if mp_rank == 0:
        queue.put("hello")
    else:
        assert queue.get() == "hello"
