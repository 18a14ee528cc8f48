"""Bugs in pinned releases of real libraries, in the same form as ``corpus.py``.

A twin uses the library in a way that avoids the bug. These need the packages of ``tox -e explore``.
"""

import os
import shutil

import diskcache
import filelock
import pytest
from prometheus_client import CollectorRegistry, Counter, multiprocess, values
from tinydb import TinyDB

import pytest_mpharness as mph

pytestmark = pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])
finds = pytest.mark.finds


@finds(r"rename lock -> lock\.break\.<pid\d> +_soft\.py:\d+")
def test_filelock_breaks_a_stale_lock_twice(mp_context, tmp_path, fixed):
    def die_holding(rank):
        lock = filelock.SoftFileLock(tmp_path / "lock")
        lock.acquire()
        os._exit(0)

    def work(rank):
        lock_class = filelock.FileLock if fixed else filelock.SoftFileLock
        with lock_class(tmp_path / "lock", timeout=10):
            (tmp_path / "inside").mkdir()
            (tmp_path / "inside").rmdir()

    mp_context.start_processes(die_holding, nprocs=1, expect=mph.Exits(0))
    mp_context.start_processes(work, explore="orders")


@pytest.fixture
def database(tmp_path):
    with TinyDB(tmp_path / "db") as db:
        db.insert_multiple([{"n": 1}, {"n": 2}])
    return tmp_path / "db"


@finds("KILLED before: truncate db")
def test_tinydb_is_killed_as_it_removes_a_row(mp_context, database, fixed):
    def remove(rank):
        path = shutil.copy(database, f"{database}.new") if fixed else database
        with TinyDB(path) as db:
            db.remove(doc_ids=[2])
        os.replace(path, database)

    mp_context.start_processes(remove, nprocs=1, explore="kills")
    with TinyDB(database) as db:
        assert db.get(doc_id=1) == {"n": 1}


@finds("assert 3 == 4|already exists|JSONDecodeError")
def test_tinydb_loses_an_insert(mp_context, database, fixed):
    def insert(rank):
        with filelock.FileLock(f"{database}.lock{'' if fixed else rank}"), TinyDB(database) as db:
            db.insert({"n": 3})

    mp_context.start_processes(insert, explore="orders")
    with TinyDB(database) as db:
        assert len(db) == 4


@finds("KILLED before: truncate counter_")
def test_prometheus_client_cannot_read_a_killed_workers_file(mp_context, tmp_path, fixed):
    def count(rank):
        os.environ["PROMETHEUS_MULTIPROC_DIR"] = str(tmp_path)
        values.ValueClass = values.MultiProcessValue()
        Counter("requests", "The number of requests.", registry=None).inc()

    mp_context.start_processes(count, nprocs=1, explore="kills")
    for file in tmp_path.iterdir():
        if fixed and file.stat().st_size == 0:
            file.unlink()
    metrics = multiprocess.MultiProcessCollector(CollectorRegistry(), tmp_path).collect()
    assert {metric.name for metric in metrics} <= {"requests"}


@finds("assert 1 == 2")
def test_diskcache_without_a_transaction(mp_context, tmp_path, fixed):
    def count(rank):
        with diskcache.Cache(tmp_path) as cache:
            if fixed:
                cache.incr("count")
            else:
                cache["count"] += 1

    with diskcache.Cache(tmp_path, sqlite_synchronous=0) as cache:
        cache["count"] = 0
    mp_context.start_processes(count, explore="orders")
    with diskcache.Cache(tmp_path) as cache:
        assert cache["count"] == 2
