"""Tests for ``Role`` and ``launch``, which run commands and functions together in one group."""

import os
import signal
import sys

import psutil
import pytest
from support import WAIT_TIMEOUT, block, is_alive, kinds

import pytest_mpharness as mph
from pytest_mpharness import Role

forked = pytest.mark.mp(start_method="fork")


def sh(name, line, **more):
    return Role(name, ["sh", "-c", line], **more)


def server(**more):
    return sh(
        "server", "echo listening; exec sleep 600", ready="^listening$", **{"expect": mph.Stopped(), **more}
    )


def test_commands_and_functions_run_in_one_group(mp_context, tmp_path):
    def client(rank, word):
        return rank, word, os.environ["WHO"], (tmp_path / "up").exists()

    group = mp_context.launch(
        sh(
            "server",
            "touch up; echo ready >&2; exec sleep 600",
            cwd=tmp_path,
            ready="ready",
            expect=mph.Stopped(True),
        ),
        Role("client", client, nprocs=2, args=["hi"], env={"WHO": "${replica} of ${world_size}"}),
    )
    assert group.join()
    assert group.results == [None, (1, "hi", "0 of 3", True), (2, "hi", "1 of 3", True)]
    assert (group["server"], group["client", 1]) == (group[0], group[2])
    assert (kinds(group), group.state) == (["stopped", "returned", "returned"], "succeeded")
    with pytest.raises(KeyError, match="Did you mean 'client'"):
        group["clint", 0]
    with pytest.raises(IndexError, match="'client', 1"):
        group["client"]


@forked
@pytest.mark.parametrize("prelude", [None, "source ./activate"])
def test_placeholders_are_filled_in_and_nothing_is_expanded_by_a_shell(mp_context, tmp_path, prelude):
    folder = tmp_path / "${rank} a;b"
    folder.mkdir()
    (folder / "activate").write_text("export FROM_PRELUDE=yes; set -- true")
    (folder / "show").write_text('#!/bin/sh\nprintf "%s\\n" "$@" "$V" "$MP_RANK" "$FROM_PRELUDE" $$; cat\n')
    (folder / "show").chmod(0o755)
    words = ["${rank}/${replica}", "${group_id}", "${cwd}", "$HOME; `x` ${other} {0} *", 8080]
    role = Role("r", ["show", *words], nprocs=2, env={"V": "${rank} $(x)"}, cwd=folder, prelude=prelude)
    group = mp_context.launch(sh("first", ":"), role)
    assert group.join()
    filled = ["2/1", group.id, str(folder), words[3], "8080", "2 $(x)", "2"]
    assert group["r", 1].lines() == [*filled, "yes" if prelude else "", str(group[2].pid)]


@forked
def test_plan_starts_nothing(mp_context, tmp_path):
    children = psutil.Process().children()
    roles = (
        Role("a", ["no-such", "${rank}"], env={"X": "${cwd}", "HOME": None}, cwd="sub"),
        Role("b", abs, nprocs=2),
    )
    first, _, last = mp_context.plan(*roles, cwd=tmp_path)
    assert (first.argv, first.cwd, first.env["X"]) == (["no-such", "0"], *[str(tmp_path / "sub")] * 2)
    assert "HOME" not in first.env
    assert (last.argv, last.role, last.replica, last.env["MP_RANK"]) == (None, "b", 1, "2")
    assert psutil.Process().children() == children


@forked
def test_a_ready_function_is_given_each_process_if_it_takes_an_argument(mp_context, tmp_path):
    group = mp_context.launch(
        sh("a", "echo $MP_RANK; exec sleep 600", nprocs=2, ready=lambda process: process.stdout),
        sh("b", "touch done", cwd=tmp_path, ready=(tmp_path / "done").exists),
    )
    assert (group.lines(), group.state) == (["0", "1"], "running")
    assert (tmp_path / "done").exists()
    group.cancel()
    assert group.state == "cancelled"


def test_following_lines_at_package_level(capsys):
    with mph.launch(
        Role("py", [sys.executable, "-c", "print('a1'); print('b'); print('a2', end='')"])
    ) as group:
        assert list(group.lines("a", follow=True)) == ["a1", "a2"]
    assert capsys.readouterr().out == "a1\nb\na2"
    assert (group.outcomes[0].kind, group.outcomes[0].exit_code) == ("exited", 0)


