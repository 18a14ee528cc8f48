"""A group's folder under ``log_dir``: each rank's whole output, and the manifest."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Sequence
from datetime import datetime, timezone

from .. import _host as host
from .. import _system as system
from .._model.errors import ProcessStartException
from .._model.outcomes import RankRecord
from .._util.unpatched import io, os
from .rank_handle import RankHandle

__tracebackhide__ = True

FORMAT_VERSION = 1
_STREAMS = ("stdout", "stderr")


class LogDirectory:
    def __init__(self, root: str, group_id: str, test: str | None) -> None:
        self.folder = os.path.join(os.path.abspath(root), f"{_safe(test)}-{group_id}" if test else group_id)
        self._id, self._test = group_id, test
        self._epoch = system.wall_clock() - system.now()
        self._started_at = system.now()
        self._written_state: str | None = None
        try:
            os.makedirs(self.folder)
        except OSError as error:
            message = (
                f"log_dir={root!r}: no folder can be made there: {error.strerror}. Choose another place."
            )
            raise ProcessStartException(message, 0, None) from None

    def create_rank_folder(self, record: RankRecord) -> tuple[str, str]:
        """The paths of a rank's stdout and stderr."""
        folder = os.path.join(self.folder, _folder_name(record))
        os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, "stdout.log"), os.path.join(folder, "stderr.log")

    def write(self, state: str, start_method: str, ranks: Sequence[RankHandle]) -> None:
        """Once all have ended, and again if a leak then changes the state."""
        if state == self._written_state:
            return
        is_first, self._written_state = self._written_state is None, state
        manifest = {
            "format_version": FORMAT_VERSION,
            "test": self._test,
            "group": self._id,
            "state": state,
            "start_method": start_method,
            "started_at": self._date(self._started_at),
            "ended_at": self._date(max((rank.record.ended_at or 0 for rank in ranks), default=system.now())),
            "ranks": [self._describe(rank.record) for rank in ranks],
        }
        draft = os.path.join(self.folder, ".manifest.part")
        try:
            for rank in ranks if is_first else ():
                for stream, path in zip(
                    (rank.stdout, rank.stderr), self.create_rank_folder(rank.record), strict=True
                ):
                    if stream.path is None:
                        stream.copy_to(path)
            with io.open(draft, "w", encoding="utf-8") as file:
                file.write(json.dumps(manifest, indent=2) + "\n")
            os.replace(draft, os.path.join(self.folder, "manifest.json"))
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            with contextlib.suppress(Warning):  # which must not hide how the group has ended
                host.current.warn(f"the logs in {self.folder} are incomplete: {error}")

    def _describe(self, record: RankRecord) -> dict[str, object]:
        outcome = record.outcome()
        error = record.error.summary if record.error else record.written_message or record.fault
        return {
            "rank": record.rank,
            "role": record.role,
            "replica": record.replica if record.role is not None else None,
            "pid": record.pid,
            "outcome": {
                "kind": outcome.kind,
                "exit_code": outcome.exit_code,
                "signal_name": outcome.signal_name,
                "error": error,
            },
            "started_at": self._date(record.started_at),
            "ended_at": self._date(record.ended_at or record.started_at),
            "files": {name: f"{_folder_name(record)}/{name}.log" for name in _STREAMS},
        }

    def _date(self, moment: float) -> str:
        return datetime.fromtimestamp(self._epoch + moment, timezone.utc).isoformat(timespec="microseconds")


def _folder_name(record: RankRecord) -> str:
    return f"rank-{record.rank}" if record.role is None else f"rank-{record.rank}-{_safe(record.role)}"


def _safe(name: str) -> str:
    """One short name that every file system takes, and that leads nowhere."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[-100:].strip("_-")
