"""The plugin's gRPC services. Imported only when the first HTTP/2 connection arrives."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextvars import ContextVar
from typing import Any

import grpc
from google.protobuf.descriptor import ServiceDescriptor
from google.protobuf.message_factory import GetMessageClass
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from twisted.python.failure import Failure

from plugin_rpc import go_plugin_pb2
from plugin_rpc import scion_broker_pb2 as pb
from plugin_rpc.asyncio_compat import from_asyncio, from_twisted
from plugin_rpc.broker import Peer, StructuredMessage
from plugin_rpc.grpc_common import BROKER_SERVICE, MESSAGE_SIZE_OPTION, from_protobuf, to_protobuf
from plugin_rpc.id_tokens import IdTokenChecker, KeysUnavailable, TokenRejected
from plugin_rpc.limits import KEEPALIVE_INTERVAL, MAX_CONNECTIONS
from plugin_rpc.mux import format_call_error
from plugin_rpc.service import Service

Context = grpc.aio.ServicerContext[Any, Any]

MAX_CONCURRENT_CALLS = 64  # per connection
MAX_METADATA_BYTES = 64 * 1024
_OPTIONS = (
    MESSAGE_SIZE_OPTION,
    # Between these two limits gRPC rejects calls at random. The defaults are 8 KiB and 16 KiB.
    ("grpc.max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.absolute_max_metadata_size", MAX_METADATA_BYTES),
    ("grpc.max_concurrent_streams", MAX_CONCURRENT_CALLS),
    # Overload protection counts completed calls until freed, so it rejects a Hub that is within the limit.
    ("grpc.http.overload_protection", 0),
    # By default, gRPC also drops calls at random once 1000 are pending.
    ("grpc.server.max_pending_requests", MAX_CONNECTIONS * MAX_CONCURRENT_CALLS),
    ("grpc.keepalive_time_ms", KEEPALIVE_INTERVAL * 1000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    ("grpc.http2.max_ping_strikes", 0),  # grpc-go pings often, to measure bandwidth
)
_HANDLER_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}
# The account in the current call's ID token. grpcio runs a call's interceptor and handler in one task.
_token_account = ContextVar("token_account", default="")


class GrpcServer:
    """`on_call` is called with the gRPC peer string of each authenticated broker call.

    It returns the peer of the relayed connection, or None for a connection that the relay did not make.
    """

    _server: grpc.aio.Server

    def __init__(
        self, service: Service, tokens: IdTokenChecker | None, on_call: Callable[[str], Peer | None]
    ) -> None:
        self._service = service
        self._interceptors = [_TokenInterceptor(tokens)] if tokens else []
        self._on_call = on_call

    async def start(self, socket_path: str) -> None:
        await from_asyncio(self._start_server(socket_path))

    async def stop(self) -> None:
        await from_asyncio(self._server.stop(None))

    async def _start_server(self, socket_path: str) -> None:
        self._server = grpc.aio.server(interceptors=self._interceptors, options=_OPTIONS)
        broker = self._service.broker
        handlers: dict[str, Callable[[Any, Peer], Any]] = {
            # Shielded, so that settings are applied whole even if the Hub cancels the call.
            "Configure": lambda request, peer: asyncio.shield(
                from_twisted(self._handle_configure(request, peer))
            ),
            "Publish": lambda request, _: self._handle_publish(request),
            "Subscribe": lambda *_: pb.SubscribeResponse(),
            "Unsubscribe": lambda *_: pb.UnsubscribeResponse(),
            "HealthCheck": lambda *_: to_protobuf(broker.get_health(), pb.HealthCheckResponse),
            "GetInfo": lambda *_: to_protobuf(broker.get_info(), pb.GetInfoResponse),
            "BrokerQuery": lambda *_: pb.BrokerQueryResponse(error="unsupported broker query operation"),
        }
        self._register_service(
            BROKER_SERVICE,
            **{name: self._wrap_broker_handler(name, handler) for name, handler in handlers.items()},
        )
        if self._service.launched:
            services = go_plugin_pb2.DESCRIPTOR.services_by_name
            self._register_service(services["GRPCController"], Shutdown=self._handle_shutdown)
            self._register_service(services["GRPCBroker"], StartStream=_keep_stream_open)
            self._register_service(services["GRPCStdio"], StreamStdio=_keep_stream_open)
        health_servicer = health.aio.HealthServicer()
        for name in ("plugin", BROKER_SERVICE.full_name):
            await health_servicer.set(name, health_pb2.HealthCheckResponse.SERVING)
        health_pb2_grpc.add_HealthServicer_to_server(health_servicer, self._server)
        self._server.add_insecure_port(f"unix:{socket_path}")
        await self._server.start()

    def _register_service(self, service: ServiceDescriptor, **implementations: Callable[..., Any]) -> None:
        handlers = {
            method.name: _HANDLER_KINDS[method.client_streaming, method.server_streaming](
                implementations[method.name],
                GetMessageClass(method.input_type).FromString,
                GetMessageClass(method.output_type).SerializeToString,
            )
            for method in service.methods
        }
        self._server.add_generic_rpc_handlers(
            [grpc.method_handlers_generic_handler(service.full_name, handlers)]
        )

    def _wrap_broker_handler(
        self, name: str, handler: Callable[[Any, Peer], Any]
    ) -> Callable[..., Awaitable[Any]]:
        async def handle_call(request: Any, context: Context) -> Any:
            peer = self._on_call(context.peer())
            if peer is None:
                await context.abort(grpc.StatusCode.PERMISSION_DENIED, "connect through the plugin port")
            if account := _token_account.get():
                peer = Peer(f"token:{account}", peer.address)
            try:
                reply = handler(request, peer)
                return await reply if asyncio.isfuture(reply) else reply
            except Exception:
                await context.abort(grpc.StatusCode.INTERNAL, format_call_error(Failure(), name))

        return handle_call

    async def _handle_configure(self, request: pb.ConfigureRequest, peer: Peer) -> pb.ConfigureResponse:
        await self._service.configure_broker(dict(request.config), peer)
        return pb.ConfigureResponse()

    def _handle_publish(self, request: pb.PublishRequest) -> pb.PublishResponse:
        if request.HasField("message"):
            self._service.publish_message(request.topic, from_protobuf(request.message, StructuredMessage))
        return pb.PublishResponse()

    async def _handle_shutdown(self, _request: Any, context: Any) -> go_plugin_pb2.Empty:
        context.add_done_callback(lambda _: self._service.request_quit())
        return go_plugin_pb2.Empty()


async def _keep_stream_open(_request: Any, _context: Context) -> None:
    await asyncio.Future()


class _TokenInterceptor(grpc.aio.ServerInterceptor):
    """Verifies the ID token before the request is read. Health checks have no effects and are exempt."""

    def __init__(self, tokens: IdTokenChecker) -> None:
        self._tokens = tokens

    async def intercept_service(self, continuation: Any, handler_call_details: Any) -> Any:
        if not handler_call_details.method.startswith(f"/{health.SERVICE_NAME}/"):
            authorization = dict(handler_call_details.invocation_metadata).get("authorization", "")
            try:
                _token_account.set(
                    await asyncio.shield(from_twisted(self._tokens.verify_token(authorization)))
                )
            except TokenRejected as error:
                return _build_rejecting_handler(grpc.StatusCode.UNAUTHENTICATED, str(error))
            except KeysUnavailable as keys_error:
                return _build_rejecting_handler(grpc.StatusCode.UNAVAILABLE, str(keys_error))
        return await continuation(handler_call_details)


def _build_rejecting_handler(code: grpc.StatusCode, reason: str) -> Any:
    async def reject_call(_requests: AsyncIterator[Any], context: Context) -> None:
        await context.abort(code, reason)

    return grpc.stream_stream_rpc_method_handler(reject_call)
