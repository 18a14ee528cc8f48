"""Tests for servers: the groups of wide fixtures, ``ready_timeout``, process groups and ``capfd``."""

import pytest
from support import WAIT_TIMEOUT

import pytest_mpharness as mph

SERVER = """
    CODE = '''
    import signal, sys, time
    signal.signal(signal.SIGUSR1, lambda *_: print("request" + " served"))
    signal.signal(signal.SIGUSR2, lambda *_: sys.exit("out of" + " memory"))
    print("listening" + " now")
    while True: time.sleep(0.01)
    '''

    @pytest.fixture(scope="module")
    def server():
        role = mph.Role("db", [sys.executable, "-c", CODE], ready="listening", expect=mph.Stopped())
        with mph.launch(role) as group:
            yield group[0]

    def request(server):
        server.send_signal("SIGUSR1")
        server.wait_for_output("served")
"""


def test_output_is_charged_to_the_test_that_caused_it(project):
    source = f"""{SERVER}
    def test_first(server): request(server)
    def test_unrelated(): assert False
    def test_quiet(server): assert False
    def test_asks(server): request(server), pytest.fail("wrong answer")
    """
    result = project.run(source, "-rN")
    result.assert_outcomes(passed=1, failed=3)
    result.stdout.fnmatch_lines(
        ["*_ test_asks _*", "*- Captured stdout rank 0 (db) of fixture 'server' -*", "request served"]
    )
    assert result.stdout.lines.count("request served") == 1


@pytest.mark.parametrize(
    ("body", "outcomes", "says"),
    [
        (
            "os.kill(server.pid, signal.SIGUSR2), server.join()",
            {"failed": 1, "passed": 1},
            "FAILED *test_a - *",
        ),
        (
            "os.kill(server.pid, signal.SIGUSR2), server.join(), 1 / 0",
            {"failed": 1, "passed": 1},
            "*- Failure of a fixture's process -*",
        ),
        ("server.send_signal('SIGUSR2'), server.join()", {"passed": 2, "warnings": 1}, "*PytestWarning: *"),
    ],
    ids=["unnoticed", "with a failure", "on purpose"],
)
def test_a_death_is_charged_to_its_test_and_later_tests_are_errors(project, body, outcomes, says):
    source = f"""{SERVER}
    def test_a(server): {body}
    def test_unrelated(): pass
    @pytest.fixture
    def client(server): pass
    @pytest.mark.xfail
    def test_later(client): assert False
    """
    result = project.run(source)
    result.assert_outcomes(errors=1, **outcomes)
    result.stdout.fnmatch_lines(
        [
            "*ERROR at setup of test_later*",
            "a process of fixture 'server' died during test_it.py::test_a: rank 0 (db): *exited with code 1",
            "out of memory",
        ]
    )
    result.stdout.fnmatch_lines_random([says, "*a process of fixture 'server' died during this test: *"])


@pytest.mark.parametrize(
    ("mark", "flags"), [("@pytest.mark.mp(nprocs=1)", []), ("", ["--mp-isolate"])], ids=["marked", "isolated"]
)
def test_a_test_in_ranks_gets_the_output_and_the_death_of_its_server(project, mark, flags):
    source = f"""{SERVER}
    @pytest.fixture(scope="module")
    def pid(server): return server.pid

    {mark}
    def test_a(pid):
        os.kill(pid, signal.SIGUSR2)
        wait_for_exit_unsupervised(pid)

    {mark}
    def test_unrelated(): pass

    {mark}
    def test_later(pid): pass
    """
    result = project.run(source, *flags)
    result.assert_outcomes(failed=1, passed=1, errors=1)
    result.stdout.fnmatch_lines(
        [
            "*ERROR at setup of test_later*",
            "a process of fixture 'server' died during test_it.py::test_a*: rank 0 (db): *exited with code 1",
            "*_ test_a* _*",
            "a process of fixture 'server' died during this test: *",
            "*- Captured stderr rank 0 (db) of fixture 'server' -*",
            "out of memory",
        ]
    )


@pytest.mark.parametrize("ready", ["never", lambda: False], ids=["pattern", "function"])
def test_ready_timeout_bounds_the_wait(ready):
    role = mph.Role("db", ["sh", "-c", "echo starting; sleep 600"], ready=ready, ready_timeout=0.3)
    with pytest.raises(mph.ProcessTimeoutException, match=r"not ready within its ready_timeout of 0\.3 s"):
        mph.launch(role)


def test_ready_timeout_does_not_bound_the_run():
    role = mph.Role("db", ["sleep", "600"], ready=lambda: True, ready_timeout=0.01, expect=mph.Stopped())
    with mph.launch(role) as group:
        group[0].join(0.1)
        assert group[0].is_alive()


@pytest.mark.parametrize(
    ("options", "says"),
    [
        ({"ready": "x", "ready_timeout": 0}, "more than zero"),
        ({"ready": "x", "ready_timeout": "5"}, "a number of seconds"),
        ({"ready_timeout": 5}, "nothing to wait for"),
    ],
)
def test_a_wrong_ready_timeout_is_rejected(options, says):
    with pytest.raises((TypeError, ValueError), match=says):
        mph.Role("db", ["true"], **options)


@pytest.mark.parametrize("process_group", [False, True])
def test_a_signal_reaches_the_process_group_on_request(process_group):
    script = "sleep 600 & echo $!; wait"
    with mph.launch(
        mph.Role("shell", ["sh", "-c", script], expect=mph.Killed("SIGTERM")), leaks="ignore"
    ) as group:
        child = int(group.wait_for_output(r"\d+\n", WAIT_TIMEOUT)[0])
        group[0].send_signal("SIGTERM", process_group=process_group)
        group.join()
        if process_group:
            mph.get_context().assert_dead(child, within=WAIT_TIMEOUT)
        else:
            assert group[0].descendants() == [child]


def _say(rank, written):
    print(f"hello from {rank}")
    written.release()


def test_capfd_sees_launched_functions(mp_context, capfd):
    written = mp_context.Semaphore(0)
    mp_context.start_processes(_say, (written,), nprocs=1)
    assert written.acquire(timeout=WAIT_TIMEOUT)
    assert capfd.readouterr().out == "hello from 0\n"

    group = mp_context.start_processes(_say, (written,), nprocs=1, join=False)
    assert written.acquire(timeout=WAIT_TIMEOUT)
    assert capfd.readouterr().out == "hello from 0\n"
    group.join()
    assert capfd.readouterr().out == ""
