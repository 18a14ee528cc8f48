"""allure: a rank test has one result, the controller's, with a step for what each rank has recorded.

A rank writes its attachments to the results folder, and sends everything else.
"""

from __future__ import annotations

from collections.abc import Generator, Mapping
from typing import Any

import pytest

from ..common import RANK

_NAME = "allure"
_LABELS_OF_A_PROCESS = ("host", "thread")

_FIXTURES: pytest.StashKey[list[Any]] = pytest.StashKey()  # in a rank: allure's record of each that has ended
_SENT: pytest.StashKey[Mapping[int, Any]] = pytest.StashKey()  # in the controller: the ranks' results


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    if RANK in item.config.stash and _result(item) is not None:
        import allure_commons
        from allure_commons.logger import AllureFileLogger

        fixtures = item.stash[_FIXTURES] = []
        for logger in allure_commons.plugin_manager.get_plugins():
            if isinstance(logger, AllureFileLogger):
                vars(logger)["_report_item"] = _holding_back(logger, fixtures)


def _holding_back(logger: Any, fixtures: list[Any]) -> Any:
    from allure_commons.model2 import TestResult, TestResultContainer

    def report(entry: Any) -> None:
        if isinstance(entry, TestResultContainer):
            fixtures.extend([*entry.befores, *entry.afters])
        elif not isinstance(entry, TestResult):
            type(logger)._report_item(logger, entry)

    return report


def pytest_mp_collect_rank_data(item: pytest.Item) -> dict[str, object] | None:
    if _FIXTURES not in item.stash:
        return None
    return {
        _NAME: (_result(item), [each for each in item.stash[_FIXTURES] if each.steps or each.attachments])
    }


def pytest_mp_merge_rank_data(item: pytest.Item, data: Mapping[str, Mapping[int, Any]]) -> None:
    item.stash[_SENT] = data.get(_NAME, {})


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Item, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Merge last, when the controller's result has its own labels, so that none is there twice."""
    if call.when == "teardown" and _SENT in item.stash:
        for place, (rank, (own, fixtures)) in enumerate(item.stash[_SENT].items()):
            _merge(_result(item), rank, own, fixtures, is_first=place == 0)
        del item.stash[_SENT]
    return (yield)


def _merge(result: Any, rank: int, own: Any, fixtures: list[Any], *, is_first: bool) -> None:
    from allure_commons.model2 import TestStepResult

    steps = sorted([*own.steps, *fixtures], key=lambda step: step.start or 0)
    if steps or own.attachments:
        result.steps.append(
            TestStepResult(
                name=f"rank {rank}",
                status=own.status,
                steps=steps,
                attachments=own.attachments,
                start=own.start,
                stop=own.stop,
            )
        )
    result.labels += [x for x in own.labels if x not in result.labels and x.name not in _LABELS_OF_A_PROCESS]
    result.links += [link for link in own.links if link not in result.links]
    if is_first:  # what allure.dynamic may have set
        result.name = own.name
        result.description = own.description
        result.descriptionHtml = own.descriptionHtml
        known = {parameter.name for parameter in result.parameters}
        result.parameters += [parameter for parameter in own.parameters if parameter.name not in known]


def _result(item: pytest.Item) -> Any:
    """Return allure's result of the running test, or None without ``--alluredir``."""
    listener: Any = item.config.pluginmanager.get_plugin("allure_listener")
    return None if listener is None else listener.allure_logger.get_test(listener._cache.get(item.nodeid))
