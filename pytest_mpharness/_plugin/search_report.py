"""The texts with which a search reports its result. Runs in the controller."""

from __future__ import annotations

import shlex
from collections.abc import Iterator

import pytest

from .._explore.scheduler import RunScheduler
from .._explore.search import Finding, Search
from .._explore.shared_things import PathUse
from .._explore.shrinking import turn_count
from .._explore.strategies import Sweep
from .._explore.table import format_table
from .._model.errors import ProcessException
from .._util.text import encodable, first_line
from .._util.unpatched import os
from .flags import flag

_MAX_SUMMARY_LENGTH = 100
_TITLES = {
    "orders": "the order that failed",
    "kills": "the kill that made the test fail",
    "errors": "the full disk that made the test fail",
    "pauses": "the pause that made the test fail",
}
_WHAT_IS_A_POINT = (
    "A point is a call that touches a file under tmp_path or explore_paths, a file lock, a pipe that the "
    "ranks were given, a multiprocessing lock, a collective or a sleep. If the ranks use files elsewhere, "
    "add explore_paths=[...]. If they use shared memory, call pytest_mpharness.point() before each access."
)
_NO_POINT = "no point, so it had nothing to try"
_NO_FAULT_POINTS = {
    "kills": "no point at which a rank changes something, so no rank was ever killed",
    "errors": "no point at which a rank writes to a file, so the disk was never full",
}
_RUNS_DIFFER = (
    "The test takes other steps from run to run. It may find what an earlier run has left under "
    "explore_paths or in a wide fixture, or it may depend on random numbers or sockets."
)
DIVERGED_FROM_TOKEN = (
    "The code now takes other steps than when this token was made, so this was not the same run. "
    "Search again without --mp-replay."
)


def failure_section(
    item: pytest.Item,
    search: Search,
    scheduler: RunScheduler,
    error: BaseException | None,
    tmp_path: str | None,
) -> tuple[str, str]:
    """Return the title and the text of the section that shows the failing run."""
    finding, group = search.finding, scheduler.group
    assert finding is not None
    assert group is not None
    steps = finding.result.steps
    endings = dict(scheduler.waits)
    failures = [failure for failure in group.failures() if failure.record.rank not in endings]

    def shortened(text: str) -> str:
        return first_line(text.replace(f"{tmp_path}/", "") if tmp_path else text, _MAX_SUMMARY_LENGTH)

    summary = "a subtest failed" if error is None else shortened(f"{type(error).__name__}: {error}")
    if failures:
        rank, text = failures[0].record.rank, shortened(failures[0].summary)
        endings[rank] = f"FAILS: {text}"
        summary = f"rank {rank}: {text}"
    elif endings and isinstance(error, ProcessException):
        summary = shortened(str(error))

    parts = [
        f"{summary}    ({_history(search, finding)})",
        "",
        format_table(steps, len(group.ranks), endings),
    ]
    if not endings:
        parts += ["", "The ranks ended after these steps, and the test then failed."]
    remarks = [scheduler.advice, DIVERGED_FROM_TOKEN if search.has_diverged_from_token else ""]
    is_fault_missing = search.mode != "orders" and finding.token.fault is None
    if is_fault_missing:
        remarks.append("This run had no fault yet, so the test fails without one.")
    if finding.token.fault is not None and failures and failures[0].has_lost_a_peer:
        remarks.append(
            "A collective needs every rank. After a fault, the other ranks can meet in survivors()."
        )
    if finding.failed_replays < finding.replays:
        remarks.append(
            "Not every replay failed after the same steps. So the test also depends on something that the "
            "search does not control, such as random numbers, sockets, or state that an earlier run has "
            "left behind."
        )
    for remark in filter(None, remarks):
        parts += ["", remark]
    parts += ["", f"replay: {_replay_command(item, finding)}"]
    return "the run that failed" if is_fault_missing else _TITLES[search.mode], encodable("\n".join(parts))


