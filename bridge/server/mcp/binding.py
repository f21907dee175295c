"""The HTTP side of `/mcp`: Origin checks, authentication, request limits and the response's framing."""

from contextlib import closing
from importlib import import_module
from types import ModuleType
from urllib.parse import urlsplit

from msgspec import UNSET, json
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.threads import deferToThread

from bridge.http.memory_budget import Reservation
from bridge.http.server_transaction import HttpTransaction
from bridge.protocol import jsonrpc, wire
from bridge.protocol.errors import (
    A2AError,
    ContentTypeNotSupported,
    InvalidRequest,
    MethodNotFound,
    PermissionDenied,
)
from bridge.scheduling.asyncio_compat import from_asyncio
from bridge.scheduling.background_jobs import log_job_failure
from bridge.scheduling.single_flight import SingleFlight
from bridge.scheduling.timeouts import Timeouts
from bridge.server import sse
from bridge.server.gateway import Gateway
from bridge.server.http_bindings import EXTENSION_HEADER_NAMES, JSON, AgentBinding, MethodNotAllowed
from bridge.server.mcp.discovery import DISCOVER_RESULT, is_discover_request
from bridge.server.mcp.messages import parse_request
from bridge.server.mcp.resource_metadata import MCP_PATH, METADATA_PATH, build_metadata, extend_challenge
from bridge.server.request_context import RequestContext
from bridge.store.cipher import SecretCipher
lazy from bridge.server.mcp.elicitation import Elicitation, Elicitor
lazy from bridge.server.mcp.tools import ToolCall, ToolRequest
lazy from bridge.tools.results import ToolResult

# The metrics label of each path.
MCP_ROUTE_LABELS = {MCP_PATH: MCP_PATH, f"{MCP_PATH}/": MCP_PATH, METADATA_PATH: METADATA_PATH}


class McpEndpoint:
    """The state that all requests share. None of it is specific to a caller."""

    def __init__(self, gateway: Gateway, cipher: SecretCipher, store_clock: IReactorTime) -> None:
        self.gateway = gateway
        self.cipher = cipher
        self.store_clock = store_clock
        self.keep_alive_timeouts: Timeouts[McpBinding] = Timeouts(
            gateway.clock, lambda: gateway.config.current.timeouts.sse_keepalive, McpBinding.send_keep_alive
        )
        self.protocol: ModuleType | None = None
        self._imports: SingleFlight[ModuleType] = SingleFlight()

    def import_protocol(self) -> Deferred[ModuleType]:
        """Import the `protocol` module in a thread. After a failure, the next call tries again."""
        return self._imports.join_call(None, self._import_in_thread)

    async def _import_in_thread(self) -> ModuleType:
        module: ModuleType = await deferToThread(_import_protocol)
        self.protocol = module
        return module


def _import_protocol() -> ModuleType:
    module = import_module("bridge.server.mcp.protocol")
    module.import_async_backend()
    return module


