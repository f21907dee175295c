"""The host's gRPC client. Imported lazily, when a link uses gRPC."""

import asyncio
from collections.abc import Callable, Mapping
from typing import Any, Self

import grpc
from google.protobuf.message import Message
from google.protobuf.message_factory import GetMessageClass

from plugin_rpc import scion_broker_pb2 as pb
from plugin_rpc.asyncio_compat import from_asyncio
from plugin_rpc.broker import BrokerError, HealthStatus, PluginInfo, StructuredMessage
from plugin_rpc.errors import LinkDown
from plugin_rpc.grpc_common import BROKER_SERVICE, MESSAGE_SIZE_OPTION, from_protobuf, to_protobuf

_OPTIONS = (MESSAGE_SIZE_OPTION, ("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0))
_State = grpc.ChannelConnectivity


class GrpcLink:
    def __init__(self, channel: grpc.aio.Channel, on_lost: Callable[[], None]) -> None:
        self.subscriptions: set[str] = set()
        self._channel = channel
        self._closed = False
        self._monitor_task = asyncio.ensure_future(self._monitor_connectivity(on_lost))

    @classmethod
    async def dial_plugin(cls, address: str, on_lost: Callable[[], None]) -> Self:
        async def connect_channel() -> Self:
            channel = grpc.aio.insecure_channel(address, _OPTIONS)
            while (state := channel.get_state(try_to_connect=True)) != _State.READY:
                if state == _State.TRANSIENT_FAILURE:
                    await channel.close()
                    raise LinkDown(f"cannot reach the plugin at {address}")
                await channel.wait_for_state_change(state)
            return cls(channel, on_lost)

        return await from_asyncio(connect_channel())

    async def configure(self, config: Mapping[str, str]) -> None:
        await self._call_method("Configure", pb.ConfigureRequest(config=config))

    async def publish(self, topic: str, message: StructuredMessage) -> None:
        protobuf_message = to_protobuf(message, pb.StructuredMessage)
        await self._call_method("Publish", pb.PublishRequest(topic=topic, message=protobuf_message))

    async def get_info(self) -> PluginInfo:
        return from_protobuf(await self._call_method("GetInfo", pb.GetInfoRequest()), PluginInfo)

    async def check_health(self) -> HealthStatus:
        return from_protobuf(await self._call_method("HealthCheck", pb.HealthCheckRequest()), HealthStatus)

    async def close(self) -> None:
        self._closed = True
        await from_asyncio(self._channel.close())

    async def _monitor_connectivity(self, on_lost: Callable[[], None]) -> None:
        if not self._closed:
            await self._channel.wait_for_state_change(_State.READY)
        if not self._closed:
            self._closed = True
            on_lost()
            await self._channel.close()  # prevents automatic reconnection; the caller decides when to redial

    async def _call_method(self, name: str, request: Message) -> Message:
        async def send_request() -> Any:
            if self._closed:
                raise LinkDown("the connection is closed")
            method: Any = self._channel.unary_unary(f"/{BROKER_SERVICE.full_name}/{name}")
            rpc = method(request.SerializeToString())
            code, details = await rpc.code(), await rpc.details()
            if code == grpc.StatusCode.OK:
                return await rpc
            del rpc  # otherwise the traceback references it, which keeps the socket open after `close`
            is_link_down = code in (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.CANCELLED)
            raise (LinkDown if is_link_down else BrokerError)(details)

        reply_type = GetMessageClass(BROKER_SERVICE.methods_by_name[name].output_type)
        return reply_type.FromString(await from_asyncio(send_request()))
