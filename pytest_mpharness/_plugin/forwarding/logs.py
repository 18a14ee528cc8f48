"""A rank's log records go to the controller as they are made, so that they are live and survive a crash."""

from __future__ import annotations

import logging
from io import FileIO

import pytest

from ..._controller.output import Stream
from ..._controller.rank_handle import RankHandle
from ..._rank.connection import ControllerConnection
from ..._system import private_fds
from ..._util.records import light_dataclass
from .. import compat
from ..plain_data import is_plain


@light_dataclass
class LogSent:
    text: str | None  # for the report; None if it is below the report's level
    fields: dict[str, object] | None  # of the record; None unless there is a live log or a log file


class SendingHandler(logging.Handler):
    def __init__(
        self, reporting: logging.Handler, connection: ControllerConnection, *, with_fields: bool
    ) -> None:
        """``reporting`` is pytest's handler for the report, whose level and format apply."""
        super().__init__()
        self._reporting = reporting
        self._with_fields = with_fields
        self._connection = connection

    def handle(self, record: logging.LogRecord) -> bool:
        """Without the handler's lock: a signal handler that logs would take it after the link's."""
        try:
            text = self._reporting.format(record)  # which also fills in `message` and `exc_text`
        except Exception:
            return False  # pytest's own handler raises that in the test
        fields = None
        if self._with_fields:
            merged = {
                "msg": f"[rank {self._connection.rank}] {record.message}",
                "args": None,
                "exc_info": None,
            }
            fields = {name: _portable(value) for name, value in {**vars(record), **merged}.items()}
        self._connection.send(LogSent(text if record.levelno >= self._reporting.level else None, fields))
        return True


def _portable(value: object) -> object:
    try:
        return value if is_plain(value, builtin=True) else str(value)
    except Exception:
        return compat.safe_repr(value)


class LogReceiver:
    """The controller's side."""

    def __init__(self, config: pytest.Config) -> None:
        handlers = compat.log_handlers(config)
        self._outlets = handlers.outlets if handlers else []
        self.has_outlets = bool(self._outlets)
        self._streams: dict[int, tuple[Stream, FileIO]] = {}

    def take(self, rank: RankHandle, logged: LogSent) -> None:
        index = rank.record.rank
        if logged.text is not None:
            if index not in self._streams:
                stream = Stream("log", index, "off")
                self._streams[index] = stream, stream.open()
            self._streams[index][1].write(f"{logged.text}\n".encode(errors="backslashreplace"))
        if logged.fields is not None:
            record = logging.makeLogRecord(logged.fields)
            for handler in self._outlets:
                if record.levelno >= handler.level:
                    handler.handle(record)

    def close(self) -> dict[int, str]:
        """What each rank has logged."""
        texts = {}
        for index, (stream, file) in sorted(self._streams.items()):
            private_fds.close(file)
            stream.release()
            texts[index] = stream.excerpt().rstrip("\n")
        self._streams.clear()
        return texts
