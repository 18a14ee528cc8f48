"""Carries the data that plugins collect in each rank to the controller.

A rank sends what ``pytest_mp_collect_rank_data`` returns. The controller passes the data of all ranks to
``pytest_mp_merge_rank_data``.
"""

from __future__ import annotations

import pickle
from collections.abc import Mapping, Sequence

import pytest

from ..._protocol.pickling import pack_result
from ..._rank.connection import ControllerConnection
from ..._util.records import light_dataclass

__tracebackhide__ = True


@light_dataclass
class RankData:
    """One named value that a plugin has collected in a rank."""

    name: str
    # The value is pickled separately, so that reading the message from the channel cannot fail on a class
    # that the controller is unable to import.
    pickled: bytes


def send(item: pytest.Item, connection: ControllerConnection) -> None:
    """Collect the plugins' data and send it. Call this in a rank, after the test's teardown."""
    for collected in item.ihook.pytest_mp_collect_rank_data(item=item, rank=connection.rank):
        for name, value in collected.items():
            try:
                pickled = pack_result(value)
            except Exception as error:
                message = f"{name!r} of the hook pytest_mp_collect_rank_data cannot be pickled: {error}."
                raise pickle.PicklingError(f"{message} Return plain data.") from None
            connection.send(RankData(name, pickled), more=True)


def merge(item: pytest.Item, sent: Mapping[int, Sequence[RankData]], nprocs: int) -> None:
    """Pass the ranks' data to the plugins. Call this in the controller when all ranks have ended."""
    data: dict[str, dict[int, object]] = {}
    for rank, messages in sent.items():
        for message in messages:
            data.setdefault(message.name, {})[rank] = pickle.loads(message.pickled)
    item.ihook.pytest_mp_merge_rank_data(item=item, data=data, nprocs=nprocs)
