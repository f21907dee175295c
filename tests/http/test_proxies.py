"""Each kind of outbound request through a proxy on loopback. No host name is resolved by DNS."""

import ssl
from contextlib import contextmanager
from ipaddress import ip_address

import pytest
from cryptography import x509

from bridge.backends.hub.http import PooledHttp
from bridge.http.client_request import TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.treq_client import TreqClient, fetch_trusted_document
from tests.support.certificates import LOOPBACK, CertificateAuthority
from tests.support.proxies import run_tinyproxy, serve_recording_proxy
from tests.support.reactor import call_in_reactor, reactor
from tests.support.sockets import RecordingHandler, reserve_port, serve_http
from tests.support.webhook_receiver import build_guard, post_webhook

# A loopback address that does not bypass the proxy.
PROXIED_HOST = "127.0.0.2"
AUTHORIZATION = "Basic YW5uOnNlY3JldA=="


class Handler(RecordingHandler):
    def do_GET(self):
        self.server.posts.append((self.path, self.headers, b""))
        self.write_response()


@pytest.fixture
def tls(tmp_path, monkeypatch):
    authority, context = CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    names = [*LOOPBACK, x509.DNSName("agent.test"), x509.IPAddress(ip_address(PROXIED_HOST))]
    context.load_cert_chain(*authority.issue_certificate(alternative_names=names))
    monkeypatch.setenv("SSL_CERT_FILE", authority.cert)
    return context


@pytest.fixture
def proxied_server(monkeypatch):
    @contextmanager
    def serve(tls=None, proxy_tls=None, host="127.0.0.1"):
        with (
            serve_http(Handler, tls, host=host, posts=[]) as server,
            serve_recording_proxy(server.server_port, proxy_tls) as proxy,
        ):
            set_proxy(monkeypatch, f"{'https' if proxy_tls else 'http'}://ann:secret@{proxy.address}")
            yield server, proxy

    return serve


def set_proxy(monkeypatch, url):
    monkeypatch.setenv("HTTP_PROXY", url)
    monkeypatch.setenv("HTTPS_PROXY", url)


def post_with_treq(url):
    async def send_post():
        response = await TreqClient(EndpointFactory(reactor), reactor).start_request("POST", url, {}, b"{}")
        await response.read_body(10_000)
        return response.status

    return call_in_reactor(send_post)


def post_to_hub(url):
    http = PooledHttp(reactor, url, 1)
    try:
        return call_in_reactor(http.send_request, "POST", "/api", "hub-token", None, 20).status
    finally:
        call_in_reactor(http.close)


def list_request_lines(proxy):
    return [line for line, _ in proxy.requests]


def test_http_request_is_sent_in_absolute_form(proxied_server):
    with proxied_server() as (_, proxy):
        assert post_with_treq("http://agent.test:80/a?b=c#d") == 200
    [(line, headers)] = proxy.requests
    assert line == "POST http://agent.test/a?b=c"
    assert (headers["Host"], headers["Proxy-Authorization"]) == ("agent.test", AUTHORIZATION)


@pytest.mark.parametrize("send_post", [post_with_treq, post_to_hub])
@pytest.mark.parametrize("is_proxy_secure", [False, True])
def test_https_request_is_tunneled_and_credentials_stay_apart(
    proxied_server, tls, send_post, is_proxy_secure
):
    with proxied_server(tls, tls if is_proxy_secure else None) as (server, proxy):
        assert send_post("https://agent.test:443") == 200
    [(line, connect_headers)], [(_, headers, _)] = proxy.requests, server.posts
    assert (line, connect_headers["Proxy-Authorization"]) == ("CONNECT agent.test:443", AUTHORIZATION)
    assert connect_headers["Authorization"] is None
    assert (headers["Host"], headers["Accept"], headers["Proxy-Authorization"]) == ("agent.test", "*/*", None)


@pytest.mark.parametrize("send_post", [post_with_treq, post_to_hub])
def test_certificate_is_verified_inside_the_tunnel(proxied_server, tls, send_post):
    with proxied_server(tls) as (server, _), pytest.raises(TransportError) as error:
        send_post("https://other.test")
    assert (error.value.sent, server.posts) == (False, [])


def test_hub_token_and_key_set_never_pass_a_proxy_in_cleartext(proxied_server):
    with proxied_server(host=PROXIED_HOST) as (server, proxy):
        url = f"http://{PROXIED_HOST}:{server.server_port}"
        assert post_to_hub(url) == 200
        assert call_in_reactor(fetch_trusted_document, reactor, url, 20) == b""
    assert (len(server.posts), proxy.requests) == (2, [])


