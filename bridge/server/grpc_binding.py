"""Serves one A2A call over gRPC. These coroutines run on asyncio, and the gateway's on Twisted."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from urllib.parse import unquote

import grpc
from msgspec import json, to_builtins

from bridge.auth.credentials import Credentials
from bridge.config.addresses import split_address
from bridge.http.memory_budget import Reservation
from bridge.http.server_transaction import STALL_TIMEOUT, WRITE_SLICE_BYTES
from bridge.protocol import wire
from bridge.protocol.caller import AgentRef
from bridge.protocol.error_details import get_retry_seconds
from bridge.protocol.errors import InvalidRequest, TooLarge, Unavailable
from bridge.protocol.extensions import RESUME
from bridge.protocol.model import EVENT_MEMBERS, JsonObject
from bridge.protocol.operations import SUBSCRIBE
from bridge.protocol.protobuf import (
    AGENT_METADATA,
    STATUS_TRAILER,
    Method,
    encode_status_trailer,
    from_protobuf,
    to_protobuf,
)
from bridge.protocol.versions import EXTENSION_HEADERS, VERSION_HEADER, check_version
from bridge.scheduling.asyncio_compat import from_twisted
from bridge.server.authorized_streams import AuthorizedStream
from bridge.server.gateway import Gateway
from bridge.server.grpc_connections import GrpcConnections
from bridge.server.request_context import RequestContext
from bridge.store.events import EventEntry

# Converting protobuf is pure Python, so a larger message would stall every other call.
MAX_BYTES_CONVERTED_IN_LOOP = 64 * 1024
# grpcio reports no progress within a message. While the response budget is full, a message must be read at
# this rate, after `STALL_TIMEOUT`.
MIN_READ_BYTES_PER_SECOND = 2 * 1024 * 1024
# grpcio keeps both the bytes object and its own copy until the client has read the message.
COPIES_PER_MESSAGE = 2
# A result being converted exists as JSON, decoded, as a protobuf message, and serialized.
COPIES_PER_CONVERSION = 4
_EXTENSION_KEYS = {version: name.lower() for version, name in EXTENSION_HEADERS.items()}


class _GrpcConnection(NamedTuple):
    """grpcio reports only the peer. `getsockname` returns `listen_address`, which must not be a wildcard."""

    peer_address: str
    listen_address: str
    connections: GrpcConnections

    def on_authenticated(self) -> None:
        self.connections.record_authentication(self.peer_address)

    def getpeername(self) -> tuple[str, int]:
        return split_address(self.peer_address)

    def getsockname(self) -> tuple[str, int]:
        host, port = split_address(self.listen_address)
        if host == "localhost":
            host = "::1" if self.peer_address.startswith("[") else "127.0.0.1"
        return host, port


class GrpcBinding:
    def __init__(
        self,
        gateway: Gateway,
        method: Method,
        context: Any,
        single_agent: AgentRef | None,
        connections: GrpcConnections,
    ) -> None:
        self._connections = connections
        self._gateway = gateway
        self._method = method
        self._context = context
        self._single_agent = single_agent
        self._stream: AuthorizedStream | None = None
        self._has_sent_headers = False
        self._metadata: dict[str, str] = {}
        for name, value in context.invocation_metadata() or ():
            if isinstance(value, str):
                previous = self._metadata.get(name)
                self._metadata[name] = value if previous is None else f"{previous},{value}"
        self._request_context = self._create_request_context()

    async def serve_unary(self) -> bytes:
        method = self._method
        request = await self._read_request()
        reservation = self._open_reservation()
        pending_response = self._gateway.build_response(
            self._request_context,
            method.operation,
            method.dialect,
            request,
            json.encode,
            reservation,
            COPIES_PER_CONVERSION,
        )
        del request  # the response may wait for the response budget
        body = await from_twisted(pending_response)
        response = await _run_conversion(len(body), to_protobuf, method.response, json.decode(body))
        del body
        if reservation.size:
            reservation.resize(COPIES_PER_MESSAGE * len(response))
            _start_write(reservation, response)
        if self._request_context.extensions:
            await self._send_headers()
        return response

    async def serve_stream(self) -> None:
        try:
            stream = await from_twisted(self._open_stream(await self._read_request()))
            reservation = self._open_reservation()
            # Sending headers can block, and a new stream already holds its first event, which is counted only
            # in `_write_batch`. A resumed stream holds none, and may have no event for a long time.
            if self._method.operation is SUBSCRIBE and self._metadata.get("last-event-id"):
                await self._send_headers()
            while await self._write_batch(stream, reservation):
                pass
        finally:
            if self._stream:
                self._stream.close()

    def _open_reservation(self) -> Reservation:
        """Open a reservation that closes when grpcio sends the status, possibly long after the handler."""
        abort = partial(self._connections.close_connection, self._request_context.credentials.peer)
        reservation = Reservation(self._gateway.response_budget, self._request_context.caller.id, abort)
        self._context.add_done_callback(lambda _: reservation.close())
        return reservation

    async def _write_batch(self, stream: AuthorizedStream, reservation: Reservation) -> bool:
        """Return False at the end of the stream."""
        entries = await from_twisted(stream.read_batch(reservation))
        for entry in entries:
            message = await self._encode_event(entry)
            _start_write(reservation, message)
            if not self._has_sent_headers:
                await self._send_headers()
            await self._write_message(message)
        return bool(entries)

    def build_abort_arguments(
        self, cause: Exception
    ) -> tuple[grpc.StatusCode, str, tuple[tuple[str, str | bytes], ...]]:
        """Record `cause`, and return the arguments for `context.abort`."""
        request_context = self._request_context
        error = self._gateway.record_error(request_context, cause)
        code = grpc.StatusCode[error.grpc_status]
        trailers: list[tuple[str, str | bytes]] = [
            (STATUS_TRAILER, encode_status_trailer(error, code.value[0])),
            ("x-request-id", request_context.request_id),
        ]
        if error.retry_after is not None:
            trailers.append(("retry-after", str(get_retry_seconds(error))))
        for challenge in self._gateway.authenticator.build_challenges(
            request_context.snapshot, request_context.credentials, error
        ):
            trailers.append(("www-authenticate", challenge))
        return code, error.message, tuple(trailers)

    def _create_request_context(self) -> RequestContext:
        get_header, snapshot = self._metadata.get, self._gateway.config.current
        certificates = snapshot.bridge.tls.client_ca and self._context.auth_context().get("x509_pem_cert")
        credentials = Credentials(
            unquote(self._context.peer().partition(":")[2]),
            get_header("authorization", "").encode(),
            get_header("x-api-key", "").encode(),
            get_header("x-forwarded-for", "").encode(),
            certificates[0] if certificates else b"",
        )
        connection = _GrpcConnection(credentials.peer, snapshot.bridge.grpc_listen_address, self._connections)
        return RequestContext(
            snapshot, credentials, get_header("x-request-id", ""), get_header("traceparent", ""), connection
        )

    async def _read_request(self) -> Any:
        """Authenticate the caller, then read and parse the request."""
        request_context, method = self._request_context, self._method
        request_context.action = method.operation.name
        await from_twisted(self._gateway.authenticate_caller(request_context))
        check_version(self._metadata.get(VERSION_HEADER.lower(), ""))
        data = await self._receive_message()
        limits = request_context.snapshot.limits
        params = await _run_conversion(len(data), from_protobuf, method.request, data, limits.json_values)
        wire.check_bounds(json.encode(params), limits.json_depth, limits.json_values)
        tenant = params.get("tenant", "")
        request_context.agent = self._resolve_agent(tenant)
        requested_extensions = [
            self._metadata[key] for key in _EXTENSION_KEYS.values() if key in self._metadata
        ]
        self._gateway.validate_request(request_context, method.operation, requested_extensions, tenant)
        return method.dialect.read_request(method.operation, params)

    async def _receive_message(self) -> bytes:
        limits = self._request_context.snapshot.limits
        try:
            async with asyncio.timeout(limits.request_deadline or None):
                data = await self._context.read()
        except TimeoutError:
            raise InvalidRequest(f"The request did not arrive in {limits.request_deadline:g} s") from None
        if not isinstance(data, bytes):
            raise InvalidRequest("The call has no request message, or one over the size limit")
        if 0 < limits.request_bytes < len(data):
            raise TooLarge(f"The request is too large; the limit is {limits.request_bytes} bytes")
        return data

    async def _write_message(self, message: bytes) -> None:
        """Write `message`, allowing `limits.request_deadline` seconds per `WRITE_SLICE_BYTES`, as on HTTP."""
        timeout = self._gateway.config.current.limits.request_deadline
        try:
            async with asyncio.timeout(timeout * (1 + len(message) // WRITE_SLICE_BYTES) or None):
                await self._context.write(message)
        except TimeoutError:
            raise Unavailable(
                "Timed out writing to the stream. The task continues; subscribe again"
            ) from None

    def _resolve_agent(self, tenant: str) -> AgentRef:
        if self._single_agent:
            return self._single_agent
        name = (
            self._metadata.get(AGENT_METADATA)
            or tenant
            or self._request_context.snapshot.bridge.grpc_default_agent
        )
        if not name:
            raise wire.build_field_error(
                "tenant",
                f"Set the tenant from the agent's card, or the metadata {AGENT_METADATA}: PROJECT/AGENT",
            )
        return AgentRef.parse(name)

    async def _open_stream(self, request: Any) -> AuthorizedStream:
        method, last_event_id = self._method, self._metadata.get("last-event-id", "")
        # Assigned in the Twisted coroutine, so that it is closed even if the asyncio task is cancelled now.
        self._stream = await self._gateway.open_stream(
            self._request_context, method.operation, method.dialect, request, last_event_id
        )
        return self._stream

    async def _send_headers(self) -> None:
        self._has_sent_headers = True
        headers = {"x-request-id": self._request_context.request_id}
        if self._request_context.extensions:
            keys = _EXTENSION_KEYS["1.0"], _EXTENSION_KEYS[self._method.dialect.version]
            headers |= dict.fromkeys(keys, ", ".join(self._request_context.extensions))
        await self._context.send_initial_metadata(tuple(headers.items()))

    async def _encode_event(self, entry: EventEntry) -> bytes:
        """Encode `entry` once per cache key. All subscribers share the result."""
        method = self._method
        with_id = bool(entry.seq) and RESUME in self._request_context.extensions
        cache_key = method.response, with_id
        message: bytes | None = entry.encoding_cache.get(cache_key)
        if message is None:
            value = to_builtins(method.dialect.write_event(entry.event, final=entry.is_final))
            if with_id:
                event: JsonObject = value[EVENT_MEMBERS[type(entry.event)]]
                event["metadata"] = event.get("metadata", {}) | {RESUME: str(entry.seq)}
            message = entry.encoding_cache[cache_key] = await _run_conversion(
                len(entry.json), to_protobuf, method.response, value
            )
        return message


def _start_write(reservation: Reservation, message: bytes) -> None:
    reservation.start_write(STALL_TIMEOUT + len(message) / MIN_READ_BYTES_PER_SECOND)


async def _run_conversion[T](size: int, convert: Callable[..., T], *arguments: object) -> T:
    if size > MAX_BYTES_CONVERTED_IN_LOOP:
        return await asyncio.to_thread(convert, *arguments)
    return convert(*arguments)
