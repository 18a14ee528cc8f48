"""Tests of the option ``gpus``. They need no GPU, because a lease only names devices."""

import contextlib
import os
import random
import subprocess
import sys
import time

import pytest
from support import WAIT_TIMEOUT

from pytest_mpharness._controller.gpu_leases import Claims, Waiter

# This script leases GPUs, prints them, and keeps them until it reads a line. It then does the same again for
# each further argument.
HOLDER = """
import sys
import pytest_mpharness as mph
from support import block

groups = []
for count in sys.argv[1:]:
    groups.append(mph.start_processes(block, join=False, start_method="fork", gpus=int(count)))
    print("leased", flush=True)
    sys.stdin.readline()
"""


@pytest.fixture
def scope(monkeypatch):
    """Give the test three devices, in a scope that no other test on the machine shares."""
    name = f"{random.SystemRandom().getrandbits(32):x}"
    monkeypatch.setenv("MP_GPU_LEASE", name)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6")
    return name


@pytest.fixture
def hold(project, scope):
    """Yield a function that starts ``HOLDER``, and returns once it holds its GPUs or has joined the queue."""

    def start(*counts):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = stack.enter_context(
            subprocess.Popen([sys.executable, "-c", HOLDER, *map(str, counts)], text=True, **pipes)
        )
        stack.callback(process.kill)
        wait_until(lambda: process.pid in holders(scope) | waiters(scope))
        return process

    with contextlib.ExitStack() as stack:
        yield start


def holders(scope):
    return {int(owner.split("-")[0]) for owner in Claims.read(scope).holders.values()}


def waiters(scope):
    return {int(waiter.owner.split("-")[0]) for waiter in Claims.read(scope).wanted}


def wait_until(condition):
    """Poll the condition. The table of sockets offers no event to wait for."""
    deadline = time.monotonic() + WAIT_TIMEOUT
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def tell(process):
    print(file=process.stdin, flush=True)


def test_waiters_are_served_in_order_and_a_killed_holder_frees_its_gpus(hold, scope):
    first = hold(2)
    assert first.stdout.readline() == "leased\n"
    large, small = hold(3), hold(1)
    # One device is free, but the large request has waited longer for it.
    first.kill()
    assert large.stdout.readline() == "leased\n"
    assert (holders(scope), waiters(scope)) == ({large.pid}, {small.pid})
    tell(large)
    assert small.stdout.readline() == "leased\n"


def test_holders_that_wait_for_each_other_get_an_error(hold, scope):
    first, second = hold(1, 3), hold(1, 3)
    assert first.stdout.readline() == second.stdout.readline() == "leased\n"
    tell(first)
    wait_until(lambda: first.pid in waiters(scope))
    tell(second)
    assert f"waits for process {first.pid}, which waits for those in turn" in second.stderr.read()
    assert first.stdout.readline() == "leased\n"


def test_a_holder_that_can_go_on_is_no_deadlock():
    wanted = {Waiter(1, "a", 3): {"0", "1", "2"}, Waiter(2, "b", 2): {"0", "1", "2"}}
    assert Claims({"0": "a", "1": "b", "2": "c"}, wanted).deadlocked() == []
    assert Claims({"0": "a", "1": "b", "2": "a"}, wanted).deadlocked() == list(wanted)


def test_the_wait_is_outside_the_timeout(project, hold, scope):
    holder = hold(3)
    project.write("""
        from pytest_mpharness._controller import gpu_leases
        gpu_leases._SECONDS_BEFORE_MESSAGE = 4

        @pytest.mark.mp(timeout=3, start_method="fork")
        def test_a(mp_context): mp_context.start_processes(abs, gpus=1)
    """)
    with project.running("-m", "pytest", announcements=0) as session:
        wait_until(lambda: f"gpus=1 is waiting for process {holder.pid}." in project.read("output"))
        tell(holder)
        assert session.wait(WAIT_TIMEOUT) == 0, project.read("output")


def test_workers_never_share_a_device(project, scope):
    source = """
        @pytest.mark.mp(gpus=2, start_method="fork")
        @pytest.mark.parametrize("number", range(9))
        def test_a(mp_world, number):
            device = os.environ["CUDA_VISIBLE_DEVICES"].split(",")[mp_world.rank]
            assert device in "456"
            os.mkdir(device)
            for _ in range(20):
                mp_world.barrier()
            os.rmdir(device)
    """
    project.run(source, "-pxdist.plugin", "-n2", "-Wignore::DeprecationWarning").assert_outcomes(passed=9)


