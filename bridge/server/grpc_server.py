"""The gRPC port: A2A 1.0 and 0.3, health and reflection. Slow to import, and needs `asyncioreactor`."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any, NamedTuple

import grpc
from grpc_health.v1 import health_pb2
from grpc_reflection.v1alpha import reflection, reflection_pb2
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from txaio.tx import make_logger

from bridge.config.addresses import split_address
from bridge.config.errors import ConfigError
from bridge.config.snapshot import Limits, Snapshot
from bridge.http.server_connection import MAX_HEAD_BYTES
from bridge.protocol.caller import AgentRef
from bridge.protocol.protobuf import METHODS, Method
from bridge.scheduling.asyncio_compat import from_asyncio
from bridge.scheduling.descriptors import get_connection_limit
from bridge.server.gateway import Gateway
from bridge.server.grpc_binding import GrpcBinding
from bridge.server.grpc_connections import GrpcConnections
from bridge.server.grpc_health import HealthServicer
from bridge.server.grpc_public import build_public_handler
from bridge.tasks.backend import Readiness
lazy from bridge.auth.tls import ServerTls

log = make_logger()

# Keepalive pings detect dead peers, whose streams would otherwise stay open.
PING_INTERVAL_MS = 60_000
MIN_CLIENT_PING_INTERVAL_MS = 5_000
HANDSHAKE_TIMEOUT_MS = 10_000
# A connection with no call is closed with GOAWAY, and its client reconnects on the next call.
IDLE_TIMEOUT_MS = 60_000
# All streams reconnect at once after a restart, and by default gRPC drops calls when 1000 are pending.
MAX_PENDING_CALLS = 50_000
# gRPC releases a port asynchronously after `stop`. The retry delay doubles while the port is in use.
INITIAL_REBIND_DELAY, MAX_REBIND_DELAY = 0.01, 5.0
_MAX_OPTION_VALUE = 2**31 - 1
_SERVICES = {method.service for methods in METHODS.values() for method in methods.values()}
_HEALTH = health_pb2.DESCRIPTOR.services_by_name["Health"]
_REFLECTION = reflection_pb2.DESCRIPTOR.services_by_name["ServerReflection"]


class GrpcServer:
    """`listen` and `drain` are awaited from Twisted."""

    def __init__(
        self,
        gateway: Gateway,
        registry: CollectorRegistry,
        get_readiness: Callable[[], Awaitable[Readiness]],
        *,
        tls: ServerTls | None = None,
        single_agent: AgentRef | None = None,
    ) -> None:
        self._gateway = gateway
        self._tls = tls
        self._single_agent = single_agent
        self._health = HealthServicer(_SERVICES, get_readiness)
        reflection_servicer = reflection.aio.ReflectionServicer(
            [*_SERVICES, _HEALTH.full_name, _REFLECTION.full_name]
        )
        self._public_handlers = [
            build_public_handler(_HEALTH, self._health),
            build_public_handler(_REFLECTION, reflection_servicer),
        ]
        self._server: grpc.aio.Server | None = None
        self._server_limits = _ServerLimits.from_limits(gateway.config.current.limits)
        self._connections = GrpcConnections(gateway.clock, lambda: self._server_limits.connections)
        self._monitor: asyncio.Task[None] | None = None
        self._target = ""
        # Replaced servers that are still finishing their calls.
        self._draining_servers: dict[asyncio.Task[None], grpc.aio.Server] = {}
        self._replace_task: asyncio.Task[None] | None = None
        self._call_counter = Counter(
            "a2a_bridge_grpc_requests_total", "gRPC calls", ["method", "status"], registry=registry
        )
        self._duration = Histogram(
            "a2a_bridge_grpc_request_duration_seconds",
            "Time to answer a gRPC call that does not stream",
            ["method"],
            registry=registry,
        )
        self._stream_gauge = Gauge("a2a_bridge_active_grpc_streams", "Open gRPC streams", registry=registry)

    async def listen(self, address: str) -> int:
        """Bind `address` and return the port. Raise `ConfigError` if binding fails."""
        self._target = address if split_address(address)[0] else f"[::]{address}"
        port = await from_asyncio(self._start_server())
        if port is None:
            raise ConfigError(
                "bridge.grpc_listen_address",
                f"cannot listen on {address}; it is in use, or is not a local address",
            )
        self._target = f"{self._target.rpartition(':')[0]}:{port}"
        self._monitor = asyncio.ensure_future(self._connections.monitor_port(self._target))
        self._gateway.config.add_listener(self._on_config_reload)
        return port

    async def drain(self, grace: float) -> None:
        """Stop accepting calls, abort streams, and wait up to `grace` seconds for other calls."""
        self._health.stopping.set()
        self._gateway.end_streams()
        await from_asyncio(self._stop_servers(grace))

    async def _start_server(self) -> int | None:
        server_limits = _ServerLimits.from_limits(self._gateway.config.current.limits)
        server = grpc.aio.server(options=_build_options(server_limits))
        for methods in METHODS.values():
            (service,) = {method.service for method in methods.values()}
            handlers = {method.name: self._build_handler(method) for method in methods.values()}
            server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(service, handlers)])
        server.add_generic_rpc_handlers(self._public_handlers)
        try:
            if self._tls is None:
                port = server.add_insecure_port(self._target)
            else:
                port = server.add_secure_port(self._target, self._tls.build_grpc_credentials())
        except RuntimeError:
            return None
        self._server, self._server_limits = server, server_limits
        await server.start()
        return port

    async def _stop_servers(self, grace: float) -> None:
        for task in filter(None, [self._replace_task, self._monitor]):
            task.cancel()
        servers = filter(None, [self._server, *self._draining_servers.values()])
        await asyncio.gather(*(server.stop(grace) for server in servers))

    def _is_outdated(self) -> bool:
        requested, current = (
            _ServerLimits.from_limits(self._gateway.config.current.limits),
            self._server_limits,
        )
        # `GrpcBinding` enforces a reduced `request_bytes`, so clients need not reconnect for it.
        return requested.request_bytes > current.request_bytes or requested.connections != current.connections

    def _on_config_reload(self, _snapshot: Snapshot) -> None:
        is_busy = self._health.stopping.is_set() or (self._replace_task and not self._replace_task.done())
        if not is_busy and self._is_outdated():
            self._replace_task = asyncio.ensure_future(self._replace_server())

    async def _replace_server(self) -> None:
        """Start a new server on the same port, because a running server's limits cannot change."""
        while self._server and self._is_outdated():
            drain_task = asyncio.ensure_future(self._server.stop(math.inf))
            self._draining_servers[drain_task], self._server = self._server, None
            drain_task.add_done_callback(self._draining_servers.pop)
            retry_delay = INITIAL_REBIND_DELAY
            await asyncio.sleep(retry_delay)
            while await self._start_server() is None:
                retry_delay = min(2 * retry_delay, MAX_REBIND_DELAY)
                if retry_delay == MAX_REBIND_DELAY:
                    log.error("Cannot listen for gRPC on {address} again", address=self._target)
                await asyncio.sleep(retry_delay)

    def _build_handler(self, method: Method) -> Any:
        # Registered as client-streaming, which has the same wire format, so that the request is
        # read only after authentication.
        async def handle_call(_requests: object, context: Any) -> bytes | None:
            return await self._serve_call(method, context)

        if method.operation.streams:
            return grpc.stream_stream_rpc_method_handler(handle_call)
        return grpc.stream_unary_rpc_method_handler(handle_call)

    async def _serve_call(self, method: Method, context: Any) -> bytes | None:
        binding = GrpcBinding(self._gateway, method, context, self._single_agent, self._connections)
        name, status, started_at = method.operation.name, grpc.StatusCode.CANCELLED, perf_counter()
        response = abort_arguments = None
        try:
            if method.operation.streams:
                with self._stream_gauge.track_inprogress():
                    await binding.serve_stream()
            else:
                response = await binding.serve_unary()
            status = grpc.StatusCode.OK
        except grpc.aio.BaseError:
            pass  # the client disconnected during a write
        except Exception as error:
            abort_arguments = binding.build_abort_arguments(error)
            status = abort_arguments[0]
        finally:
            self._call_counter.labels(name, status.name).inc()
            if not method.operation.streams:
                self._duration.labels(name).observe(perf_counter() - started_at)
        if abort_arguments:
            # Returning would send an empty message before the status.
            await context.abort(*abort_arguments)
        return response