class McpBinding(AgentBinding):
    __slots__ = ("_endpoint", "_id", "_progress_count")

    def __init__(self, endpoint: McpEndpoint, transaction: HttpTransaction, context: RequestContext) -> None:
        super().__init__(endpoint.gateway, transaction, context)
        self._endpoint = endpoint
        self._id: object = None
        self._progress_count = 0

    async def serve_request(self, streams: sse.EventStreams, path: str) -> None:
        gateway, transaction, context = self.gateway, self.transaction, self.context
        if path == METADATA_PATH:
            await self._serve_metadata()
            return
        self._check_origin()
        # Before the method check, because some hosts probe with GET to read the challenge.
        await gateway.authenticate_caller(context)
        if transaction.method != "POST":
            raise MethodNotAllowed.from_transaction(transaction, ["POST"])
        request = parse_request(await self._read_body(), context.snapshot.limits)
        if request.id is UNSET:
            # No notification has an effect: a client cancels a call by closing its response.
            await transaction.send_response(202)
            return
        self._id = request.id
        endpoint = self._endpoint
        if endpoint.protocol is None and is_discover_request(transaction.headers, request):
            await self._send_response(200, jsonrpc.write_result(request.id, DISCOVER_RESULT))
            endpoint.import_protocol().addErrback(log_job_failure, "import the mcp package")
            return
        protocol = endpoint.protocol or await endpoint.import_protocol()
        reservation = transaction.reservation = Reservation(
            gateway.response_budget, context.caller.id, transaction.transport.abort
        )
        with closing(reservation):
            response = await from_asyncio(protocol.process_request(transaction.headers, request, self))
            if response.error_message:
                gateway.record_error(context, InvalidRequest(response.error_message))
            # A result's size is bounded, so it never waits. A failed attempt evicts stalled readers.
            if not reservation.try_acquire(len(response.body)):
                reservation.resize(len(response.body))
            await self._send_response(response.status, response.body)

    async def call_tool(self, request: ToolRequest) -> ToolResult | Elicitation:
        endpoint, reservation = self._endpoint, self.transaction.reservation
        assert reservation is not None
        extensions = [self.transaction.headers.get(name, "") for name in EXTENSION_HEADER_NAMES]
        elicitor = Elicitor(endpoint.cipher, endpoint.store_clock)
        call = ToolCall(self.gateway, elicitor, self.context, extensions, reservation, request)
        endpoint.keep_alive_timeouts.restart(self)
        try:
            return await call.run_tool()
        finally:
            endpoint.keep_alive_timeouts.cancel(self)

    def send_progress(self, token: str | int, message: str) -> None:
        self._progress_count += 1
        params = {"progressToken": token, "progress": self._progress_count, "message": message}
        notification = json.encode({"jsonrpc": "2.0", "method": "notifications/progress", "params": params})
        self._try_send_event(b"data: %b\n\n" % wire.escape_line_breaks(notification))

    def send_keep_alive(self) -> None:
        self._endpoint.keep_alive_timeouts.restart(self)
        self._try_send_event(sse.KEEP_ALIVE)

    def _try_send_event(self, event: bytes) -> None:
        """Drop `event` if the client accepts no stream, or is not reading."""
        if "text/event-stream" in self.transaction.headers.get("accept", ""):
            if not self.transaction.status:
                sse.begin_stream(self.transaction)
            self.transaction.try_send_chunk(event)

    async def _send_response(self, status: int, body: bytes) -> None:
        if self.transaction.status:
            await sse.send_last_event(self.transaction, body)
        else:
            await self.transaction.send_response(status, JSON, body)

    async def _serve_metadata(self) -> None:
        transaction, context = self.transaction, self.context
        if transaction.method not in ("GET", "HEAD"):
            raise MethodNotAllowed.from_transaction(transaction, ["GET", "HEAD"])
        self.gateway.authenticator.check_address_rate_limit(context.snapshot, context.credentials)
        if (metadata := build_metadata(context.snapshot)) is None:
            raise MethodNotFound("This server has no OAuth issuer: auth.oidc is not set")
        await transaction.send_response(200, JSON, json.encode(metadata))

    def _check_origin(self) -> None:
        """MCP requires this of every server. `CorsPolicy` rejects an origin only without authentication."""
        origin = self.transaction.headers.get("origin")
        if origin is None or "Access-Control-Allow-Origin" in self.transaction.response_headers:
            return
        own_url = urlsplit(self.context.snapshot.bridge.external_url)
        if origin.lower() != f"{own_url.scheme}://{own_url.netloc}".lower():
            raise PermissionDenied("The Origin header is not listed in bridge.cors_origins")

    def _list_challenges(self, error: A2AError) -> list[str]:
        return [extend_challenge(self.context.snapshot, each) for each in super()._list_challenges(error)]

    async def _write_error(self, error: A2AError) -> None:
        status = 415 if isinstance(error, ContentTypeNotSupported) else error.http_status
        await self._send_response(status, jsonrpc.write_error(self._id, error))
