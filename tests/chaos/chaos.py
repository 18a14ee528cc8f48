"""Inject random faults at random moments, and check that the harness keeps its guarantees.

    PYTHONPATH=tests python tests/chaos/chaos.py [--rounds N] [--seed N] [--first N] [--only WORD] [--hog]

Each round picks a scenario and a plan at random. It checks the verdict, and that no process or temporary file
is left. The choices depend only on the seed and the round's number, so `--seed N --first 17 --rounds 1`
repeats round 17.

The script runs the rounds in a child process. The parent only watches, and kills the child if a round hangs.
"""

import argparse
import collections
import contextlib
import faulthandler
import json
import logging
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import uuid
from multiprocessing import resource_tracker
from pathlib import Path

import psutil
from chaos_ranks import CHILDREN, FAULTS, HANGS, PEERS, OnLoad, Plan, count_survivors, fail_in_child, work
from support import METHODS, SHELL_LAUNCHER, WAIT_TIMEOUT, is_alive, tagged_processes

import pytest_mpharness as mph
from pytest_mpharness._controller import forkserver

HERE = Path(__file__).parent
SEARCH_TEST = "chaos_suite.py::test_search"
# signal_pytest sends one of these signals.
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT]


def options(plan):
    """Return the launch options for a plan. The timeout is short only if the round should time out."""
    should_time_out = plan.fault in HANGS and plan.moment != "stop"
    return {
        "nprocs": plan.nprocs,
        "start_method": plan.method,
        "timeout": 0.3 + plan.delay if should_time_out else WAIT_TIMEOUT,
        "kill_after": 0.1,
        "leaks": "ignore",
    }


def launch(plan, **more_options):
    return mph.start_processes(work, (plan, OnLoad(plan)), join=False, **options(plan), **more_options)


def expect_error(group):
    """Join the group, and return the exception that it must raise."""
    try:
        group.join()
    except mph.ProcessException as error:
        return error
    raise AssertionError(f"it passed: {group.outcomes}")


def clean_run(plan, rng):
    """Check that a group without a fault succeeds."""
    with launch(plan._replace(fault=None, peers="return")) as group:
        assert group.join()
    assert group.results == list(range(plan.nprocs))


def fault_in_rank(plan, rng, **more_options):
    """Check that the victim is reported as the failure, with the right kind of outcome."""
    with launch(plan, **more_options) as group:
        error = expect_error(group)
    kinds = [outcome.kind for outcome in error.outcomes]
    if plan.moment == "stop":
        # The peers fail while they are being stopped. The victim's earlier failure must still come first.
        assert (error.error_index, kinds[plan.victim]) == (plan.victim, "raised"), error
    elif plan.fault in HANGS:
        assert isinstance(error, mph.ProcessTimeoutException), error
        assert kinds[plan.victim] == "timed_out", error
    else:
        _, expected_kind = FAULTS[plan.fault]
        if plan.moment == "load" and expected_kind != "killed":
            expected_kind = "start_failed"
        assert error.error_index == plan.victim, error
        victim_kind = kinds.pop(plan.victim)
        assert victim_kind == expected_kind
        assert set(kinds) <= {"returned", "stopped"}, error


def fault_under_launcher(plan, rng):
    """Run ``fault_in_rank`` with a launcher.

    SIGKILL replaces a hang, because the short timeout of such a round would also limit the launcher's start.
    """
    fault = "SIGKILL" if plan.fault in HANGS and plan.moment != "stop" else plan.fault
    fault_in_rank(plan._replace(fault=fault), rng, launcher=SHELL_LAUNCHER)


def kill_agent(plan, rng):
    """Kill the agent of a launcher's rank, and check that the error names that rank."""
    with launch(plan._replace(fault=None, peers="block"), launcher=SHELL_LAUNCHER) as group:
        time.sleep(plan.delay)
        psutil.Process(group[plan.victim].pid).parent().kill()
        error = expect_error(group)
    assert error.error_index == plan.victim, error


def fault_in_child(plan, rng):
    """Check that a fault in a ``multiprocessing`` child of the victim fails the victim."""
    plan = plan._replace(fault=rng.choice(["raise", "exit 3", "segfault", "SIGKILL", "SIGTERM"]))
    with mph.start_processes(fail_in_child, (plan,), join=False, children="fail", **options(plan)) as group:
        error = expect_error(group)
    assert error.error_index == plan.victim, error


