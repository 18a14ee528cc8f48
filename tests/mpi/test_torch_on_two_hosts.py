"""Tests PyTorch with ranks on two hosts. The tox environment ``torch`` runs this file."""

import importlib.util

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("torch"), reason="needs PyTorch")


def test_a_ddp_step_across_hosts(hosts):
    result = hosts.run_pytest("""
        import socket
        import torch

        @pytest.mark.mp
        def test_ddp(mp_torch, mp_world):
            assert mp_world.all_gather(socket.gethostname()) == ["near", "far"]
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1, bias=False))
            model(torch.tensor([[mp_world.rank + 1.0]])).backward()
            assert model.module.weight.grad.item() == 1.5

        def test_shared_memory_is_refused(mp_context):
            with pytest.raises(TypeError, match="a tensor in shared memory works only within one machine"):
                mp_context.start_processes(print, (torch.ones(1).share_memory_(),))
    """)
    result.assert_outcomes(passed=2)
