"""A2A's two bindings on HTTP: JSON-RPC and HTTP+JSON."""

from typing import Any

from msgspec import Struct, json
from twisted.internet.defer import CancelledError

from bridge.http.content_encoding import decode_body
from bridge.http.memory_budget import Reservation
from bridge.http.server_transaction import HttpTransaction
from bridge.protocol import jsonrpc, rest, wire
from bridge.protocol.dialect import V1, Dialect
from bridge.protocol.error_details import get_retry_seconds, write_rest_error
from bridge.protocol.errors import A2AError, ContentTypeNotSupported, HttpStatusError, MethodNotFound
from bridge.protocol.media_types import get_base_media_type
from bridge.protocol.operations import Operation
from bridge.protocol.versions import EXTENSION_HEADERS, VERSION_HEADER, check_version
from bridge.server import sse
from bridge.server.cors import is_anonymous_server
from bridge.server.gateway import Gateway
from bridge.server.request_context import RequestContext

JSON = "application/json"
# curl's default content types. A browser can also send them cross-origin, but without a credential.
_DEFAULT_CONTENT_TYPES = ("", "application/x-www-form-urlencoded")
EXTENSION_HEADER_NAMES = [name.lower() for name in EXTENSION_HEADERS.values()]


class MethodNotAllowed(MethodNotFound):
    http_status = 405

    @classmethod
    def from_transaction(cls, transaction: HttpTransaction, allowed: list[str]) -> MethodNotAllowed:
        transaction.response_headers["Allow"] = methods = ", ".join(sorted(allowed))
        return cls(f"This path allows only {methods}")


class _TenantParams(Struct):
    tenant: Any = ""


class Binding:
    """Writes the response of one transaction. This base class writes only errors, in the REST format."""

    __slots__ = ("context", "dialect", "gateway", "operation", "transaction")

    def __init__(self, gateway: Gateway, transaction: HttpTransaction, context: RequestContext) -> None:
        self.gateway = gateway
        self.transaction = transaction
        self.context = context
        self.dialect: Dialect = V1
        self.operation: Operation | None = None

    async def reject_request(self, cause: Exception) -> None:
        if isinstance(cause, CancelledError):
            raise cause
        context, headers = self.context, self.transaction.response_headers
        error = self.gateway.record_error(context, cause)
        if error.retry_after is not None:
            headers["Retry-After"] = str(get_retry_seconds(error))
        if challenges := self._list_challenges(error):
            headers["WWW-Authenticate"] = ", ".join(challenges)
        await self._write_error(error)

    def _list_challenges(self, error: A2AError) -> list[str]:
        return self.gateway.authenticator.build_challenges(
            self.context.snapshot, self.context.credentials, error
        )

    async def _write_error(self, error: A2AError) -> None:
        status = 415 if isinstance(error, _NotJson) else error.http_status
        body = json.encode(write_rest_error(error, self.dialect.version, status=status))
        if self.transaction.status:
            await sse.send_last_event(self.transaction, body, is_named_error=True)
        else:
            await self.transaction.send_response(status, self._get_error_content_type(), body)

    def _get_error_content_type(self) -> str:
        return self._get_content_type()

    def _get_content_type(self) -> str:
        headers = self.transaction.headers
        is_requested = rest.A2A_JSON in headers.get("accept", "") or rest.A2A_JSON in headers.get(
            "content-type", ""
        )
        return rest.A2A_JSON if is_requested else JSON


class _NotJson(ContentTypeNotSupported):
    """The unsupported content type is that of the request body, not of a message part."""


