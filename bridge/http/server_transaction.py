"""One HTTP request and its response."""

import io
import re
import time
from collections.abc import Awaitable
from email.utils import formatdate
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Protocol
from urllib.parse import parse_qsl

from twisted.internet.defer import Deferred

from bridge.http.memory_budget import Reservation
from bridge.protocol.errors import A2AError, TooLarge

# A large body is written in slices, so that the transport buffers only one slice for a slow reader.
WRITE_SLICE_BYTES = 256 * 1024
# While the response budget is full, a client that reads no slice for this many seconds is disconnected.
STALL_TIMEOUT = 3.0
_STATUS_LINE_PREFIX = "HTTP/1.1 "
_STATUS_LINES = {status.value: f"{status.value} {status.phrase}\r\n" for status in HTTPStatus}
_BODILESS_STATUSES = (204, 304)
_SCHEME_AND_HOST = re.compile(r"^https?://[^/]*", re.IGNORECASE)


class CallerConnection(Protocol):
    """The TCP connection of a request, on any binding. Addresses have the format of `socket.socket`."""

    def getsockname(self) -> Any: ...

    def getpeername(self) -> Any: ...

    def on_authenticated(self) -> None:
        """Exempt the connection from the eviction of unauthenticated connections."""


class HttpTransport(CallerConnection, Protocol):
    """The connection interface that `HttpTransaction` uses."""

    address: str
    is_write_paused: bool
    is_closing: bool

    def write(self, data: bytes) -> None: ...

    def wait_for_drain(self) -> Deferred[None]: ...

    def update_flow_control(self) -> None: ...

    def abort(self) -> None: ...

    def get_peer_certificate(self) -> bytes: ...


@lru_cache(maxsize=1)
def _format_date_header(second: int) -> str:
    return f"Date: {formatdate(second, usegmt=True)}\r\n"


