"""Forwards a rank's log records to the controller.

``SendingHandler`` sends each record as soon as it is logged, so that the live log shows it at once and a
crash does not lose it. In the controller, ``LogReceiver`` stores the text for the test's report, and passes
the record to pytest's live log and log file.
"""

from __future__ import annotations

import logging
from io import FileIO
from typing import TYPE_CHECKING

import pytest

from ..._controller.output import Stream
from ..._rank.connection import ControllerConnection
from ..._system import private_fds
from ..._util.records import light_dataclass
from .. import compat
from ..plain_data import is_plain

if TYPE_CHECKING:
    from ..._controller.rank_handle import RankHandle


@light_dataclass
class LogSent:
    """One log record of a rank."""

    text: str | None  # the text for the report, or None if the record is below the report's level
    fields: dict[str, object] | None  # the record's attributes, or None if there is no live log or log file


class SendingHandler(logging.Handler):
    """A logging handler in a rank that sends each record to the controller."""

    def __init__(
        self, report_handler: logging.Handler, connection: ControllerConnection, *, with_fields: bool
    ) -> None:
        """Use the level and format of ``report_handler``, which is pytest's handler for the test's report.

        Pass ``with_fields=True`` if the controller needs whole records, for a live log or a log file.
        """
        super().__init__()
        self._report_handler = report_handler
        self._with_fields = with_fields
        self._connection = connection

    def handle(self, record: logging.LogRecord) -> bool:
        """Send the record, without taking the handler's lock as the base class would.

        A signal handler may log while its thread holds the connection's lock. It would then take the two
        locks in the opposite order to other threads, which could deadlock.
        """
        try:
            text = self._report_handler.format(record)  # This also sets `record.message` and `exc_text`.
        except Exception:
            return False  # pytest's own handler raises the same error in the test.
        fields = None
        if self._with_fields:
            # The message and the traceback are already formatted, so their inputs need not be sent.
            overrides = {
                "msg": f"[rank {self._connection.rank}] {record.message}",
                "args": None,
                "exc_info": None,
            }
            attributes = {**vars(record), **overrides}
            fields = {name: _plain_or_text(value) for name, value in attributes.items()}
        report_text = text if record.levelno >= self._report_handler.level else None
        self._connection.send(LogSent(report_text, fields))
        return True


def _plain_or_text(value: object) -> object:
    """Return the value if it is plain data of built-in types, and otherwise its text."""
    try:
        return value if is_plain(value, builtin=True) else str(value)
    except Exception:
        return compat.safe_repr(value)


class LogReceiver:
    """Receives the log records of one group's ranks in the controller."""

    def __init__(self, config: pytest.Config) -> None:
        handlers = compat.log_handlers(config)
        self._live_handlers = handlers.live_handlers if handlers else []
        self.has_live_handlers = bool(self._live_handlers)
        # For each rank that has logged, this holds the stream that stores its text, and the file to write to.
        self._streams: dict[int, tuple[Stream, FileIO]] = {}

    def take(self, rank: RankHandle, logged: LogSent) -> None:
        """Store a record's text for the report, and pass the record to the live log and the log file."""
        index = rank.record.rank
        if logged.text is not None:
            if index not in self._streams:
                stream = Stream("log", index, "off")
                self._streams[index] = (stream, stream.open())
            _, file = self._streams[index]
            file.write(f"{logged.text}\n".encode(errors="backslashreplace"))
        if logged.fields is not None:
            record = logging.makeLogRecord(logged.fields)
            for handler in self._live_handlers:
                if record.levelno >= handler.level:
                    handler.handle(record)

    def close(self) -> dict[int, str]:
        """Close the files, and return the text that each rank has logged. Very long text loses its middle."""
        texts = {}
        for index, (stream, file) in sorted(self._streams.items()):
            private_fds.close(file)
            stream.release()
            texts[index] = stream.excerpt().rstrip("\n")
        self._streams.clear()
        return texts