class AgentBinding(Binding):
    __slots__ = ()

    async def serve_request(self, streams: sse.EventStreams, path: str) -> None:
        gateway, transaction, context = self.gateway, self.transaction, self.context
        operation, request = await self._read_request(path)
        reservation = transaction.reservation = Reservation(
            gateway.response_budget, context.caller.id, transaction.transport.abort
        )
        try:
            if operation.streams:
                last_event_id = transaction.headers.get("last-event-id", "")
                stream = await gateway.open_stream(context, operation, self.dialect, request, last_event_id)
                del request  # a stream can stay open for hours
                self._set_extension_headers()
                await streams.relay_events(transaction, stream, self.dialect, *self._get_event_framing())
            else:
                pending_response = gateway.build_response(
                    context, operation, self.dialect, request, self._encode_result, reservation
                )
                del request  # the response may wait for a slow reader
                body = await pending_response
                self._set_extension_headers()
                await transaction.send_response(200, self._get_content_type(), body)
        finally:
            reservation.close()

    async def _read_request(self, path: str) -> tuple[Operation, Any]:
        """Authenticate the caller, then read and parse the request."""
        raise NotImplementedError

    def _encode_result(self, result: Any) -> bytes:
        return json.encode(result)

    def _get_event_framing(self) -> tuple[bytes, bytes]:
        return b"", b""

    async def _read_body(self) -> bytes:
        body = await self.transaction.read_body()
        media_type = self.transaction.headers.get("content-type", "")
        if media_type != JSON and body:
            media_type = get_base_media_type(media_type)
            is_tolerated = media_type in _DEFAULT_CONTENT_TYPES and not is_anonymous_server(
                self.gateway.authenticator, self.context.snapshot
            )
            if media_type not in (JSON, rest.A2A_JSON) and not is_tolerated:
                raise _NotJson(f"Send the body as Content-Type: {JSON}")
        if encoding := self.transaction.headers.get("content-encoding"):
            return decode_body(body, encoding, self.context.snapshot.limits.request_bytes)
        return body

    def _check_version(self) -> None:
        transaction = self.transaction
        check_version(
            transaction.headers.get("a2a-version") or transaction.parse_query().get(VERSION_HEADER, "")
        )

    def _validate_request(self, operation: Operation, tenant: object) -> None:
        headers = self.transaction.headers
        requested_extensions = [headers[name] for name in EXTENSION_HEADER_NAMES if name in headers]
        self.gateway.validate_request(self.context, operation, requested_extensions, tenant)

    def _set_extension_headers(self) -> None:
        if self.context.extensions:
            for name in {EXTENSION_HEADERS["1.0"], EXTENSION_HEADERS[self.dialect.version]}:
                self.transaction.response_headers[name] = ", ".join(self.context.extensions)


class JsonRpcBinding(AgentBinding):
    __slots__ = ("_id",)

    def __init__(self, gateway: Gateway, transaction: HttpTransaction, context: RequestContext) -> None:
        super().__init__(gateway, transaction, context)
        self._id: object = None

    async def _read_request(self, path: str) -> tuple[Operation, Any]:
        if self.transaction.method != "POST":
            raise MethodNotAllowed.from_transaction(self.transaction, ["POST"])
        await self.gateway.authenticate_caller(self.context)
        body = await self._read_body()
        limits = self.context.snapshot.limits
        envelope = jsonrpc.read_envelope(body, limits.json_depth, limits.json_values)
        self._id = envelope.id
        self._check_version()
        operation, self.dialect = envelope.resolve_method()
        self.operation = operation
        self._validate_request(
            operation, wire.decode_json(envelope.params, _TenantParams).tenant if b'"tenant"' in body else ""
        )
        return operation, self.dialect.read_request(operation, envelope.params)

    def _encode_result(self, result: Any) -> bytes:
        return jsonrpc.write_result(self._id, result)

    def _get_event_framing(self) -> tuple[bytes, bytes]:
        return wire.escape_line_breaks(jsonrpc.encode_result_prefix(self._id)), b"}"

    def _get_content_type(self) -> str:
        return JSON

    async def _write_error(self, error: A2AError) -> None:
        body = jsonrpc.write_error(self._id, error)
        status = error.http_status if isinstance(error, HttpStatusError | MethodNotAllowed) else 200
        # The 0.3 Python client drops the error code of a streaming call unless the error is an SSE event.
        expects_events = self.dialect is not V1 and self.operation is not None and self.operation.streams
        if self.transaction.status or (expects_events and status == 200):
            await sse.send_last_event(self.transaction, body)
        else:
            await self.transaction.send_response(status, JSON, body)


class RestBinding(AgentBinding):
    __slots__ = ()

    def _get_error_content_type(self) -> str:
        return rest.A2A_JSON if self.dialect is V1 else self._get_content_type()

    async def _read_request(self, path: str) -> tuple[Operation, Any]:
        transaction = self.transaction
        routes = rest.match_routes(path)
        if not routes:
            raise MethodNotFound(f"There is no operation at {wire.truncate_text(path)}")
        if transaction.method not in routes:
            raise MethodNotAllowed.from_transaction(transaction, list(routes))
        operation, self.dialect, ids = routes[transaction.method]
        await self.gateway.authenticate_caller(self.context)
        self._check_version()
        params = transaction.parse_query()
        if transaction.method == "POST" and (body := await self._read_body()):
            limits = self.context.snapshot.limits
            wire.check_bounds(body, limits.json_depth, limits.json_values)
            params = wire.decode_json(body, dict | None) or {}
        self._validate_request(operation, params.get("tenant"))
        # Path ids are merged last, so they override any alias of the same field.
        other_params = {name: value for name, value in params.items() if name not in ids}
        return operation, self.dialect.read_request(operation, other_params | ids)
