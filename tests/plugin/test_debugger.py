"""Tests for using pdb in ranks. Most of them drive pytest through a real pseudo-terminal."""

import termios

import pytest


def say(screen, command, answer=None):
    screen.expect_exact("(Pdb) ")
    screen.sendline(command)
    if answer is not None:
        screen.expect(answer)
        return screen.match
    return None


def test_a_breakpoint_gives_each_rank_a_prompt_in_turn(project, method):
    project.write("""
        @pytest.mark.mp
        def test_a(mp_rank, capfd):
            secret = 100 + mp_rank
            breakpoint()
            secret += 10
            secret += 100
            print("captured")
            assert "captured" in capfd.readouterr().out
    """)
    seen = []
    with project.on_a_terminal(f"--mp-start-methods={method}") as screen:
        for _ in range(2):
            screen.expect(r"Debugging rank (\d)")
            rank = int(screen.match[1])
            assert int(say(screen, "p secret", r"(\d+)\r\n")[1]) == 100 + rank
            seen.append(rank)
            say(screen, "continue")
        screen.expect("1 passed")
    assert sorted(seen) == [0, 1]


def test_stepping_shows_what_the_step_prints(project):
    project.write("""
        @pytest.mark.mp(nprocs=1)
        def test_a():
            import pdb; pdb.set_trace()
            print("step" + "ped")
            done = True
    """)
    with project.on_a_terminal() as screen:
        say(screen, "until 10", "stepped")
        say(screen, "continue", "1 passed")


def test_a_step_that_waits_for_a_peer_hands_the_prompt_to_that_peer(project):
    project.write("""
        @mph.shared
        @pytest.fixture
        def turns(mp_context): return mp_context.Event(), mp_context.Event()

        @pytest.mark.mp(timeout=None)
        def test_a(mp_rank, turns):
            mp_rank and turns[0].wait()
            breakpoint()
            turns[mp_rank].set(); turns[1].wait()
            done = True
    """)
    with project.on_a_terminal() as screen:
        say(screen, "until 15", "Debugging rank 1")
        say(screen, "continue", "Debugging rank 0")
        say(screen, "continue", "1 passed")


def test_the_timeouts_are_paused_at_a_prompt(project):
    project.write("""
        @pytest.mark.timeout(3)
        @pytest.mark.mp(timeout=3, start_method="fork")
        def test_a(mp_rank):
            mp_rank or breakpoint()
            pass
    """)
    with project.on_a_terminal("-ptimeout") as screen:
        say(screen, "import time; time.sleep(4)")
        say(screen, "continue", "1 passed")


def test_the_timeout_resumes_after_the_prompt(project):
    project.write("""
        @pytest.mark.mp(timeout=3, nprocs=1, start_method="fork")
        def test_a():
            breakpoint()
            block()
    """)
    with project.on_a_terminal() as screen:
        say(screen, "continue", "timed out after 3 s")


@pytest.mark.any_method
def test_pdb_opens_in_the_rank_that_failed_and_nowhere_else(project, method):
    project.write("""
        @mph.shared
        @pytest.fixture
        def pids(mp_context): return mp_context.SimpleQueue()

        @pytest.mark.mp
        def test_a(mp_rank, pids):
            if mp_rank == 0:
                pids.put(os.getpid())
                block()
            peer = pids.get()
            print("said" + "before")
            assert mp_rank == 5

        @pytest.mark.mp(expect=mph.Raises(KeyError))
        def test_expected(): {}[1]

        @pytest.mark.mp
        def test_crash(): os.abort()

        def test_plain():
            place = "controller"
            assert False
    """)
    with project.on_a_terminal("--pdb", f"--mp-start-methods={method}") as screen:
        for text in ("Debugging rank 1", "saidbefore", "assert 1 == 5"):
            screen.expect(text)
        say(screen, "p mp_rank, os.kill(peer, 0)", r"\(1, None\)")
        say(screen, "continue")
        say(screen, "p place", "'controller'")
        say(screen, "continue", "3 failed, 1 passed")


@pytest.mark.parametrize("body", ["breakpoint()", "assert False"])
def test_quitting_ends_the_run_with_no_more_prompts(project, body):
    project.write(f"""
        @mph.shared
        @pytest.fixture
        def barrier(mp_context): return mp_context.Barrier(2)

        @pytest.mark.mp
        def test_a(mp_rank, barrier):
            barrier.wait()
            {body}
            pass

        def test_b(): note("ran")
    """)
    with project.on_a_terminal("--pdb") as screen:
        say(screen, "quit")
        # Python 3.14 asks for confirmation before it quits.
        if screen.expect(["Quit anyway", "Exit: Quitting debugger"]) == 0:
            screen.sendline("y")
    assert not (project.path / "notes").exists()


