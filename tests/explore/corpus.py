"""Small programs with a known bug, each with a fixed twin. A search must find the bug, and pass the twin.

Each test has the parameter ``fixed``. The marker ``finds`` gives a pattern that the bug's report must
contain. ``test_corpus.py`` runs this file in a pytest of its own, and ``trust.py`` measures false alarms and
replays.
"""

import asyncio
import contextlib
import ctypes
import datetime
import dbm.dumb
import fcntl
import json
import multiprocessing
import os
import shutil
import sqlite3
import subprocess
import threading
import time
from time import monotonic

import pytest

import pytest_mpharness as mph

pytestmark = pytest.mark.parametrize("fixed", [False, True], ids=["bug", "fixed"])
finds = pytest.mark.finds
orders = pytest.mark.mp(explore="orders")


def critical_section(folder):
    """Raise FileExistsError if another process is in this function too."""
    (folder / "inside").mkdir()
    (folder / "inside").rmdir()


@contextlib.contextmanager
def flocked(path):
    with open(path, "a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def create_exclusively(path):
    """Return whether this call has created the file."""
    try:
        os.close(os.open(path, os.O_CREAT | os.O_EXCL))
    except FileExistsError:
        return False
    return True


def replace_file(path, text):
    temporary = path.with_name(f"{path.name}.{os.getpid()}")
    temporary.write_text(text)
    temporary.replace(path)


# Files


@finds("FileExistsError")
@orders
def test_check_then_create(tmp_path, fixed):
    if not (tmp_path / "out").exists():
        (tmp_path / "out").mkdir(exist_ok=fixed)


@finds("JSONDecodeError")
@orders
def test_reading_a_half_written_file(tmp_path, mp_rank, fixed):
    path = tmp_path / "config"
    if mp_rank == 1:
        assert not path.exists() or json.loads(path.read_text()) == {"ready": True}
    elif fixed:
        replace_file(path, '{"ready": true}')
    else:
        path.write_text('{"ready": true}')


@finds("FileNotFoundError")
@orders
def test_one_temporary_name_for_all(tmp_path, mp_rank, fixed):
    temporary = tmp_path / (f"part{mp_rank}" if fixed else "part")
    temporary.write_text("data")
    temporary.replace(tmp_path / "cache")


@finds("FileNotFoundError")
def test_listing_files_that_a_peer_removes(mp_context, tmp_path, fixed):
    def clean(rank):
        for path in tmp_path.iterdir():
            path.unlink(missing_ok=fixed)

    (tmp_path / "old").touch()
    mp_context.start_processes(clean, explore="orders")
    assert not list(tmp_path.iterdir())


@finds("assert 1 == 2")
def test_appending_at_a_remembered_offset(mp_context, tmp_path, fixed):
    def log(rank):
        with open(tmp_path / "log", "a" if fixed else "r+") as file:
            file.seek(0, os.SEEK_END)
            file.write(f"rank {rank}\n")

    (tmp_path / "log").touch()
    mp_context.start_processes(log, explore="orders")
    assert len((tmp_path / "log").read_text().splitlines()) == 2


# File locks


@finds("assert '1' == '2'")
def test_unlocking_before_the_flush(mp_context, tmp_path, fixed):
    def count(rank):
        with open(tmp_path / "count", "r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            value = int(file.read())
            file.seek(0)
            file.write(str(value + 1))
            if fixed:
                file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)

    (tmp_path / "count").write_text("0")
    mp_context.start_processes(count, explore="orders")
    assert (tmp_path / "count").read_text() == "2"


@finds("FileExistsError")
@pytest.mark.mp(nprocs=3, explore="orders")
def test_removing_the_lock_file(tmp_path, fixed):
    with flocked(tmp_path / "lock"):
        critical_section(tmp_path)
        if not fixed:
            (tmp_path / "lock").unlink(missing_ok=True)


@finds("FileExistsError")
@orders
def test_closing_another_descriptor_drops_an_fcntl_lock(tmp_path, fixed):
    with open(tmp_path / "lock", "a+") as file:
        fcntl.lockf(file, fcntl.LOCK_EX)
        if fixed:
            file.read()
        else:
            (tmp_path / "lock").read_text()
        critical_section(tmp_path)


@finds(r"deadlock: rank \d waits to lock \w, which rank \d holds")
@orders
def test_file_locks_in_opposite_orders(tmp_path, mp_rank, fixed):
    first, second = "ab" if fixed or mp_rank == 0 else "ba"
    with flocked(tmp_path / first), flocked(tmp_path / second):
        pass


# SQLite


@finds("assert 1 == 2")
def test_sqlite_lost_update(mp_context, tmp_path, fixed):
    def connect():
        return contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None))

    def count(rank):
        with connect() as db:
            db.execute("pragma synchronous = off")
            if fixed:
                db.execute("begin immediate")
            [(value,)] = db.execute("select value from counter")
            db.execute("update counter set value = ?", (value + 1,))
            db.commit()

    with connect() as db:
        db.executescript("pragma synchronous = off; create table counter as select 0 as value")
    mp_context.start_processes(count, explore="orders")
    with connect() as db:
        [(value,)] = db.execute("select value from counter")
    assert value == 2


