"""Tests for reading the output of ranks with ``wait_for_output`` and ``lines``."""

import os
import re
import subprocess
import sys

import pytest
from support import block, leak_child

import pytest_mpharness as mph

pytestmark = pytest.mark.mp(start_method="fork", nprocs=1)


def test_each_wait_resumes_after_the_last_match(mp_context):
    def work(rank):
        print("step 1, stép 2\nstep 3")
        print("oops", file=sys.stderr)
        block()

    group = mp_context.start_processes(work, join=False)
    assert group.wait_for_output("^oops$")[0] == "oops"
    assert [group.wait_for_output(r"st.p (\d)")[1] for _ in range(2)] == ["1", "2"]
    assert group.wait_for_output(re.compile(r"\d"))[0] == "3"
    with pytest.raises(TimeoutError, match=r"(?s)no more output of rank 0 matched 'step' within 0 s.*step 3"):
        group.wait_for_output("step", timeout=0)
    assert group[0].wait_for_output(r"step (\d)")[1] == "1"


def test_a_prompt_with_no_newline_matches(mp_context):
    group = mp_context.start_processes(lambda rank: (print("> ", end=""), block()), join=False)
    assert group.wait_for_output("> ")


def test_wait_for_output_fails_once_the_writers_have_ended(mp_context):
    group = mp_context.start_processes(lambda rank: block() if rank else print("bye"), nprocs=2, join=False)
    with pytest.raises(mph.ProcessException, match=r"(?s)matched 'ready': rank 0 returned.*bye"):
        group[0].wait_for_output("ready")
    assert group[1].is_alive()


@pytest.mark.parametrize(
    ("stream", "end"), [(subprocess.DEVNULL, int), (None, os.abort)], ids=["mute", "crash"]
)
def test_a_silenced_descendant_or_that_of_a_crashed_rank_is_not_waited_for(mp_context, stream, end):
    def work(rank):
        leak_child(stdout=stream, stderr=stream)
        end()

    group = mp_context.start_processes(work, join=False, timeout=None, leaks="ignore")
    with pytest.raises(mph.ProcessException, match="no output of rank 0 matched"):
        group.wait_for_output("ready")
    group.cancel()


def test_output_of_a_descendant_is_followed_until_the_group_times_out(mp_context):
    go = mp_context.Semaphore(0)

    def work(rank):
        if os.fork() == 0:
            os.setsid()
            go.acquire()
            print("late")
            block()

    group = mp_context.start_processes(work, timeout=2, leaks="ignore")
    go.release()
    assert list(group.lines(follow=True)) == ["late"]


def test_lines_filters_and_follows_output(mp_context):
    go = mp_context.Semaphore(0)

    def work(rank):
        os.write(1, b"a1\nb\xff\n")
        go.acquire()
        os.write(1, b"a2")

    group = mp_context.start_processes(work, join=False)
    following = group.lines("a", follow=True)
    assert next(following) == "a1"
    assert group[0].lines() == ["a1", "b\ufffd"]
    go.release()
    assert list(following) == ["a2"]


@pytest.mark.parametrize("offset", [-70_000, -65_540, -5, 0])
def test_a_match_is_found_across_search_windows(mp_context, offset):
    def work(rank):
        os.write(2, "é".encode() * (((1 << 20) + offset) // 2) + b"port 12345\n" + bytes(1 << 20))
        os._exit(1)

    group = mp_context.start_processes(work, expect=mph.Exits(1, stderr="port 12345"))
    assert group.wait_for_output(r"port (\d+)")[1] == "12345"
    with pytest.raises(mph.ProcessException):
        group.wait_for_output(r"\d")


def test_invalid_patterns_are_rejected(mp_context):
    group = mp_context.start_processes(abs)
    with pytest.raises(TypeError, match="not a text pattern"):
        group.wait_for_output(b"ready")
    with pytest.raises(ValueError, match=r"re\.escape"):
        group.lines("ready(")
