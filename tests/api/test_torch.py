"""Tests with real PyTorch and its gloo backend. Run them with ``tox -e torch``."""

import os
import socket

import generated_modules
import pytest
from project import manual
from support import kinds

import pytest_mpharness as mph

torch = pytest.importorskip("torch", reason="needs PyTorch: tox -e torch")
dist = torch.distributed


def total(value):
    tensor = torch.tensor([value])
    dist.all_reduce(tensor)
    return tensor.item()


@pytest.mark.mp(nprocs=2)
def test_all_reduce(mp_rank, mp_torch):
    assert (mp_torch, dist.get_backend(), dist.get_rank()) == (torch.device("cpu"), "gloo", mp_rank)
    assert total(mp_rank + 1) == 3


@pytest.mark.filterwarnings("ignore:This process")
def test_threads(mp_context, monkeypatch):
    def threads(**options):
        return mp_context.start_processes(lambda rank: torch.get_num_threads(), **options).results

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert threads(start_method="forkserver") == [1, 1]
    assert threads(start_method="fork", threads=3) == [3, 3]


def test_torch_process_group_works_under_fork_and_spawn(mp_context):
    def work(rank):
        totals = []
        for value in (1, 2):
            with mph.torch_process_group():
                totals.append(total(value))
            assert not dist.is_initialized()
        return totals

    for method in ("fork", "spawn"):
        assert mp_context.start_processes(work, start_method=method).results == [[2, 4]] * 2


@pytest.mark.mp(nprocs=2)
def test_tensors_in_the_worlds_collectives(mp_rank, mp_world):
    tensor = torch.tensor([mp_rank, -mp_rank], dtype=torch.float32, requires_grad=True)
    results = [
        mp_world.all_reduce(tensor * 1, op).tolist() for op in ("sum", "mean", "min", "max", torch.mul)
    ]
    assert results == [[1, -1], [0.5, -0.5], [0, -1], [1, 0], [0, 0]]
    assert mp_world.all_reduce(torch.tensor([True, False])).tolist() == [2, 0]
    assert mp_world.all_reduce(torch.tensor(2) if mp_rank else 1, "max") == 2
    mp_world.assert_same({"weight": torch.eye(2), "sparse": torch.eye(2).to_sparse()})
    with pytest.raises(
        AssertionError, match=r"value\['w'\]: 2 of 2 elements differ, the first at \[0\]: 1.0 != 0.0"
    ):
        mp_world.assert_same({"w": tensor})


@pytest.mark.mp(nprocs=2, leaks="fail")
def test_a_data_loader_with_workers(mp_torch):
    data = torch.utils.data.TensorDataset(torch.arange(8))
    sampler = torch.utils.data.DistributedSampler(data)
    loader = torch.utils.data.DataLoader(data, batch_size=2, sampler=sampler, num_workers=1)
    assert total(sum(batch.sum().item() for (batch,) in loader)) == 28


@pytest.mark.mp(nprocs=2, torchrun_env=True, env={"GLOO_SOCKET_IFNAME": "lo"})
def test_the_user_can_call_init_process_group_with_torchrun_env(mp_rank):
    # PyTorch's own store would listen on every address. Rank 0 therefore runs a store on MASTER_ADDR only, in
    # place of torchrun's agent.
    if mp_rank == 0:
        listener = socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
        _store = dist.TCPStore(*listener.getsockname(), None, True, master_listen_fd=listener.detach())
    os.environ["TORCHELASTIC_USE_AGENT_STORE"] = "True"
    dist.init_process_group("gloo")
    assert (dist.get_rank(), total(1), dist.is_torchelastic_launched()) == (mp_rank, 2, True)
    dist.barrier()
    dist.destroy_process_group()


@pytest.mark.parametrize("attempt", range(5))
def test_a_launch_reports_the_failed_rank_and_not_its_peer_in_a_collective(mp_context, attempt):
    def work(rank):
        with mph.torch_process_group():
            assert rank == 0
            total(1)

    group = mp_context.start_processes(work, join=False)
    with pytest.raises(mph.ProcessRaisedException, match=r"^rank 1: AssertionError"):
        group.join()
    assert kinds(group)[1] == "raised"


