import os
import pickle
import socket

import pytest

from pytest_mpharness._core.channel import INLINE_LIMIT, BrokenChannel, Channel, Decoder, Frame


@pytest.fixture
def sockets():
    left, right = socket.socketpair()
    with left, right:
        yield left, right


def test_frames_survive_any_cut():
    frames = [Frame(False, 0, b"one"), Frame(True, 1, b""), Frame(False, 2, b"MPH1" * 9)]
    data = b"".join(frame.encode() for frame in frames)
    for cut in range(len(data)):
        decoder, found = Decoder(), []
        for piece in (data[:cut], data[cut:]):
            decoder.feed(piece)
            found += iter(decoder.next_frame, None)
        assert found == frames


@pytest.mark.parametrize("size", [0, INLINE_LIMIT - 100, INLINE_LIMIT, 20_000_000])
def test_a_writer_needs_no_reader(sockets, size):
    writer, reader = map(Channel, sockets)
    writer.send(b"x" * size)
    writer.send("next")
    assert reader.receive(wait=False) == (b"x" * size, [])
    assert reader.receive(wait=False) == ("next", [])
    assert reader.receive(wait=False) is None


def test_more_descriptors_than_one_call_takes(sockets):
    writer, reader = map(Channel, sockets)
    writer.send("many", [sockets[0].fileno()] * 450)
    message, fds = reader.receive(wait=True)
    for fd in fds:
        os.close(fd)
    assert (message, len(fds)) == ("many", 450)


def test_half_a_message_is_not_waited_for(sockets):
    sockets[0].sendall(Frame(False, 0, pickle.dumps("whole")).encode()[:-1])
    reader = Channel(sockets[1])
    assert reader.receive(wait=False) is None
    sockets[0].close()
    with pytest.raises(EOFError):
        reader.receive(wait=False)


@pytest.mark.parametrize(
    "junk", [b"this is no frame at all", Frame(False, 0, b"no pickle").encode(), Frame(True, 1, b"").encode()]
)
def test_junk_is_refused(sockets, junk):
    sockets[0].sendall(junk)
    with pytest.raises(BrokenChannel):
        Channel(sockets[1]).receive(wait=False)
