"""Writes a group's folder under ``log_dir``, which holds each rank's whole output and a manifest.

Runs in the controller.
"""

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

FORMAT_VERSION = 1  # the version of the format of manifest.json
_STREAMS = ("stdout", "stderr")


class LogDirectory:
    """The log folder of one group."""

    def __init__(self, root: str, group_id: str, test: str | None) -> None:
        """Create the folder inside ``root``. Raises ProcessStartException if that is not possible."""
        name = f"{_safe_file_name(test)}-{group_id}" if test else group_id
        self.folder = os.path.join(os.path.abspath(root), name)
        self._group_id = group_id
        self._test = test
        self._clock_offset = system.wall_clock() - system.now()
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
        """Create the rank's folder, and return the paths for its stdout and stderr."""
        folder = os.path.join(self.folder, _folder_name(record))
        os.makedirs(folder, exist_ok=True)
        return os.path.join(folder, "stdout.log"), os.path.join(folder, "stderr.log")

    def write(self, state: str, start_method: str, ranks: Sequence[RankHandle]) -> None:
        """Write the manifest, and copy any output that did not go straight to the folder.

        The group calls this once all ranks have ended, and again when it closes, because a leak may have
        changed its state. A failure to write only gives a warning.
        """
        if state == self._written_state:
            return
        is_first_write = self._written_state is None
        self._written_state = state
        manifest = {
            "format_version": FORMAT_VERSION,
            "test": self._test,
            "group": self._group_id,
            "state": state,
            "start_method": start_method,
            "started_at": self._iso_date(self._started_at),
            "ended_at": self._iso_date(
                max((rank.record.ended_at or 0 for rank in ranks), default=system.now())
            ),
            "ranks": [self._manifest_entry(rank.record) for rank in ranks],
        }
        # Write under another name and then rename, so that no reader sees half a manifest.
        draft = os.path.join(self.folder, ".manifest.part")
        try:
            if is_first_write:
                for rank in ranks:
                    self._copy_output(rank)
            with io.open(draft, "w", encoding="utf-8") as file:
                file.write(json.dumps(manifest, indent=2) + "\n")
            os.replace(draft, os.path.join(self.folder, "manifest.json"))
        except OSError as error:
            with contextlib.suppress(OSError):
                os.unlink(draft)
            # Under `-W error` the warning raises, and that must not hide how the group has ended.
            with contextlib.suppress(Warning):
                host.current.warn(f"the logs in {self.folder} are incomplete: {error}")

    def _copy_output(self, rank: RankHandle) -> None:
        """Copy the rank's output to its folder, unless the rank has written it there directly."""
        stdout_path, stderr_path = self.create_rank_folder(rank.record)
        if rank.stdout.path is None:
            rank.stdout.copy_to(stdout_path)
        if rank.stderr.path is None:
            rank.stderr.copy_to(stderr_path)

    def _manifest_entry(self, record: RankRecord) -> dict[str, object]:
        """Return the rank's entry in the manifest."""
        outcome = record.outcome()
        error = record.error.summary if record.error else (record.written_message or record.fault)
        return {
            "rank": record.rank,
            "role": record.role,
            "replica": record.replica if record.role is not None else None,
            "pid": record.pid,
            "host": record.host,
            "outcome": {
                "kind": outcome.kind,
                "exit_code": outcome.exit_code,
                "signal_name": outcome.signal_name,
                "error": error,
            },
            "started_at": self._iso_date(record.started_at),
            "ended_at": self._iso_date(record.ended_at or record.started_at),
            "files": {name: f"{_folder_name(record)}/{name}.log" for name in _STREAMS},
        }

    def _iso_date(self, moment: float) -> str:
        """Convert a time on the monotonic clock to an ISO 8601 date in UTC."""
        return datetime.fromtimestamp(self._clock_offset + moment, timezone.utc).isoformat(
            timespec="microseconds"
        )


def _folder_name(record: RankRecord) -> str:
    return (
        f"rank-{record.rank}" if record.role is None else f"rank-{record.rank}-{_safe_file_name(record.role)}"
    )


def _safe_file_name(name: str) -> str:
    """Return a short form of the name that every file system accepts, with no separators and no dots."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name)[-100:].strip("_-")
