"""go-plugin's net/rpc transport on a Twisted connection. The plugin and the host both build on it."""

import itertools
import struct
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from twisted.internet.defer import Deferred, maybeDeferred
from twisted.internet.interfaces import IPushProducer, IReactorTime
from twisted.internet.protocol import Protocol, connectionDone
from twisted.internet.task import LoopingCall
from twisted.python.failure import Failure
from txaio.tx import make_logger
from zope.interface import implementer

from plugin_rpc import yamux
from plugin_rpc.broker import BrokerError
from plugin_rpc.errors import LinkDown, WireError
from plugin_rpc.limits import KEEPALIVE_INTERVAL, MAX_UNSENT_BYTES
from plugin_rpc.netrpc import EMPTY, Codec, Header, Method

log = make_logger()

_MUX_ID = struct.Struct("<I")

Send = Callable[[bytes], None]
Handlers = Mapping[Method, Callable[[Any], Any]]
"""A handler takes the call's argument, can be async, and raises BrokerError to reject the call."""


class Receiver:
    """Receives one stream's data. This base class discards it, and is used for stdout and stderr."""

    def receive_data(self, data: bytes) -> None:
        pass

    def on_closed(self) -> None:
        pass


class RpcServer(Receiver):
    def __init__(self, send: Send, handlers: Handlers, on_call: Callable[[], None] = lambda: None) -> None:
        self._send = send
        self._handlers = {method.name: (method, handler) for method, handler in handlers.items()}
        self._on_call = on_call
        self._codec = Codec()

    def receive_data(self, data: bytes) -> None:
        for header, argument in self._codec.receive_data(data):
            if header.service_method not in self._handlers:
                self._send_error(header, f"rpc: can't find method {header.service_method}")
                continue
            method, handler = self._handlers[header.service_method]
            self._on_call()
            maybeDeferred(handler, argument).addBoth(self._send_result, header, method)

    def _send_result(self, result: Any, request_header: Header, method: Method) -> None:
        if not isinstance(result, Failure):
            reply = Header(request_header.service_method, request_header.seq)
            self._send(self._codec.encode(reply, method.reply, {} if result is None else result))
        else:
            self._send_error(request_header, format_call_error(result, method.name))

    def _send_error(self, request_header: Header, reason: str) -> None:
        self._send(
            self._codec.encode(Header(request_header.service_method, request_header.seq, reason), EMPTY, {})
        )


def format_call_error(failure: Failure, method: str) -> str:
    """Return the error text for the peer. It is never empty, because net/rpc treats that as success."""
    if failure.check(BrokerError):
        return str(failure.value) or f"{method} was rejected"
    log.failure("{method} failed", failure=failure, method=method)
    return f"{method} failed; see the plugin's log"


class RpcClient(Receiver):
    def __init__(self, send: Send) -> None:
        self._send = send
        self._codec = Codec()
        self._sequence = itertools.count()
        self._pending_replies: dict[int, Deferred[Any]] = {}
        self._is_open = True

    async def call_method(self, method: Method, argument: Any) -> Any:
        """Raise BrokerError if the peer returns an error, and LinkDown if the stream closes first."""
        if not self._is_open:
            raise LinkDown("the connection is closed")
        seq = next(self._sequence)
        request = self._codec.encode(Header(method.name, seq), method.argument, argument)
        reply = self._pending_replies[seq] = Deferred()
        self._send(request)
        return await reply

    def receive_data(self, data: bytes) -> None:
        for header, body in self._codec.receive_data(data):
            reply = self._pending_replies.pop(header.seq, None)
            if reply is None:
                raise WireError(f"a net/rpc reply has the unknown Seq {header.seq}")
            if header.error:
                reply.errback(BrokerError(header.error))
            else:
                reply.callback(body)

    def on_closed(self) -> None:
        self._is_open = False
        while self._pending_replies:
            self._pending_replies.popitem()[1].errback(LinkDown("the connection closed before the reply"))


class _MuxIdReceiver(Receiver):
    """Reads the mux id at the start of a MuxBroker stream, then delegates to that id's receiver."""

    def __init__(self, select_receiver: Callable[[int], Receiver], receiver: Receiver) -> None:
        self._select_receiver = select_receiver
        self._receiver = receiver
        self._prefix = b""

    def receive_data(self, data: bytes) -> None:
        if missing_byte_count := _MUX_ID.size - len(self._prefix):
            self._prefix += data[:missing_byte_count]
            if len(data) < missing_byte_count:
                return
            self._receiver = self._select_receiver(*_MUX_ID.unpack(self._prefix))
            data = data[missing_byte_count:]
        self._receiver.receive_data(data)

    def on_closed(self) -> None:
        self._receiver.on_closed()


