"""The HTTP server. It routes each request to an A2A binding, the MCP binding or a metadata route."""

import re
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import NamedTuple

from prometheus_client import CollectorRegistry, Gauge
from twisted.internet.interfaces import IProtocolFactory, IReactorTime
from txaio.tx import make_logger
lazy from twisted.protocols.tls import TLSMemoryBIOFactory

from bridge.auth.credentials import Credentials
from bridge.http.server_factory import HttpFactory
from bridge.http.server_transaction import HttpTransaction
from bridge.protocol.caller import AgentRef
from bridge.protocol.paths import DIRECTORY_PATH
from bridge.scheduling.descriptors import get_connection_limit
from bridge.server.cors import CorsPolicy
from bridge.server.gateway import Gateway
from bridge.server.http_bindings import AgentBinding, Binding, JsonRpcBinding, RestBinding
from bridge.server.http_metrics import HttpMetrics
from bridge.server.hub_routes import SWEEP_PATH, HubRoutes
from bridge.server.mcp.binding import MCP_ROUTE_LABELS, McpBinding, McpEndpoint
from bridge.server.metadata_routes import AGENT_CARD_PATHS, MetadataRoutes
from bridge.server.publisher import JWKS_PATH
from bridge.server.request_context import NO_AGENT, RequestContext
from bridge.server.sse import EventStreams
from bridge.tasks.backend import Readiness
lazy from bridge.auth.tls import ServerTls, get_peer_certificate

log = make_logger()

_AGENT_URL = re.compile(r"/(?:projects|groves)/([^/]+)/agents/([^/]+)(.*)")
_SINGLE_AGENT_URL = re.compile(r"/a2a(/.*|)")
_ROUTE_LABELS = {
    **dict.fromkeys(("", "/", *AGENT_CARD_PATHS), "/agent-card"),
    **{path: path for path in ("/healthz", "/livez", "/readyz", "/metrics", DIRECTORY_PATH, JWKS_PATH)},
    SWEEP_PATH: SWEEP_PATH,
}


class SingleAgent(NamedTuple):
    """Serve one agent at /a2a, with its card public at the root."""

    agent: AgentRef
    # Serve only the card over HTTP, for a server that accepts calls only over gRPC.
    card_only: bool = False


