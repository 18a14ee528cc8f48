"""Rank tests: the body runs in every rank, and the test has one verdict."""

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
    """Module scope: made once, in pytest's own process. The ranks get the path."""
    path = tmp_path_factory.mktemp("db") / "jobs.sqlite"
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("create table jobs (owner integer)")
    return path


@pytest.fixture
def connection(database):
    """Function scope: each rank opens its own."""
    with closing(sqlite3.connect(database, timeout=30)) as connection:
        yield connection


@pytest.mark.mp(nprocs=3)
def test_concurrent_writers_keep_their_own_rows(connection):
    with connection:
        row = connection.execute("insert into jobs values (?)", [os.getpid()]).lastrowid
    assert connection.execute("select owner from jobs where rowid = ?", [row]).fetchone() == (os.getpid(),)


@pytest.mark.mp(nprocs=3, expect={0: mph.Stopped(), 1: mph.Killed("SIGABRT")})
def test_ranks_may_be_meant_to_end_differently(mp_rank):
    if mp_rank == 0:
        threading.Event().wait()  # serves until the others have ended
    if mp_rank == 1:
        os.abort()
