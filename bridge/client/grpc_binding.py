"""Client side of the gRPC binding. The coroutines that call grpc.aio run as asyncio tasks."""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import grpc
from google.rpc.status_pb2 import Status

from bridge.client.bindings import OnItem, build_a2a_headers, build_tenant_field, get_call_timeout
from bridge.client.credentials import RequestCredentials
from bridge.client.endpoints import Endpoint
from bridge.client.errors import Dropped
from bridge.client.http import MAX_REPLY_BYTES, HttpClient, build_size_error
from bridge.client.tls import ClientTls
from bridge.http.client_request import USER_AGENT
from bridge.http.proxies import ProxyError, select_proxy
from bridge.protocol.error_details import read_error
from bridge.protocol.errors import A2AError, InvalidAgentResponse, ParseError, TooLarge, UnsupportedOperation
from bridge.protocol.extensions import RESUME
from bridge.protocol.model import JsonObject
from bridge.protocol.operations import Operation
from bridge.protocol.protobuf import METHODS, STATUS_TRAILER, Method, from_protobuf, to_protobuf
from bridge.scheduling.asyncio_compat import from_asyncio

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REPLY_BYTES),
    ("grpc.primary_user_agent", USER_AGENT),
    # A DNS-supplied retry policy could send a message twice.
    ("grpc.service_config_disable_resolution", 1),
    # Otherwise a new channel inherits the previous channel's reconnect backoff.
    ("grpc.use_local_subchannel_pool", 1),
)
_TRANSPORT_FAILURES = frozenset({"UNAVAILABLE", "CANCELLED", "DEADLINE_EXCEEDED"})


class GrpcBinding:
    def __init__(
        self, http: HttpClient, tls: ClientTls, endpoint: Endpoint, extensions: Sequence[str]
    ) -> None:
        self._http, self._tls, self._endpoint = http, tls, endpoint
        self._origin = endpoint.origin
        self._headers = build_a2a_headers(endpoint, [*extensions, RESUME])

    async def call_operation(
        self, operation: Operation, request: Any, credentials: RequestCredentials
    ) -> Any:
        method = self._get_method(operation)
        replies: list[JsonObject] = []
        await from_asyncio(self._invoke_method(method, request, credentials, replies.append))
        if len(replies) != 1:
            raise InvalidAgentResponse(f"The agent sent {len(replies)} replies to one call")
        return method.dialect.read_result(operation, replies[0])

    async def stream_operation(
        self, operation: Operation, request: Any, credentials: RequestCredentials, on_item: OnItem
    ) -> None:
        method = self._get_method(operation)

        def on_reply(value: JsonObject) -> bool:
            event = method.dialect.read_event(value)
            event_id = event.metadata.pop(RESUME, "") if event.metadata else ""
            event.metadata = event.metadata or None
            return on_item(str(event_id), event)

        await from_asyncio(self._invoke_method(method, request, credentials, on_reply))

    def _get_method(self, operation: Operation) -> Method:
        if operation not in METHODS[self._endpoint.version]:
            raise UnsupportedOperation(f"A2A {self._endpoint.version} has no {operation.name} on gRPC")
        return METHODS[self._endpoint.version][operation]

    async def _invoke_method(
        self,
        method: Method,
        request: Any,
        credentials: RequestCredentials,
        on_reply: Callable[[JsonObject], object],
    ) -> None:
        """Run a unary or streaming call. On the wire, a unary call is a stream of one response."""
        params = method.dialect.write_request(method.operation, request) | build_tenant_field(self._endpoint)
        metadata = tuple((self._headers | credentials.headers).items())
        received_bytes, timeout = 0, get_call_timeout(method.operation, request)
        async with self._open_channel() as channel:
            invoke: Any = channel.unary_stream(f"/{method.service}/{method.name}")
            call = invoke(to_protobuf(method.request, params), metadata=metadata)
            try:
                while (data := await asyncio.wait_for(call.read(), timeout)) is not grpc.aio.EOF:
                    received_bytes += len(data)
                    if received_bytes > MAX_REPLY_BYTES:
                        raise build_size_error(self._origin, MAX_REPLY_BYTES)
                    if on_reply(from_protobuf(method.response, data)):
                        return
            except ParseError as error:
                raise InvalidAgentResponse(f"The agent's reply cannot be read. {error.message}") from None
            except TimeoutError:
                raise Dropped(f"{self._origin} sent no data for {timeout} s") from None
            except grpc.aio.AioRpcError as error:
                raise self._convert_error(error, has_received_data=received_bytes > 0) from None
            finally:
                call.cancel()

    def _open_channel(self) -> grpc.aio.Channel:
        # Specify the dns resolver, so that a card cannot select another gRPC resolver such as unix.
        target = f"dns:///{self._origin.address}"
        options = [*_CHANNEL_OPTIONS, *self._build_proxy_options()]
        if not self._origin.is_secure:
            return grpc.aio.insecure_channel(target, options)
        key, chain = self._tls.identity if self._http.can_send_certificate(self._origin) else (None, [])
        credentials = grpc.ssl_channel_credentials(
            b"".join(self._tls.roots) or None, key, b"".join(chain) or None
        )
        return grpc.aio.secure_channel(target, credentials, options)

    def _build_proxy_options(self) -> list[tuple[str, Any]]:
        """Select the proxy as for HTTP. gRPC itself reads only lower-case variables, and proxies loopback."""
        try:
            proxy = select_proxy(self._origin)
            if proxy and proxy.origin.is_secure:
                raise ProxyError(f"{proxy} is an https proxy, which gRPC does not support")
        except ProxyError as error:
            raise self._http.build_unreachable_error(self._origin, str(error)) from None
        if proxy is None:
            return [("grpc.enable_http_proxy", 0)]
        options = [("grpc.http_proxy", f"http://{proxy.origin.address}")]
        if proxy.authorization:
            options.append(("grpc.http_connect_headers", f"Proxy-Authorization:{proxy.authorization}"))
        return options

    def _convert_error(self, error: grpc.aio.AioRpcError, *, has_received_data: bool) -> A2AError:
        status, details = error.code().name, error.details() or ""
        trailers: Any = error.trailing_metadata()
        if status_bytes := trailers and trailers.get(STATUS_TRAILER):
            with suppress(ParseError):
                return read_error(from_protobuf(Status, status_bytes) | {"message": details}, status)
        if has_received_data and (status in _TRANSPORT_FAILURES or "RST_STREAM" in details):
            return Dropped(f"The connection to {self._origin} broke mid-reply")
        if status in _TRANSPORT_FAILURES:
            return self._http.build_unreachable_error(self._origin, details)
        if status == "RESOURCE_EXHAUSTED" and "larger than max" in details:
            return TooLarge(details)
        return read_error(details, status)
