"""Relays HTTP/2 connections over a private Unix socket to grpcio, which cannot adopt a socket."""

import asyncio
import importlib
import itertools
import os
import socket
from collections.abc import Hashable
from tempfile import TemporaryDirectory
from typing import Any
from urllib.parse import unquote

from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IPushProducer
from twisted.internet.protocol import Protocol, connectionDone
from twisted.internet.threads import deferToThreadPool
from twisted.python.failure import Failure
from txaio.tx import make_logger
from zope.interface import implementer

from plugin_rpc.asyncio_compat import from_asyncio
from plugin_rpc.broker import Peer
from plugin_rpc.service import Service
from plugin_rpc.settings import PortSettings
lazy from plugin_rpc.grpc_plugin import GrpcServer
lazy from plugin_rpc.id_tokens import IdTokenChecker

log = make_logger()


class GrpcBackend:
    """Imports and starts gRPC on first use, because most Hubs use net/rpc and the import is slow."""

    def __init__(self, reactor: Any, service: Service, settings: PortSettings) -> None:
        self._reactor = reactor
        self._service = service
        self._settings = settings
        self._running: tuple[GrpcServer, TemporaryDirectory[str]] | None = None
        self._lifecycle_lock = DeferredLock()
        self._socket_counter = itertools.count()
        # By the address of the relay's Unix socket, as grpcio reports it.
        self._links: dict[str, tuple[Hashable, Peer]] = {}

    async def connect_link(self, link: Hashable, peer: Peer) -> socket.socket:
        async with self._lifecycle_lock:
            self._running = self._running or await self._start_server()
            return self._dial_server(self._running[1].name, link, peer)

    def remove_link(self, link: Hashable) -> None:
        self._links = {name: entry for name, entry in self._links.items() if entry[0] is not link}

    async def stop(self) -> None:
        async with self._lifecycle_lock:
            if self._running:
                server, socket_directory = self._running
                self._running = None
                await server.stop()
                socket_directory.cleanup()

    async def _start_server(self) -> tuple[GrpcServer, TemporaryDirectory[str]]:
        # Import in a thread, because the import is slow and would block the reactor.
        pool = self._reactor.getThreadPool()
        await deferToThreadPool(self._reactor, pool, importlib.import_module, "plugin_rpc.grpc_plugin")
        tokens = IdTokenChecker(self._reactor, self._settings) if self._settings.id_token_audience else None
        server = GrpcServer(self._service, tokens, self._record_call)
        socket_directory = TemporaryDirectory(prefix="plugin")  # mode 0700, so no other user can connect
        await server.start(f"{socket_directory.name}/grpc")
        return server, socket_directory

    def _dial_server(self, socket_directory: str, link: Hashable, peer: Peer) -> socket.socket:
        name = f"peer{next(self._socket_counter)}"
        with socket.socket(socket.AF_UNIX) as client:
            client.setblocking(False)
            client.bind(
                f"{socket_directory}/{name}"
            )  # grpcio reports this name, which ties a call to its connection
            os.unlink(f"{socket_directory}/{name}")
            client.connect(f"{socket_directory}/grpc")
            self._links[f"unix:{socket_directory}/{name}"] = link, peer
            return client.dup()

    def _record_call(self, grpc_peer: str) -> Peer | None:
        if (entry := self._links.get(unquote(grpc_peer))) is None:
            return None
        link, peer = entry
        self._service.record_call(link)
        return peer


class Relay(Protocol):
    """The Hub side of a relayed connection. Backpressure is propagated in both directions."""

    transport: Any

    def __init__(self, backend: GrpcBackend, link: Hashable, peer: Peer) -> None:
        self._backend = backend
        self._link = link
        self._peer = peer
        self._inner: asyncio.Transport | None = None
        self._pending_data = bytearray()
        self._is_disconnected = False

    def connectionMade(self) -> None:
        self.transport.pauseProducing()
        Deferred.fromCoroutine(self._connect_backend())

    def dataReceived(self, data: bytes) -> None:
        if self._inner is None:
            self._pending_data += data
        elif not self._inner.is_closing():
            self._inner.write(data)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._is_disconnected = True
        self._backend.remove_link(self._link)
        if self._inner is not None:
            self._inner.abort()

    async def _connect_backend(self) -> None:
        try:
            client = await self._backend.connect_link(self._link, self._peer)
            opening = asyncio.get_running_loop().create_unix_connection(
                lambda: _BackendProtocol(self.transport), sock=client
            )
            self._inner, _ = await from_asyncio(opening)
        except Exception:
            log.failure("Cannot serve gRPC on the plugin port")
            self.transport.abortConnection()
            return
        if self._is_disconnected:
            self.connectionLost()
            return
        self.transport.resumeProducing()
        self.dataReceived(bytes(self._pending_data))
        self._pending_data.clear()


@implementer(IPushProducer)
class _BackendProtocol(asyncio.Protocol):
    """The grpcio side. An asyncio transport writes immediately; Twisted's waits one loop iteration."""

    def __init__(self, outer: Any) -> None:
        self._outer = outer

    def connection_made(self, transport: Any) -> None:
        self._transport = transport
        self._outer.registerProducer(self, True)

    def data_received(self, data: bytes) -> None:
        self._outer.write(data)

    def connection_lost(self, exc: Exception | None) -> None:
        self._outer.unregisterProducer()
        self._outer.loseConnection()

    def pause_writing(self) -> None:
        self._outer.pauseProducing()

    def resume_writing(self) -> None:
        self._outer.resumeProducing()

    def pauseProducing(self) -> None:
        self._transport.pause_reading()

    def resumeProducing(self) -> None:
        self._transport.resume_reading()

    def stopProducing(self) -> None:
        self._transport.abort()
