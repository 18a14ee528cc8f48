"""Fixtures in rank tests: one for all ranks, or one in each."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

import pytest_mpharness as mph


@mph.per_rank
@pytest.fixture(scope="session")
def executor():
    """Its scope would put it in pytest's own process, but threads cannot be sent to ranks."""
    with ThreadPoolExecutor() as executor:
        yield executor


@pytest.mark.mp(nprocs=2)
def test_each_rank_has_its_own_threads(executor):
    assert executor.submit(os.getpid).result() == os.getpid()


@mph.shared
@pytest.fixture
def queue(mp_context):
    """Without @shared each rank would have a queue of its own."""
    return mp_context.SimpleQueue()


@pytest.mark.mp(nprocs=2)
def test_ranks_talk_through_a_shared_queue(mp_rank, queue):
    if mp_rank == 0:
        queue.put("hello")
    else:
        assert queue.get() == "hello"