def test_pdbcls(project):
    project.write("import pdb\nclass Own(pdb.Pdb):\n    def do_hello(self, _): print('hi' * 2)", "own.py")
    project.write("@pytest.mark.mp(nprocs=1)\ndef test_a():\n    breakpoint()\n    pass")
    with project.on_a_terminal("--pdbcls=own:Own") as screen:
        say(screen, "hello", "hihi")
        say(screen, "continue", "1 passed")


def test_trace(project, method):
    project.write("@pytest.mark.mp(nprocs=1)\ndef test_a(mp_rank):\n    pass")
    with project.on_a_terminal("--trace", f"--mp-start-methods={method}") as screen:
        say(screen, "p mp_rank + 40", "40\r\n")
        say(screen, "continue", "1 passed")


@pytest.mark.any_method
def test_a_breakpoint_in_a_launched_function_and_in_a_nested_one(project, method):
    project.write("""
        def work(rank, depth):
            breakpoint()
            if depth == 0:
                mph.spawn(work, (1,))

        def test_a(mp_context):
            mp_context.start_processes(work, (0,), nprocs=1)
    """)
    with project.on_a_terminal(f"--mp-start-methods={method}") as screen:
        for depth in (0, 1):
            say(screen, "p 40 + depth", f"{40 + depth}\r\n")
            say(screen, "continue")
        screen.expect("1 passed")


def test_a_blocked_driver_hands_over_the_terminal_and_its_own_prompt_pauses_the_timeout(project):
    project.write("""
        def work(rank, done):
            breakpoint()
            done.release()

        @pytest.mark.mp(timeout=3, start_method="fork", nprocs=1)
        def test_a(mp_context):
            done = mp_context.Semaphore(0)
            mp_context.start_processes(work, (done,), join=False)
            done.acquire()
            breakpoint()
            pass
    """)
    with project.on_a_terminal() as screen:
        say(screen, "p 40 + rank", "40\r\n")
        say(screen, "continue")
        say(screen, "import time; time.sleep(3)")
        say(screen, "continue", "1 passed")


def test_a_breakpoint_with_no_pytest(project):
    script = (
        "import pytest_mpharness\npytest_mpharness.spawn(lambda rank: [breakpoint(),\n1])\nprint(input())"
    )
    (project.path / "script.py").write_text(script)
    with project.on_a_terminal(command=["script.py"]) as screen:
        say(screen, "p rank + 40", "40\r\n")
        say(screen, "continue")
        screen.sendline("back")
        screen.expect("back\r\n")
    assert screen.exitstatus == 0


def test_ctrl_c_and_ctrl_z_stay_at_the_prompt(project):
    project.write("@pytest.mark.mp(nprocs=1)\ndef test_a():\n    breakpoint()\n    pass")
    with project.on_a_terminal() as screen:
        say(screen, "print('wait' + 'ing'); [None for _ in iter(int, 1) if False]", "waiting")
        screen.sendcontrol("z")
        screen.sendintr()
        screen.expect("KeyboardInterrupt")
        say(screen, "continue", "1 passed")


def test_a_rank_that_dies_at_its_prompt_gives_the_terminal_back(project):
    project.write("""
        @pytest.mark.mp(nprocs=1)
        def test_a():
            breakpoint()
            pass

        def test_b(capsys):
            with capsys.disabled():
                print("in the foreground:", os.tcgetpgrp(1) == os.getpgrp())
            open("go").close()
    """)
    with project.on_a_terminal(fifo="go") as screen:
        say(screen, "import tty; tty.setraw(0); os.abort()", "in the foreground: True")
        assert termios.tcgetattr(screen.child_fd)[3] & termios.ECHO
        open(project.path / "go", "w").close()
        screen.expect("rank 0: killed by SIGABRT")


BREAKPOINTS = """
    @pytest.mark.mp
    def test_ranks(mp_rank): mp_rank and breakpoint()

    def test_driver(mp_context): mp_context.start_processes(lambda rank: breakpoint(), nprocs=1)
"""


def test_a_missing_terminal_is_reported(project):
    result = project.run_all(BREAKPOINTS)
    result.assert_outcomes(failed=6)
    result.stdout.fnmatch_lines(
        ["FAILED * rank ?: *NoTerminal: there is no terminal for the debugger: *"] * 6
    )
    assert "contextlib" not in result.stdout.str()
    result = project.run_all("@pytest.mark.mp(nprocs=1)\ndef test_a(): assert 1 == 2", "--pdb")
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(["E * assert 1 == 2", "--pdb: there is no terminal for the debugger: *"] * 3)


def test_a_breakpoint_under_xdist_fails_with_advice(project):
    project.write(BREAKPOINTS)
    with project.on_a_terminal("-pxdist", "-n1") as screen:
        screen.expect("no terminal for the debugger: .* add -n0")
        screen.expect("2 failed")
