"""Composes the store, the task service, authentication, webhooks and the bindings for any backend."""

import asyncio
import gc
import socket
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector
from twisted.internet.defer import Deferred, gatherResults
from txaio.tx import make_logger

from bridge.app import sockets
from bridge.app.state_key import resolve_state_key
from bridge.auth.authenticator import Authenticator
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.protocol.keys import InvalidKey, SigningKey
from bridge.push.dispatcher import WebhookDispatcher
from bridge.push.guard import AddressGuard
from bridge.push.sender import WebhookSender
from bridge.server.gateway import Gateway
from bridge.server.http import HttpServer, SingleAgent
from bridge.server.hub_routes import HubRoutes
from bridge.server.mcp.binding import McpEndpoint
from bridge.server.publisher import CardPublisher, list_hub_interfaces, make_single_agent_layout
from bridge.store.engine import StoreError
from bridge.store.errors import StoreUnavailable
from bridge.store.executor import ThreadExecutor
from bridge.store.opening import create_engine, open_store
from bridge.tasks.backend import Readiness
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.service import TaskService
from bridge.telemetry import process_metrics
lazy from bridge.auth.tls import ServerTls
lazy from bridge.server.grpc_server import GrpcServer

log = make_logger()

# Shutdown timeout for in-flight requests, in seconds.
DRAIN_TIMEOUT = 5
# Most objects are freed when their request ends, so more frequent collection only traverses live objects.
# A collection blocks the reactor, so generations 0 and 1 stay small and generation 2 is rarely collected.
GC_THRESHOLDS = (10_000, 1, 30)


class Application:
    """An async context manager. Pass the backends to `start_backends`, then call `start_serving`.

    Entry and `start_serving` raise `ConfigError` or `StoreError`. Exit performs a graceful shutdown.
    """

    def __init__(
        self,
        reactor: Any,
        config: LiveConfig,
        listening: socket.socket | None = None,
        hub_key: bytes | None = None,
    ) -> None:
        self._inherited_socket = listening
        self._hub_key = hub_key
        self._reactor = reactor
        self.config = config
        self.registry = CollectorRegistry()
        # Callbacks pushed before `start_serving` run after the task service stops, before the store closes.
        self.cleanup = AsyncExitStack()
        self.grpc_port: int | None = None

    async def __aenter__(self) -> Application:
        snapshot = self.config.current
        self._tls = load_server_tls(snapshot)
        self._signing_key = load_card_key(snapshot)
        async with AsyncExitStack() as exit_stack:
            # Bind first, so that a port in use is reported before any file is created or modified.
            self._socket = exit_stack.enter_context(
                self._inherited_socket
                or sockets.bind_listener(snapshot.bridge.listen_address, "bridge.listen_address")
            )
            self.url = sockets.get_local_url(self._socket, tls=self._tls is not None)
            key = resolve_state_key(snapshot.state, self._hub_key)
            engine = create_engine(snapshot.state.database, snapshot.state.query_timeout)
            executor = ThreadExecutor(asyncio.get_running_loop())
            self.db, self.cipher = await open_store(engine, key, executor, self._reactor)
            exit_stack.push_async_callback(self.db.close)
            self.cleanup.push_async_exit(exit_stack.pop_all())
        return self

    async def __aexit__(self, _exc_type: object, error: object, _traceback: object) -> None:
        await self.cleanup.aclose()
        # While serving, each query's caller handles StoreUnavailable, so this one was raised during startup.
        if isinstance(error, StoreUnavailable):
            raise StoreError(f"state.database: {error.cause}") from None

    def start_backends(self, backends: BackendRegistry) -> None:
        self._backends = backends
        backends.start()
        self.cleanup.push_async_callback(backends.stop)

    async def start_serving(
        self,
        get_readiness: Callable[[], Awaitable[Readiness]] | None = None,
        *,
        authenticator: Authenticator | None = None,
        single_agent: SingleAgent | None = None,
        make_gateway: Callable[..., Gateway] = Gateway,
        make_hub_routes: Callable[[Gateway], HubRoutes] | None = None,
    ) -> None:
        """Return once the ports are listening. gRPC is enabled if `bridge.grpc_listen_address` is set."""
        reactor, config, registry = self._reactor, self.config, self.registry
        readiness = get_readiness or self._backends.get_health
        active_authenticator = authenticator or Authenticator(reactor)
        grpc_address = config.current.bridge.grpc_listen_address
        ProcessCollector(registry=registry)
        process_metrics.register_build_info(registry)
        self.cleanup.callback(process_metrics.ReactorLag(reactor, registry).stop)
        sockets.raise_file_limit()
        if error := await active_authenticator.prefetch_issuers(config.current):
            log.warn("Tokens cannot be checked yet: {problem}", problem=error)

        guard = AddressGuard(reactor, config)
        self.tasks = TaskService(
            self.db,
            self.cipher,
            self._backends,
            config,
            guard.check_url,
            reactor,
            registry,
            active_authenticator.refresh_caller,
        )
        self.cleanup.push_async_callback(self.tasks.stop)
        await self.tasks.start()
        sender = WebhookSender(reactor, guard)
        dispatcher = WebhookDispatcher(
            self.db,
            self.cipher,
            config,
            sender,
            self._signing_key,
            reactor,
            registry,
            self.tasks.get_access_error,
        )
        dispatcher.start()
        self.cleanup.push_async_callback(dispatcher.stop)

        layout = (
            make_single_agent_layout(http=not single_agent.card_only, grpc=bool(grpc_address))
            if single_agent
            else list_hub_interfaces
        )
        cards = CardPublisher(
            active_authenticator.build_security,
            self._signing_key,
            reactor,
            layout,
        )
        gateway = make_gateway(config, active_authenticator, self.tasks, cards, reactor)
        http = HttpServer(
            gateway,
            reactor,
            registry,
            readiness,
            McpEndpoint(gateway, self.cipher, self.db.clock),
            tls=self._tls,
            single_agent=single_agent,
            hub_routes=make_hub_routes(gateway) if make_hub_routes else None,
        )
        drain_functions: list[Callable[[float], Any]] = [http.drain]
        if grpc_address:
            grpc = GrpcServer(
                gateway,
                registry,
                readiness,
                tls=self._tls,
                single_agent=single_agent.agent if single_agent else None,
            )
            self.grpc_port = await grpc.listen(grpc_address)
            drain_functions.append(grpc.drain)
        self.cleanup.push_async_callback(
            lambda: gatherResults([Deferred.fromCoroutine(drain(DRAIN_TIMEOUT)) for drain in drain_functions])
        )
        port = reactor.adoptStreamPort(self._socket.fileno(), self._socket.family, http.factory)
        self._socket.listen(sockets.BACKLOG)
        self._socket.close()
        self.cleanup.push_async_callback(port.stopListening)


def freeze_gc() -> None:
    """Freeze startup objects and set GC_THRESHOLDS. This is process-wide: do not call it when embedded."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(*GC_THRESHOLDS)


def load_card_key(snapshot: Snapshot) -> SigningKey | None:
    path = snapshot.cards.signing_key
    try:
        return SigningKey(Path(path).read_bytes()) if path else None
    except OSError as error:
        raise ConfigError("cards.signing_key", f"{path} cannot be read: {error.strerror}") from None
    except InvalidKey as error:
        raise ConfigError("cards.signing_key", f"{path} cannot be used: {error}") from None


def load_server_tls(snapshot: Snapshot) -> ServerTls | None:
    if not snapshot.bridge.tls.cert:
        return None
    return ServerTls(snapshot.bridge.tls)
