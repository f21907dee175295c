"""The plugin side of a go-plugin net/rpc connection."""

from collections.abc import Hashable
from typing import Any

from twisted.internet.interfaces import IReactorTime

from plugin_rpc import methods
from plugin_rpc.broker import BrokerError, Peer, StructuredMessage
from plugin_rpc.limits import MAX_STREAMS
from plugin_rpc.methods import convert_value, from_go, to_go
from plugin_rpc.mux import Handlers, MuxConnection, Receiver, RpcServer, Send
from plugin_rpc.service import Service
from plugin_rpc.subscriptions import Subscriber

CONTROL_STREAM = 1
OUTPUT_STREAMS = (3, 5)  # the plugin's stdout and stderr, kept open and never written


def _handle_noop(_argument: Any) -> None:
    pass


class PluginConnection(MuxConnection):
    """Protocol state is per connection, so Close or Quit on a stale connection does not affect others."""

    def __init__(self, clock: IReactorTime, service: Service, link: Hashable, peer: Peer) -> None:
        super().__init__(clock, client=False)
        self._clock = clock
        self._service = service
        self._link = link
        self._peer = peer
        self._dispense_count = 0
        self._subscriber: Subscriber | None = None

    def accept_stream(self, stream: int, send: Send) -> Receiver:
        if stream == CONTROL_STREAM:
            return RpcServer(
                send,
                {
                    methods.DISPENSE: self._handle_dispense,
                    methods.PING: _handle_noop,
                    methods.QUIT: self._handle_quit,
                },
            )
        if stream in OUTPUT_STREAMS:
            return Receiver()
        return super().accept_stream(stream, send)

    def _handle_dispense(self, name: Any) -> int:
        if convert_value(name, str) != methods.PLUGIN_NAME:
            raise BrokerError(f"unknown plugin type: {name}")
        if len(self._server_factories) >= MAX_STREAMS:
            raise BrokerError(f"{MAX_STREAMS} dispensed plugins have not been dialed, which is the limit")
        self._dispense_count += 1
        self.register_server(self._dispense_count, self._serve_broker)
        return self._dispense_count

    def _handle_quit(self, _argument: Any) -> None:
        self._clock.callLater(0, self._service.request_quit)  # once the reply is written

    def _serve_broker(self, send: Send) -> Receiver:
        broker = self._service.broker
        handlers: Handlers = {
            methods.CONFIGURE: self._handle_configure,
            methods.PUBLISH: self._handle_publish,
            methods.GET_INFO: lambda _: {"Info": to_go(broker.get_info())},
            methods.HEALTH_CHECK: lambda _: {"Status": to_go(broker.get_health())},
            methods.SUBSCRIBE: _handle_noop,
            methods.UNSUBSCRIBE: _handle_noop,
            methods.CLOSE: _handle_noop,
        }
        return RpcServer(send, handlers, on_call=lambda: self._service.record_call(self._link))

    async def _handle_configure(self, argument: Any) -> None:
        config = convert_value(convert_value(argument, dict).get("Config", {}), dict[str, str])
        if config.get(methods.CALLBACKS_KEY) == "true":
            # The host accepts this dial once per connection, and only in its first five seconds.
            if self._subscriber is None:
                self._subscriber = Subscriber(self._clock, self.dial_server(methods.CALLBACKS_MUX_ID))
            self._service.register_subscriber(self._link, self._subscriber)
        await self._service.configure_broker(config, self._peer)

    def _handle_publish(self, argument: Any) -> None:
        fields = convert_value(argument, dict)
        if "Msg" in fields:
            topic = convert_value(fields.get("Topic", ""), str)
            self._service.publish_message(topic, from_go(fields["Msg"], StructuredMessage))
