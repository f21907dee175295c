"""Streams as server-sent events."""

from msgspec import json
from prometheus_client import CollectorRegistry, Gauge
from twisted.internet.interfaces import IReactorTime

from bridge.config.live import LiveConfig
from bridge.http.server_transaction import WRITE_SLICE_BYTES, HttpTransaction
from bridge.protocol import wire
from bridge.protocol.dialect import V1, Dialect
from bridge.protocol.model import EVENT_MEMBERS
from bridge.scheduling.timeouts import Timeouts
from bridge.server.authorized_streams import AuthorizedStream
from bridge.store.events import EventEntry

# Has no trailing blank line: after an event with an id, some clients parse one as an empty event and fail.
KEEP_ALIVE = b": keep-alive\n"


class EventStreams:
    def __init__(self, config: LiveConfig, clock: IReactorTime, registry: CollectorRegistry) -> None:
        self._keep_alive_timeouts = Timeouts(
            clock, lambda: config.current.timeouts.sse_keepalive, self._send_keep_alive
        )
        self._stream_gauge = Gauge(
            "a2a_bridge_active_sse_connections", "Open event streams", registry=registry
        )

    async def relay_events(
        self,
        transaction: HttpTransaction,
        stream: AuthorizedStream,
        dialect: Dialect,
        prefix: bytes,
        suffix: bytes,
    ) -> None:
        """Write each event between `prefix` and `suffix`. Raise the error that aborted `stream`, if any."""
        self._stream_gauge.inc()
        try:
            begin_stream(transaction)
            self._keep_alive_timeouts.restart(transaction)
            while await self._relay_batch(transaction, stream, dialect, b"data: " + prefix, suffix + b"\n\n"):
                self._keep_alive_timeouts.restart(transaction)
        finally:
            self._keep_alive_timeouts.cancel(transaction)
            self._stream_gauge.dec()
            stream.close()
        transaction.end_stream()

    async def _relay_batch(
        self,
        transaction: HttpTransaction,
        stream: AuthorizedStream,
        dialect: Dialect,
        prefix: bytes,
        suffix: bytes,
    ) -> bool:
        assert transaction.reservation is not None
        entries = await stream.read_batch(transaction.reservation)
        buffer = bytearray()
        for entry in entries:
            payload = _encode_event(entry, dialect)
            buffer += b"id: %d\n%b" % (entry.seq, prefix) if entry.seq else prefix
            if len(buffer) + len(payload) > WRITE_SLICE_BYTES:
                await transaction.send_chunk(bytes(buffer), payload, suffix)
                buffer.clear()
            else:
                buffer += payload
                buffer += suffix
        if buffer:
            await transaction.send_chunk(b"", bytes(buffer), b"")
        return bool(entries)

    def _send_keep_alive(self, transaction: HttpTransaction) -> None:
        self._keep_alive_timeouts.restart(transaction)
        transaction.try_send_chunk(KEEP_ALIVE)


async def send_last_event(transaction: HttpTransaction, data: bytes, *, is_named_error: bool = False) -> None:
    """Send `data` and end the stream, starting it if needed. `is_named_error` adds `event: error`."""
    if not transaction.status:
        begin_stream(transaction)
    await transaction.send_chunk(
        b"event: error\ndata: " if is_named_error else b"data: ", wire.escape_line_breaks(data), b"\n\n"
    )
    transaction.end_stream()


def begin_stream(transaction: HttpTransaction) -> None:
    transaction.response_headers |= {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
    transaction.begin_stream("text/event-stream", KEEP_ALIVE)


def _encode_event(entry: EventEntry, dialect: Dialect) -> bytes:
    """Encode `entry` once per dialect. All subscribers share the result."""
    payload: bytes | None = entry.encoding_cache.get(dialect)
    if payload is None:
        if dialect is V1:
            payload = b'{"%b":%b}' % (EVENT_MEMBERS[type(entry.event)].encode(), entry.json)
        else:
            payload = json.encode(dialect.write_event(entry.event, final=entry.is_final))
        payload = entry.encoding_cache[dialect] = wire.escape_line_breaks(payload)
    return payload