def test_loopback_bypasses_the_proxy(proxied_server):
    with proxied_server() as (server, proxy):
        for host in ("localhost", "127.0.0.1"):
            assert post_with_treq(f"http://{host}:{server.server_port}") == 200
    assert [headers["Proxy-Authorization"] for _, headers, _ in server.posts] == [None, None]
    assert proxy.requests == []


@pytest.mark.parametrize(
    ("send_post", "scheme"), [(post_with_treq, "http"), (post_with_treq, "https"), (post_to_hub, "https")]
)
def test_proxy_failure_is_named_and_the_request_is_unsent(proxied_server, monkeypatch, send_post, scheme):
    def check_failure(message):
        with pytest.raises(TransportError, match=message) as error:
            send_post(f"{scheme}://agent.test")
        assert not error.value.sent
        assert "secret" not in str(error.value)

    with proxied_server() as (_, proxy):
        proxy.status = 407
        check_failure(f"the proxy {proxy.address} answered .*HTTP 407")
    set_proxy(monkeypatch, f"ann:secret@127.0.0.1:{reserve_port()}")
    check_failure("the proxy .* cannot be reached")
    set_proxy(monkeypatch, "socks5://ann:secret@127.0.0.1")
    check_failure(f"{scheme.upper()}_PROXY must be")


@pytest.mark.parametrize("scheme", ["http", "https"])
def test_webhook_is_tunneled_to_the_checked_address(proxied_server, tls, scheme):
    with proxied_server(tls if scheme == "https" else None) as (server, proxy):
        assert post_webhook(f"{scheme}://agent.test:8443/hook", build_guard([PROXIED_HOST])) is None
    assert list_request_lines(proxy) == [f"CONNECT {PROXIED_HOST}:8443"]
    assert [(path, headers["Host"]) for path, headers, _ in server.posts] == [("/hook", "agent.test:8443")]


@pytest.mark.parametrize("scheme", ["http", "https"])
@pytest.mark.parametrize("host", ["agent.test", PROXIED_HOST])
def test_proxy_is_not_contacted_for_a_forbidden_webhook(proxied_server, scheme, host):
    with proxied_server() as (_, proxy):
        assert post_webhook(f"{scheme}://{host}/", build_guard([PROXIED_HOST], allow=())).reason == "address"
    assert proxy.requests == []


def test_webhook_that_resolves_to_loopback_does_not_reach_the_proxy_host(proxied_server):
    with proxied_server() as (server, proxy):
        assert post_webhook(f"http://agent.test:{server.server_port}/") is None
    assert (len(server.posts), proxy.requests) == (1, [])


def test_webhook_rejected_by_the_proxy_tries_each_address_and_is_retried(proxied_server):
    with proxied_server() as (_, proxy):
        proxy.status = 403
        failure = post_webhook("https://agent.test/", build_guard([PROXIED_HOST, "127.0.0.3"]))
    assert list_request_lines(proxy) == [f"CONNECT {PROXIED_HOST}:443", "CONNECT 127.0.0.3:443"]
    assert failure.detail == f"the proxy {proxy.address} answered CONNECT with HTTP 403"
    assert (failure.retry, failure.is_endpoint_down) == (True, True)


@pytest.mark.slow
def test_requests_pass_through_tinyproxy(tmp_path, monkeypatch, tls):
    with (
        run_tinyproxy(tmp_path, "ann", "secret") as (address, log_path),
        serve_http(Handler, host=PROXIED_HOST, posts=[]) as plain,
        serve_http(Handler, tls, host=PROXIED_HOST, posts=[]) as secure,
    ):
        plain_url = f"http://{PROXIED_HOST}:{plain.server_port}/a"
        secure_url = f"https://{PROXIED_HOST}:{secure.server_port}"
        set_proxy(monkeypatch, address)
        with pytest.raises(TransportError, match="HTTP 407"):
            post_with_treq(secure_url)
        set_proxy(monkeypatch, f"http://ann:secret@{address}")
        assert [post_with_treq(plain_url), post_with_treq(secure_url), post_to_hub(secure_url)] == [200] * 3
        for url in (f"http://agent.test:{plain.server_port}", f"https://agent.test:{secure.server_port}"):
            assert post_webhook(url, build_guard([PROXIED_HOST])) is None
        log = log_path.read_text()
    assert (log.count(f"POST {plain_url} "), log.count(f"CONNECT {PROXIED_HOST}:")) == (1, 5)
    assert (len(plain.posts), len(secure.posts)) == (2, 3)