@finds("assert 90 == 100")
def test_sqlite_transfer_without_a_transaction(mp_context, tmp_path, fixed):
    def connect():
        return contextlib.closing(sqlite3.connect(tmp_path / "db", isolation_level=None))

    def transfer(rank):
        with connect() as db:
            if fixed:
                db.execute("begin")
            db.execute("update accounts set a = a - 10")
            db.execute("update accounts set b = b + 10")
            db.commit()

    with connect() as db:
        db.executescript("pragma synchronous = off; create table accounts as select 100 as a, 0 as b")
    mp_context.start_processes(transfer, nprocs=1, explore="kills")
    with connect() as db:
        [(total,)] = db.execute("select a + b from accounts")
    assert total == 100


# multiprocessing's locks, queues and pipes


@finds("deadlock")
def test_locks_in_opposite_orders(mp_context, fixed):
    def take(rank, locks):
        first, second = locks if fixed or rank == 0 else locks[::-1]
        with first, second:
            pass

    mp_context.start_processes(take, ([mp_context.Lock(), mp_context.Lock()],), explore="orders")


@finds("assert 1 == 2")
def test_incrementing_a_shared_value(mp_context, fixed):
    def count(rank, counter):
        with counter.get_lock() if fixed else contextlib.nullcontext():
            counter.value += 1

    counter = mp_context.Value("i")
    mp_context.start_processes(count, (counter,), explore="orders")
    assert counter.value == 2


@finds("assert 1 == 2")
def test_raw_shared_memory(mp_context, fixed):
    def count(rank, counter, lock):
        with lock if fixed else contextlib.nullcontext():
            value = counter.value
            mph.point("counter")
            counter.value = value + 1

    counter = mp_context.RawValue(ctypes.c_int)
    mp_context.start_processes(count, (counter, mp_context.Lock()), explore="orders")
    assert counter.value == 2


@finds("Empty")
def test_a_queue_that_is_not_filled_yet(mp_context, fixed):
    def work(rank, queue, sent):
        if rank == 0:
            queue.put("job")
            sent.release()
        else:
            sent.acquire()
            assert queue.get(block=fixed, timeout=5) == "job"

    mp_context.start_processes(work, (mp_context.Queue(), mp_context.Semaphore(0)), explore="orders")


@finds("deadlock")
def test_a_missed_notification(mp_context, fixed):
    def work(rank, condition, is_done):
        with condition:
            if rank == 0:
                is_done.value = True
                condition.notify()
            elif not (fixed and is_done.value):
                condition.wait()

    arguments = (mp_context.Condition(), mp_context.RawValue(ctypes.c_bool))
    mp_context.start_processes(work, arguments, explore="orders")


@finds("deadlock: rank 1 waits to acquire lock 1, which rank 0 holds")
def test_dying_with_a_lock(mp_context, tmp_path, fixed):
    def work(rank, lock):
        with flocked(tmp_path / "lock") if fixed else lock:
            (tmp_path / f"result{rank}").touch()

    mp_context.start_processes(work, (mp_context.Lock(),), explore="kills")


@finds("AssertionError")
def test_a_message_in_two_writes(mp_context, fixed):
    def send(rank, writer):
        parts = [b"%d:" % rank, b"%d;" % rank]
        for part in [b"".join(parts)] if fixed else parts:
            os.write(writer.fileno(), part)

    reader, writer = mp_context.Pipe(duplex=False)
    with reader, writer:
        mp_context.start_processes(send, (writer,), explore="orders")
        assert os.read(reader.fileno(), 100) in (b"0:0;1:1;", b"1:1;0:0;")


