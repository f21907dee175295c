"""Transport tokens on Hub requests, with a loopback mock of the metadata server."""

import pytest

from bridge.backends.hub import transport_token
from bridge.backends.hub.http import PooledHttp
from bridge.backends.hub.transport_token import MIN_FETCH_INTERVAL, RENEWAL_MARGIN, load_transport_token
from bridge.config.errors import ConfigError
from bridge.http.client_request import TransportError
from tests.support.blocking_client import start_on_reactor
from tests.support.metadata_server import TOKEN_TTL, serve_metadata
from tests.support.proxies import serve_recording_proxy
from tests.support.reactor import ClockedReactor, call_in_reactor
from tests.support.sockets import RecordingHandler, reserve_port, serve_http
from tests.support.waiting import wait_until

# google-auth copies GCE_METADATA_HOST here on import.
HOST_ATTRIBUTE = "google.auth.compute_engine._metadata._GCE_METADATA_HOST"
AUDIENCE = "https://hub.test/?a=b"


class HubHandler(RecordingHandler):
    def do_GET(self):
        self.server.posts.append((self.path, self.headers, b""))
        self.write_response()


@pytest.fixture
def clock():
    return ClockedReactor()


@pytest.fixture(autouse=True)
def metadata(clock, monkeypatch):
    with serve_metadata(clock.seconds) as server:
        monkeypatch.setattr(HOST_ATTRIBUTE, server.address)
        for name, value in (server.environment | {"SCION_TRANSPORT_AUDIENCE": AUDIENCE}).items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def hub():
    with serve_http(HubHandler, posts=[]) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server


def get_bearer_token(token):
    return call_in_reactor(token.get_headers)["Authorization"].removeprefix("Bearer ")


@pytest.mark.parametrize(
    ("mode", "header_name"),
    [
        ("iap", "Proxy-Authorization"),
        (" CloudRun_Invoker", "X-Serverless-Authorization"),
        ("", "Authorization"),
    ],
)
def test_token_is_on_every_request_and_never_replaces_the_hub_credential(
    clock, hub, metadata, monkeypatch, mode, header_name
):
    monkeypatch.setenv("SCION_TRANSPORT_MODE", mode)
    http = PooledHttp(clock, hub.url, 1)
    call_in_reactor(http.send_request, "GET", "/healthz", "", None, 10)
    call_in_reactor(http.send_request, "POST", "/api/message", "hub-token", None, 10)
    call_in_reactor(http.stream_events, "/api/stream", "hub-token", print, print)
    call_in_reactor(http.close)
    anonymous = {header_name: f"Bearer {metadata.token}"}
    authenticated = anonymous | {"Authorization": "Bearer hub-token"}
    assert [
        {name: value for name, value in headers.items() if name.endswith("Authorization")}
        for _, headers, _ in hub.posts
    ] == [anonymous, authenticated, authenticated]
    assert metadata.queries == [{"audience": AUDIENCE, "format": "full"}]


def test_fixed_token_takes_precedence_and_is_never_renewed(clock, metadata, monkeypatch):
    monkeypatch.setenv("SCION_TRANSPORT_TOKEN", "fixed\n")
    token = load_transport_token(clock)
    clock.advance(10 * TOKEN_TTL)
    assert (get_bearer_token(token), metadata.queries) == ("fixed", [])


def test_audience_variables_and_metadata_mode(clock, metadata, monkeypatch):
    monkeypatch.setenv("SCION_HUB_OIDC_AUDIENCE", "fallback")
    get_bearer_token(load_transport_token(clock))
    monkeypatch.delenv("SCION_TRANSPORT_AUDIENCE")
    get_bearer_token(load_transport_token(clock))
    assert [query["audience"] for query in metadata.queries] == [AUDIENCE, "fallback"]
    monkeypatch.setenv("SCION_METADATA_MODE", "block")
    assert load_transport_token(clock) is None


def test_token_is_renewed_in_the_background_and_used_until_expiry_if_renewal_fails(clock, metadata):
    token = load_transport_token(clock)
    first = get_bearer_token(token)
    clock.advance(TOKEN_TTL - RENEWAL_MARGIN - 1)
    assert get_bearer_token(token) == first
    clock.advance(1)
    metadata.can_respond.clear()
    assert [get_bearer_token(token), get_bearer_token(token)] == [first, first]
    metadata.can_respond.set()
    wait_until(lambda: get_bearer_token(token) != first)
    second = get_bearer_token(token)
    assert second == metadata.token
    metadata.status = 503
    clock.advance(TOKEN_TTL - 1)
    assert [get_bearer_token(token), get_bearer_token(token)] == [second, second]
    clock.advance(1)
    with pytest.raises(TransportError, match="HTTP 503"):
        get_bearer_token(token)
    assert len(metadata.queries) == 3
    metadata.status = 200
    clock.advance(MIN_FETCH_INTERVAL)
    assert get_bearer_token(token) == metadata.token


def test_concurrent_requests_share_one_fetch_that_does_not_block_the_reactor(clock, metadata):
    token = load_transport_token(clock)
    metadata.can_respond.clear()
    futures = [start_on_reactor(token.get_headers) for _ in range(3)]
    wait_until(lambda: metadata.queries)
    assert call_in_reactor(lambda: [future.done() for future in futures]) == [False] * 3
    metadata.can_respond.set()
    assert [future.result(30) for future in futures] == [{"Authorization": f"Bearer {metadata.token}"}] * 3
    assert len(metadata.queries) == 1


def test_request_without_a_token_fails_unsent_with_the_cause(clock, hub, monkeypatch):
    monkeypatch.setattr(HOST_ATTRIBUTE, f"127.0.0.1:{reserve_port()}")
    with pytest.raises(TransportError, match="metadata server: ConnectionError") as error:
        call_in_reactor(PooledHttp(clock, hub.url, 1).send_request, "POST", "/api", "hub-token", None, 10)
    assert (error.value.sent, hub.posts) == (False, [])


def test_metadata_request_ignores_the_proxy(clock, metadata, monkeypatch):
    with serve_recording_proxy() as proxy:
        monkeypatch.setenv("http_proxy", f"http://{proxy.address}")
        assert get_bearer_token(load_transport_token(clock)) == metadata.token
    assert proxy.requests == []


def test_missing_extra_is_a_configuration_error(clock, monkeypatch):
    monkeypatch.setattr(transport_token, "find_spec", lambda name: None)
    with pytest.raises(ConfigError, match="SCION_TRANSPORT_AUDIENCE: needs the gcp extra"):
        load_transport_token(clock)
