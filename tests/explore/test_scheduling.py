"""Tests that correct code of many kinds passes a search, and sees what it should of time and files."""

import asyncio
import concurrent.futures
import datetime
import errno
import multiprocessing
import os
import pickle
import queue
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from time import monotonic

import pytest

import pytest_mpharness as mph

pytestmark = [pytest.mark.mp(explore_runs=4), pytest.mark.any_method]
orders = pytest.mark.mp(explore="orders")
# A rank that has a socket waits in real time. A fork rank inherits the sockets of the test and of plugins.
without_sockets = pytest.mark.mp(start_method=["spawn", "forkserver"])
HOUR = 3600  # A real wait of this length would reach the test's timeout.


@pytest.fixture
def shared_file(tmp_path):
    """Touch a file in every rank, so that the search has a point that the ranks share."""
    (tmp_path / "shared").touch()


def test_point_does_nothing_outside_a_search():
    assert mph.point() is None
    assert mph.point("name") is None


@pytest.mark.mp(explore="orders", explore_runs=2)
def test_all_clocks_follow_a_sleep(shared_file):
    def read():
        now = datetime.datetime.now(datetime.timezone.utc)
        return [
            monotonic(),
            time.time(),
            time.perf_counter_ns() / 1e9,
            now.timestamp(),
            time.mktime(time.localtime()),
        ]

    before = read()
    time.sleep(HOUR)
    assert [after - earlier for after, earlier in zip(read(), before, strict=True)] == pytest.approx(
        [HOUR] * 5, abs=2
    )
    assert pickle.loads(pickle.dumps(time.sleep)) is time.sleep


@orders
def test_a_file_ages_by_the_simulated_clock(tmp_path, mp_rank, shared_file):
    time.sleep(HOUR)
    file = tmp_path / f"file{mp_rank}"
    file.write_text("new")
    assert 0 <= time.time() - file.stat().st_mtime < 1
    os.utime(file, (1000, 1000))
    os.link(file, tmp_path / f"link{mp_rank}")
    assert file.replace(tmp_path / f"renamed{mp_rank}").stat().st_mtime == 1000


@orders
@without_sockets
def test_timed_waits_expire_in_simulated_time(shared_file):
    start = monotonic()
    read_end, write_end = os.pipe()
    assert not threading.Event().wait(HOUR)
    with pytest.raises(queue.Empty):
        queue.Queue().get(timeout=HOUR)
    assert select.select([read_end], [], [], HOUR) == ([], [], [])
    assert not multiprocessing.get_context("fork").Semaphore(0).acquire(timeout=HOUR)
    asyncio.run(asyncio.sleep(HOUR))
    sleeper = threading.Thread(target=time.sleep, args=(2 * HOUR,))
    sleeper.start()
    sleeper.join(HOUR)
    assert sleeper.is_alive()
    sleeper.join()
    subprocess.run(["sleep", str(HOUR)], check=True)
    assert monotonic() - start == pytest.approx(8 * HOUR, abs=5)
    os.close(read_end)
    os.close(write_end)


def test_a_timed_wait_does_not_expire_while_its_peer_can_run(mp_context, tmp_path):
    def work(rank, items):
        if rank == 0:
            assert items.get(timeout=0.5) == "item"
        else:
            for number in range(100):
                (tmp_path / "progress").write_text(str(number))
            items.put("item")

    mp_context.start_processes(work, (mp_context.Queue(),), explore="orders")


@orders
def test_a_short_timeout_expires_before_a_longer_sleep_ends(shared_file):
    with concurrent.futures.ThreadPoolExecutor() as threads, pytest.raises(concurrent.futures.TimeoutError):
        threads.submit(time.sleep, 1).result(timeout=0.05)


@pytest.mark.mp(explore="orders", explore_runs=12)
def test_another_ranks_sleep_does_not_use_up_a_deadline(tmp_path, mp_rank):
    if mp_rank == 0:
        time.sleep(3)
    start = monotonic()
    (tmp_path / "shared").touch()
    assert monotonic() - start < 1


@pytest.mark.mp(explore="orders", explore_runs=2)
def test_checking_for_a_child_or_a_thread_without_waiting(tmp_path):
    async def spin_on_thread():
        future = asyncio.get_running_loop().run_in_executor(None, (tmp_path / "shared").touch)
        while not future.done():
            await asyncio.sleep(0)

    asyncio.run(spin_on_thread())
    child = subprocess.Popen(["rm", "-f", tmp_path / "other"])
    while child.poll() is None:
        pass
    assert child.returncode == 0


@orders
def test_a_loop_that_watches_the_clock_ends(shared_file):
    end = time.time() + 0.01
    while time.time() < end:
        pass
    assert time.time() >= end


@pytest.mark.mp(explore="orders", explore_runs=1)
def test_a_rank_that_spins_lets_a_sleeping_peer_wake(tmp_path, mp_rank):
    if mp_rank == 1:
        time.sleep(30)
        (tmp_path / "ready").write_text("")
    while not (tmp_path / "ready").exists():
        pass
    assert os.listdir(tmp_path) == ["ready"]


@orders
def test_sockets_between_ranks(mp_world):
    if mp_world.rank == 0:
        with socket.create_server(("127.0.0.1", 0)) as server:
            mp_world.broadcast(server.getsockname())
            connection, _ = server.accept()
            with connection:
                time.sleep(0.01)
                connection.sendall(b"!")
    else:
        with socket.create_connection(mp_world.broadcast(None), timeout=30) as connection:
            assert connection.recv(1) == b"!"


