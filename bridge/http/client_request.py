"""An outgoing HTTP request and its response. No I/O."""

import re
from collections.abc import Callable, Mapping

from msgspec import Struct
from twisted.internet.defer import CancelledError

from bridge import __version__
from bridge.scheduling.deferreds import DirectDeferred

USER_AGENT = f"scion-a2a-bridge/{__version__}"
# Web application firewalls reject requests that lack these headers.
DEFAULT_HEADERS: Mapping[str, str] = frozendict({"User-Agent": USER_AGENT, "Accept": "*/*"})
MAX_HEAD_BYTES = 64 * 1024
# Without it, a server that never reads or never answers TLS close_notify keeps a closing connection open.
CLOSE_TIMEOUT = 5

_TARGET = re.compile(r"/[!-~]*")
_RETRYABLE_METHODS = ("GET", "DELETE")


class ClientResponse(Struct, frozen=True):
    status: int
    # Names are in lower case.
    headers: Mapping[str, str]
    body: bytes


class TransportError(Exception):
    """No complete response was received. If `sent` is true, the server may have processed the request."""

    def __init__(self, cause: str, *, sent: bool, error: BaseException | None = None) -> None:
        super().__init__(cause)
        self.sent = sent
        # The underlying network or TLS exception, if any.
        self.error = error


class RequestTimeout(TransportError):
    pass


class ResponseTooLarge(TransportError):
    def __init__(self, max_bytes: int) -> None:
        super().__init__(f"the response body is too large: it is over {max_bytes} bytes", sent=True)


class ClientRequest:
    """A subclass consumes the response body and limits its size. `result` can be cancelled."""

    def __init__(
        self, method: str, target: str, headers: Mapping[str, str], body: bytes | None, deadline: float
    ) -> None:
        if not _TARGET.fullmatch(target):
            raise ValueError("A request's path must be percent-encoded")
        if not "".join(headers.values()).isprintable():
            # Replace line breaks in values, to prevent header injection.
            headers = {name: " ".join(value.splitlines()) for name, value in headers.items()}
        # Never cache these lines: they contain a caller's bearer token.
        lines = "\r\n".join([f"{method} {target} HTTP/1.1", *map(": ".join, headers.items())])
        length = "" if method == "GET" else f"Content-Length: {len(body or b'')}\r\n"
        self.encoded = f"{lines}\r\n{length}\r\n".encode() + (body or b"")
        self.is_retryable = body is None and method in _RETRYABLE_METHODS
        self.deadline = deadline
        self.sent = False
        # 0 until the response headers are received.
        self.status = 0
        self.headers: Mapping[str, str] = {}
        self.body = bytearray()
        self.result: DirectDeferred[ClientResponse] = DirectDeferred(lambda _: self.finish(CancelledError()))
        self.is_finished = False
        # Called with the request when it finishes. Each releases one of its resources.
        self.cleanup_callbacks: list[Callable[[ClientRequest], object]] = []

    def on_response_start(self) -> None:
        """Called when `status` and `headers` have been received."""

    def on_body_data(self, data: bytes) -> None:
        raise NotImplementedError

    def fail(self, cause: str, error: BaseException | None = None) -> None:
        self.finish(TransportError(cause, sent=self.sent, error=error))

    def finish(self, error: Exception | None = None) -> None:
        """Fail `result` with `error`, or if it is None, resolve it with the response received so far."""
        if self.is_finished:
            return
        self.is_finished = True
        while self.cleanup_callbacks:
            self.cleanup_callbacks.pop()(self)
        if error is None:
            self.result.callback(ClientResponse(self.status, self.headers, bytes(self.body)))
        else:
            self.result.errback(error)


class BufferedRequest(ClientRequest):
    """Buffers the response body, up to `max_bytes`."""

    def __init__(
        self,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: bytes | None,
        deadline: float,
        max_bytes: int,
    ) -> None:
        super().__init__(method, target, headers, body, deadline)
        self._max_bytes = max_bytes

    def on_body_data(self, data: bytes) -> None:
        self.body += data
        if len(self.body) > self._max_bytes:
            self.finish(ResponseTooLarge(self._max_bytes))