class HttpServer:
    """Bind `factory` to any number of listening sockets."""

    def __init__(
        self,
        gateway: Gateway,
        clock: IReactorTime,
        registry: CollectorRegistry,
        get_readiness: Callable[[], Awaitable[Readiness]],
        mcp_endpoint: McpEndpoint,
        *,
        tls: ServerTls | None = None,
        single_agent: SingleAgent | None = None,
        hub_routes: HubRoutes | None = None,
    ) -> None:
        self._hub_routes = hub_routes
        self._mcp_endpoint = None if single_agent and single_agent.card_only else mcp_endpoint
        self._gateway = gateway
        self._single_agent = single_agent
        self._metadata_routes = MetadataRoutes(
            gateway, registry, get_readiness, single_agent.agent if single_agent else None
        )
        self._streams = EventStreams(gateway.config, clock, registry)
        self._metrics = HttpMetrics(registry)
        Gauge(
            "a2a_bridge_response_buffer_bytes", "Memory held by unread responses", registry=registry
        ).set_function(lambda: gateway.response_budget.used_bytes)
        self._cors = CorsPolicy(gateway.authenticator, gateway.config.current)
        # The lambda defers the import of OpenSSL, which a server without TLS never needs.
        self._connections = HttpFactory(
            self._handle_request,
            clock,
            lambda: gateway.config.current.limits,
            self._get_max_connections,
            lambda transport: get_peer_certificate(transport),
        )
        self.factory: IProtocolFactory = self._connections
        if tls is not None:
            self.factory = TLSMemoryBIOFactory(tls, False, self._connections, clock)

    async def drain(self, grace: float) -> None:
        """Abort streams and wait up to `grace` seconds for other calls. Stop the listeners first."""
        self._connections.close_when_idle()
        self._gateway.end_streams()
        await self._connections.wait_closed(grace)

    def _get_max_connections(self) -> int:
        snapshot = self._gateway.config.current
        port_count = 2 if snapshot.bridge.grpc_listen_address else 1
        return get_connection_limit(snapshot.limits.connections, port_count)

    async def _handle_request(self, transaction: HttpTransaction) -> None:
        started_at = perf_counter()
        context = self._create_request_context(transaction)
        label, binding, path = self._route_request(transaction, context)
        context.action = label  # until the operation is known
        try:
            if self._cors.apply_policy(transaction):
                await transaction.send_response(204)
            elif transaction.error is not None:
                raise transaction.error
            elif isinstance(binding, AgentBinding):
                await binding.serve_request(self._streams, path)
            elif self._hub_routes and transaction.path in self._hub_routes.paths:
                await self._hub_routes.serve_request(transaction, context, path)
            else:
                await self._metadata_routes.serve_request(
                    transaction, context, path, is_agent_path=context.agent is not NO_AGENT
                )
        except Exception as error:
            await binding.reject_request(error)
        finally:
            self._metrics.record_request(
                transaction.method, label, transaction.status, perf_counter() - started_at
            )
            log.debug(
                "{method} {route} {status}",
                method=transaction.method,
                route=label,
                status=transaction.status,
                request_id=context.request_id,
            )

    def _create_request_context(self, transaction: HttpTransaction) -> RequestContext:
        get_header, snapshot = transaction.headers.get, self._gateway.config.current
        if self._cors.snapshot is not snapshot:
            self._cors = CorsPolicy(self._gateway.authenticator, snapshot)
        credentials = Credentials(
            transaction.transport.address,
            get_header("authorization", "").encode("latin-1"),
            get_header("x-api-key", "").encode("latin-1"),
            get_header("x-forwarded-for", "").encode("latin-1"),
            transaction.transport.get_peer_certificate() if snapshot.bridge.tls.client_ca else b"",
        )
        context = RequestContext(
            snapshot,
            credentials,
            get_header("x-request-id", ""),
            get_header("traceparent", ""),
            transaction.transport,
        )
        transaction.response_headers["X-Request-ID"] = context.request_id
        if transaction.method != "POST":
            # Shared caches do not treat X-API-Key as a credential. Card and JWKS routes override this header.
            transaction.response_headers["Cache-Control"] = "no-store"
        return context

    def _route_request(
        self, transaction: HttpTransaction, context: RequestContext
    ) -> tuple[str, Binding, str]:
        """Return the metrics label, the binding, and the remaining path.

        A2A operations bypass Klein's router for speed, because they are nearly all the traffic.
        """
        path = transaction.path
        if self._single_agent is None:
            if match := _AGENT_URL.fullmatch(path):
                context.agent, path = AgentRef(match[1], match[2]), match[3]
        elif not self._single_agent.card_only and (match := _SINGLE_AGENT_URL.fullmatch(path)):
            context.agent, path = self._single_agent.agent, match[1]
        if context.agent is not NO_AGENT:
            if path in ("/jsonrpc", "/jsonrpc/") or (path in ("", "/") and transaction.method == "POST"):
                return "/jsonrpc", JsonRpcBinding(self._gateway, transaction, context), ""
            if path.startswith("/rest/") and path not in AGENT_CARD_PATHS:
                return "/rest", RestBinding(self._gateway, transaction, context), path.removeprefix("/rest")
        elif path in MCP_ROUTE_LABELS and self._mcp_endpoint:
            return MCP_ROUTE_LABELS[path], McpBinding(self._mcp_endpoint, transaction, context), path
        return _ROUTE_LABELS.get(path, "/other"), Binding(self._gateway, transaction, context), path
