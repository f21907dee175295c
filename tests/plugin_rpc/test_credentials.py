"""TLS, client certificates and ID tokens, tested with a grpc-go client."""

import json
import socket
import ssl
import time
from pathlib import Path

import grpc
import jwt
import pytest
from cryptography.hazmat.primitives.asymmetric import rsa
from grpc_health.v1 import health_pb2, health_pb2_grpc
from twisted.web.resource import Resource
from twisted.web.server import Site

from bridge.http.treq_client import fetch_trusted_document
from plugin_rpc import id_tokens, yamux
from plugin_rpc.errors import PortError
from plugin_rpc.settings import PortSettings, split_address
from tests.support.certificates import CertificateAuthority
from tests.support.go_host import GoError
from tests.support.os_users import NOBODY_UID, forward_as_user
from tests.support.reactor import ClockedReactor, call_in_reactor, reactor
from tests.support.sockets import serve_stalled_response

AUDIENCE = "https://bridge.example"
HUB_ACCOUNT = "hub@project.example"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run builds the host


@pytest.fixture
def root(tmp_path):
    return CertificateAuthority(tmp_path, "root")


@pytest.fixture
def tls(root):
    server = root.issue_certificate()
    return {"tls_cert_file": server.cert, "tls_key_file": server.key}


def get_localhost_address(port):
    return port.address.replace("127.0.0.1", "localhost")


def can_ping_netrpc_over_tls(port, root, client=None):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.load_verify_locations(root.cert)
    if client:
        context.load_cert_chain(*client)
    tcp_socket = socket.create_connection(split_address(port.address))
    with context.wrap_socket(tcp_socket, server_hostname="localhost") as tls_socket:
        try:
            tls_socket.sendall(yamux.HEADER.pack(0, yamux.PING, yamux.SYN, 0, 0))
            return bool(tls_socket.recv(100))
        except OSError:
            return False


def test_tls_port_rejects_cleartext(go, open_port, broker, root, tls):
    port = open_port(**tls)
    go.dial_plugin(get_localhost_address(port), "grpc", ca_file=root.cert)(
        "publish", message={"Msg": "x" * 2_000_000}
    )
    for protocol in ("grpc", "netrpc"):
        with pytest.raises(GoError):
            go.dial_plugin(port.address, protocol)("publish", message={})
    assert len(broker.published) == 1


def test_client_certificate_is_required_for_both_protocols(go, open_port, broker, root, tls, tmp_path):
    port = open_port(**tls, tls_client_ca_file=root.cert)
    hub, untrusted_client = (
        root.issue_certificate("hub"),
        CertificateAuthority(tmp_path, "other").issue_certificate("stranger"),
    )

    def publish_message(client):
        files = {"cert_file": client.cert, "key_file": client.key} if client else {}
        go.dial_plugin(get_localhost_address(port), "grpc", ca_file=root.cert, **files)("publish", message={})

    for client in (None, untrusted_client):
        with pytest.raises(GoError):
            publish_message(client)
        assert not can_ping_netrpc_over_tls(port, root, client)
    assert broker.link_changes == []
    publish_message(hub)
    assert can_ping_netrpc_over_tls(port, root, hub)
    assert len(broker.published) == 1


def test_invalid_tls_file_error_names_the_file(open_port, root, tls, tmp_path):
    other = root.issue_certificate("other")
    for change, reason in [
        ({"tls_key_file": None}, "needs both"),
        ({"tls_key_file": other.key}, "is not that of"),
        ({"tls_key_file": root.cert}, "key .*root.pem is not unencrypted PEM"),
        ({"tls_client_ca_file": tmp_path / "absent"}, "client CA .*absent: No such file"),
        ({"tls_client_ca_file": other.key}, "client CA .* is not"),
    ]:
        with pytest.raises(PortError, match=reason):
            open_port(**tls | change)
    with pytest.raises(PortError, match="needs both"):
        open_port(tls_client_ca_file=root.cert)


def test_pem_files_may_have_a_bom_and_crlf(open_port, root, tls):
    for path in map(Path, tls.values()):
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert can_ping_netrpc_over_tls(open_port(**tls), root)


class FakeGoogle(Resource):
    isLeaf = True
    key, other_key = (rsa.generate_private_key(65537, 2048) for _ in range(2))

    def __init__(self):
        self.published = {"first": self.key}
        self.fetch_count = 0

    def render_GET(self, request):
        self.fetch_count += 1
        to_jwk = jwt.algorithms.RSAAlgorithm.to_jwk
        keys = [
            to_jwk(key.public_key(), as_dict=True) | {"kid": name} for name, key in self.published.items()
        ]
        return json.dumps({"keys": keys}).encode()

    def mint_token(self, key=key, kid="first", algorithm="RS256", **changes):
        claims = {
            "iss": "https://accounts.google.com",
            "aud": AUDIENCE,
            "sub": "1234",
            "email": HUB_ACCOUNT,
            "email_verified": True,
            "exp": time.time() + 600,
        } | changes
        return jwt.encode(
            {k: v for k, v in claims.items() if v is not None},
            None if algorithm == "none" else jwt.Key.load(key, algorithm),
            algorithm,
            {"kid": kid},
        )


