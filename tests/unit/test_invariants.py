"""Property tests for the verdict on any rank record, and for the decoding of any stream of bytes."""

import contextlib
from signal import SIGINT, SIGKILL, SIGSEGV, SIGTERM

from hypothesis import given, settings
from hypothesis import strategies as st

from pytest_mpharness import Exits, Killed, Raises, Stopped
from pytest_mpharness._model.failure_summary import FailureSummary
from pytest_mpharness._model.outcomes import RankRecord
from pytest_mpharness._model.verdicts import Rule, judge
from pytest_mpharness._protocol.channel import BrokenChannel, Decoder, Frame
from pytest_mpharness._protocol.messages import JobResult
from pytest_mpharness._protocol.remote_errors import RemoteError

steadily = settings(derandomize=True, database=None, deadline=None, max_examples=300)

ERROR = RemoteError.capture(KeyError("salt"))
STAGES = st.sampled_from(["load", "setup", "body", "teardown", "exit"])
TIMES = st.integers(1, 5)
CODES = st.sampled_from([0, 1, 12, -SIGINT, -SIGKILL, -SIGSEGV, -SIGTERM])
EXPECTATIONS = [Exits(0), Exits(12), Killed(SIGKILL), Killed(SIGTERM), Raises(KeyError), Stopped()]
RULES = st.builds(Rule, st.sampled_from([None, *EXPECTATIONS]), st.booleans())


@st.composite
def records(draw):
    stage, at = draw(STAGES), draw(TIMES)
    results = [
        None,
        JobResult("returned", "exit", at, 0, success=True),
        JobResult("raised", stage, at, 1, error=ERROR),
        JobResult("exited", stage, at, 12),
        JobResult("interrupted", stage, at, -SIGTERM),
    ]
    result = draw(st.sampled_from(results))
    code = result.exit_code if result and draw(st.booleans()) else draw(CODES)
    record = RankRecord(
        0, 0, 99, stage="exit" if result else stage, result=result, exit_code=code, ended_at=9
    )
    if reason := draw(st.sampled_from([None, None, "failure", "finished", "close", "cancel", "timeout"])):
        record.record_stop(reason, stopped_at := draw(TIMES))
        record.signals = draw(st.sets(st.sampled_from([SIGTERM, SIGKILL])))
        record.signalled_at = stopped_at if record.signals else None
    return record


def holds(record, rule):
    return judge(record, rule, bool) is None


@steadily
@given(records())
def test_an_unstopped_rank_passes_only_by_returning_and_exiting_with_0(record):
    returned = record.result is not None and record.result.kind == "returned" and record.exit_code == 0
    if record.stop_reason is None:
        assert holds(record, Rule()) == returned
    elif holds(record, Rule()):
        assert returned or record.kind == "stopped"


@steadily
@given(records(), RULES)
def test_a_timeout_or_a_crash_that_nobody_expects_never_passes(record, rule):
    if record.stop_reason == "timeout" or record.exit_code == -SIGSEGV:
        assert not holds(record, rule)


@steadily
@given(records())
def test_a_signal_from_the_harness_never_counts_as_a_kill(record):
    if -record.exit_code in record.signals:
        assert record.kind != "killed"


@steadily
@given(records())
def test_an_unstopped_rank_meets_at_most_one_expectation(record):
    if record.stop_reason is None:
        assert sum(holds(record, Rule(each)) for each in [None, *EXPECTATIONS]) <= 1


@steadily
@given(records(), RULES)
def test_every_failure_can_be_turned_into_an_exception(record, rule):
    if failure := judge(record, rule, bool):
        error = FailureSummary([record], [failure], 3).exception()
        assert f"{error}{error.__cause__}".count("rank 0: ") >= 1
        assert [outcome.kind for outcome in error.outcomes] == [record.kind]


def decode(pieces):
    decoder, frames = Decoder(), []
    with contextlib.suppress(BrokenChannel):
        for piece in pieces:
            decoder.feed(piece)
            while (frame := decoder.next_frame()) is not None:
                frames.append(frame)
    return frames


FRAMES = st.lists(st.builds(Frame, st.booleans(), st.integers(0, 999), st.binary() | st.just(b"MPH1" * 5)))


@steadily
@given(FRAMES, st.lists(st.integers(0, 300)))
def test_frames_are_decoded_however_the_stream_is_split(frames, cuts):
    data, edges = b"".join(frame.encode() for frame in frames), [0, *sorted(cuts), None]
    assert decode(data[edges[i] : edges[i + 1]] for i in range(len(edges) - 1)) == frames


@steadily
@given(FRAMES, st.integers(0, 300))
def test_a_truncated_stream_yields_exactly_its_complete_frames(frames, length):
    whole = decode([b"".join(frame.encode() for frame in frames)[:length]])
    assert whole == frames[: len(whole)]
    assert whole == frames or sum(len(frame.encode()) for frame in frames[: len(whole) + 1]) > length


@steadily
@given(FRAMES, st.binary().filter(lambda junk: not junk.startswith(b"MPH1")))
def test_junk_is_never_taken_for_a_frame(frames, junk):
    assert decode([*(frame.encode() for frame in frames), junk]) == frames
