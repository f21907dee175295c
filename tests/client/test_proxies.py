"""The client through a proxy on loopback."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from a2a.types import a2a_pb2, a2a_pb2_grpc

from bridge.client.errors import Unreachable
from tests.support.blocking_client import send_greeting
from tests.support.proxies import serve_recording_proxy
from tests.support.reactor import call_in_reactor
from tests.support.sockets import reserve_port
from tests.support.stub_servers import CARD_PATH

# A loopback address that does not bypass the proxy.
PROXIED_HOST = "127.0.0.2"


class Agent(a2a_pb2_grpc.A2AServiceServicer):
    def SendMessage(self, request, context):
        return a2a_pb2.SendMessageResponse(
            message={"message_id": "m", "role": "ROLE_AGENT", "parts": [{"text": "ok"}]}
        )


@pytest.fixture
def proxy(monkeypatch):
    """Its tunnels lead to a gRPC agent."""
    server = grpc.server(ThreadPoolExecutor(1))
    a2a_pb2_grpc.add_A2AServiceServicer_to_server(Agent(), server)
    with serve_recording_proxy(server.add_insecure_port("127.0.0.1:0")) as proxy:
        server.start()
        monkeypatch.setenv("HTTP_PROXY", f"http://ann:p%40ss@{proxy.address}")
        yield proxy
        server.stop(0).wait()


def test_card_request_names_the_proxy_that_rejected_it(proxy, make_client):
    proxy.status = 407
    with pytest.raises(Unreachable, match=f"the proxy {proxy.address} answered with HTTP 407"):
        call_in_reactor(make_client().connect, f"http://{PROXIED_HOST}{CARD_PATH}")
    assert proxy.requests[0][0] == f"GET http://{PROXIED_HOST}{CARD_PATH}"


def test_trusted_keys_are_not_fetched_through_a_cleartext_proxy(proxy, stub, make_client):
    stub.routes[CARD_PATH] = stub.serve_agent() | {"signatures": [{"protected": "e30", "signature": "AA"}]}
    closed_address = f"{PROXIED_HOST}:{reserve_port()}"
    with pytest.raises(Unreachable, match=f"No answer from http://{closed_address}"):
        call_in_reactor(make_client(trusted_card_keys=f"http://{closed_address}/keys").connect, stub.url)
    assert proxy.requests == []


def test_grpc_is_tunneled_with_the_proxy_credentials(proxy, stub, make_client):
    stub.serve_card(f"http://{PROXIED_HOST}:{proxy.upstream_port}", "GRPC")
    assert call_in_reactor(send_greeting, make_client(), stub.url) == "ok"
    [(line, headers)] = proxy.requests
    assert line.startswith(f"CONNECT {PROXIED_HOST}:{proxy.upstream_port}")
    assert headers["Proxy-Authorization"] == "Basic YW5uOnBAc3M="


def test_grpc_to_loopback_bypasses_the_proxy(proxy, stub, make_client, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
    stub.serve_card(f"http://127.0.0.1:{proxy.upstream_port}", "GRPC")
    assert call_in_reactor(send_greeting, make_client(), stub.url) == "ok"
    assert proxy.requests == []