class HttpTransaction:
    """Dispatched once its headers are parsed, so a request can be rejected before its body is read."""

    def __init__(
        self,
        transport: HttpTransport,
        method: str,
        target: str,
        headers: dict[str, str],
        http_version: str,
        keep_alive: bool,
        max_body_bytes: int = 0,
    ) -> None:
        """A `max_body_bytes` of 0 is no limit."""
        self._max_body_bytes = max_body_bytes
        self.transport = transport
        self.method = method
        self.path, _, self._query = target.partition("?")
        if not target.startswith("/"):  # a proxy may send an absolute URL
            self.path = _SCHEME_AND_HOST.sub("", self.path)
        # Names are in lower case, and repeated headers are joined by commas.
        self.headers = headers
        self.response_headers: dict[str, str] = {}
        # 0 until the response has begun.
        self.status = 0
        self.keep_alive = keep_alive and http_version == "1.1"
        self.is_received = False
        self.body_size = 0
        self.is_body_requested = False
        # The error that prevents reading the rest of the request.
        self.error: A2AError | None = None
        # Counts the response against the response budget. Set only for A2A operations.
        self.reservation: Reservation | None = None
        self._is_chunked = http_version == "1.1"
        self._body: io.BytesIO | None = io.BytesIO()
        self._body_waiter: Deferred[None] | None = None
        self._head_prefix = _STATUS_LINE_PREFIX
        self._keep_alive_chunk = b""

    def parse_query(self) -> dict[str, str]:
        return dict(parse_qsl(self._query)) if self._query else {}

    async def read_body(self) -> bytes:
        """Return the body and release the buffer, so that a long call does not retain it. Call it once."""
        if not self.is_received and self.error is None:
            self.is_body_requested = True
            if self._expects_continue() and self._is_chunked:
                self.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            self._body_waiter = Deferred()
            self.transport.update_flow_control()
            await self._body_waiter
        if self.error is not None:
            raise self.error
        body, self._body = self._body, None
        return body.getvalue() if body else b""

    def send_response(self, status: int, content_type: str = "", body: bytes = b"") -> Awaitable[None]:
        framing = "" if status in _BODILESS_STATUSES else f"Content-Length: {len(body)}\r\n"
        head = self._build_head(status, content_type, framing)
        return self._write_slices(head, b"" if self.method == "HEAD" else body, b"")

    def begin_stream(self, content_type: str, keep_alive_chunk: bytes) -> None:
        """`keep_alive_chunk` is data that the client ignores."""
        self._keep_alive_chunk = keep_alive_chunk
        self.transport.write(
            self._build_head(200, content_type, "Transfer-Encoding: chunked\r\n" if self._is_chunked else "")
        )

    async def send_chunk(self, prefix: bytes, body: bytes, suffix: bytes) -> None:
        """Write `prefix`, `body` and `suffix` as one chunk. Wait while writes are paused."""
        if self._is_chunked:
            prefix, suffix = b"%x\r\n%b" % (len(prefix) + len(body) + len(suffix), prefix), suffix + b"\r\n"
        await self._write_slices(prefix, body, suffix)

    def try_send_chunk(self, data: bytes) -> None:
        """Write `data` as a chunk, unless writes are paused: a `send_chunk` may then be incomplete."""
        if not self.transport.is_write_paused:
            self.transport.write(b"%x\r\n%b\r\n" % (len(data), data) if self._is_chunked else data)

    def end_stream(self) -> None:
        if self._is_chunked:
            self.transport.write(b"0\r\n\r\n")

    def send_probe(self) -> None:
        """Write bytes that leave the response's meaning unchanged. A closed socket answers with a reset."""
        if not self.status:
            self.transport.write(self._head_prefix.encode())
            self._head_prefix = ""
        elif self._keep_alive_chunk:
            self.try_send_chunk(self._keep_alive_chunk)

    def check_size(self, size: int) -> None:
        if 0 < (limit := self._max_body_bytes) < size:
            self.set_error(TooLarge(f"The request is too large; the limit is {limit} bytes"))

    def add_body(self, data: bytes) -> None:
        self.body_size += len(data)
        self.check_size(self.body_size)
        if self._body is not None:
            self._body.write(data)

    def set_error(self, error: A2AError) -> None:
        self.error = self.error or error
        self.keep_alive = False
        self._body = None

    def resume_reader(self) -> None:
        if self._body_waiter is not None and (self.is_received or self.error is not None):
            waiter, self._body_waiter = self._body_waiter, None
            waiter.callback(None)

    def _expects_continue(self) -> bool:
        return self.headers.get("expect", "").lower() == "100-continue"

    def _build_head(self, status: int, content_type: str, framing: str) -> bytes:
        self.status = status
        self._body = None
        # Without a 100 Continue, it is unknown whether the client will send the body.
        if self.transport.is_closing or (not self.is_received and self._expects_continue()):
            self.keep_alive = False
        if not self.is_received:
            self.transport.update_flow_control()
        lines = ""
        for name, value in self.response_headers.items():
            lines += f"{name}: {value}\r\n"
        if content_type:
            lines += f"Content-Type: {content_type}\r\n"
        if not self.keep_alive:
            lines += "Connection: close\r\n"
        date = _format_date_header(int(time.time()))
        return f"{self._head_prefix}{_STATUS_LINES[status]}{date}{framing}{lines}\r\n".encode()

    async def _write_slices(self, prefix: bytes, body: bytes, suffix: bytes) -> None:
        transport = self.transport
        for start in range(0, len(body) or 1, WRITE_SLICE_BYTES):
            end = start + WRITE_SLICE_BYTES
            transport.write(
                b"".join((b"" if start else prefix, body[start:end], suffix if end >= len(body) else b""))
            )
            if transport.is_write_paused:
                if self.reservation:
                    self.reservation.start_write(STALL_TIMEOUT)
                await transport.wait_for_drain()
