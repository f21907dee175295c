"""HTTP server for the simulated Hub."""

# Twisted's HTTP classes are untyped, and this module inherits their methods.
# mypy: allow-untyped-calls

import math
from collections.abc import Callable
from functools import partial
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec
from twisted.internet.defer import maybeDeferred
from twisted.internet.protocol import ServerFactory
from twisted.web import http

from bridge.hubsim.api import Api
from bridge.hubsim.faults import ResponseWithheld
from bridge.hubsim.hub import Hub
from bridge.hubsim.records import Json, Response
from bridge.hubsim.stream import MessageStream

HOST = "127.0.0.1"
BACKLOG = 1024


class _Request(http.Request):
    channel: Any
    _on_lost: Callable[[], object] | None = None

    def process(self) -> None:
        server: HubServer = self.channel.server
        path, _, query = self.uri.decode("latin-1").partition("?")
        scheme, _, token = (self.getHeader("authorization") or "").partition(" ")
        assert self.content is not None
        try:
            response = server.api.handle_request(
                self.method.decode("latin-1"),
                unquote(path),
                dict(parse_qsl(query)),
                token if scheme.lower() == "bearer" else None,
                self.content.read(),
            )
        except ResponseWithheld as withheld:
            if withheld.seconds < math.inf:
                timer = server.hub.clock.callLater(
                    withheld.seconds, self._complete_withheld_response, withheld.response
                )
                self._on_lost = timer.cancel
        else:
            self._write_response(response)

    def connectionLost(self, reason: Any) -> None:
        if self._on_lost is not None:
            self._on_lost()
        super().connectionLost(reason)

    def _complete_withheld_response(self, response: Response | None) -> None:
        self._on_lost = None
        if response is None:
            self.channel.transport.abortConnection()
        else:
            self._write_response(response)

    def _write_response(self, response: Response) -> None:
        status, headers, body = response
        self.setResponseCode(status)
        for name, value in headers.items():
            self.setHeader(name, value)
        if isinstance(body, MessageStream):
            self.write(b"")
            body.open(self._write_event, self.finish)
            self._on_lost = body.close
            return
        data = b""
        if isinstance(body, bytes):
            data = body
        elif isinstance(body, str):
            data = body.encode()
            self.setHeader(b"content-type", b"text/plain; charset=utf-8")
        elif body is not None:
            data = msgspec.json.encode(body)
            self.setHeader(b"content-type", b"application/json")
        self.setHeader(b"content-length", b"%d" % len(data))
        self.write(data)
        self.finish()

    def _write_event(self, event: str, data: Json) -> None:
        if event == "heartbeat":
            self.write(b":heartbeat %d\n\n" % (self.channel.server.hub.clock.seconds() * 1000))
        else:
            self.write(b"event: %s\ndata: %s\n\n" % (event.encode(), msgspec.json.encode(data)))


class _Channel(http.HTTPChannel):
    # The API parses its own uploads.
    requestFactory: Any = staticmethod(partial(_Request, parsePOSTFormSubmission=False))
    transport: Any

    def __init__(self, server: HubServer) -> None:
        super().__init__()
        self.server = server

    def connectionMade(self) -> None:
        super().connectionMade()
        self.transport.setTcpNoDelay(True)
        self.server.connections.add(self.transport)

    def connectionLost(self, reason: Any = None) -> None:
        self.server.connections.discard(self.transport)
        super().connectionLost(reason)


class HubServer(ServerFactory):
    """Listens on loopback. After `stop`, `start` listens on the same port with the Hub's state kept."""

    noisy = False

    def __init__(self, reactor: Any, hub: Hub, port: int) -> None:
        self._reactor = reactor
        self.hub = hub
        self.api = Api(hub)
        self.port = port
        self.connections: set[Any] = set()

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"

    def buildProtocol(self, addr: object) -> _Channel:
        return _Channel(self)

    def start(self) -> None:
        self._listener = self._reactor.listenTCP(self.port, self, BACKLOG, HOST)
        self.port = self._listener.getHost().port

    async def stop(self) -> None:
        """Stop listening and abort every connection, to simulate a Hub crash. Agents keep running."""
        await maybeDeferred(self._listener.stopListening)
        for transport in list(self.connections):
            transport.abortConnection()


def start_server(reactor: Any, hub: Hub, port: int = 0) -> HubServer:
    server = HubServer(reactor, hub, port)
    server.start()
    return server