@finds("deadlock: rank . waits to read connection")
def test_both_ends_of_a_pipe_wait(mp_context, tmp_path, fixed):
    def talk(rank, ends):
        claim = tmp_path / "speaker"
        if fixed:
            speaks = create_exclusively(claim)
        else:
            (tmp_path / f"ready{rank}").touch()
            speaks = not (tmp_path / f"ready{1 - rank}").exists()
        if speaks:
            ends[rank].send("hello")
        else:
            assert ends[rank].recv() == "hello"

    ends = mp_context.Pipe()
    with ends[0], ends[1]:
        mp_context.start_processes(talk, (ends,), explore="orders")


# Collectives


@finds("FileNotFoundError|assert '' == 'shard'")
@orders
def test_a_missing_barrier(mp_world, tmp_path, fixed):
    (tmp_path / f"shard{mp_world.rank}").write_text("shard")
    if fixed:
        mp_world.barrier()
    if mp_world.rank == 1:
        assert (tmp_path / "shard0").read_text() == "shard"


@finds("CollectiveError|PeerLost")
@orders
def test_ranks_that_decide_for_themselves(mp_world, tmp_path, fixed):
    is_cached = (tmp_path / "cache").exists()
    if fixed:
        is_cached = mp_world.broadcast(is_cached)
    if not is_cached:
        if mp_world.is_main:
            (tmp_path / "cache").touch()
        mp_world.barrier()


# Threads and child programs


@finds("thread 1: ")
def test_a_thread_that_is_not_joined_in_time(mp_context, tmp_path, fixed):
    def save(rank):
        writer = threading.Thread(target=(tmp_path / "data").write_text, args=("data",))
        writer.start()
        if fixed:
            writer.join()
        (tmp_path / "done").touch()
        writer.join()

    def work(rank):
        if rank == 0:
            save(rank)
        elif (tmp_path / "done").exists():
            assert not (tmp_path / "data").exists() or (tmp_path / "data").read_text() == "data"

    mp_context.start_processes(work, explore="orders")


@finds("child 1: mkdir out")
@orders
def test_a_shell_child(tmp_path, fixed):
    subprocess.run(
        f"test -d out || exec mkdir {'-p' if fixed else ''} out", shell=True, cwd=tmp_path, check=True
    )


@finds("assert '1' == '2'")
def test_multiprocessing_children(mp_context, tmp_path, fixed):
    def count():
        with flocked(tmp_path / "lock") if fixed else contextlib.nullcontext():
            value = int((tmp_path / "count").read_text())
            replace_file(tmp_path / "count", str(value + 1))

    def start_two(rank):
        children = [multiprocessing.get_context("fork").Process(target=count) for _ in range(2)]
        for child in children:
            child.start()
        for child in children:
            child.join()

    (tmp_path / "count").write_text("0")
    mp_context.start_processes(start_two, nprocs=1, explore="orders")
    assert (tmp_path / "count").read_text() == "2"


# Polling and time


@finds("FileExistsError")
@orders
def test_a_polled_lock(tmp_path, fixed):
    lock = tmp_path / "lock"

    def try_to_lock():
        if fixed:
            return create_exclusively(lock)
        if lock.exists():
            return False
        lock.touch()
        return True

    deadline = monotonic() + 2
    while not try_to_lock():
        assert monotonic() < deadline
        time.sleep(0.05)
    critical_section(tmp_path)
    lock.unlink(missing_ok=True)


@finds("sleep 1 s")
@orders
def test_a_sleep_in_place_of_a_wait(tmp_path, mp_rank, fixed):
    if mp_rank == 0:
        (tmp_path / "ready").touch()
        return
    time.sleep(1)
    while fixed and not (tmp_path / "ready").exists():
        time.sleep(1)
    assert (tmp_path / "ready").exists()


@finds("assert '' == '8080'")
@orders
def test_spinning_until_a_file_exists(tmp_path, mp_rank, fixed):
    port = tmp_path / "port"
    if mp_rank == 0:
        while not port.exists():
            pass
        assert port.read_text() == "8080"
    elif fixed:
        time.sleep(0.01)
        replace_file(port, "8080")
    else:
        port.write_text("8080")


@finds("FileExistsError")
@orders
def test_a_polled_lock_in_asyncio(tmp_path, fixed):
    async def lock():
        while not create_exclusively(tmp_path / "lock"):
            await asyncio.sleep(1)
            if not fixed:
                return

    async def work():
        await asyncio.wait_for(lock(), 30)
        (tmp_path / "inside").mkdir()
        await asyncio.sleep(3)
        (tmp_path / "inside").rmdir()
        (tmp_path / "lock").unlink(missing_ok=True)

    asyncio.run(work())