def test_a_slow_thread_in_the_controller_is_no_deadlock(mp_context):
    def answer(connection):
        connection.recv()
        time.sleep(0.2)  # The ranks wait for longer than the scheduler takes to declare a deadlock.
        connection.send("answer")

    def ask(rank, connection):
        mph.current_world().barrier()
        if rank == 0:
            connection.send("question")
            return connection.recv()
        return None

    ours, theirs = mp_context.Pipe()
    with ours, theirs, concurrent.futures.ThreadPoolExecutor() as threads:
        threads.submit(answer, ours)
        group = mp_context.start_processes(ask, (theirs,), explore="orders", explore_runs=1)
    assert group.results == ["answer", None]


@without_sockets
def test_an_idle_server_thread_does_not_slow_the_clock(mp_context):
    def wait(rank):
        mph.point()
        return threading.Event().wait(HOUR)

    with socket.create_server(("127.0.0.1", 0)) as server, concurrent.futures.ThreadPoolExecutor() as threads:
        accepted = threads.submit(server.accept)
        try:
            assert mp_context.start_processes(wait, explore="orders", explore_runs=1).results == [
                False,
                False,
            ]
        finally:
            socket.create_connection(server.getsockname()).close()
            accepted.result()[0].close()


def test_a_manager(mp_context, tmp_path, short_tmpdir):
    def count(rank, values, lock):
        with lock:
            value = values["count"]
            (tmp_path / "shared").touch()
            values["count"] = value + 1

    with mp_context.Manager() as manager:
        values = manager.dict(count=0)
        mp_context.start_processes(count, (values, manager.Lock()), explore="orders", explore_runs=2)
        assert values["count"] == 2


@orders
def test_a_real_timer_interrupts_a_sleep(shared_file):
    def ring(number, frame):
        raise TimeoutError

    signal.signal(signal.SIGALRM, ring)
    signal.setitimer(signal.ITIMER_REAL, 0.1)
    with pytest.raises(TimeoutError):
        time.sleep(HOUR)


@orders
def test_a_signal_interrupts_a_peers_sleep(mp_world):
    signal.signal(signal.SIGUSR1, signal.default_int_handler)
    if mp_world.rank == 0:
        with pytest.raises(KeyboardInterrupt):
            mp_world.broadcast(os.getpid()), time.sleep(HOUR)
    else:
        os.kill(mp_world.broadcast(None), signal.SIGUSR1)


@orders
def test_a_pipeline_and_a_child_that_is_terminated(tmp_path):
    subprocess.run("echo line | cat | cat >> log", shell=True, cwd=tmp_path, check=True)
    with subprocess.Popen(["sleep", "1000"]) as child:
        assert "line" in (tmp_path / "log").read_text()
        child.terminate()
    assert child.returncode == -signal.SIGTERM


@pytest.mark.mp(explore="orders", explore_runs=1)
def test_another_python_program_keeps_the_real_clock(shared_file):
    code = "import time; t = time.time(); time.sleep(0.05); assert 0.05 <= time.time() - t"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def sleep_and_report(connection):
    start = monotonic()
    time.sleep(HOUR)
    connection.send(monotonic() - start)


@pytest.mark.mp(explore="orders", explore_runs=1)
def test_a_spawned_child_has_the_simulated_clock(shared_file):
    context = multiprocessing.get_context("spawn")
    reader, writer = context.Pipe()
    child = context.Process(target=sleep_and_report, args=(writer,))
    child.start()
    assert reader.recv() == pytest.approx(HOUR, abs=1)
    child.join()


@orders
def test_a_pool_in_a_rank(shared_file):
    with multiprocessing.get_context("fork").Pool(2) as pool:
        assert pool.map(abs, [-1, -2, -3]) == [1, 2, 3]


@pytest.fixture(scope="module")
def seen():
    """Return a dict in which a driver test can keep something from one run to the next."""
    return {}


class TestEachRunIsFresh:
    def test_fixtures_and_instance(self, mp_context, tmp_path, monkeypatch, seen):
        earlier = seen.setdefault(mp_context.start_method, [])
        assert (os.listdir(tmp_path), vars(self), os.environ.get("EXPLORED")) == ([], {}, None)
        assert tmp_path not in earlier
        assert not any(path.exists() for path in earlier)
        earlier.append(tmp_path)
        self.used = True
        monkeypatch.setenv("EXPLORED", "yes")
        mp_context.start_processes(lambda rank: (tmp_path / "shared").touch(), explore="orders")


class TestOverriddenTmpPath:
    @pytest.fixture(scope="class")
    @staticmethod
    def tmp_path(tmp_path_factory):
        folder = tmp_path_factory.mktemp("own")
        (folder / "precious").touch()
        return folder

    def test_it_is_shared_and_never_removed(self, mp_context, tmp_path):
        group = mp_context.start_processes(lambda rank: (tmp_path / "precious").read_text(), explore="orders")
        assert group.results == ["", ""]


def test_a_killed_rank_has_no_result(mp_context, tmp_path):
    def work(rank):
        (tmp_path / str(rank)).mkdir()
        return "done"

    group = mp_context.start_processes(work, explore="kills")
    for rank, outcome in enumerate(group.outcomes):
        expected = ("returned", "done") if (tmp_path / str(rank)).exists() else ("killed", None)
        assert (outcome.kind, outcome.value) == expected


def test_the_disk_stays_full_for_one_rank(mp_context, tmp_path_factory):
    folder = tmp_path_factory.mktemp("elsewhere")

    def work(rank):
        errors = []
        for name in "ab":
            try:
                (folder / f"{name}{rank}").mkdir()
            except OSError as error:
                errors.append((name, error.errno))
        return errors

    group = mp_context.start_processes(work, explore="errors", explore_paths=[folder], explore_runs=6)
    both = [("a", errno.ENOSPC), ("b", errno.ENOSPC)]
    assert sorted(group.results) in ([[], []], [[], both], [[], both[1:]])