def crash_before_survivors(plan, rng):
    """Check that the peers of a rank that has crashed on purpose meet without it."""
    plan = plan._replace(fault="SIGKILL")
    expect = {plan.victim: mph.Killed("SIGKILL")}
    group = mph.start_processes(count_survivors, (plan,), expect=expect, **options(plan))
    counts = [count for rank, count in enumerate(group.results) if rank != plan.victim]
    assert counts == [plan.nprocs - 1] * (plan.nprocs - 1), group.outcomes


def signal_from_outside(plan, rng):
    """Kill the victim with a signal, and check that the error names that rank and that signal."""
    number = rng.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
    with launch(plan._replace(fault=None, peers="block")) as group:
        time.sleep(plan.delay)
        os.kill(group[plan.victim].pid, number)
        error = expect_error(group)
    assert (error.error_index, error.outcomes[plan.victim].exit_code) == (plan.victim, -number), error


def cancel_group(plan, rng):
    """Cancel a group, and check that all of its ranks count as stopped."""
    group = launch(plan._replace(fault=None, peers=rng.choice(["block", "ignore stops", "hold the GIL"])))
    time.sleep(plan.delay)
    group.cancel()
    assert {outcome.kind for outcome in group.outcomes} == {"stopped"}, group.outcomes


def kill_fork_server(plan, rng):
    """Kill the ranks' fork server, and check that the error names it."""
    with launch(plan._replace(fault=None, peers="block", method="forkserver")) as group:
        time.sleep(plan.delay)
        psutil.Process(group[0].pid).parent().kill()
        assert "fork server" in str(expect_error(group))


def interrupt_controller(plan, rng):
    """Raise KeyboardInterrupt in the controller, and check that the harness does not swallow it.

    Like Ctrl-C or pytest-timeout, it can arrive at any line of the launch, the wait or the stop.
    """
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    failing = plan._replace(fault="raise", moment="body")
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + plan.delay / 2)
        with contextlib.suppress(mph.ProcessRaisedException):
            mph.start_processes(work, (failing, None), **options(failing))
        time.sleep(WAIT_TIMEOUT)
        raise AssertionError("the interrupt was swallowed")


def reset_signals():
    """Restore the default action of the signals. A background job starts with some of them ignored."""
    for number in SIGNALS:
        if number != signal.SIGKILL:
            signal.signal(number, signal.SIG_DFL)


