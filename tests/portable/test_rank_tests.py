"""Tests for rank tests that use nothing specific to Linux, and so also run on macOS and Windows."""

import socket

import pytest


@pytest.mark.mp(nprocs=2)
def test_collectives_and_a_shared_folder(mp_world, tmp_path):
    (tmp_path / str(mp_world.rank)).touch()
    assert mp_world.all_gather(bytes([mp_world.rank]) * 10**5) == [b"\0" * 10**5, b"\1" * 10**5]
    assert len(list(tmp_path.iterdir())) == 2
    mp_world.assert_same(port := mp_world.free_port())
    if mp_world.is_main:
        socket.create_server(("127.0.0.1", port)).close()


@pytest.fixture
def run(pytester, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_PLUGINS", "pytest_mpharness.plugin")

    def run(source):
        pytester.makepyfile(test_it="import os, time, pytest\n" + source)
        return pytester.runpytest_subprocess("--mp-start-methods=spawn", "-rA", timeout=180)

    return run


def test_a_failure_shows_values_and_the_peer_is_torn_down(run):
    result = run("""
@pytest.fixture
def resource(mp_rank):
    yield
    print("torn down", mp_rank)

@pytest.mark.mp(kill_after=60)
def test_a(mp_world, resource):
    mp_world.barrier()
    assert mp_world.rank == 0
    time.sleep(600)
""")
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(
        ["rank 1 of 2 failed first; rank 0 was stopped", "E*assert 1 == 0", "torn down 0"]
    )


def test_reused_ranks_and_a_blocked_driver(run):
    result = run("""
@pytest.mark.mp(nprocs=1, reuse=True)
@pytest.mark.parametrize("turn", [1, 2])
def test_reuse(turn):
    os.turns = getattr(os, "turns", 0) + 1
    assert os.turns == turn

@pytest.mark.mp(timeout=1)
def test_blocked(mp_context):
    mp_context.Queue().get()
""")
    result.assert_outcomes(passed=2, failed=1)
    result.stdout.fnmatch_lines(["the test's body did not end within the timeout of 1 s", ">*Queue().get()"])