@implementer(IPushProducer)
class MuxConnection(Protocol):
    """A yamux session with go-plugin's MuxBroker, which pairs streams with servers by a mux id."""

    transport: Any

    def __init__(self, clock: IReactorTime, *, client: bool) -> None:
        self._session = yamux.Session(client=client)
        self._receivers: dict[int, Receiver] = {}
        self._server_factories: dict[int, Callable[[Send], Receiver]] = {}
        self._receiving = False
        self._has_received_data = True
        self._aborted = False
        self._buffered_byte_count: int | None = (
            None  # bytes written since `pauseProducing`; None if not paused
        )
        self._keepalive = LoopingCall(self._check_keepalive)
        self._keepalive.clock = clock

    def open_stream(self) -> RpcClient:
        stream = self._session.open_stream()
        client = self._receivers[stream] = RpcClient(partial(self._send_data, stream))
        return client

    def dial_server(self, mux_id: int) -> RpcClient:
        """Open a stream to the server that the peer registered under `mux_id`."""

        def check_echo(echo: int) -> Receiver:
            if echo != mux_id:
                raise WireError(f"mux id {mux_id} was echoed as {echo}")
            return client

        stream = self._session.open_stream()
        client = RpcClient(partial(self._send_data, stream))
        self._receivers[stream] = _MuxIdReceiver(check_echo, client)
        self._send_data(stream, _MUX_ID.pack(mux_id))
        return client

    def register_server(self, mux_id: int, create_server: Callable[[Send], Receiver]) -> None:
        """Call `create_server` for the first stream on which the peer dials `mux_id`."""
        self._server_factories[mux_id] = create_server

    def accept_stream(self, stream: int, send: Send) -> Receiver:
        def select_receiver(mux_id: int) -> Receiver:
            if mux_id not in self._server_factories:
                return Receiver()  # as in Go: the id is not echoed, and other streams are unaffected
            send(_MUX_ID.pack(mux_id))
            return self._server_factories.pop(mux_id)(send)

        return _MuxIdReceiver(select_receiver, Receiver())

    def connectionMade(self) -> None:
        self.transport.registerProducer(self, True)
        self._keepalive.start(KEEPALIVE_INTERVAL, now=False)

    def dataReceived(self, data: bytes) -> None:
        self._has_received_data = self._receiving = True
        try:
            for event in self._session.receive_data(data):
                if self._aborted:
                    return
                self._dispatch_event(event)
        except WireError as error:
            self._abort_connection(str(error))
        finally:
            self._receiving = False
        self._flush_output()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._keepalive.stop()
        while self._receivers:
            self._receivers.popitem()[1].on_closed()

    # Reading never pauses, because Go disconnects on a late ping reply. MAX_UNSENT_BYTES bounds the buffer.
    def pauseProducing(self) -> None:
        self._buffered_byte_count = self._buffered_byte_count or 0

    def resumeProducing(self) -> None:
        self._buffered_byte_count = None

    def stopProducing(self) -> None:
        pass

    def _dispatch_event(self, event: yamux.Event) -> None:
        match event:
            case yamux.StreamData():
                self._receivers[event.stream].receive_data(event.data)
            case yamux.StreamOpened(stream):
                self._receivers[stream] = self.accept_stream(stream, partial(self._send_data, stream))
            case yamux.StreamClosed(stream):
                self._receivers.pop(stream).on_closed()

    def _send_data(self, stream: int, data: bytes) -> None:
        if self._aborted:
            return
        try:
            self._session.send_data(stream, data)
        except WireError as error:
            self._abort_connection(str(error))
        if not self._receiving:
            self._flush_output()

    def _flush_output(self) -> None:
        if output := self._session.drain_output():
            self.transport.write(output)
            if self._buffered_byte_count is not None:
                self._buffered_byte_count += len(output)
                if self._buffered_byte_count > MAX_UNSENT_BYTES:
                    self._abort_connection(
                        f"the peer is not reading, and over {MAX_UNSENT_BYTES} bytes are buffered"
                    )

    def _check_keepalive(self) -> None:
        if not self._has_received_data:
            self._abort_connection(f"the peer sent no ping reply within {KEEPALIVE_INTERVAL} s")
            return
        self._has_received_data = False
        self._session.send_ping()
        self._flush_output()

    def _abort_connection(self, reason: str) -> None:
        if not self._aborted:
            self._aborted = True
            log.warn("Dropping a plugin connection: {reason}", reason=reason)
            self.transport.abortConnection()
