"""Requests over real TLS on loopback."""

import ssl
import threading

import pytest
from twisted.internet.ssl import optionsForClientTLS

from bridge.http.client_request import CLOSE_TIMEOUT, BufferedRequest, TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.origin import Origin
from bridge.http.pool import HttpPool
from bridge.http.treq_client import TreqClient
from tests.support.certificates import CertificateAuthority
from tests.support.reactor import ClockedReactor, call_in_reactor, reactor
from tests.support.sockets import RecordingHandler, serve_http
from tests.support.waiting import wait_until


class Handler(RecordingHandler):
    def write_response(self):
        self.close_connection = self.path == "/dropped"
        if not self.close_connection:
            super().write_response()


def test_request_is_marked_sent_only_after_the_tls_handshake(tmp_path, monkeypatch):
    authority, context = CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue_certificate())
    pool = HttpPool(reactor, 1, 60)
    with serve_http(Handler, context, posts=[]) as server:
        origin = Origin("https", "localhost", server.server_port)
        endpoint = EndpointFactory(reactor).create_endpoint(origin)

        def send_post(path):
            return call_in_reactor(
                pool.send_request,
                endpoint,
                BufferedRequest("POST", path, {}, b"{}", reactor.seconds() + 20, 9),
            )

        with pytest.raises(TransportError, match="certificate") as untrusted:
            send_post("/untrusted")
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
        endpoint = EndpointFactory(reactor).create_endpoint(origin)
        with pytest.raises(TransportError) as dropped:
            send_post("/dropped")
        assert [send_post("/new").status, send_post("/kept").status] == [200, 200]
        call_in_reactor(pool.close)
    assert (untrusted.value.sent, dropped.value.sent) == (False, True)
    assert [path for path, _, _ in server.posts] == ["/dropped", "/new", "/kept"]


def test_connections_to_a_host_share_tls_options_and_are_each_verified(tmp_path, monkeypatch):
    authority, context = CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue_certificate())
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
    hosts = []

    def create_tls_options(host):
        hosts.append(host)
        return optionsForClientTLS(host)

    async def resolve_host(host):
        return ["127.0.0.1"]

    client = TreqClient(EndpointFactory(reactor, create_tls_options, resolve_host), reactor)
    monkeypatch.setenv("no_proxy", "*")
    with serve_http(RecordingHandler, context, posts=[]) as server:

        async def send_post(host):
            response = await client.start_request("POST", f"https://{host}:{server.server_port}", {})
            await response.read_body(1)

        for _ in range(2):
            call_in_reactor(send_post, "localhost")
            with pytest.raises(TransportError, match="for another host"):
                call_in_reactor(send_post, "other.test")
    assert (hosts, len(server.posts)) == (["localhost", "other.test"], 2)


class IdleHandler(RecordingHandler):
    """Answers one request, then neither reads nor closes until the server's `can_close` is set."""

    def handle(self):
        self.handle_one_request()
        assert self.server.can_close.wait(30)


@pytest.mark.parametrize("does_server_close", [False, True])
def test_idle_tls_connection_is_released_whether_or_not_the_server_closes(
    tmp_path, monkeypatch, does_server_close
):
    authority, context = CertificateAuthority(tmp_path), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(*authority.issue_certificate())
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
    clock, idle_timeout = ClockedReactor(), 1
    client = TreqClient(EndpointFactory(reactor), clock, 1, idle_timeout)
    with serve_http(IdleHandler, context, posts=[], can_close=threading.Event()) as server:

        async def send_post():
            response = await client.start_request("POST", f"https://127.0.0.1:{server.server_port}", {})
            await response.read_body(1)

        def count_connections():
            readers = call_in_reactor(reactor.getReaders)
            return sum(getattr(reader, "addr", None) == server.server_address for reader in readers)

        call_in_reactor(send_post)
        assert count_connections() == 1
        if does_server_close:
            server.can_close.set()
            wait_until(lambda: count_connections() == 0)
        clock.advance(idle_timeout)
        clock.advance(CLOSE_TIMEOUT)
        wait_until(lambda: count_connections() == 0)
        server.can_close.set()
