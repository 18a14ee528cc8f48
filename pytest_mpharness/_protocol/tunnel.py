"""Carries channels and pipes over a network connection, so that each end sees only local files.

A channel's frames are passed on without being unpickled. Descriptors cannot cross a network, but the only
ones that a remote rank exchanges are those of files with a large message. The tunnel sends such a file in
pieces, and the other end builds a copy of it.

Runs in the relay and in agents.
"""

from __future__ import annotations

import sys

assert sys.platform != "win32"

import contextlib
import enum
import os
import selectors
from collections.abc import Callable, Mapping, Sequence
from io import FileIO
from typing import NoReturn

from .. import _system as system
from .channel import BrokenChannel, Channel, Decoder, Frame, write_all
from .network import NetworkConnection

_PIECE_SIZE = 1 << 20  # No pipe holds more than this, so one read empties it.


class Kind(enum.IntEnum):
    """The kinds of packet. One with no data means that its source has closed, or its file is complete."""

    HELLO = 1  # the agent's `AgentInfo`, as JSON
    FILE = 2  # a piece of a file that belongs to the next frame
    CALLS = 3  # a frame of the channel between the controller and the agent
    MESSAGES = 4  # a frame of the channel between the controller and the rank
    STDOUT = 5
    STDERR = 6
    STACKS = 7
    WAKE = 8  # The rank needs an answer from a controller that may be busy.
    ENDING = 9  # the pickled `Ending` of the rank


Packet = tuple[bytes, list[FileIO]]  # This holds a packet's data, and the files that belong to it.
Sink = Callable[[bytes, list[FileIO]], object]


def send_from(connection: NetworkConnection, sources: Mapping[Kind, Channel | FileIO]) -> None:
    """Send whatever arrives from the sources, until all have closed. The pipes must be non-blocking.

    The order of ``sources`` matters. If data is written to one source, and then to a source that is listed
    later, it is sent in that order. A rank's output therefore arrives before its result, and its result
    before its end.
    """
    try:
        _send_until_closed(connection, sources)
    except BaseException:
        connection.shut_down()  # Heartbeats would otherwise keep the other end waiting.
        raise


def _send_until_closed(connection: NetworkConnection, sources: Mapping[Kind, Channel | FileIO]) -> None:
    with selectors.PollSelector() as selector:
        for source in sources.values():
            selector.register(source, selectors.EVENT_READ)
        open_sources = dict(sources)
        while open_sources:
            selector.select()
            # Read the last source first. Everything that precedes its data is in the others by then.
            pending = [(kind, _read(source)) for kind, source in reversed(open_sources.items())]
            for kind, packets in reversed(pending):
                for data, files in packets:
                    for file in files:
                        _send_file(connection, file)
                    connection.send(kind, data)
                    if not data:
                        selector.unregister(open_sources.pop(kind))


def _read(source: Channel | FileIO) -> list[Packet]:
    """Return the packets for everything that the source holds at this moment."""
    if isinstance(source, FileIO):
        data = source.read(_PIECE_SIZE)
        return [] if data is None else [(data, [])]
    packets: list[Packet] = []
    try:
        while True:
            received = source.receive_frame(wait=False)
            if received is None:
                return packets
            frame, fds = received
            packets.append((frame.encode(), [FileIO(fd) for fd in fds]))
    except BrokenChannel:
        # Pass on a frame that is not a pickle, so that the other end also finds its channel broken.
        packets.append((Frame(False, 0, b"?").encode(), []))
    except EOFError:
        pass
    return [*packets, (b"", [])]


def _send_file(connection: NetworkConnection, file: FileIO) -> None:
    """Send a file in pieces, of which the last is empty, and close it."""
    with file:
        size = os.fstat(file.fileno()).st_size
        for start in range(0, size, _PIECE_SIZE):
            connection.send(Kind.FILE, system.files.read_at(file.fileno(), _PIECE_SIZE, start))
    connection.send(Kind.FILE)


def receive_into(connection: NetworkConnection, sinks: Mapping[int, Sink]) -> NoReturn:
    """Pass each packet to the sink for its kind. Raise NetworkError when the connection has ended."""
    files: list[FileIO] = []
    incomplete = None
    while True:
        kind, data = connection.receive()
        if kind != Kind.FILE:
            sinks[kind](data, files)
            files = []
            continue
        incomplete = incomplete or system.files.in_memory()
        write_all(incomplete, data)
        if not data:
            incomplete.seek(0)
            files.append(incomplete)
            incomplete = None


def channel_sink(channel: Channel) -> Sink:
    """Return a sink that writes frames to the channel. They are dropped if its reader has gone."""

    def write(data: bytes, files: Sequence[FileIO]) -> None:
        decoder = Decoder()
        decoder.feed(data)
        frame = decoder.next_frame()
        with contextlib.suppress(OSError):
            if frame is None:
                channel.pipe.stop_sending()
            else:
                channel.send_frame(frame, [file.fileno() for file in files])
        for file in files:
            file.close()

    return write


def file_sink(file: FileIO) -> Sink:
    """Return a sink that writes to a file or a pipe. What does not fit on the disk or in the pipe is lost."""

    def write(data: bytes, _: Sequence[FileIO]) -> None:
        with contextlib.suppress(OSError, ValueError):
            if data:
                file.write(data)
            else:
                file.close()

    return write
