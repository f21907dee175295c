"""The gRPC server on a loopback port, with the official SDK's stubs."""

from contextlib import contextmanager

import grpc
import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2_grpc
from a2a.types import a2a_pb2_grpc

from bridge.server.grpc_server import GrpcServer
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY

AUTH_METADATA = (("x-api-key", KEY),)
ECHO_METADATA = (*AUTH_METADATA, ("a2a-agent", "demo/echo"))
CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


@contextmanager
def serve_grpc(server):
    server.grpc = call_in_reactor(
        GrpcServer, server.gateway, server.core.registry, server.get_readiness, tls=server.tls
    )
    server.address = f"127.0.0.1:{call_in_reactor(server.grpc.listen, '127.0.0.1:0')}"
    server.update_config("bridge", grpc_listen_address=server.address)
    try:
        with grpc.insecure_channel(server.address, CHANNEL_OPTIONS) as server.channel:
            server.stub_1_0 = a2a_pb2_grpc.A2AServiceStub(server.channel)
            server.stub_0_3 = a2a_v0_3_pb2_grpc.A2AServiceStub(server.channel)
            yield server
    finally:
        call_in_reactor(server.grpc.drain, 0)


@pytest.fixture
def harness(server):
    with serve_grpc(server):
        yield server