class _ServerLimits(NamedTuple):
    """The limits that grpcio enforces. It reads them only when a server is created."""

    request_bytes: int
    connections: int

    @classmethod
    def from_limits(cls, limits: Limits) -> _ServerLimits:
        values = limits.request_bytes, get_connection_limit(limits.connections, port_count=2)
        return cls(*(min(limit or _MAX_OPTION_VALUE, _MAX_OPTION_VALUE) for limit in values))


def _build_options(server_limits: _ServerLimits) -> list[tuple[str, int]]:
    return [
        # By default a second bridge could bind the same port, and would get half the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", server_limits.request_bytes),
        ("grpc.max_allowed_incoming_connections", server_limits.connections),
        # Between these two limits gRPC rejects calls at random. The defaults are 8 KiB and 16 KiB.
        ("grpc.max_metadata_size", MAX_HEAD_BYTES),
        ("grpc.absolute_max_metadata_size", MAX_HEAD_BYTES),
        ("grpc.server_handshake_timeout_ms", HANDSHAKE_TIMEOUT_MS),
        ("grpc.max_connection_idle_ms", IDLE_TIMEOUT_MS),
        ("grpc.keepalive_time_ms", PING_INTERVAL_MS),
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.http2.min_ping_interval_without_data_ms", MIN_CLIENT_PING_INTERVAL_MS),
        ("grpc.server.max_pending_requests", MAX_PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", MAX_PENDING_CALLS),
    ]