def test_mp_torch_failure_reports_reuse_and_backend_setting(project):
    project.write("""
        import torch
        import torch.distributed as dist

        @pytest.mark.mp
        def test_failure(mp_rank, mp_torch):
            assert mp_rank == 0
            dist.barrier()

        @pytest.mark.mp
        def test_crash(mp_rank, mp_torch):
            os.abort() if mp_rank else dist.barrier()

        @pytest.mark.mp
        def test_skip(mp_rank, mp_torch):
            pytest.skip() if mp_rank else dist.barrier()

        @pytest.mark.mp
        def test_destroyed_as_it_unwinds(mp_rank, mp_torch, mp_world):
            try:
                {}["cause"] if mp_rank else dist.barrier()
            finally:
                dist.destroy_process_group()
                if mp_rank:  # Rank 1 waits here until its peer has failed.
                    pytest.raises(mph.PeerLost, mp_world.barrier)

        @pytest.mark.mp(reuse=True, nprocs=1)
        def test_reused_and_destroyed(mp_torch):
            dist.destroy_process_group()
            note(os.getpid())

        @pytest.mark.mp(reuse=True, nprocs=1)
        @pytest.mark.parametrize("step", range(2))
        def test_reused(mp_torch, step):
            assert vars(torch).setdefault("first", dist.group.WORLD) is dist.group.WORLD
            note(os.getpid())

        @pytest.mark.mp(nprocs=torch.cuda.device_count() + 1)
        def test_nccl(mp_torch): pass
    """)
    result = project.run(None, "-k", "not nccl")
    result.assert_outcomes(failed=3, passed=3, skipped=1)
    result.stdout.fnmatch_lines(
        ["FAILED *test_failure* - rank 1: assert 1 == 0", "FAILED *- rank 1: killed by SIGABRT"]
    )
    result.stdout.fnmatch_lines(["FAILED *unwinds* - rank 1: KeyError: 'cause'"])
    assert len(set(project.read("notes").split())) == 1
    result = project.run(None, "-k", "nccl", "-o", "mp_torch_backend=nccl", "--mp-start-methods=fork")
    result.stdout.fnmatch_lines(["SKIPPED * nccl needs a GPU for each of *"])


def test_generated_modules_with_torch(project, monkeypatch):
    generated_modules.compare(project, monkeypatch, seed=0, modules=5, alone=0, with_torch=True)


def test_the_tensors_of_fixtures_and_parameters_are_copied_unless_they_are_shared(project):
    project.run("""
        import torch

        @pytest.fixture(scope="module")
        def tensors():
            flat = torch.zeros(2)
            own = {"flat": flat, "view": flat[:1], "weight": torch.nn.Parameter(torch.zeros(1))}
            own |= {"sparse": torch.eye(2).to_sparse(), "empty": torch.ones(0)}
            return own, torch.zeros(2).share_memory_()

        OWN, SHARED = torch.zeros(2), torch.zeros(2).share_memory_()

        @pytest.mark.mp
        @pytest.mark.parametrize(("own_row", "shared_row"), [(OWN, [SHARED])])
        def test_a(mp_world, tensors, own_row, shared_row):
            own, shared = tensors
            for tensor in (own["flat"], shared, own_row, *shared_row):
                tensor[mp_world.rank] = 1
            mp_world.barrier()
            assert (own["flat"].sum(), own_row.sum(), shared.sum(), shared_row[0].sum()) == (1, 1, 2, 2)
            assert own["view"].item() == mp_world.is_main and own["weight"].requires_grad

        def test_the_controllers(tensors):
            own, shared = tensors
            assert (own["flat"].sum(), OWN.sum(), shared.sum(), SHARED.sum()) == (0, 0, 2, 2)
            assert not any(tensor.is_shared() for tensor in (own["flat"], own["weight"], OWN))
    """).assert_outcomes(passed=2)


