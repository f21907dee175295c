"""The host side of the plugin protocol: dials a plugin as a Scion Hub does."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from twisted.internet.defer import CancelledError
from twisted.internet.endpoints import HostnameEndpoint, connectProtocol
from twisted.internet.error import ConnectError, ConnectingCancelledError, DNSLookupError
from twisted.internet.interfaces import IReactorTime
from twisted.internet.protocol import connectionDone
from twisted.python.failure import Failure

from plugin_rpc import methods
from plugin_rpc.broker import BrokerError, HealthStatus, PluginInfo, StructuredMessage
from plugin_rpc.errors import LinkDown
from plugin_rpc.methods import from_go, to_go
from plugin_rpc.mux import MuxConnection, RpcClient, RpcServer
from plugin_rpc.netrpc import Method
from plugin_rpc.settings import WireProtocol, split_address
lazy from plugin_rpc.grpc_host import GrpcLink


class PluginLink(Protocol):
    """A call raises BrokerError if the plugin rejects it, and LinkDown if the connection fails."""

    subscriptions: set[str]
    """The patterns that the plugin subscribed to through host callbacks. Always empty over gRPC."""

    async def configure(self, config: Mapping[str, str]) -> None: ...

    async def publish(self, topic: str, message: StructuredMessage) -> None: ...

    async def get_info(self) -> PluginInfo: ...

    async def check_health(self) -> HealthStatus: ...

    async def close(self) -> None: ...


async def dial_plugin(
    reactor: Any,
    address: str,
    protocol: WireProtocol = "netrpc",
    on_lost: Callable[[], None] = lambda: None,
) -> PluginLink:
    """Connect to HOST:PORT or raise LinkDown. `on_lost` is called once if the link ends without `close`."""
    if protocol == "grpc":
        return await GrpcLink.dial_plugin(address, on_lost)
    link = _NetRpcLink(reactor)
    try:
        await connectProtocol(HostnameEndpoint(reactor, *split_address(address)), link)
    except (ConnectError, DNSLookupError) as error:
        raise LinkDown(f"cannot reach the plugin at {address}: {error}") from None
    except ConnectingCancelledError:
        raise CancelledError from None
    try:
        await link.dispense_plugin(on_lost)
    except Exception:
        await link.close()
        raise
    return link


class _NetRpcLink(MuxConnection):
    _plugin: RpcClient

    def __init__(self, clock: IReactorTime) -> None:
        super().__init__(clock, client=True)
        self.subscriptions: set[str] = set()
        self._on_lost: Callable[[], None] | None = None

    async def dispense_plugin(self, on_lost: Callable[[], None]) -> None:
        self.transport.setTcpNoDelay(True)
        control, _stdout, _stderr = (self.open_stream() for _ in range(3))
        self._plugin = self.dial_server(await control.call_method(methods.DISPENSE, methods.PLUGIN_NAME))
        callbacks = {
            methods.REQUEST_SUBSCRIPTION: self._handle_request_subscription,
            methods.CANCEL_SUBSCRIPTION: self._handle_cancel_subscription,
        }
        self.register_server(methods.CALLBACKS_MUX_ID, lambda send: RpcServer(send, callbacks))
        self._on_lost = on_lost

    async def configure(self, config: Mapping[str, str]) -> None:
        await self._plugin.call_method(
            methods.CONFIGURE, {"Config": {**config, methods.CALLBACKS_KEY: "true"}}
        )

    async def publish(self, topic: str, message: StructuredMessage) -> None:
        await self._plugin.call_method(methods.PUBLISH, {"Topic": topic, "Msg": to_go(message)})

    async def get_info(self) -> PluginInfo:
        return from_go((await self._plugin.call_method(methods.GET_INFO, {}))["Info"], PluginInfo)

    async def check_health(self) -> HealthStatus:
        return from_go((await self._plugin.call_method(methods.HEALTH_CHECK, {}))["Status"], HealthStatus)

    async def close(self) -> None:
        self._on_lost = None
        self.transport.abortConnection()

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        super().connectionLost(reason)
        if self._on_lost is not None:
            self._on_lost()

    async def _handle_request_subscription(self, argument: dict[str, str]) -> None:
        await self._forward_callback(methods.SUBSCRIBE, argument)
        self.subscriptions.add(argument["Pattern"])

    async def _handle_cancel_subscription(self, argument: dict[str, str]) -> None:
        await self._forward_callback(methods.UNSUBSCRIBE, argument)
        self.subscriptions.discard(argument["Pattern"])

    async def _forward_callback(self, method: Method, argument: dict[str, str]) -> None:
        """Call `method` on the plugin from a host callback.

        The link can close during the call. RpcServer would log LinkDown as a handler bug, so it is converted.
        """
        try:
            await self._plugin.call_method(method, argument)
        except LinkDown as error:
            raise BrokerError(f"{method.name} failed: {error}") from None
