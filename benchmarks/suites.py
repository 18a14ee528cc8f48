"""The test files that are measured. Each has as many tests as the variable TESTS says."""

HEADER = """
import multiprocessing, os, time
import pytest
"""
MANY = """
many = pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
"""


def module(source):
    """With all imports at the top, as they usually are."""
    return HEADER + (_TORCH_IMPORTS if "dist." in source else "") + MANY + source


PLAIN = """
@many
def test_it(number): pass
"""


def ours(**options):
    return f"""
@pytest.mark.mp(**{options!r})
@many
def test_it(number): pass
"""


def bare(method):
    return f"""
def nothing(): pass

@many
def test_it(number):
    processes = [multiprocessing.get_context({method!r}).Process(target=nothing) for _ in range(2)]
    for process in processes: process.start()
    for process in processes: process.join()
    assert [process.exitcode for process in processes] == [0, 0]
"""


_TORCH_IMPORTS = """
import torch
import torch.distributed as dist
"""
_TORCH = """
def add_up():
    tensor = torch.ones(1)
    dist.all_reduce(tensor)
    assert tensor.item() == 2
"""


def our_gloo(at_import="", **options):
    return f"""{_TORCH}
{at_import}
@pytest.mark.mp(**{options!r})
@many
def test_it(number, mp_torch): add_up()
"""


def torchs_gloo(**options):
    """The ranks meet in a file, as those of PyTorch's own tests do."""
    return f"""{_TORCH}
multiprocessing.set_forkserver_preload(["torch", "torch.distributed", "pytest", __name__])

def work(rank, path):
    dist.init_process_group("gloo", init_method=f"file://{{path}}", rank=rank, world_size=2)
    add_up()
    dist.destroy_process_group()

@many
def test_it(number, tmp_path):
    torch.multiprocessing.start_processes(work, (tmp_path / "store",), nprocs=2, **{options!r})
"""


TORCHS_LASTING_GLOO = f"""{_TORCH}
from torch.testing._internal.common_distributed import MultiProcContinuousTest

class TestIt(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls): return "gloo"

for number in range(int(os.environ["TESTS"])):
    setattr(TestIt, f"test_{{number}}", lambda self: add_up())
"""

_FAILURE = """
import torch

def work(rank):
    assert rank == 0
    time.sleep(60)
"""

OUR_FAILURE = f"""{_FAILURE}
@pytest.mark.mp(start_method="fork")
@many
def test_it(number, mp_rank): work(mp_rank)
"""

TORCHS_FAILURE = f"""{_FAILURE}
@many
def test_it(number): torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""

# A script, which prints the seconds that it has measured.
SLOW_IMPORT = """
import sys
import pytest_mpharness as mph

open("slow.py", "w").write("import time; time.sleep(1)\\ndef work(rank, data): pass")
import slow

options = {"nprocs": 8, "start_method": "forkserver", "parallel_start": sys.argv[1] == "parallel"}
mph.start_processes(abs, start_method="forkserver")
print(mph.start_processes(slow.work, (bytes(10**6),), **options).start_seconds)
"""

JOBS = """
import concurrent.futures, multiprocessing, sys, time
import pytest_mpharness as mph

if __name__ == "__main__":
    if sys.argv[1] == "ours":
        pool = mph.Executor(2)
    else:
        pool = concurrent.futures.ProcessPoolExecutor(2, multiprocessing.get_context("spawn"))
    with pool:
        list(pool.map(time.sleep, [0.2] * 4))
        start = time.perf_counter()
        for future in [pool.submit(int) for _ in range(5000)]:
            future.result()
        print((time.perf_counter() - start) / 5000)
"""
