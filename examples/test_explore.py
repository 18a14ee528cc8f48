"""Finds a bug in a lock, in a save and in a checkpoint, and shows that the fixed version of each passes.

Pass ``--runxfail`` to see the report of each bug, with its table of steps.
"""

import contextlib
import json
import os
import time

import pytest

BUG = pytest.mark.xfail(reason="the search finds the bug", strict=True)


# A lock


@contextlib.contextmanager
def racy_lock(path):
    while path.exists():
        time.sleep(0.05)
    path.write_text("taken")  # Another process may have taken the lock since the check.
    yield
    path.unlink(missing_ok=True)


@contextlib.contextmanager
def sound_lock(path):
    while True:
        with contextlib.suppress(FileExistsError):
            path.open("x").close()  # This checks and takes the lock in one step.
            break
        time.sleep(0.05)
    yield
    path.unlink()


@pytest.mark.mp(nprocs=2, explore="orders", explore_runs=40)
@pytest.mark.parametrize("lock", [pytest.param(racy_lock, marks=BUG), sound_lock])
def test_one_holder(tmp_path, lock):
    with lock(tmp_path / "lock"):
        (tmp_path / "inside").mkdir()  # This fails if a peer holds the lock too.
        (tmp_path / "inside").rmdir()


# A save


def save_in_place(path, data):
    path.write_text(json.dumps(data))  # This empties the file before it writes.


def save_and_rename(path, data):
    temporary = path.with_suffix(".new")
    temporary.write_text(json.dumps(data))
    os.replace(temporary, path)


@pytest.mark.parametrize("fault", ["kills", "errors"])
@pytest.mark.parametrize("save", [pytest.param(save_in_place, marks=BUG), save_and_rename])
def test_a_save_is_all_or_nothing(mp_context, tmp_path, save, fault):
    path = tmp_path / "settings.json"
    save(path, "old")
    mp_context.start_processes(lambda rank: save(path, "new"), nprocs=1, explore=fault)
    assert json.loads(path.read_text()) in ("old", "new")


# A checkpoint


def checkpoint_without_waiting(world, folder):
    (folder / f"shard{world.rank}").write_text("weights")
    if world.is_main:
        (folder / "complete").write_text("yes")  # The other ranks may still be writing.


def checkpoint_after_all_shards(world, folder):
    (folder / f"shard{world.rank}").write_text("weights")
    writers = world.survivors()
    if world.is_main and writers.size == world.size:
        (folder / "complete").write_text("yes")


@pytest.mark.mp(nprocs=2, explore="kills")
@pytest.mark.parametrize(
    "save", [pytest.param(checkpoint_without_waiting, marks=BUG), checkpoint_after_all_shards]
)
def test_a_complete_checkpoint_has_every_shard(mp_world, tmp_path, save):
    save(mp_world, tmp_path)
    mp_world.survivors()
    if (tmp_path / "complete").exists():
        assert [shard.read_text() for shard in tmp_path.glob("shard*")] == ["weights"] * mp_world.size
