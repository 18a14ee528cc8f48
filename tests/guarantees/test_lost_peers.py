"""Tests of what happens to ranks whose peer has skipped, failed or been stopped."""

import pytest

# This stands in for a library whose shutdown is a barrier that notices no lost peer, as JAX's is.
CLUSTER = """
    from pytest_mpharness._controller import stopping
    stopping.TEARDOWN_GRACE_PERIOD = 1
    pytestmark = pytest.mark.mp(start_method="fork", kill_after=0.2, timeout=WAIT_TIMEOUT)

    def shut_down():
        if mph.current_world().is_main:
            block()

    @pytest.fixture(scope="module")
    def cluster(mp_world):
        yield
        shut_down()

    def end_rank_0(world, end):
        world.barrier()
        end("why") if world.is_main else hold_the_gil()
"""


@pytest.mark.parametrize("reuse", [False, True])
def test_a_teardown_that_waits_for_a_stopped_peer(project, reuse):
    source = f"""{CLUSTER}
    @pytest.mark.mp(reuse={reuse})
    @pytest.mark.parametrize("end", [pytest.fail, pytest.skip], ids=["fail", "skip"])
    def test_a(cluster, mp_world, end): end_rank_0(mp_world, end)
    """
    result = project.run(source)
    result.assert_outcomes(failed=1, skipped=1)
    result.stdout.fnmatch_lines(["FAILED *- rank 0: Failed: why"])
    result.stdout.no_fnmatch_line("*timed out*")
    if not reuse:
        result.stdout.fnmatch_lines(
            [
                "rank 0 of 2 failed first; rank 1 was stopped; the teardown of rank 0 was cut short",
                "*in shut_down",
                "- *test_a[[]skip*: The teardown of rank 0 was still running long after*",
            ]
        )


def test_a_test_cases_tear_down_that_waits_for_a_running_peer(project):
    source = f"""{CLUSTER}
    class TestIt(unittest.TestCase):
        def tearDown(self): shut_down()
        def test_a(self): end_rank_0(mph.current_world(), self.fail)
    """
    result = project.run(source)
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*in tearDown", "FAILED *- rank 0: AssertionError: why"])


def test_a_crash_after_a_peers_skip(project):
    source = """
        pytestmark = pytest.mark.mp(start_method="fork", kill_after=WAIT_TIMEOUT)

        def skip_in_rank_0(world):
            pid = world.broadcast(os.getpid())
            if world.is_main:
                pytest.skip("why")
            return pid

        @pytest.mark.mp(grace_period=WAIT_TIMEOUT)
        def test_abort_when_the_peer_has_gone(mp_world):
            wait_for_exit_unsupervised(skip_in_rank_0(mp_world))
            os.abort()

        def test_crash_while_being_stopped(mp_world):
            signal.signal(signal.SIGTERM, lambda *_: die_of(signal.SIGSEGV))
            skip_in_rank_0(mp_world)
            block()

        @pytest.mark.mp(grace_period=WAIT_TIMEOUT)
        def test_unrelated_crash(mp_world):
            wait_for_exit_unsupervised(skip_in_rank_0(mp_world))
            die_of(signal.SIGSEGV)

        @pytest.mark.mp(grace_period=WAIT_TIMEOUT)
        def test_abort_before_the_skip(mp_world):
            if not mp_world.is_main:
                os.abort()
            pytest.raises(mph.PeerLost, mp_world.barrier)
            pytest.skip("why")
    """
    result = project.run(source)
    result.assert_outcomes(skipped=2, failed=2)
    result.stdout.fnmatch_lines(
        [
            "- *has_gone*: rank 1 was killed by SIGABRT after a skip. *",
            "- *being_stopped*: rank 1 was killed by SIGSEGV after a skip. *",
        ]
    )


def test_a_skip_in_a_launched_function(project):
    source = """
        def skip(rank): pytest.skip("no fp16")

        @pytest.fixture(scope="module")
        def checkpoint(): mph.start_processes(skip, start_method="fork")

        @pytest.mark.parametrize("number", range(2))
        def test_fixture(checkpoint, number): pass

        def test_peer_is_stopped(mp_context):
            mp_context.start_processes(lambda rank: block() if rank else skip(rank))

        def test_slow_exit(mp_context):
            mp_context.start_processes(lambda rank: skip(atexit.register(block)), kill_after=0.2)

        def test_caught(mp_context):
            with pytest.raises(mph.ProcessRaisedException, match="no fp16"):
                mp_context.start_processes(skip)

        def test_a_failure_takes_priority(mp_context):
            def work(rank):
                if rank == 0:
                    skip(rank)
                pytest.raises(mph.PeerLost, mph.current_world().barrier)
                raise KeyError("real")
            mp_context.start_processes(work, grace_period=WAIT_TIMEOUT)

        def test_an_expected_skip_excuses_nothing(mp_context):
            def work(rank):
                pid = mph.current_world().broadcast(os.getpid())
                if rank == 0:
                    raise unittest.SkipTest
                wait_for_exit_unsupervised(pid)
                os.abort()
            mp_context.start_processes(work, expect={0: mph.Raises(unittest.SkipTest)})
    """
    result = project.run(source, "--mp-start-methods=fork")
    result.assert_outcomes(skipped=4, passed=1, failed=2)
    result.stdout.fnmatch_lines(
        ["SKIPPED [[]2] test_it.py:*: no fp16", "FAILED *priority* rank 1: KeyError: 'real'"]
    )


def test_lost_connections_are_folded_behind_their_cause(project):
    source = """
        MESSAGE = "[gloo/transport/tcp/pair.cc:537] Read error: Connection reset by peer"

        @pytest.mark.mp(nprocs=3, start_method="fork", grace_period=WAIT_TIMEOUT)
        def test_a(mp_world):
            if mp_world.rank == 2:
                pytest.raises(mph.PeerLost, mp_world.barrier)
                raise KeyError("cause")
            print("before", *[MESSAGE, "frame #1: native"] * 50, "after", sep="\\n", file=sys.stderr)
            if mp_world.rank == 1:
                os.abort()
            raise RuntimeError(MESSAGE)
    """
    result = project.run(source)
    result.stdout.fnmatch_lines(
        [
            "rank 2 of 3 failed first; ranks 0-1 failed later",
            "ranks 0-1: lost the connection to a peer: *",
            "before",
            "[[]99 more lines about the lost connection are left out. *",
            "after",
        ]
    )
    assert result.stdout.str().count("Connection reset") <= 3
