"""Calls any operation on any binding and version, and normalizes the response for comparison."""

import json
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4

import grpc
import httpx

from bridge.protocol import operations as ops
from bridge.protocol import rest
from bridge.protocol.model import Message, Part, PushConfig, Role
from bridge.protocol.protobuf import AGENT_METADATA, METHODS, from_protobuf, to_protobuf
from bridge.protocol.requests import (
    PushConfigRequest,
    SendConfiguration,
    SendRequest,
    TaskRequest,
)
from bridge.protocol.versions import JSONRPC_DIALECTS, PROTO_DIALECTS
from bridge.server.grpc_server import GrpcServer
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY, SNAPSHOT, build_envelope, serve_http

ALICE = {"x-api-key": KEY}
AGENT = "demo/echo"
GRPC_AS_HTTP = {
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}


class BindingResponse(NamedTuple):
    # The HTTP status, or the name of a gRPC code that has no HTTP equivalent.
    status: int | str
    # The result, a stream's first item, or the error.
    body: object
    failed: bool
    headers: dict


class ServerClients:
    """A server with HTTP and gRPC ports, and a client for each port."""

    def __init__(self, server, grpc_port, authority=None, pair=None):
        self.server, self.grpc_port = server, grpc_port
        verify = authority.create_client_context(pair) if authority else False
        self.http = httpx.Client(base_url=server.url, trust_env=False, timeout=30, verify=verify)
        # Each channel opens its own connection, so that a new channel receives a renewed certificate.
        target, options = f"127.0.0.1:{grpc_port}", [("grpc.use_local_subchannel_pool", 1)]
        options.append(("grpc.enable_http_proxy", 0))
        if authority:
            files = [authority.cert, *reversed(pair or ())]
            credentials = grpc.ssl_channel_credentials(*(Path(file).read_bytes() for file in files))
            self.channel = grpc.secure_channel(target, credentials, options)
        else:
            self.channel = grpc.insecure_channel(target, options)

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.http.close()
        self.channel.close()


@contextmanager
def serve_http_and_grpc(directory, snapshot=SNAPSHOT, **options):
    with serve_http(directory, snapshot, **options) as server:
        grpc_server = call_in_reactor(
            GrpcServer, server.gateway, server.core.registry, server.get_readiness, tls=server.tls
        )
        try:
            with ServerClients(server, call_in_reactor(grpc_server.listen, "127.0.0.1:0")) as clients:
                yield clients
        finally:
            call_in_reactor(grpc_server.drain, 0)


class BindingClient(NamedTuple):
    binding: str
    version: str

    def __str__(self):
        return f"{self.binding}-{self.version}"

    @property
    def dialect(self):
        return (JSONRPC_DIALECTS if self.binding == "jsonrpc" else PROTO_DIALECTS)[self.version]

    @property
    def operations(self):
        return list(METHODS[self.version] if self.binding == "grpc" else ops.OPERATIONS)

    def call_operation(self, clients, operation, request, headers=ALICE, agent=AGENT):
        with self.stream_responses(clients, operation, request, headers, agent) as responses:
            return next(responses)

    def fetch_result(self, clients, operation, request, headers=ALICE, agent=AGENT):
        response = self.call_operation(clients, operation, request, headers, agent)
        assert not response.failed, response
        return self.dialect.read_result(operation, response.body)

    def stream_responses(self, clients, operation, request, headers=ALICE, agent=AGENT):
        """Return a context manager that yields an iterator over the response's items."""
        if self.binding == "grpc":
            params = self.dialect.write_request(operation, request)
            method = METHODS[self.version][operation]
            return stream_grpc_responses(clients, method, to_protobuf(method.request, params), headers, agent)
        method, path, query, body = self.build_http_call(operation, request, agent)
        return stream_http_responses(
            clients.http.stream(method, path, params=query, json=body, headers=headers)
        )

    def build_http_call(self, operation, request, agent=AGENT):
        base = "/projects/{}/agents/{}/".format(*agent.split("/")) + self.binding
        if self.binding == "rest":
            call = rest.write_call(operation, self.dialect, request)
            return call._replace(path=base + call.path)
        name = operation.name if self.version == "1.0" else operation.jsonrpc_v03
        return rest.RestCall(
            "POST", base, {}, build_envelope(name, self.dialect.write_request(operation, request))
        )


BINDING_CLIENTS = [
    BindingClient(binding, version) for binding in ("jsonrpc", "rest", "grpc") for version in ("1.0", "0.3")
]


@contextmanager
def stream_http_responses(response_context):
    def parse_response(text):
        value = json.loads(text)
        failed = "error" in value or "code" in value
        return BindingResponse(response.status_code, value.get("result", value), failed, response.headers)

    with response_context as response:
        if response.headers["content-type"] == "text/event-stream":
            yield (parse_response(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
        else:
            yield iter([parse_response(response.read())])


@contextmanager
def stream_grpc_responses(clients, method, data, headers, agent=AGENT):
    def read_responses():
        try:
            for item in call if streams else [call.result()]:
                yield BindingResponse(
                    200, from_protobuf(method.response, item), False, dict(call.initial_metadata())
                )
        except grpc.RpcError as error:
            status = GRPC_AS_HTTP.get(error.code().name, error.code().name)
            yield BindingResponse(status, error.details(), True, dict(error.trailing_metadata() or ()))

    metadata = [(AGENT_METADATA, agent), *headers.items()]
    path, streams = f"/{method.service}/{method.name}", method.operation.streams
    start_call = clients.channel.unary_stream(path) if streams else clients.channel.unary_unary(path).future
    call = start_call(data, timeout=30, metadata=metadata)
    try:
        yield read_responses()
    finally:
        call.cancel()


def build_send_request(text, *, wait=True, webhook=None, **fields):
    message = Message(Role.USER, [Part(text)], **{"message_id": uuid4().hex} | fields)
    return SendRequest(message, SendConfiguration(not wait, task_push_notification_config=webhook))


TASK_REQUEST_FACTORIES = {
    SendRequest: lambda task: build_send_request("mine now", task_id=task),
    TaskRequest: TaskRequest,
    PushConfig: lambda task: PushConfig(url="https://other-caller.invalid/", task_id=task, id="hook"),
    PushConfigRequest: lambda task: PushConfigRequest(task, "hook"),
}
