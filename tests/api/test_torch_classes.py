"""Tests of ``--mp-torch-classes`` with real PyTorch. Run them with ``tox -e torch``."""

import pytest

pytest.importorskip("torch", reason="needs PyTorch: tox -e torch")

IMPORTS = """
    import torch
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import (
        MultiProcContinuousTest, MultiProcessTestCase, skip_if_lt_x_gpu
    )

    class Base(MultiProcessTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_processes()

        def connect(self):
            store = dist.FileStore(self.file_name, self.world_size)
            dist.init_process_group("gloo", store=store, rank=self.rank, world_size=self.world_size)
"""


@pytest.fixture(autouse=True)
def loopback(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


def test_classes_with_new_ranks_for_each_test(project):
    source = f"""{IMPORTS}
    import torch.distributed.checkpoint as dcp
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor
    from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

    class TestIt(Base):
        def test_sum_and_seed(self):
            self.connect()
            number = torch.rand(1)
            total = number.clone()
            dist.all_reduce(total)
            self.assertEqual(total, 2 * number)
            note(self.rank)

        def test_assert(self):
            self.connect()
            assert self.rank == 0
            dist.barrier()

        def test_crash(self):
            if self.rank == 1: os.abort()

        def test_early_exit(self): os._exit(0)

        @pytest.mark.mp(timeout=5)
        def test_mismatch(self):
            self.connect()
            dist.all_reduce(torch.ones(1)) if self.rank else dist.broadcast(torch.ones(1), 1)

        @skip_if_lt_x_gpu(8)
        def test_skip_code(self): pass

        @skip_if_lt_x_gpu(64)
        def test_skip_without_a_code(self): pass

        def test_skip_in_one_rank(self):
            self.connect()
            self.skipTest("why") if self.rank else dist.barrier()

        @unittest.expectedFailure
        def test_xfail(self): self.fail()

    class TestCodes(Base):
        def setUp(self):
            super().setUp()
            self.special_return_code_checks = {{getattr(self, self._testMethodName).__wrapped__: 3}}

        def test_met(self): os.abort() if self.rank else sys.exit(3)
        def test_unmet(self): pass

    class TestNeverStarted(MultiProcessTestCase):
        def test_a(self): pass

    class TestTensors(DTensorTestBase):
        world_size = 2

        @with_comms
        def test_sharding(self):
            tensor = distribute_tensor(torch.arange(8), self.build_device_mesh(), [Shard(0)])
            self.assertEqual(tensor.to_local(), torch.arange(4) + 4 * self.rank)

        @with_comms
        def test_checkpoint(self):
            mesh = self.build_device_mesh()
            model, other = (fully_shard(torch.nn.Linear(4, 4), mesh=mesh) for _ in range(2))
            model(torch.ones(2, 4)).sum().backward()
            torch.optim.SGD(model.parameters(), lr=1).step()
            dcp.save(model.state_dict(), checkpoint_id="checkpoint")
            self.assertNotEqual(other.weight.full_tensor(), model.weight.full_tensor())
            dcp.load(other.state_dict(), checkpoint_id="checkpoint")
            self.assertEqual(other.weight.full_tensor(), model.weight.full_tensor())
    """
    result = project.run(source, "--mp-torch-classes")
    result.assert_outcomes(passed=4, failed=6, skipped=3, xfailed=1)
    assert sorted(project.read("notes").split()) == ["0", "1"]
    for line in [
        "ranks 0-1 of 2 * in different torch collectives: rank 0 in broadcast, rank 1 in all_reduce",
        "SKIPPED *: Need at least 8 CUDA devices",
        "SKIPPED *: needs at least 64 GPUs",
        "SKIPPED *: why",
        "FAILED *test_assert - rank 1: AssertionError: assert 1 == 0",
        "FAILED *test_crash - rank 1: killed by SIGABRT",
        "FAILED *test_unmet - *expected exit code 3, but it returned",
        "FAILED *TestNeverStarted* - *has not run, because its class has started no processes*",
    ]:
        result.stdout.fnmatch_lines([line])


def test_continuous_classes_and_markers(project):
    source = f"""{IMPORTS}
    pytestmark = pytest.mark.mp

    class TestContinuous(MultiProcContinuousTest):
        world_size = 2

        @classmethod
        def backend_str(cls): return "gloo"

        def record(self):
            assert (self.pg.rank(), os.environ["LOCAL_RANK"]) == (self.rank, str(self.rank))
            dist.barrier()
            if self.rank == 0: note(os.getpid())

        def test_1(self): self.record()
        @skip_if_lt_x_gpu(8)
        def test_2(self): pass
        def test_3(self): self.record()
        def test_4(self): os.abort() if self.rank else dist.barrier()
        def test_5(self): self.record()

    @pytest.mark.mp(nprocs=3)
    class TestMarked(Base):
        def test_a(self): note("marked")

        @pytest.mark.mp(explore="orders")
        def test_search(self): pass

    class TestOwnChecks(Base):
        def _check_return_codes(self, *args): pass
        def test_a(self): pass

    class TestMoved(Base):
        @classmethod
        def tearDownClass(cls): del MultiProcessTestCase._join_processes
        def test_a(self): pass

    class TestAfterTheMove(Base):
        def test_a(self): pass
    """
    result = project.run(source)
    result.assert_outcomes(passed=5, skipped=1, failed=1, errors=3)
    first, same, new, *marked = project.read("notes").split()
    assert (first == same != new, marked) == (True, ["marked"] * 2)
    result.stdout.fnmatch_lines(
        [
            "*explore is not available in a subclass of MultiProcessTestCase*",
            "*TestOwnChecks overrides _check_return_codes, which the harness would not call*",
            "*PyTorch * has no MultiProcessTestCase._join_processes, so the harness cannot run this class*",
            "- TestMarked runs in its world_size of 2 ranks, and not in its marker's nprocs.",
            "FAILED *test_4 - rank 1: killed by SIGABRT",
        ]
    )
