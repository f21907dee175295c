"""HashiCorp's yamux stream multiplexer, with no I/O: bytes in, events out."""

import struct
from collections.abc import Iterator
from dataclasses import dataclass, field

from plugin_rpc.errors import WireError
from plugin_rpc.limits import MAX_STREAMS, MAX_UNSENT_BYTES

HEADER = struct.Struct(">BBHII")  # version, type, flags, stream, length
DATA, WINDOW_UPDATE, PING, GO_AWAY = range(4)
SYN, ACK, FIN, RST = 1, 2, 4, 8
INITIAL_WINDOW = 256 * 1024  # peers assume this before any window update


@dataclass(frozen=True, slots=True)
class StreamOpened:
    stream: int


@dataclass(frozen=True, slots=True)
class StreamData:
    stream: int
    data: bytes


@dataclass(frozen=True, slots=True)
class StreamClosed:
    stream: int


Event = StreamOpened | StreamData | StreamClosed


@dataclass(slots=True)
class _Stream:
    credit: int = INITIAL_WINDOW
    pending_window_update: int = 0
    unsent: bytearray = field(default_factory=bytearray)


class Session:
    """One end of a connection. go-plugin never half-closes, so a FIN ends a stream both ways."""

    def __init__(self, *, client: bool) -> None:
        self._next_stream = 1 if client else 2
        self._streams: dict[int, _Stream] = {}
        self._input = bytearray()
        self._output = bytearray()

    def receive_data(self, data: bytes) -> Iterator[Event]:
        """Yield the events of each complete frame. After a WireError the session is unusable."""
        self._input += data
        while len(self._input) >= HEADER.size:
            version, kind, flags, stream, length = HEADER.unpack_from(self._input)
            if version != 0 or kind > GO_AWAY:
                raise WireError(f"not a yamux frame: version {version}, type {kind}")
            size = length if kind == DATA else 0
            if size > INITIAL_WINDOW:
                raise WireError(f"a yamux frame of {size} bytes overruns the window")
            end = HEADER.size + size
            if len(self._input) < end:
                return
            payload = bytes(memoryview(self._input)[HEADER.size : end])
            del self._input[:end]
            if kind == PING:
                if flags & SYN:
                    self._write_header(PING, ACK, 0, length)
            elif kind == GO_AWAY:
                if length:
                    raise WireError(f"the peer ended the yamux session with error {length}")
            else:
                yield from self._handle_stream_frame(stream, flags, payload, credit=length - size)

    def open_stream(self) -> int:
        stream = self._next_stream
        self._next_stream += 2
        self._streams[stream] = _Stream()
        self._write_header(WINDOW_UPDATE, SYN, stream, 0)
        return stream

    def send_data(self, stream: int, data: bytes) -> None:
        """Send `data` up to the peer's window and queue the rest. Discard it if `stream` is closed."""
        if state := self._streams.get(stream):
            state.unsent += data
            self._drain_stream(stream, state)
            if state.unsent and sum(len(other.unsent) for other in self._streams.values()) > MAX_UNSENT_BYTES:
                raise WireError(f"over {MAX_UNSENT_BYTES} bytes are waiting for a yamux window update")

    def send_ping(self) -> None:
        self._write_header(PING, SYN, 0, 0)

    def drain_output(self) -> bytes:
        output = bytes(self._output)
        self._output.clear()
        return output

    def _handle_stream_frame(self, stream: int, flags: int, payload: bytes, credit: int) -> Iterator[Event]:
        if flags & SYN and self._accept_stream(stream):
            yield StreamOpened(stream)
        state = self._streams.get(stream)
        if state is None:
            return
        if credit:
            state.credit += credit
            self._drain_stream(stream, state)
        if payload:
            self._return_credit(stream, state, len(payload))
            yield StreamData(stream, payload)
        if flags & (FIN | RST):
            del self._streams[stream]
            if not flags & RST:
                self._write_header(WINDOW_UPDATE, FIN, stream, 0)
            yield StreamClosed(stream)

    def _accept_stream(self, stream: int) -> bool:
        if stream == 0 or stream in self._streams or stream % 2 == self._next_stream % 2:
            raise WireError(f"the peer may not open yamux stream {stream}")
        accepted = len(self._streams) < MAX_STREAMS
        if accepted:
            self._streams[stream] = _Stream()
        self._write_header(WINDOW_UPDATE, ACK if accepted else RST, stream, 0)
        return accepted

    def _return_credit(self, stream: int, state: _Stream, size: int) -> None:
        # Credit is returned for received bytes, not complete messages: a message can exceed the window.
        state.pending_window_update += size
        if state.pending_window_update >= INITIAL_WINDOW // 2:
            self._write_header(WINDOW_UPDATE, 0, stream, state.pending_window_update)
            state.pending_window_update = 0

    def _drain_stream(self, stream: int, state: _Stream) -> None:
        while size := min(len(state.unsent), state.credit, INITIAL_WINDOW):
            self._write_header(DATA, 0, stream, size)
            self._output += state.unsent[:size]
            del state.unsent[:size]
            state.credit -= size

    def _write_header(self, kind: int, flags: int, stream: int, length: int) -> None:
        self._output += HEADER.pack(0, kind, flags, stream, length)