def test_which_devices_a_group_gets(project, scope):
    source = f"""
        from pytest_mpharness._controller.gpu_leases import Claims

        def visible(rank): return os.environ["CUDA_VISIBLE_DEVICES"]

        def test_counts(mp_context):
            def devices(**options): return mp_context.start_processes(visible, **options).results[0]
            assert [devices(gpus=count) for count in (0, 1, 3, None)] == ["", "4", "4,5,6", "4,5,6"]
            assert devices(torch_backend="nccl") == "4,5"
            assert devices(torch_backend="nccl", env={{"CUDA_VISIBLE_DEVICES": "9"}}) == "9"
            assert Claims.read("{scope}").holders == {{}}
            with pytest.raises(ValueError, match="gpus=1 sets CUDA_VISIBLE_DEVICES, and so does env"):
                devices(gpus=1, env={{"CUDA_VISIBLE_DEVICES": "9"}})

        def test_own_groups_share_only_if_they_must(mp_context):
            mp_context.start_processes(block, gpus=2, join=False)
            assert mp_context.start_processes(visible, gpus=1).results[0] == "6"
            assert mp_context.start_processes(visible, gpus=3).results[0] == "4,5,6"

        def test_commands_and_executors(mp_context):
            group = mp_context.launch(mph.Role("sh", ["sh", "-c", "echo $CUDA_VISIBLE_DEVICES"]), gpus=2)
            assert group.join() and group[0].stdout == "4,5\\n"
            with mp_context.executor(1, gpus=1) as pool:
                assert pool.submit(visible, 0).result() == "4"

        @pytest.mark.mp(gpus=2, driver=False)
        def test_nested_groups_divide_the_lease(mp_context):
            assert mp_context.start_processes(visible, nprocs=1, gpus=1).results[0] in ("4", "5")

        @pytest.mark.mp(gpus=3, reuse=True, start_method="fork")
        @pytest.mark.parametrize("number", range(2))
        def test_reused_ranks_keep_their_lease(number):
            assert visible(0) == "4,5,6" and len(Claims.read("{scope}").holders) == 3

        @pytest.mark.mp(gpus=4)
        def test_too_many(): pass

        @pytest.mark.mp(nprocs=4, torch_backend="nccl")
        def test_too_many_for_the_backend(): pass

        @pytest.mark.mp(nprocs=4)
        def test_the_ini_backend_skips_no_test_that_does_not_use_it(): pass
    """
    result = project.run(source, "-omp_torch_backend=nccl", "--mp-start-methods=fork")
    result.assert_outcomes(passed=7, skipped=2)
    result.stdout.fnmatch_lines(
        ["SKIPPED * test_it.py:*: needs 4 GPUs, but CUDA_VISIBLE_DEVICES='4,5,6' lists 3"]
    )
    result = project.run(None, "-mmp_gpus", "-kgpus", "--collect-only", "-q")
    result.stdout.fnmatch_lines(["*nested*", "*too_many[[]*", "*for_the_backend*", "5/9 tests collected*"])


def test_the_drivers_devices(project, scope, monkeypatch):
    program = project.path / "nvidia-smi"
    program.write_text("#!/bin/sh\necho GPU-aaaa-1\necho GPU-bbbb-2\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(project.path), prepend=os.pathsep)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    result = project.python("""
        def show(count):
            try:
                visible = lambda rank: os.environ["CUDA_VISIBLE_DEVICES"]
                print(*mph.start_processes(visible, gpus=count, start_method="fork").results)
            except mph.TooFewGpus as error:
                print(error)

        show(2)
        show(3)
        os.environ["CUDA_VISIBLE_DEVICES"] = "1,GPU-bbbb,GPU-aaaa,-1,7"
        show(2)
        show(3)
    """)
    assert result.outlines == [
        "0,1",
        "the launch needs 3 GPUs, but nvidia-smi lists 2",
        "GPU-bbbb,GPU-aaaa",
        "the launch needs 3 GPUs, but CUDA_VISIBLE_DEVICES='1,GPU-bbbb,GPU-aaaa,-1,7' lists 2",
    ]