@forked
def test_the_result_and_error_files(mp_context):
    group = mp_context.launch(
        sh("a", """echo '{"n": 1}' > "$MP_RESULT_FILE.tmp"; mv "$MP_RESULT_FILE.tmp" "$MP_RESULT_FILE" """),
        sh(
            "b",
            """echo '{"message": "no", "x": 2}' > $MP_ERROR_FILE; echo $MP_ERROR_FILE; exit 3""",
            expect=mph.Exits(3),
        ),
    )
    with group:
        assert group.join()
    assert [(o.value, o.error) for o in group.outcomes] == [
        ({"n": 1}, None),
        (None, {"message": "no", "x": 2}),
    ]
    assert not os.path.exists(os.path.dirname(group["b"].stdout))


@forked
def test_the_earliest_error_is_reported_first_even_if_its_command_still_runs(mp_context):
    write = """echo '{"message": "%s"}' > "$MP_ERROR_FILE"; """
    group = mp_context.launch(
        sh("slow", write % "disk full" + "echo written; exec sleep 600", ready="written"),
        sh("quick", write % "lost my peer" + "exit 1"),
    )
    with pytest.raises(mph.ProcessException, match=r"(?s)^rank 0 \(slow\): .*disk full.*lost my peer"):
        group.join()


@forked
@pytest.mark.parametrize(
    ("line", "error", "text"),
    [
        ("echo oops >&2; exit 4", mph.ProcessExitedException, r"(?s)exit code 4.*rank 1 \(x\).*oops"),
        ("kill -SEGV $$", mph.ProcessExitedException, "signal SIGSEGV"),
        ("echo '{' > $MP_RESULT_FILE", mph.ProcessException, "its MP_RESULT_FILE holds no valid JSON"),
        ("echo no > $MP_ERROR_FILE; exit 1", mph.ProcessException, "its MP_ERROR_FILE holds no valid JSON"),
        ("echo {} > $MP_ERROR_FILE", mph.ProcessException, 'no JSON object with a "message"'),
    ],
    ids=["code", "signal", "result", "error", "message"],
)
def test_a_command_that_fails_stops_its_peers(mp_context, line, error, text):
    group = mp_context.launch(server(), sh("x", f"ulimit -c 0; {line}"))
    with pytest.raises(error, match=text):
        group.join()
    assert not is_alive(group[0].pid)


@forked
@pytest.mark.parametrize(
    ("role", "text"),
    [
        (
            Role("x", ["no-such-program"]),
            r"rank 1 \(x\): could not start: 'no-such-program': there is no such",
        ),
        (Role("x", [__file__]), "it is not executable"),
        (sh("x", ":", prelude="echo why >&2; false"), r"(?s)its prelude exited with code 1.*why"),
        (sh("x", ":", prelude="exit 0"), "its prelude exited with code 0"),
        (Role("x", ["no-such-program"], prelude=":"), "there is no program 'no-such-program'"),
        (sh("x", "echo hello", ready="up"), r"(?s)before it was ready.*'up'.*exited with code 0.*hello"),
        (Role("x", lambda rank: 1 / 0, ready=lambda: False), "(?s)before it was ready.*Traceback"),
    ],
    ids=["missing", "mode", "prelude", "prelude exits", "missing after prelude", "ends", "raises"],
)
def test_a_role_that_cannot_start_leaves_no_process(mp_context, role, text):
    children = set(psutil.Process().children())
    with pytest.raises(mph.ProcessStartException, match=text):
        mp_context.launch(server(), role, Role("never", os.abort))
    assert set(psutil.Process().children()) <= children


@forked
def test_a_role_that_is_not_ready_in_time(mp_context):
    with pytest.raises(mph.ProcessTimeoutException, match=r"(?s)\(x\): not ready within .* 1 s.*warming up"):
        mp_context.launch(sh("x", "echo warming up; exec sleep 600", ready="done"), timeout=1)


