"""Data that plugins collect in each rank, for the controller to report."""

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
    name: str
    pickled: bytes  # so that the channel never meets a class that the controller cannot import


def send(item: pytest.Item, connection: ControllerConnection) -> None:
    """In a rank, after the test's teardown."""
    for collected in item.ihook.pytest_mp_collect_rank_data(item=item, rank=connection.rank):
        for name, value in collected.items():
            try:
                pickled = pack_result(value)
            except Exception as error:
                message = f"{name!r} of the hook pytest_mp_collect_rank_data cannot be pickled: {error}."
                raise pickle.PicklingError(f"{message} Return plain data.") from None
            connection.send(RankData(name, pickled), more=True)


def merge(item: pytest.Item, sent: Mapping[int, Sequence[RankData]], nprocs: int) -> None:
    """In the controller, when all ranks have ended."""
    data: dict[str, dict[int, object]] = {}
    for rank, messages in sent.items():
        for message in messages:
            data.setdefault(message.name, {})[rank] = pickle.loads(message.pickled)
    item.ihook.pytest_mp_merge_rank_data(item=item, data=data, nprocs=nprocs)
