"""Tests for the pure rule that judges a multiprocessing child."""

import signal

import pytest

from pytest_mpharness._model.child_verdicts import ChildRecord, judge_child
from pytest_mpharness._protocol.remote_errors import RemoteError

ASSERTS = {"error": RemoteError.capture(AssertionError()), "is_assertion": True, "exit_code": 1}
RAISES = {"error": RemoteError.capture(ValueError()), "exit_code": 1}
CRASHES = {"exit_code": -signal.SIGSEGV}
TERMINATED = {"exit_code": -signal.SIGTERM}


@pytest.mark.parametrize(
    ("facts", "under_warn", "under_fail"),
    [
        ({}, None, None),
        ({"exit_code": 0}, None, None),
        (ASSERTS, "fail", "fail"),
        (RAISES, "warn", "fail"),
        (CRASHES, "warn", "fail"),
        (TERMINATED, "show", "fail"),
        ({"exit_code": 3}, "show", "fail"),
        ({**ASSERTS, "is_exit_code_read": True}, "show", "show"),
        ({**ASSERTS, "signalled_at": 1}, "show", "show"),
        ({**ASSERTS, "signalled_at": 3}, "fail", "fail"),
        ({**TERMINATED, "signalled_at": 1}, None, None),
        ({**TERMINATED, "stopped_at": 1}, None, None),
        ({**ASSERTS, "stopped_at": 3}, "fail", "fail"),
        ({**CRASHES, "stopped_at": 1}, "warn", "fail"),
        ({**RAISES, "has_lost_parent": True}, "show", "show"),
        ({**ASSERTS, "has_lost_parent": True}, "fail", "fail"),
    ],
)
def test_verdicts(facts, under_warn, under_fail):
    child = ChildRecord(pid=10, failed_at=2, **facts)
    verdicts = [getattr(judge_child(child, policy), "verdict", None) for policy in ("warn", "fail", "ignore")]
    assert verdicts == [under_warn, under_fail, None]
