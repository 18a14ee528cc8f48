"""Merges what allure records in each rank into the controller's result for the test.

Left alone, allure would write a separate result in every rank. A rank therefore writes only its attachments
to the results folder, and sends everything else to the controller. The controller adds a step to its own
result for each rank that recorded steps or attachments.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any

import pytest

from ..common import RANK

_NAME = "allure"
# These labels describe the process and not the test, so the controller keeps its own values.
_PER_PROCESS_LABELS = ("host", "thread")

# In a rank, this holds allure's records of the set-up and teardown of each fixture that has finished.
_FIXTURE_RECORDS: pytest.StashKey[list[Any]] = pytest.StashKey()
# In the controller, this holds the result and the fixture records that each rank has sent.
_RANK_RESULTS: pytest.StashKey[Mapping[int, Any]] = pytest.StashKey()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    """In a rank, stop allure's file loggers from writing test results and fixture records."""
    if RANK in item.config.stash and _current_result(item) is not None:
        import allure_commons
        from allure_commons.logger import AllureFileLogger

        fixtures: list[Any] = []
        item.stash[_FIXTURE_RECORDS] = fixtures
        for logger in allure_commons.plugin_manager.get_plugins():
            if isinstance(logger, AllureFileLogger):
                vars(logger)["_report_item"] = _intercepting_reporter(logger, fixtures)


def _intercepting_reporter(logger: Any, fixtures: list[Any]) -> Any:
    """Return a replacement for the logger's ``_report_item`` method.

    The replacement appends fixture records to ``fixtures``, drops test results, and writes any other entry as
    usual.
    """
    from allure_commons.model2 import TestResult, TestResultContainer

    def report(entry: Any) -> None:
        if isinstance(entry, TestResultContainer):
            fixtures.extend([*entry.befores, *entry.afters])
        elif not isinstance(entry, TestResult):
            type(logger)._report_item(logger, entry)

    return report


def pytest_mp_collect_rank_data(item: pytest.Item) -> dict[str, object] | None:
    """In a rank, return its result and the records of the fixtures that have steps or attachments."""
    if _FIXTURE_RECORDS not in item.stash:
        return None
    result = _current_result(item)
    fixtures = [record for record in item.stash[_FIXTURE_RECORDS] if record.steps or record.attachments]
    return {_NAME: (result, fixtures)}


def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]]) -> None:
    """In the controller, store the ranks' results until the test's teardown is reported."""
    item.stash[_RANK_RESULTS] = data.get(_NAME, {})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Merge the ranks' results into the controller's when the teardown is reported.

    By then the controller's result has its own labels, so the merge can avoid adding a label twice.
    """
    if call.when == "teardown" and _RANK_RESULTS in item.stash:
        for position, (rank, (rank_result, fixtures)) in enumerate(item.stash[_RANK_RESULTS].items()):
            _merge(_current_result(item), rank, rank_result, fixtures, is_first=position == 0)
        del item.stash[_RANK_RESULTS]
    return (yield)


def _merge(result: Any, rank: int, rank_result: Any, fixtures: list[Any], *, is_first: bool) -> None:
    """Add the steps, attachments, labels and links of one rank to the controller's ``result``."""
    from allure_commons.model2 import TestStepResult

    steps = sorted([*rank_result.steps, *fixtures], key=lambda step: step.start or 0)
    if steps or rank_result.attachments:
        result.steps.append(
            TestStepResult(
                name=f"rank {rank}",
                status=rank_result.status,
                steps=steps,
                attachments=rank_result.attachments,
                start=rank_result.start,
                stop=rank_result.stop,
            )
        )
    test_labels = [label for label in rank_result.labels if label.name not in _PER_PROCESS_LABELS]
    result.labels += [label for label in test_labels if label not in result.labels]
    result.links += [link for link in rank_result.links if link not in result.links]
    if is_first:
        # The test may have set these through allure.dynamic. The values of the first rank are used.
        result.name = rank_result.name
        result.description = rank_result.description
        result.descriptionHtml = rank_result.descriptionHtml
        known = {parameter.name for parameter in result.parameters}
        result.parameters += [
            parameter for parameter in rank_result.parameters if parameter.name not in known
        ]


def _current_result(item: pytest.Item) -> Any:
    """Return allure's result of the running test, or None without ``--alluredir``."""
    listener: Any = item.config.pluginmanager.get_plugin("allure_listener")
    if listener is None:
        return None
    test_uuid = listener._cache.get(item.nodeid)
    return listener.allure_logger.get_test(test_uuid)