@pytest.mark.parametrize("strategy", ["file_descriptor", "file_system"])
def test_the_tensors_of_a_launch_are_shared(project, strategy):
    project.run(f"""
        import torch

        def bump(rank, tensor): tensor[rank] += 1

        def test_a(mp_context):
            torch.multiprocessing.set_sharing_strategy("{strategy}")
            tensor = torch.zeros(3)
            for _ in range(2):
                mp_context.start_processes(bump, (tensor,), nprocs=3, leaks="fail")
            assert tensor.tolist() == [2, 2, 2]
    """).assert_outcomes(passed=1)


def test_two_hundred_tests_on_four_workers(project):
    project.run(
        """
        import torch
        import torch.distributed as dist

        @pytest.mark.mp(start_method="fork")
        @pytest.mark.filterwarnings("ignore:This process")
        @pytest.mark.parametrize("number", range(200))
        def test_a(mp_torch, number):
            tensor = torch.tensor([number])
            dist.all_reduce(tensor)
            assert tensor.item() == 2 * number
        """,
        *("-pxdist", "-n4"),
    ).assert_outcomes(passed=200)


@pytest.mark.parametrize("page", manual.pages(extra="torch"))
def test_manual_page_examples(page, project):
    manual.check(page, project)


def test_data_loader_workers_cause_no_alarm_and_are_shown_in_a_hang(project):
    source = """
        from torch.utils.data import DataLoader

        class Rows:
            def __init__(self, read): self.read = read
            def __len__(self): return 8
            def __getitem__(self, index): return self.read(index)

        def loader(read, **options): return DataLoader(Rows(read), num_workers=2, **options)
        def bad_row(index): assert index < 0
        def read_from_dead_mount(index): block()

        pytestmark = pytest.mark.mp(nprocs=1, children="fail", leaks="fail")

        def test_epochs():
            assert len(list(loader(abs))) == len(list(loader(abs, persistent_workers=True))) == 8
            global unfinished
            unfinished = iter(loader(abs))
            next(unfinished)
            with pytest.raises(AssertionError):
                list(loader(bad_row))

        @pytest.mark.mp(timeout=10)
        def test_hang(): list(loader(read_from_dead_mount))
    """
    result = project.run(source, "-Wignore:This DataLoader will create")
    result.assert_outcomes(passed=1, failed=1, warnings=0)
    result.stdout.fnmatch_lines(
        ["*(_worker_loop), pid *; * (_worker_loop), pid *", "*in read_from_dead_mount"]
    )


@pytest.mark.parametrize("is_atomic", [False, True])
def test_a_search_kills_torch_save_at_each_point(project, is_atomic):
    source = f"""
        import torch

        def save(path, value):
            target = path.with_suffix(".new") if {is_atomic} else path
            torch.save({{"weights": torch.full((100_000,), value)}}, target)
            os.replace(target, path)

        def test_a(mp_context, tmp_path):
            path = tmp_path / "model.pt"
            save(path, 1)
            mp_context.start_processes(lambda rank: save(path, 2), nprocs=1, explore="kills")
            assert torch.load(path)["weights"].unique().tolist() in ([1], [2])
    """
    result = project.run(source, "--tb=native")
    result.assert_outcomes(passed=is_atomic, failed=not is_atomic)
    assert ("KILLED before: write model.pt" in result.stdout.str()) != is_atomic


def test_a_search_of_orders_beside_a_process_group(project):
    source = """
        import torch
        import torch.distributed as dist

        @pytest.mark.mp(explore="orders", explore_runs=10)
        @pytest.mark.parametrize("waits", [False, True])
        def test_a(mp_torch, tmp_path, waits):
            total = torch.ones(1)
            dist.all_reduce(total)
            torch.save(total, tmp_path / f"shard{dist.get_rank()}")
            if waits:
                dist.barrier()
            assert torch.load(tmp_path / "shard0").item() == 2
    """
    result = project.run(source, "--tb=native")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*replayed 3 of 3)", "*shard0*", "FAILED *test_a[[]False*"])
