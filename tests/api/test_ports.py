"""Tests for ``free_port`` and for the environment variables that ``torchrun_env`` sets."""

import os
import socket

import pytest
from support import block

import pytest_mpharness as mph
from pytest_mpharness import _system as system
from pytest_mpharness._system import ports


@pytest.mark.mp(start_method="fork")
def test_each_free_port_call_gives_all_ranks_the_same_new_port(mp_world):
    own = [mp_world.free_port(), mp_world.free_port()]
    assert own[0] != own[1]
    mp_world.assert_same(own)
    socket.create_server(("127.0.0.1", own[mp_world.rank])).close()


@pytest.mark.parametrize("is_abstract", [True, False], ids=["linux", "portable"])
def test_a_port_is_reserved_against_other_controllers_while_its_group_runs(monkeypatch, is_abstract):
    def hold(rank):
        print(mph.current_world().free_port())
        block()

    def ask_elsewhere():
        return mph.start_processes(lambda rank: mph.get_context().free_port(), start_method="fork").results

    monkeypatch.setattr(system, "HAS_ABSTRACT_SOCKETS", is_abstract)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with mph.start_processes(hold, start_method="fork", join=False) as group:
            port = int(group.wait_for_output(r"\d+")[0])
            monkeypatch.setattr(ports, "_RANGE", [taken.getsockname()[1], port])
            with pytest.raises(mph.ProcessRaisedException, match="no port from"):
                ask_elsewhere()
        assert ask_elsewhere() == [port]


def test_torchrun_env_sets_the_torchrun_variables(mp_context):
    names = ["RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"]

    def launch(**options):
        return mp_context.start_processes(lambda rank: [os.environ.get(name) for name in names], **options)

    first, second = launch(torchrun_env=True).results
    assert second == ["1", "1", "2", "2", "127.0.0.1", first[-1]]
    assert int(first[-1]) != mp_context.free_port()
    [other] = launch(torchrun_env=True, nprocs=1, env={"MASTER_ADDR": "localhost"}).results
    assert other[-2] == "localhost"
    assert other[-1] != first[-1]
