"""Tests for the channel that carries messages and file descriptors between two processes."""

import errno
import os
import pickle
import types

import pytest

from pytest_mpharness import _system as system
from pytest_mpharness._protocol.channel import INLINE_LIMIT, BrokenChannel, Channel, Decoder, Frame


@pytest.fixture
def pipes():
    left, right = system.pipes.DuplexPipe.pair()
    yield left, right
    left.close()
    right.close()


def test_frames_are_decoded_wherever_the_stream_is_split():
    frames = [Frame(False, 0, b"one"), Frame(True, 1, b""), Frame(False, 2, b"MPH1" * 9)]
    data = b"".join(frame.encode() for frame in frames)
    for cut in range(len(data)):
        decoder, found = Decoder(), []
        for piece in (data[:cut], data[cut:]):
            decoder.feed(piece)
            found += iter(decoder.next_frame, None)
        assert found == frames


@pytest.mark.parametrize("size", [0, INLINE_LIMIT - 100, INLINE_LIMIT, 20_000_000])
def test_sending_does_not_block_without_a_reader(pipes, size):
    writer, reader = map(Channel, pipes)
    writer.send(b"x" * size)
    writer.send("next")
    assert reader.receive(wait=False) == (b"x" * size, [])
    assert reader.receive(wait=False) == ("next", [])
    assert reader.receive(wait=False) is None


def test_more_descriptors_than_one_call_takes(pipes):
    writer, reader = map(Channel, pipes)
    writer.send("many", [pipes[0].fileno()] * 450)
    message, fds = reader.receive(wait=True)
    for fd in fds:
        os.close(fd)
    assert (message, len(fds)) == ("many", 450)


def test_half_a_message_is_not_waited_for(pipes):
    pipes[0].send(Frame(False, 0, pickle.dumps("whole")).encode()[:-1], ())
    reader = Channel(pipes[1])
    assert reader.receive(wait=False) is None
    pipes[0].close()
    with pytest.raises(EOFError):
        reader.receive(wait=False)


@pytest.mark.parametrize(
    "junk", [b"this is no frame at all", Frame(False, 0, b"no pickle").encode(), Frame(True, 1, b"").encode()]
)
def test_junk_is_rejected(pipes, junk):
    pipes[0].send(junk, ())
    with pytest.raises(BrokenChannel):
        Channel(pipes[1]).receive(wait=False)


def test_emsgsize_on_macos_is_reported_as_too_many_open_files():
    def receive(*_):
        raise OSError(errno.EMSGSIZE, "Message too long")

    pipe = system.pipes.DuplexPipe.__new__(system.pipes.DuplexPipe)
    pipe._socket = types.SimpleNamespace(recvmsg=receive)
    with pytest.raises(BrokenChannel, match="too many files are open"):
        Channel(pipe).receive(wait=False)
