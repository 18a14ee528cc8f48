"""The option ``retries``: after a timeout, and after nothing else, fresh ranks try again."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

from .. import _host as host
from .._controller import time_limits
from .._model.errors import ProcessTimeoutException
from .._util.text import first_line

__tracebackhide__ = True

T = TypeVar("T")


class Attempts:
    def __init__(self, retries: int) -> None:
        self._total = retries + 1
        self.earlier: list[tuple[str, str]] = []  # a title and a report for each

    def has_more(self) -> bool:
        return len(self.earlier) + 1 < self._total

    def try_again(self, report: str) -> None:
        title = f"attempt {len(self.earlier) + 1} of {self._total} timed out"
        self.earlier.append((title, report))
        time_limits.restart()
        host.current.warn(f"{title}, so fresh ranks try again: {first_line(report)}")


def retried(retries: int, attempt: Callable[[], T]) -> T:
    """``attempt`` leaves nothing running when it raises."""
    attempts = Attempts(retries)
    while True:
        try:
            return attempt()
        except ProcessTimeoutException as error:
            if not (attempts.has_more() and error._may_retry):
                if attempts.earlier:
                    last = f"That was attempt {len(attempts.earlier) + 1} of {retries + 1}."
                    earlier = (f"Before it, {title}:\n{report}" for title, report in attempts.earlier)
                    error.msg = "\n\n".join([error.msg, last, *earlier])
                    error.args = (error.msg,)
                raise
            report = error.msg
        attempts.try_again(report)
