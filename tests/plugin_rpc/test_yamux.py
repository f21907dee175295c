from collections import defaultdict
from random import Random

import pytest

from plugin_rpc.errors import WireError
from plugin_rpc.limits import MAX_STREAMS, MAX_UNSENT_BYTES
from plugin_rpc.yamux import (
    ACK,
    DATA,
    FIN,
    GO_AWAY,
    HEADER,
    INITIAL_WINDOW,
    PING,
    RST,
    SYN,
    WINDOW_UPDATE,
    Session,
    StreamClosed,
    StreamData,
    StreamOpened,
)
from tests.support import plugin_captures


def pack_header(kind, flags, stream, length=0):
    return HEADER.pack(0, kind, flags, stream, length)


def feed_chunks(*chunks):
    session = Session(client=False)
    return [event for chunk in chunks for event in session.receive_data(chunk)], session.drain_output()


def test_input_may_be_split_at_every_offset():
    data = plugin_captures.load_host_bytes("netrpc-old")
    events, output = feed_chunks(data)
    assert [event.stream for event in events if isinstance(event, StreamOpened)] == [1, 3, 5, 7]
    for offset in range(len(data)):
        assert feed_chunks(data[:offset], data[offset:]) == (events, output)


def test_acknowledges_syn_ping_and_first_fin_and_ignores_unknown_streams():
    events, output = feed_chunks(
        pack_header(DATA, SYN, 1, 2) + b"hi",
        pack_header(PING, SYN, 0, 77),
        pack_header(PING, ACK, 0, 78),
        pack_header(DATA, 0, 9, 1) + b"?",
        pack_header(WINDOW_UPDATE, FIN, 1) * 2,
    )
    assert events == [StreamOpened(1), StreamData(1, b"hi"), StreamClosed(1)]
    assert output == pack_header(WINDOW_UPDATE, ACK, 1) + pack_header(PING, ACK, 0, 77) + pack_header(
        WINDOW_UPDATE, FIN, 1
    )


def test_streams_over_limit_are_reset():
    extra = 2 * MAX_STREAMS + 1
    events, output = feed_chunks(
        *(pack_header(WINDOW_UPDATE, SYN, stream) for stream in range(1, extra + 1, 2))
    )
    assert len(events) == MAX_STREAMS
    assert output.endswith(pack_header(WINDOW_UPDATE, RST, extra))


def test_send_respects_window_and_bounds_queue():
    session = Session(client=True)
    stream = session.open_stream()
    session.drain_output()
    session.send_data(stream, bytes(INITIAL_WINDOW + 10))
    assert session.drain_output() == pack_header(DATA, 0, stream, INITIAL_WINDOW) + bytes(INITIAL_WINDOW)
    assert list(session.receive_data(pack_header(WINDOW_UPDATE, 0, stream, 4))) == []
    assert session.drain_output() == pack_header(DATA, 0, stream, 4) + bytes(4)
    with pytest.raises(WireError, match="window"):
        session.send_data(stream, bytes(MAX_UNSENT_BYTES))


@pytest.mark.parametrize(
    "data",
    [
        b"\x01" + bytes(11),
        pack_header(4, 0, 0),
        pack_header(DATA, 0, 1, INITIAL_WINDOW + 1),
        pack_header(WINDOW_UPDATE, SYN, 1) * 2,
        pack_header(WINDOW_UPDATE, SYN, 2),
        pack_header(GO_AWAY, 0, 0, 1),
    ],
    ids=["version", "type", "size", "repeated SYN", "our stream id", "go away"],
)
def test_protocol_violation_raises_wire_error(data):
    with pytest.raises(WireError):
        feed_chunks(data)


@pytest.mark.parametrize("seed", range(5))
def test_any_interleaving_delivers_every_byte_in_order(seed):
    random = Random(seed)
    sessions = [Session(client=True), Session(client=False)]
    streams = [sessions[0].open_stream() for _ in range(3)]
    list(sessions[1].receive_data(sessions[0].drain_output()))
    in_flight = [bytearray(), bytearray()]
    sent, received = defaultdict(bytearray), defaultdict(bytearray)

    def transfer_bytes(side, size):
        in_flight[side] += sessions[side].drain_output()
        chunk = bytes(in_flight[side][:size])
        del in_flight[side][:size]
        for event in sessions[1 - side].receive_data(chunk):
            received[side, event.stream] += event.data
        return len(chunk)

    for _ in range(60):
        side, stream = random.randrange(2), random.choice(streams)
        data = random.randbytes(random.choice([1, 500, INITIAL_WINDOW + 1]))
        sessions[side].send_data(stream, data)
        sent[side, stream] += data
        transfer_bytes(random.randrange(2), random.choice([5, 70_000]))
    while transfer_bytes(0, 100_000) + transfer_bytes(1, 100_000):
        pass
    assert received == sent
