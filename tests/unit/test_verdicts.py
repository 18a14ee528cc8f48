"""Tests for the rules that judge a rank.

They use made-up records, because real processes produce many of these cases only by chance.
"""

import re
from signal import SIGKILL, SIGSEGV, SIGTERM

import pytest

from pytest_mpharness import Exits, Killed, Raises, Stopped
from pytest_mpharness._model.outcomes import RankRecord
from pytest_mpharness._model.verdicts import Rule, judge
from pytest_mpharness._protocol.messages import JobResult
from pytest_mpharness._protocol.remote_errors import RemoteError

RETURNED = JobResult("returned", "body", at=1, exit_code=0, success=True)
RAISED = JobResult("raised", "body", at=1, exit_code=1, error=RemoteError.capture(KeyError("salt")))
EXITED = JobResult("exited", "body", at=1, exit_code=12)
UNWOUND = JobResult("interrupted", "body", at=3, exit_code=-SIGTERM)


def ended(code, result=None, stage="body", stop=None, sent=()):
    record = RankRecord(0, 0, pid=99, stage=stage, result=result, exit_code=code, ended_at=9)
    if stop:
        record.record_stop(stop, 2)
        record.signals, record.signalled_at = set(sent), 2 if sent else None
    return record


def verdict(record, expectation=None, body_only=False):
    failure = judge(record, Rule(expectation, body_only), lambda regex: bool(re.search(regex, "bad flag")))
    return failure and failure.summary


@pytest.mark.parametrize(
    ("record", "kind", "says"),
    [
        (ended(0, RETURNED), "returned", None),
        (ended(0), "exited", "exited with code 0 before its target had returned"),
        (ended(3, RETURNED, "exit"), "exited", "exited with code 3 on its way out"),
        (ended(0, RAISED, "exit"), "raised", "raised KeyError: 'salt', and then exited with code 0"),
        (ended(1, stage="load"), "start_failed", "could not start: it exited with code 1"),
        (ended(-SIGTERM, stage="load"), "killed", "killed by SIGTERM while loading"),
        (ended(-SIGTERM, UNWOUND, stop="failure"), "stopped", None),
        (ended(-SIGTERM, UNWOUND), "stopped", "stopped by the harness"),
        (ended(-SIGKILL, stop="failure", sent=[SIGTERM, SIGKILL]), "stopped", None),
        (ended(-SIGKILL, stop="failure", sent=[SIGTERM]), "killed", "killed by SIGKILL"),
        (ended(-SIGSEGV, UNWOUND, stop="failure"), "killed", "killed by SIGSEGV"),
        (ended(0, RETURNED, stop="failure", sent=[SIGTERM]), "returned", None),
        (ended(0, RETURNED, stop="timeout"), "timed_out", "timed out"),
        (
            ended(-SIGKILL, EXITED, "exit", "failure", [SIGKILL]),
            "exited",
            "exited with code 12, and then did",
        ),
        (
            ended(-SIGKILL, RAISED, "exit", "timeout", [SIGKILL]),
            "raised",
            "raised KeyError: 'salt', and then",
        ),
    ],
)
def test_only_a_reported_return_and_exit_0_succeed(record, kind, says):
    assert record.kind == kind
    assert verdict(record) is None if says is None else verdict(record).startswith(says)


@pytest.mark.parametrize(
    ("record", "expectation", "holds"),
    [
        (ended(12, EXITED), Exits(12), True),
        (ended(12), Exits(12, stderr="bad f.ag"), True),
        (ended(12), Exits(12, stderr="usage"), False),
        (ended(1, RAISED), Exits(1), False),
        (ended(0, RETURNED), Exits(0), False),
        (ended(12, stage="load"), Exits(12), False),
        (ended(-SIGSEGV, EXITED), Exits(12), False),
        (ended(-SIGSEGV, RAISED), Killed(SIGSEGV), False),
        (ended(-SIGTERM), Killed(SIGTERM), True),
        (ended(-SIGTERM, stop="close", sent=[SIGTERM]), Killed(SIGTERM), False),
        (ended(-SIGKILL, stop="timeout", sent=[SIGKILL]), Killed(SIGKILL), False),
        (ended(1, RAISED), Raises(LookupError, match="salt"), True),
        (ended(1, RAISED), Raises(LookupError, match="pepper"), False),
        (ended(1, RAISED), Raises(ValueError), False),
        (ended(-SIGSEGV, RAISED), Raises(KeyError), False),
        (ended(-SIGKILL, stop="finished", sent=[SIGKILL]), Stopped(), True),
        (ended(-SIGKILL, stop="finished", sent=[SIGKILL]), Stopped(graceful=True), False),
        (ended(-SIGTERM), Stopped(), False),
        (ended(0, RETURNED), Stopped(), False),
    ],
)
def test_expectations(record, expectation, holds):
    assert (verdict(record, expectation) is None) is holds


@pytest.mark.parametrize("stage", ["load", "setup", "teardown", "exit"])
def test_in_a_rank_test_expectations_apply_to_the_body_only(stage):
    record = ended(-SIGSEGV, stage=stage)
    assert verdict(record, Killed(SIGSEGV)) is None
    assert verdict(record, Killed(SIGSEGV), body_only=True).startswith("expected to be killed by SIGSEGV")


def test_a_running_rank_fails_as_soon_as_it_reports():
    record = RankRecord(0, 0, stage="teardown", result=RAISED)
    assert verdict(record) is not None
    assert verdict(record, Raises(KeyError)) is None
