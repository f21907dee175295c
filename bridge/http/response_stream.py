"""Reads a response body for the treq client, with a size limit that applies after decompression."""

import zlib
from collections.abc import Callable
from typing import Any

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from twisted.web.client import ResponseDone
from twisted.web.http import PotentialDataLoss
from twisted.web.http_headers import Headers

from bridge.http.client_request import ResponseTooLarge, TransportError

# Seconds for a response to end after the last chunk that was needed. Its connection is then reusable.
END_TIMEOUT = 1
_GZIP_WINDOW_BITS = 16 + zlib.MAX_WBITS


class ResponseStream:
    """A response whose headers have been received. Call one of the `read_` methods, or `abort`."""

    def __init__(self, response: Any, abort: Callable[[], None], clock: IReactorTime) -> None:
        self._response = response
        self._clock = clock
        self.abort = abort
        self.status: int = response.code
        self.headers: Headers = response.headers
        self._is_gzip = self.get_header("content-encoding").lower() in ("gzip", "x-gzip")
        # Hide the header from treq, whose decoder has no output limit and accepts nested gzip.
        self.headers.removeHeader("content-encoding")

    def get_header(self, name: str) -> str:
        return b", ".join(self.headers.getRawHeaders(name.encode(), [])).decode(errors="replace")

    async def read_body(self, max_bytes: int) -> bytes:
        chunks: list[bytes] = []
        await self.read_chunks(max_bytes, chunks.append)
        return b"".join(chunks)

    def read_chunks(self, max_bytes: int, on_chunk: Callable[[bytes], object]) -> Deferred[None]:
        """Call `on_chunk` until it returns true or the body ends. Cancelling the result aborts the response.

        After a true result, the response is aborted if it has more data or does not end within `END_TIMEOUT`.
        Fails with `ResponseTooLarge`, another `TransportError`, or the exception that `on_chunk` raised.
        """
        reader = _BodyReader(self.abort, self._clock, self._is_gzip, max_bytes, on_chunk)
        self._response.deliverBody(reader)
        return reader.result


class _BodyReader(Protocol):
    def __init__(
        self,
        abort: Callable[[], None],
        clock: IReactorTime,
        is_gzip: bool,
        max_bytes: int,
        on_chunk: Callable[[bytes], object],
    ) -> None:
        self._clock = clock
        self._end_timer: IDelayedCall | None = None
        self._abort, self._max_bytes, self._on_chunk = abort, max_bytes, on_chunk
        self._decompressor = zlib.decompressobj(_GZIP_WINDOW_BITS) if is_gzip else None
        self._encoded_bytes = self._decoded_bytes = 0
        self.result: Deferred[None] = Deferred(lambda _: self._abort())

    def dataReceived(self, data: bytes) -> None:
        if self.result.called:
            if data:
                self._abort()
            return
        try:
            is_complete = self._on_chunk(self._decode_chunk(data))
        except Exception:
            if not self.result.called:
                failure = Failure()
                self._abort()
                self.result.errback(failure)
        else:
            if is_complete and not self.result.called:
                self._end_timer = self._clock.callLater(END_TIMEOUT, self._abort)
                self.result.callback(None)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        if self._end_timer is not None and self._end_timer.active():
            self._end_timer.cancel()
        if self.result.called:
            return
        is_gzip_incomplete = self._decompressor and self._encoded_bytes and not self._decompressor.eof
        if reason.check(ResponseDone, PotentialDataLoss) and not is_gzip_incomplete:
            self.result.callback(None)
        else:
            self.result.errback(TransportError("the response was truncated", sent=True))

    def _decode_chunk(self, data: bytes) -> bytes:
        self._encoded_bytes += len(data)
        if self._decompressor is not None:
            try:
                data = self._decompressor.decompress(data, self._max_bytes - self._decoded_bytes + 1)
            except zlib.error as error:
                raise TransportError(f"the response is not valid gzip: {error}", sent=True) from None
            if self._decompressor.unused_data:
                raise TransportError("the response has data after the end of its gzip stream", sent=True)
        self._decoded_bytes += len(data)
        if max(self._encoded_bytes, self._decoded_bytes) > self._max_bytes:
            raise ResponseTooLarge(self._max_bytes)
        return data