@pytest.fixture
def google():
    fake = FakeGoogle()
    listener = call_in_reactor(reactor.listenTCP, 0, Site(fake), interface="127.0.0.1")
    fake.settings = {
        "fetch_document": fetch_trusted_document,
        "id_token_audience": AUDIENCE,
        "id_token_subjects": (HUB_ACCOUNT.upper(), "42"),
        "id_token_keys_url": f"http://127.0.0.1:{listener.getHost().port}/certs",
    }
    yield fake
    call_in_reactor(listener.stopListening)


def test_an_id_token_replaces_the_user_check_and_identifies_the_peer(open_port, broker, google):
    port = open_port(**google.settings)
    with forward_as_user(NOBODY_UID, port.address) as address, grpc.insecure_channel(address) as channel:
        configure = channel.unary_unary("/scion.broker.v1.BrokerService/Configure")
        for token in (google.mint_token(), google.mint_token(sub="42", email=None)):
            configure(b"", metadata=[("authorization", f"Bearer {token}")], timeout=30)
    assert [peer.identity for peer in broker.peers] == [f"token:{HUB_ACCOUNT}", "token:42"]


def test_only_valid_token_of_allowed_subject_is_accepted(go, open_port, broker, google):
    port = open_port(**google.settings)
    for token in [
        "",
        "garbage",
        google.mint_token(aud="https://other.example"),
        google.mint_token(iss="https://issuer.example"),
        google.mint_token(exp=time.time() - 600),
        google.mint_token(exp=None),
        google.mint_token(email="other@project.example"),
        google.mint_token(email_verified=False),
        google.mint_token(key=google.other_key),
        google.mint_token(kid="made up"),
        google.mint_token(key=None, algorithm="none"),
        google.mint_token(key="s" * 32, algorithm="HS256"),
    ]:
        with pytest.raises(GoError, match="Unauthenticated"):
            go.dial_plugin(port.address, "grpc", token=token)("publish", message={})
    assert (broker.published, broker.link_changes) == ([], [])
    for token in (google.mint_token(), google.mint_token(sub="42", email=None)):
        go.dial_plugin(port.address, "grpc", token=token)("publish", message={})
    assert (len(broker.published), google.fetch_count) == (2, 1)


def test_a_large_token_authenticates_every_time(open_port, google):
    metadata = [("authorization", f"Bearer {google.mint_token(groups='g' * 10_000)}")]
    with grpc.insecure_channel(open_port(**google.settings).address) as channel:
        for _ in range(20):
            assert channel.unary_unary("/scion.broker.v1.BrokerService/GetInfo")(b"", metadata=metadata)


def test_netrpc_is_rejected_when_id_token_is_required(go, open_port, google, root, tls):
    with pytest.raises(GoError):
        go.dial_plugin(open_port(**google.settings).address)
    port = open_port(**google.settings, **tls)
    assert not can_ping_netrpc_over_tls(port, root)
    assert go.dial_plugin(get_localhost_address(port), "grpc", ca_file=root.cert, token=google.mint_token())(
        "info"
    )


def test_health_check_requires_no_token_and_does_not_change_link_state(open_port, broker, google):
    with grpc.insecure_channel(open_port(**google.settings).address) as channel:
        reply = health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
    assert (reply.status, broker.link_changes) == (reply.SERVING, [])


def test_keys_rotate_expire_and_stay_cached_on_fetch_failure(google):
    clock = ClockedReactor()
    checker = id_tokens.IdTokenChecker(clock, PortSettings(**google.settings))

    def verify_token(elapsed_seconds, published, **token):
        clock.advance(elapsed_seconds)
        google.published = published
        call_in_reactor(checker.verify_token, f"Bearer {google.mint_token(**token)}")

    first, second = {"first": google.key}, {"second": google.other_key}
    refetch_interval, ttl = id_tokens.MIN_REFETCH_INTERVAL, id_tokens.KEY_SET_TTL
    with pytest.raises(id_tokens.KeysUnavailable):
        verify_token(0, {})
    verify_token(refetch_interval, first)
    verify_token(refetch_interval, first | second, key=google.other_key, kid="second")
    verify_token(ttl + 1, {})
    with pytest.raises(id_tokens.TokenRejected):
        verify_token(refetch_interval, second)
    assert google.fetch_count == 5


@pytest.mark.parametrize(("size", "seconds"), [(1, id_tokens.FETCH_TIMEOUT), (2 * 1024 * 1024, 0)])
def test_stalled_or_oversized_key_set_response_is_aborted(google, size, seconds):
    clock = ClockedReactor()
    with serve_stalled_response(b" " * size) as server:
        url = {"id_token_keys_url": f"http://127.0.0.1:{server.server_port}/certs"}
        checker = id_tokens.IdTokenChecker(clock, PortSettings(**google.settings | url))
        with pytest.raises(id_tokens.KeysUnavailable):
            clock.run_past_timeout(
                server.request_received, seconds, checker.verify_token, f"Bearer {google.mint_token()}"
            )
        assert server.disconnected.wait(10)