def section_without_steps(search: Search) -> tuple[str, str]:
    """Return the section for a run that has failed before any rank reached a point."""
    text = f"Run {search.runs} of the search failed before any rank had taken a step."
    if search.runs > 1:
        text += " The earlier runs passed, so they may have left something behind that this one has found."
    return "the run that failed", text


def _history(search: Search, finding: Finding) -> str:
    if search.token is not None:
        return "a replay"
    parts = [f"run {finding.run_number} of {search.max_runs}"]
    turns = turn_count(finding.result.steps)
    if turns < finding.original_turn_count:
        parts.append(f"shrunk from {finding.original_turn_count} turns to {turns}")
    if finding.replays:
        parts.append(f"replayed {finding.failed_replays} of {finding.replays}")
    return "; ".join(parts)


def _replay_command(item: pytest.Item, finding: Finding) -> str:
    config = item.config
    file = os.path.relpath(item.path, config.invocation_params.dir)
    words: list[str] = ["pytest", f"{file}::{item.nodeid.partition('::')[2]}"]
    # The test's id, or its number of ranks, may depend on these flags.
    for name in ("start_methods", "nprocs"):
        value = config.getoption(f"mp_{name}")
        if value is not None:
            words.append(f"{flag(name)}={value}")
    return shlex.join([*words, f"--mp-replay={finding.token}"])


def why_nothing_was_tried(search: Search) -> str | None:
    """Return the error for a search that has passed without trying anything, or else None."""
    strategy = search.strategy
    if search.points == 0:
        return f"explore={search.mode!r} saw {_NO_POINT}.\n{_WHAT_IS_A_POINT}"
    if not isinstance(strategy, Sweep):
        return None
    if strategy.is_finished() and strategy.fault_count == 0:
        problem = _NO_FAULT_POINTS.get(search.mode, _NO_POINT)
        return f"explore={search.mode!r} saw {problem}.\n{_WHAT_IS_A_POINT}"
    if strategy.faults_tried == 0:
        return (
            f"explore={search.mode!r} has tried no fault, because explore_runs={search.max_runs} is too few. "
            "A sweep first needs one run for each rank, to count its points."
        )
    if strategy.faults_struck == 0:
        return (
            f"explore={search.mode!r} never reached the points that it had counted, and so tried no fault. "
            f"{_RUNS_DIFFER}"
        )
    return None


def nothing_shared_warning(search: Search) -> str:
    return (
        f"explore={search.mode!r} saw no two ranks touch the same thing, so it could not have found a race. "
        f"{_WHAT_IS_A_POINT}"
    )


def pass_summary(item: pytest.Item, search: Search) -> str:
    if search.token is not None:
        return f"{item.nodeid}: the replay took the same steps, and passed."
    runs = "1 run" if search.runs == 1 else f"{search.runs:,} runs"
    points = "1 point" if search.points == 1 else f"{search.points:,} points"
    what = "order" if search.mode == "orders" else "point"
    extent = f"complete, since it tried every {what}" if search.strategy.is_complete() else "not complete"
    return (
        f"{item.nodeid}: explore={search.mode!r} passed {runs} with {points} in all. The search was {extent}."
    )


def gaps(search: Search, path_use: PathUse) -> Iterator[str]:
    """Yield the ways in which a search that has passed may have covered less than its user expects."""
    strategy = search.strategy
    if isinstance(strategy, Sweep) and not strategy.is_finished():
        needed = search.runs + strategy.fault_count - strategy.faults_tried
        yield (
            f"was cut short after {strategy.faults_tried} of {strategy.fault_count} points. To try them all, "
            f"set explore_runs={needed}."
        )
    if strategy.has_diverged:
        yield f"could not make every run that it had planned. {_RUNS_DIFFER}"
    for path in sorted(path_use.untouched_paths or ()):
        yield f"saw no rank touch {path}, which is in explore_paths."
    if path_use.missed_path is not None:
        yield (
            f"did not hold the ranks as they changed {path_use.missed_path}. If they share that file, add "
            "its folder to explore_paths."
        )
