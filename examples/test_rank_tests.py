"""Examples of rank tests. The body of a rank test runs in every rank, and pytest reports it as one test."""

import os
import sqlite3
import threading
from contextlib import closing

import pytest

import pytest_mpharness as mph


def shard(rows, rank, size):
    return rows[rank::size]


@pytest.mark.mp(nprocs=[2, 3])
def test_every_rank_gets_a_fair_share(mp_rank):
    size = int(os.environ["MP_WORLD_SIZE"])
    assert len(shard(range(12), mp_rank, size)) == 12 // size


@pytest.fixture(scope="module")
def database(tmp_path_factory):
    """Create a database. A module fixture runs once, in pytest's own process, and the ranks get its value."""
    path = tmp_path_factory.mktemp("db") / "jobs.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("create table jobs (owner integer)")
    return path


@pytest.fixture
def connection(database):
    """Connect to the database. A function fixture runs in each rank, so each has its own connection."""
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        yield connection


@pytest.mark.mp(nprocs=3)
def test_concurrent_writers_keep_their_own_rows(connection):
    with connection:
        row_id = connection.execute("insert into jobs values (?)", [os.getpid()]).lastrowid
    stored = connection.execute("select owner from jobs where rowid = ?", [row_id]).fetchone()
    assert stored == (os.getpid(),)


@pytest.mark.mp(nprocs=3, expect={0: mph.Stopped(), 1: mph.Killed("SIGABRT")})
def test_ranks_may_be_meant_to_end_differently(mp_rank):
    if mp_rank == 0:
        threading.Event().wait()  # The harness stops this rank once the others have ended.
    if mp_rank == 1:
        os.abort()
