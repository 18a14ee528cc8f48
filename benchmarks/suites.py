"""The source code of the test files and scripts that the benchmarks run.

The ``many`` decorator in a test file repeats its test as often as the environment variable ``TESTS`` says.
"""

HEADER = """
import multiprocessing, os, time
import pytest
"""
MANY = """
many = pytest.mark.parametrize("number", range(int(os.environ["TESTS"])))
"""


def module_source(source):
    """Return a complete test module for ``source``. Its imports are at the top, as in a typical module."""
    torch_imports = _TORCH_IMPORTS if "dist." in source else ""
    return HEADER + torch_imports + MANY + source


# This is an ordinary test that does not use the harness.
PLAIN = """
@many
def test_it(number): pass
"""


def ours(**options):
    """Return an empty rank test whose marker has the given options."""
    return f"""
@pytest.mark.mp(**{options!r})
@many
def test_it(number): pass
"""


# Each rank appends to one file five times, which gives far more orders than a benchmark has runs.
_APPEND = """
def append(path):
    for _ in range(5):
        with open(path, "a") as file: file.write("x")
"""
SMALL_TEST = f"""{_APPEND}
@pytest.mark.mp
@many
def test_it(number, tmp_path): append(tmp_path / "log")
"""
# This is one test, whose search makes as many runs as the other files have tests.
SMALL_SEARCH = f"""{_APPEND}
@pytest.mark.mp(explore="orders", explore_runs=int(os.environ["TESTS"]))
def test_it(tmp_path): append(tmp_path / "log")
"""
# This test writes the controller's resident memory to a file in each run.
SEARCH_MEMORY = f"""{_APPEND}
import psutil, pytest_mpharness

@pytest_mpharness.shared
@pytest.fixture
def record_memory():
    with open("memory", "a") as file: print(psutil.Process().memory_info().rss, file=file)

@pytest.mark.mp(explore="orders", explore_runs=int(os.environ["TESTS"]))
def test_it(tmp_path, record_memory): append(tmp_path / "log")
"""


def bare(method):
    """Return a test that starts and joins two empty ``multiprocessing`` processes, without the harness."""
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
    """Return a rank test that does one ``all_reduce``. The module runs the code ``at_import`` as it loads."""
    return f"""{_TORCH}
{at_import}
@pytest.mark.mp(**{options!r})
@many
def test_it(number, mp_torch): add_up()
"""


def torch_gloo(**options):
    """Return a test that does the same ``all_reduce`` through PyTorch's ``start_processes``.

    The ranks find each other through a file, as they do in PyTorch's own tests.
    """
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


# These tests do the all_reduce in processes that PyTorch's own test class reuses from test to test.
TORCH_PERSISTENT_GLOO = f"""{_TORCH}
from torch.testing._internal.common_distributed import MultiProcContinuousTest

class TestIt(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls): return "gloo"

for number in range(int(os.environ["TESTS"])):
    setattr(TestIt, f"test_{{number}}", lambda self: add_up())
"""

# These tests do the all_reduce in PyTorch's own test class, which starts new processes for each test.
TORCH_CLASS = f"""{_TORCH}
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestIt(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

def body(self):
    dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
    add_up()

for number in range(int(os.environ["TESTS"])):
    setattr(TestIt, f"test_{{number}}", body)
"""

_ALLREDUCE = """
    from mpi4py import MPI
    assert MPI.COMM_WORLD.allreduce(1) == MPI.COMM_WORLD.size > 1
"""


def our_mpi(**options):
    """Return a rank test that does one ``allreduce`` under ``mpiexec``."""
    return f"""
@pytest.mark.mp(launcher="mpiexec", **{options!r})
@many
def test_it(number):{_ALLREDUCE}"""


ISOLATE_MPI = f"""
@pytest.mark.mpi(ranks=2)
@many
def test_it(number, mpi_ranks):{_ALLREDUCE}"""

# Rank 1 fails while rank 0 sleeps, so the launcher has to stop rank 0.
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

TORCH_FAILURE = f"""{_FAILURE}
@many
def test_it(number): torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
"""

# The last two sources are scripts, which print the seconds that they have measured. They pass the built-ins
# abs and int as empty jobs, because any process can unpickle a built-in without loading the script's code.

# This script times the start of 8 ranks that each need a 1 s import and a 1 MB argument. Its first launch
# only starts the fork server.
SLOW_IMPORT = """
import sys
import pytest_mpharness as mph

open("slow.py", "w").write("import time; time.sleep(1)\\ndef work(rank, data): pass")
import slow

options = {"nprocs": 8, "start_method": "forkserver", "parallel_start": sys.argv[1] == "parallel"}
mph.start_processes(abs, start_method="forkserver")
print(mph.start_processes(slow.work, (bytes(10**6),), **options).start_seconds)
"""

# This script times an empty job in an executor with two workers, after a few jobs to warm them up.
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
