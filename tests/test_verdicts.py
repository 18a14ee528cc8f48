"""The rules, on histories that real processes would only produce by luck."""

import re
from signal import SIGKILL, SIGSEGV, SIGTERM

import pytest

from pytest_mpharness import Exits, Killed, Raises, Stopped
from pytest_mpharness._model.outcomes import History
from pytest_mpharness._model.verdicts import Rule, judge
from pytest_mpharness._protocol.messages import Report
from pytest_mpharness._protocol.remote_errors import RemoteError

RETURNED = Report("returned", "body", at=1, exit_code=0, success=True)
RAISED = Report("raised", "body", at=1, exit_code=1, error=RemoteError.capture(KeyError("salt")))
EXITED = Report("exited", "body", at=1, exit_code=12)
GAVE_WAY = Report("interrupted", "body", at=3, exit_code=-SIGTERM)


def ended(code, report=None, stage="body", stop=None, sent=()):
    history = History(0, 0, pid=99, stage=stage, report=report, exit_code=code, ended_at=9)
    if stop:
        history.note_stop(stop, 2)
        history.signals, history.signalled_at = set(sent), 2 if sent else None
    return history


def verdict(history, expectation=None, body_only=False):
    failure = judge(history, Rule(expectation, body_only), lambda regex: bool(re.search(regex, "bad flag")))
    return failure and failure.summary


@pytest.mark.parametrize(
    ("history", "kind", "says"),
    [
        (ended(0, RETURNED), "returned", None),
        (ended(0), "exited", "exited with code 0 before its target had returned"),
        (ended(3, RETURNED, "exit"), "exited", "exited with code 3 on its way out"),
        (ended(0, RAISED, "exit"), "raised", "raised KeyError: 'salt', and then exited with code 0"),
        (ended(1, stage="load"), "start_failed", "could not start: it exited with code 1"),
        (ended(-SIGTERM, stage="load"), "killed", "killed by SIGTERM while loading"),
        (ended(-SIGTERM, GAVE_WAY, stop="failure"), "stopped", None),
        (ended(-SIGTERM, GAVE_WAY), "stopped", "stopped by the harness"),
        (ended(-SIGKILL, stop="failure", sent=[SIGTERM, SIGKILL]), "stopped", None),
        (ended(-SIGKILL, stop="failure", sent=[SIGTERM]), "killed", "killed by SIGKILL"),
        (ended(-SIGSEGV, GAVE_WAY, stop="failure"), "killed", "killed by SIGSEGV"),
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
def test_only_a_reported_return_and_exit_0_succeed(history, kind, says):
    assert history.kind == kind
    assert verdict(history) is None if says is None else verdict(history).startswith(says)


@pytest.mark.parametrize(
    ("history", "expectation", "holds"),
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
def test_expectations(history, expectation, holds):
    assert (verdict(history, expectation) is None) is holds


@pytest.mark.parametrize("stage", ["load", "setup", "teardown", "exit"])
def test_in_a_rank_test_expectations_hold_for_the_body_alone(stage):
    history = ended(-SIGSEGV, stage=stage)
    assert verdict(history, Killed(SIGSEGV)) is None
    assert verdict(history, Killed(SIGSEGV), body_only=True).startswith("expected to be killed by SIGSEGV")


def test_a_running_rank_fails_as_soon_as_it_reports():
    history = History(0, 0, stage="teardown", report=RAISED)
    assert verdict(history) is not None
    assert verdict(history, Raises(KeyError)) is None