@finds("FileExistsError")
def test_going_on_after_a_timed_wait(mp_context, tmp_path, fixed):
    def work(rank, lock):
        has_lock = lock.acquire(timeout=5)
        if has_lock or not fixed:
            critical_section(tmp_path)
        if has_lock:
            lock.release()

    mp_context.start_processes(work, (mp_context.Lock(),), explore="pauses")


@finds("PAUSED for 60 s")
@pytest.mark.mp(explore="pauses")
def test_a_lease_that_expires_during_a_pause(tmp_path, fixed):
    lease = tmp_path / "lease"
    while not create_exclusively(lease):
        with contextlib.suppress(FileNotFoundError):
            age = datetime.datetime.now().timestamp() - lease.stat().st_mtime
            if age > (120 if fixed else 30):
                lease.unlink()
        time.sleep(5)
    critical_section(tmp_path)
    lease.unlink(missing_ok=True)


# Kills and full disks


@finds("KILLED before: write state")
def test_saving_in_place(mp_context, tmp_path, fixed):
    state = tmp_path / "state"
    state.write_text("old")
    save = replace_file if fixed else type(state).write_text
    mp_context.start_processes(lambda rank: save(state, "new"), nprocs=1, explore="kills")
    assert state.read_text() in ("old", "new")


@finds("KILLED before: write state")
@pytest.mark.mp(explore="kills")
def test_renaming_before_the_flush(mp_world, tmp_path, fixed):
    if mp_world.rank == 0:
        with open(tmp_path / "new", "w") as file:
            file.write("whole")
            if fixed:
                file.flush()
            os.replace(tmp_path / "new", tmp_path / "state")
    mp_world.survivors()
    assert not (tmp_path / "state").exists() or (tmp_path / "state").read_text() == "whole"


@finds("KILLED before: ")
def test_removing_the_old_checkpoint_first(mp_context, tmp_path, fixed):
    def save(step):
        old = list(tmp_path.glob("step*"))
        for folder in [] if fixed else old:
            shutil.rmtree(folder)
        (tmp_path / "partial").mkdir()
        (tmp_path / "partial" / "weights").write_text("weights")
        (tmp_path / "partial").rename(tmp_path / f"step{step}")
        for folder in old if fixed else []:
            shutil.rmtree(folder)

    save(1)
    mp_context.start_processes(lambda rank: save(2), nprocs=1, explore="kills")
    assert (max(tmp_path.glob("step*")) / "weights").read_text() == "weights"


@finds("KILLED before: ")
def test_dbm_dumb(mp_context, tmp_path, fixed):
    def update(rank):
        shutil.copytree(tmp_path / "v1", tmp_path / "v2")
        with dbm.dumb.open(tmp_path / ("v2" if fixed else "v1") / "db") as db:
            db["other"] = "value"
        if fixed:
            replace_file(tmp_path / "current", "v2")

    (tmp_path / "v1").mkdir()
    (tmp_path / "current").write_text("v1")
    with dbm.dumb.open(tmp_path / "v1" / "db") as db:
        db["key"] = "value"
    mp_context.start_processes(update, nprocs=1, explore="kills")
    with dbm.dumb.open(tmp_path / (tmp_path / "current").read_text() / "db") as db:
        assert db["key"] == b"value"


@finds("ENOSPC")
def test_ignoring_a_failed_write(mp_context, tmp_path, fixed):
    def save(rank):
        with contextlib.nullcontext() if fixed else contextlib.suppress(OSError):
            (tmp_path / "new").write_text("new")
        os.replace(tmp_path / "new", tmp_path / "state")

    (tmp_path / "state").write_text("old")
    mp_context.start_processes(save, nprocs=1, explore="errors")
    assert (tmp_path / "state").read_text() in ("old", "new")


@finds("ENOSPC")
@pytest.mark.mp(explore="errors")
def test_a_lock_that_is_kept_after_an_error(tmp_path, mp_rank, fixed):
    deadline = time.time() + 10
    while not create_exclusively(tmp_path / "lock"):
        assert time.time() < deadline
        time.sleep(1)
    try:
        (tmp_path / f"result{mp_rank}").write_text("result")
    except OSError:
        if fixed:
            (tmp_path / "lock").unlink()
        raise
    (tmp_path / "lock").unlink()
