"""Random faults at random moments. Each round checks its verdict, and that nothing is left.

    PYTHONPATH=tests python tests/chaos/chaos.py [--rounds N] [--seed N] [--first N] [--hog]

A round's plan follows from the seed and its number, so `--first 17 --rounds 1` plays that one again.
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
from chaos_ranks import CHILDREN, FAULTS, HANGS, PEERS, OnLoad, Plan, work
from support import METHODS, PATIENCE, lives, tagged_processes

import pytest_mpharness as mph
from pytest_mpharness._controller import forkserver
from pytest_mpharness._system import process_tree

HERE = Path(__file__).parent
SIGNALS = [signal.SIGKILL, signal.SIGTERM, signal.SIGHUP, signal.SIGINT]


def options(plan):
    return {
        "nprocs": plan.nprocs,
        "start_method": plan.method,
        "timeout": 0.3 + plan.delay if plan.fault in HANGS and plan.moment != "stop" else PATIENCE,
        "kill_after": 0.1,
        "leaks": "ignore",
    }


def launch(plan):
    return mph.start_processes(work, (plan, OnLoad(plan)), join=False, **options(plan))


def expect_error(group):
    try:
        group.join()
    except mph.ProcessException as error:
        return error
    raise AssertionError(f"it passed: {group.outcomes}")


def a_clean_run(plan, dice):
    with launch(plan._replace(fault=None, peers="return")) as group:
        assert group.join()
    assert group.results == list(range(plan.nprocs))


def a_fault_in_a_rank(plan, dice):
    with launch(plan) as group:
        error = expect_error(group)
    kinds = [outcome.kind for outcome in error.outcomes]
    if plan.moment == "stop":  # the fault meets a rank as it is stopped, and the first failure still leads
        assert (error.error_index, kinds[plan.victim]) == (plan.victim, "raised"), error
    elif plan.fault in HANGS:
        assert isinstance(error, mph.ProcessTimeoutException), error
        assert kinds[plan.victim] == "timed_out", error
    else:
        kind = FAULTS[plan.fault][1]
        assert error.error_index == plan.victim, error
        assert kinds.pop(plan.victim) == (
            "start_failed" if plan.moment == "load" and kind != "killed" else kind
        )
        assert set(kinds) <= {"returned", "stopped"}, error


def a_signal_from_outside(plan, dice):
    number = dice.choice([signal.SIGKILL, signal.SIGTERM, signal.SIGHUP])
    with launch(plan._replace(fault=None, peers="block")) as group:
        time.sleep(plan.delay)
        os.kill(group[plan.victim].pid, number)
        error = expect_error(group)
    assert (error.error_index, error.outcomes[plan.victim].exit_code) == (plan.victim, -number), error


def a_cancel(plan, dice):
    group = launch(plan._replace(fault=None, peers=dice.choice(["block", "ignore stops", "hold the GIL"])))
    time.sleep(plan.delay)
    group.cancel()
    assert {outcome.kind for outcome in group.outcomes} == {"stopped"}, group.outcomes


def a_dead_fork_server(plan, dice):
    with launch(plan._replace(fault=None, peers="block", method="forkserver")) as group:
        time.sleep(plan.delay)
        psutil.Process(group[0].pid).parent().kill()
        assert "fork server" in str(expect_error(group))


def an_interrupt(plan, dice):
    """As from Ctrl-C or pytest-timeout, at any line of the launch, the wait or the stop."""
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    failing = plan._replace(fault="raise", moment="body")
    with contextlib.suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, 1e-4 + plan.delay / 2)
        with contextlib.suppress(mph.ProcessRaisedException):
            mph.start_processes(work, (failing, None), **options(failing))
        time.sleep(PATIENCE)
        raise AssertionError("the interrupt was swallowed")


@contextlib.contextmanager
def a_pytest(plan):
    with tempfile.TemporaryFile("w+") as output:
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
                f"--rootdir={HERE}",  # or pytest 8 does not name the file as it begins
                HERE / "chaos_suite.py",
            ],
            env={
                **os.environ,
                "CHAOS": json.dumps([plan, options(plan)]),
                "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
                "PYTEST_PLUGINS": "pytest_mpharness.plugin",
            },
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: [signal.signal(each, signal.SIG_DFL) for each in SIGNALS[1:]],
        )
        try:
            yield process, lambda: os.pread(output.fileno(), 1 << 20, 0).decode()
        finally:
            process.kill()
            process.wait()


def a_fault_in_a_rank_test(plan, dice):
    plan = plan._replace(moment="body" if plan.moment == "load" else plan.moment)
    with a_pytest(plan) as (process, output):
        assert process.wait(2 * PATIENCE) == 1, output()
        assert "1 failed" in output(), output()
        if plan.fault not in HANGS:
            assert f"rank {plan.victim} of {plan.nprocs} failed" in output(), output()


def the_end_of_pytest(plan, dice):
    number = dice.choice(SIGNALS)
    with a_pytest(plan._replace(fault=None, peers=dice.choice(["block", "ignore stops"]))) as (
        process,
        output,
    ):
        while "chaos_suite.py" not in output():
            assert process.poll() is None, output()
            time.sleep(0.001)
        time.sleep(plan.delay * 8)
        process.send_signal(number)
        twice = number == signal.SIGINT and dice.random() < 0.5
        if twice:
            time.sleep(dice.random() * 0.1)
            process.send_signal(number)
        code = process.wait(PATIENCE)
        if twice:
            assert code != 0, output()
        elif number == signal.SIGINT:
            # Python dies of an interrupt that has passed through exec(), though pytest has handled it.
            assert code in (2, -number), output()
            assert "! KeyboardInterrupt !" in output(), output()
        else:
            assert code == -number, output()


SCENES = {
    a_clean_run: 2,
    a_fault_in_a_rank: 16,
    a_signal_from_outside: 5,
    a_cancel: 4,
    a_dead_fork_server: 1,
    an_interrupt: 8,
    a_fault_in_a_rank_test: 1,
    the_end_of_pytest: 3,
}


def draw(dice):
    method, nprocs = dice.choice(METHODS), dice.randint(1, 4)
    moments = ["body", "exit", *["load"] * (method != "fork"), *["stop"] * (nprocs > 1)]
    moment = dice.choice(moments)
    return Plan(
        method=method,
        nprocs=nprocs,
        victim=dice.randrange(nprocs),
        fault=dice.choice([name for name in FAULTS if moment != "exit" or name not in ("raise", "exit 0")]),
        moment=moment,
        delay=dice.random() ** 3 * 0.2,  # mostly short, so that many fall into the launch
        peers=dice.choice(list(PEERS)),
        child=dice.choice(list(CHILDREN)),
    )


def survivors(tag, within):
    """Found by their environment, which the harness does not go by."""
    until = time.monotonic() + within
    while True:
        pool = [rank.record.pid for fork_server in forkserver.pool.keys for rank in fork_server._ranks]
        helpers = {os.getpid(), resource_tracker._resource_tracker._pid, *pool}
        left = [p for p in tagged_processes(tag) if p.pid not in helpers and not is_our_watchdog(p)]
        left += [p for p in psutil.Process().children() if p.pid not in helpers and not lives(p.pid)]
        if not left or time.monotonic() > until:
            return left
        time.sleep(0.01)


def is_our_watchdog(process):
    with contextlib.suppress(psutil.Error):
        return str(os.getpid()) in process.cmdline()
    return True


def play(arguments):
    tag, tally = os.environ["MPH_TEST_TAG"], collections.Counter()
    logging.disable()
    for number in range(arguments.first, arguments.first + arguments.rounds):
        dice = random.Random(f"{arguments.seed} {number}")
        scene, plan = dice.choices(list(SCENES), list(SCENES.values()))[0], draw(dice)
        Path(os.environ["CHAOS_ROUND"]).write_text(title := f"round {number}: {scene.__name__}, {plan}")
        try:
            scene(plan, dice)
        except AssertionError:  # after a wrong verdict the run can go on, but not after a leak
            print(f"Wrong verdict in {title}\n{traceback.format_exc()}", flush=True)
        else:
            tally[scene.__name__] += 1
        # multiprocessing's resource tracker ends just after the pytest that it has served.
        left = survivors(tag, within=2 if scene in (the_end_of_pytest, a_fault_in_a_rank_test) else 0)
        assert not left, f"left behind: {list(map(process_tree.describe, left))}"
        assert not os.listdir(tempfile.gettempdir())
    print(f"{tally.total()} rounds passed:", ", ".join(f"{name} {n}" for name, n in sorted(tally.items())))
    return int(tally.total() < arguments.rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--hog", action="store_true", help="beside a process that keeps a core busy")
    arguments = parser.parse_args()
    if "CHAOS_ROUND" in os.environ:
        faulthandler.register(signal.SIGUSR1)
        return play(arguments)

    # The rounds get a process of their own: a fork shows the environment that its parent started with.
    print(f"seed {arguments.seed}", flush=True)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (folder / "tmp").mkdir()
        (latest := folder / "round").touch()
        if arguments.hog:
            hog = subprocess.Popen([sys.executable, "-c", "while True: pass"], preexec_fn=mph.die_with_parent)
            stack.enter_context(hog)
            stack.callback(hog.kill)
        env = {"CHAOS_ROUND": str(latest), "MPH_TEST_TAG": uuid.uuid4().hex, "TMPDIR": str(folder / "tmp")}
        command = [sys.executable, *sys.argv, f"--seed={arguments.seed}"]
        player = subprocess.Popen(command, env={**os.environ, **env}, preexec_fn=mph.die_with_parent)
        while player.poll() is None:
            with contextlib.suppress(subprocess.TimeoutExpired):
                player.wait(5)
            if time.time() - latest.stat().st_mtime > 3 * PATIENCE:
                print("A round hangs.")
                player.send_signal(signal.SIGUSR1)
                time.sleep(1)
                player.kill()
        if player.returncode:
            print(f"Failed. The last was {latest.read_text()}")
        return player.returncode


if __name__ == "__main__":
    sys.exit(main())