@forked
def test_an_earlier_roles_failure_ends_the_wait(mp_context):
    with pytest.raises(mph.ProcessExitedException, match="process 0 terminated with exit code 5"):
        mp_context.launch(sh("a", "exit 5"), Role("b", block, ready="never"))
    with pytest.raises(ConnectionRefusedError):
        mp_context.launch(Role("b", block, ready=lambda: exec("raise ConnectionRefusedError")))


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: [Role("a", "python x.py")], TypeError, r"split it, as in \['python', 'x.py'\]"),
        (lambda: [Role("a", [])], TypeError, "nor a list of a program"),
        (lambda: [Role("a", ["x", None])], TypeError, "the argument None"),
        (lambda: [Role(["x"], "a")], TypeError, "the role's name"),
        (lambda: [Role("a", abs, prelude="x")], TypeError, "only for a command"),
        (lambda: [Role("a", abs, nprocs=0)], ValueError, "nprocs=0"),
        (lambda: [Role("a", abs, ready="(")], ValueError, "not a regular expression"),
        (lambda: [Role("a", abs), Role("a", abs)], ValueError, "two roles are named 'a'"),
        (lambda: [Role("a", abs), Role("b", abs, cwd="/no/such")], ValueError, "no folder /no/such"),
        (lambda: [Role("a", ["x"], expect=mph.Raises(KeyError))], ValueError, "raises nothing"),
        (lambda: [Role("a", ["x"], cpus="9999")], ValueError, "no CPU 9999"),
        (lambda: [[Role("a", abs)]], TypeError, "one Role after another"),
    ],
)
def test_invalid_roles_are_rejected_before_anything_starts(make, error, text):
    with pytest.raises(error, match=text):
        mph.launch(*make())


@forked
def test_a_command_gets_the_stop_signal_and_its_leaks_are_killed(mp_context):
    # A shell starts its background jobs with SIGINT ignored.
    previous = signal.signal(signal.SIGINT, signal.SIG_IGN)
    try:
        line = "setsid sleep 600 & trap 'echo cleaned up; exit' INT; echo $!; wait"
        group = mp_context.launch(sh("a", line, ready=r"\d\n"), stop_signal="SIGINT", kill_after=WAIT_TIMEOUT)
    finally:
        signal.signal(signal.SIGINT, previous)
    with pytest.warns(pytest.PytestWarning, match="sleep 600"):
        group.cancel()
    pid, last = group.lines()
    assert (is_alive(int(pid)), last) == (False, "cleaned up")


@forked
def test_broken_json_at_a_graceful_stop(mp_context):
    line = "trap 'echo { > $MP_RESULT_FILE; exit' TERM; echo up; while :; do sleep 0.01; done"
    group = mp_context.launch(sh("a", line, ready="up", expect=mph.Stopped()))
    with pytest.raises(mph.ProcessException, match="holds no valid JSON"):
        group.join()


@forked
def test_a_timeout_names_the_client_first_and_reopened_stdout_has_no_gap(mp_context):
    group = mp_context.launch(
        server(), sh("client", "echo lost; echo a > /dev/stdout; echo b; exec sleep 600")
    )
    group["client"].wait_for_output("^b$")
    group._group.time_out(1)
    with pytest.raises(mph.ProcessTimeoutException, match=r"^rank 1 \(client\)"):
        group.join()
    assert group["client"].stdout.endswith("a\nb\n")


@forked
def test_no_collective_waits_for_a_command(mp_context):
    with pytest.raises(mph.ProcessRaisedException, match="no command takes part"):
        mp_context.launch(server(), Role("b", lambda rank: mph.current_world().barrier())).join()


def test_commands_and_their_files_end_with_a_killed_controller(project, tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    line = "setsid sleep 600 & echo 1 > $MP_RESULT_FILE; printf . > announcements; sleep 600"
    project.write(f"mph.launch(mph.Role('a', ['sh', '-c', {line!r}], prelude=':')).join()", "script.py")
    with project.running("script.py", announcements=1) as process:
        assert list(tmp_path.iterdir())
        process.kill()
    project.assert_nothing_is_left()
    assert not list(tmp_path.iterdir())


def test_a_ready_function_that_blocks_ends_at_the_timeout():
    with pytest.raises(mph.ProcessTimeoutException, match="not ready within the timeout"):
        mph.launch(Role("server", ["sleep", "600"], ready=lambda: block()), timeout=0.5)
