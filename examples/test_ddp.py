"""Checks that DistributedDataParallel computes the same gradients as a single process. It needs PyTorch."""

import copy

import pytest

torch = pytest.importorskip("torch")


@pytest.mark.mp(nprocs=2)
def test_gradients_match_a_single_process(mp_world, mp_torch):
    torch.manual_seed(0)
    model, batch = torch.nn.Linear(4, 1).to(mp_torch), torch.randn(8, 4, device=mp_torch)
    single = copy.deepcopy(model)
    single(batch).square().mean().backward()

    parallel = torch.nn.parallel.DistributedDataParallel(model)
    parallel(batch.chunk(mp_world.size)[mp_world.rank]).square().mean().backward()

    torch.testing.assert_close(model.weight.grad, single.weight.grad)
    mp_world.assert_same(model.weight.grad)