@contextlib.contextmanager
def running_pytest(plan, test="chaos_suite.py::test_round", *flags, **more_options):
    """Run a test in this folder. Yield pytest's process, and a function that reads its output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryDirectory() as folder:
        process = subprocess.Popen(
            [
                sys.executable,
                "-m",
                "pytest",
                "-p",
                "no:cacheprovider",
                "--noconftest",
                "-c",
                os.devnull,
                # Without this, pytest 8 does not print the file's name, for which signal_pytest waits.
                f"--rootdir={HERE}",
                f"--basetemp={folder}/temp",
                HERE / test,
                *flags,
            ],
            env={
                **os.environ,
                "CHAOS": json.dumps([plan, {**options(plan), **more_options}]),
                "CHAOS_FOLDER": folder,
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "PYTEST_PLUGINS": "pytest_mpharness.plugin",
            },
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=reset_signals,
        )
        try:
            yield process, lambda: os.pread(output.fileno(), 1 << 20, 0).decode()
        finally:
            process.kill()
            process.wait()


def fault_in_rank_test(plan, rng):
    """Check that a fault in a rank test fails that test, and that the report names the victim."""
    if plan.moment == "load":
        plan = plan._replace(moment="body")  # A rank test has no OnLoad argument.
    with running_pytest(plan) as (process, output):
        assert process.wait(2 * WAIT_TIMEOUT) == 1, output()
        assert "1 failed" in output(), output()
        if plan.fault not in HANGS:
            assert f"rank {plan.victim} of {plan.nprocs} failed" in output(), output()


def fault_in_isolated_test(plan, rng):
    """Check that a fault in an unmarked test fails that test under ``--mp-isolate``."""
    plan = plan._replace(nprocs=1, victim=0, moment="body")
    flags = ["--mp-isolate", f"--mp-start-methods={plan.method}", f"--mp-timeout={options(plan)['timeout']}"]
    with running_pytest(plan, "chaos_suite.py::test_unmarked", *flags) as (process, output):
        assert process.wait(2 * WAIT_TIMEOUT) == 1, output()
        assert "1 failed" in output() or "1 error" in output(), output()


def kill_fixture_server(plan, rng):
    """Check that a rank test fails if the server of its wide fixture is killed during it."""
    with running_pytest(plan._replace(fault=None), "chaos_suite.py::test_server") as (process, output):
        assert process.wait(2 * WAIT_TIMEOUT) == 1, output()
        assert "1 failed" in output(), output()
        assert "a process of fixture 'server_pid' died during this test" in output(), output()


def signal_pytest(plan, rng):
    """Send a signal to pytest during a rank test, and check its exit code. SIGINT may be sent twice."""
    peers = rng.choice(["block", "ignore stops"])
    rank_options = rng.choice([{}, {}, {"reuse": True}, {"launcher": SHELL_LAUNCHER}])
    _signal_and_check(running_pytest(plan._replace(fault=None, peers=peers), **rank_options), plan, rng)


def signal_collection(plan, rng):
    """Do the same during the collection, while a fork server that has been started early runs its imports."""
    _signal_and_check(running_pytest(plan, "chaos_collection.py", "-s"), plan, rng, after="being collected")


def signal_search(plan, rng):
    """Do the same during a search, whose ranks are held in their system calls most of the time."""
    search = {"explore": rng.choice(["orders", "kills", "pauses"]), "explore_runs": 10**6}
    _signal_and_check(running_pytest(plan._replace(fault=None, nprocs=2), SEARCH_TEST, **search), plan, rng)


def timeout_in_search(plan, rng):
    """Check that a search fails if one of its runs times out, at any step."""
    search = {"explore": "orders", "explore_runs": 10**6, "timeout": 0.01 + plan.delay / 4}
    with running_pytest(plan._replace(fault=None, nprocs=2), SEARCH_TEST, **search) as (process, output):
        assert process.wait(2 * WAIT_TIMEOUT) == 1, output()
        assert "did not end within the timeout" in output(), output()


def _signal_and_check(pytest_context, plan, rng, after="chaos_suite.py"):
    number = rng.choice(SIGNALS)
    with pytest_context as (process, output):
        while after not in output():
            assert process.poll() is None, output()
            time.sleep(0.001)
        time.sleep(plan.delay * 8)
        process.send_signal(number)
        twice = number == signal.SIGINT and rng.random() < 0.5
        if twice:
            time.sleep(rng.random() * 0.1)
            process.send_signal(number)
        code = process.wait(WAIT_TIMEOUT)
        if twice:
            assert code != 0, output()
        elif number == signal.SIGINT:
            # If the KeyboardInterrupt has passed through exec(), Python exits by SIGINT even though pytest
            # has handled the exception.
            assert code in (2, -number), output()
            assert "! KeyboardInterrupt !" in output(), output()
        else:
            assert code == -number, output()


# Each scenario has a weight, which sets how often it is picked.
SCENARIOS = {
    clean_run: 2,
    fault_in_rank: 16,
    signal_from_outside: 5,
    cancel_group: 4,
    kill_fork_server: 1,
    interrupt_controller: 8,
    fault_under_launcher: 3,
    kill_agent: 1,
    fault_in_child: 3,
    crash_before_survivors: 2,
    fault_in_rank_test: 1,
    fault_in_isolated_test: 1,
    kill_fixture_server: 1,
    signal_collection: 1,
    signal_pytest: 3,
    signal_search: 2,
    timeout_in_search: 1,
}
SCENARIOS_WITH_PYTEST = (
    fault_in_rank_test,
    fault_in_isolated_test,
    kill_fixture_server,
    signal_collection,
    signal_pytest,
    signal_search,
    timeout_in_search,
)


def random_plan(rng):
    method = rng.choice(METHODS)
    nprocs = rng.randint(1, 4)
    moments = ["body", "exit"]
    if method != "fork":  # A forked rank does not unpickle its arguments.
        moments.append("load")
    if nprocs > 1:
        moments.append("stop")
    moment = rng.choice(moments)
    faults = list(FAULTS)
    if moment == "exit":
        # Neither of these fails a rank whose function has already returned.
        faults.remove("raise")
        faults.remove("exit 0")
    return Plan(
        method=method,
        nprocs=nprocs,
        victim=rng.randrange(nprocs),
        fault=rng.choice(faults),
        moment=moment,
        delay=rng.random() ** 3 * 0.2,  # Most delays are short, so that many faults hit the launch.
        peers=rng.choice(list(PEERS)),
        child=rng.choice(list(CHILDREN)),
    )


def leaked_processes(tag, within):
    """Return the processes that a round has left, after waiting up to ``within`` seconds for them to end.

    They are found by ``MPH_TEST_TAG`` in their environment, which is independent of how the harness finds
    them. Zombie children count too. The fork servers, the watchdog and the resource tracker may stay.
    """
    deadline = time.monotonic() + within
    while True:
        helpers = {os.getpid(), resource_tracker._resource_tracker._pid}
        for fork_server in forkserver.pool.keys:
            helpers.update(rank.record.pid for rank in fork_server._ranks)
        left = [p for p in tagged_processes(tag) if p.pid not in helpers and not is_our_watchdog(p)]
        left += [p for p in psutil.Process().children() if p.pid not in helpers and not is_alive(p.pid)]
        if not left or time.monotonic() > deadline:
            return left
        time.sleep(0.01)


def is_our_watchdog(process):
    """Return whether the process has our pid among its arguments, as our watchdog does.

    Also return True if the process cannot be inspected, for example because it has just ended.
    """
    with contextlib.suppress(psutil.Error):
        return str(os.getpid()) in process.cmdline()
    return True


def run_rounds(arguments):
    """Run the rounds in this process, print a summary, and return the exit code."""
    tag = os.environ["MPH_TEST_TAG"]
    passed = collections.Counter()
    logging.disable()
    for number in range(arguments.first, arguments.first + arguments.rounds):
        rng = random.Random(f"{arguments.seed} {number}")
        scenarios = {each: weight for each, weight in SCENARIOS.items() if arguments.only in each.__name__}
        [scenario] = rng.choices(list(scenarios), weights=list(scenarios.values()))
        plan = random_plan(rng)
        title = f"round {number}: {scenario.__name__}, {plan}"
        # The parent detects a hang by this file's modification time.
        Path(os.environ["CHAOS_ROUND"]).write_text(title)
        try:
            scenario(plan, rng)
        except AssertionError:  # The run continues after a wrong verdict. A leak, below, ends it.
            print(f"Wrong verdict in {title}\n{traceback.format_exc()}", flush=True)
        else:
            passed[scenario.__name__] += 1
        # The resource tracker of a separate pytest process ends shortly after that process, so wait for it.
        left = leaked_processes(tag, within=2 if scenario in SCENARIOS_WITH_PYTEST else 0)
        assert not left, f"left behind: {left}"
        files = os.listdir(tempfile.gettempdir())
        assert not files, f"left behind: {files}"
    print(f"{passed.total()} rounds passed:", ", ".join(f"{name} {n}" for name, n in sorted(passed.items())))
    return 1 if passed.total() < arguments.rounds else 0


def main():
    """Parse the arguments. Then run the rounds if this is the child, or else start the child and watch it."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--only", default="", metavar="WORD", help="use the scenarios whose names contain it")
    parser.add_argument("--hog", action="store_true", help="beside a process that keeps a core busy")
    arguments = parser.parse_args()
    if "CHAOS_ROUND" in os.environ:
        faulthandler.register(signal.SIGUSR1)
        return run_rounds(arguments)

    # Run the rounds in a new process that has the tag in its environment from the start. For a forked rank,
    # psutil shows only the environment with which its parent was started.
    print(f"seed {arguments.seed}", flush=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tmp").mkdir()
        round_file = folder / "round"
        round_file.touch()
        if arguments.hog:
            hog = subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=mph.die_with_parent)
            stack.enter_context(hog)
            stack.callback(hog.kill)
        env = {
            "CHAOS_ROUND": str(round_file),
            "MPH_TEST_TAG": uuid.uuid4().hex,
            "TMPDIR": str(folder / "tmp"),
        }
        command = [sys.executable, *sys.argv, f"--seed={arguments.seed}"]
        runner = subprocess.Popen(command, env={**os.environ, **env}, preexec_fn=mph.die_with_parent)
        while runner.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                runner.wait(5)
            if time.time() - round_file.stat().st_mtime > 3 * WAIT_TIMEOUT:
                print("A round hangs.")
                runner.send_signal(signal.SIGUSR1)  # This makes faulthandler print the runner's stacks.
                time.sleep(1)
                runner.kill()
        if runner.returncode:
            print(f"Failed. The last was {round_file.read_text()}")
        return runner.returncode


if __name__ == "__main__":
    sys.exit(main())
