"""Fixtures in rank tests: one for all ranks, or one in each."""

import sqlite3

import pytest

import pytest_mpharness as mph


@pytest.fixture(scope="session")
def database(tmp_path_factory):
    """Its scope is wide, so it runs once, and the ranks get its value."""
    path = tmp_path_factory.mktemp("data") / "words.db"
    connection = sqlite3.connect(path)
    connection.executescript("create table words (word); insert into words values ('zero'), ('one');")
    connection.close()
    return path


@mph.per_rank
@pytest.fixture(scope="session")
def connection(database):
    """A connection cannot cross processes."""
    connection = sqlite3.connect(database)
    yield connection
    connection.close()


@pytest.mark.mp(nprocs=2)
def test_each_rank_reads_its_row(mp_rank, connection):
    row = connection.execute("select word from words where rowid = ?", [mp_rank + 1]).fetchone()
    assert row == (["zero", "one"][mp_rank],)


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
