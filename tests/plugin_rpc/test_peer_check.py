"""The peer check with each source of socket owners, and the peers that are exempt from it."""

import errno
import os
import socket
import sys
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import grpc
import pytest

from plugin_rpc import peer_check, socket_owner
from plugin_rpc import scion_broker_pb2 as pb
from plugin_rpc.broker import Peer
from plugin_rpc.errors import PortError
from plugin_rpc.host import dial_plugin
from plugin_rpc.peer_check import AllowedUsers, PeerCheck, PeerRejected
from plugin_rpc.settings import split_address
from tests.support.certificates import CertificateAuthority
from tests.support.os_users import NOBODY_UID, enter_network_namespace, forward_as_user, run_ip
from tests.support.reactor import call_in_reactor, reactor
from tests.support.waiting import wait_until

CONFIGURE = "/scion.broker.v1.BrokerService/Configure"

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it compares the lookups that Linux has")


@pytest.fixture(params=["sock_diag", "netlink_denied", "no_tcp_diag", "macos"])
def owner_source(request, monkeypatch):
    def deny_netlink(*_):
        raise OSError(errno.EAFNOSUPPORT, os.strerror(errno.EAFNOSUPPORT))

    if request.param == "sock_diag":
        for scan in ("scan_proc_net", "scan_processes"):
            monkeypatch.setattr(socket_owner, scan, None)
    elif request.param == "macos":
        monkeypatch.setattr(peer_check, "sys", type("Sys", (), {"platform": "darwin"}))
    else:
        request_socket = deny_netlink if request.param == "netlink_denied" else lambda *_: None
        monkeypatch.setattr(socket_owner, "_request_socket", request_socket)


@contextmanager
def open_connection(listen_host, connect_host):
    """Yield the client's socket and the accepted one."""
    family = socket.AF_INET6 if ":" in listen_host else socket.AF_INET
    is_dual_stack = listen_host.startswith("::ffff:")
    with (
        socket.create_server((listen_host, 0), family=family, dualstack_ipv6=is_dual_stack) as listener,
        socket.create_connection((connect_host, listener.getsockname()[1])) as client,
        listener.accept()[0] as accepted,
    ):
        yield client, accepted


def authorize_peer(connection, *rules):
    return call_in_reactor(PeerCheck(reactor, rules).authorize_peer, connection)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("listen_host", "connect_host"),
    [
        ("127.0.0.1", "127.0.0.1"),
        ("::1", "::1"),
        ("127.0.0.1", "::ffff:127.0.0.1"),
        ("::ffff:127.0.0.1", "127.0.0.1"),
    ],
)
def test_the_owner_is_found_until_the_peer_closes_its_socket(owner_source, listen_host, connect_host):
    with open_connection(listen_host, connect_host) as (client, accepted):
        assert authorize_peer(accepted).uid == os.geteuid()
        client.shutdown(socket.SHUT_WR)
        assert authorize_peer(accepted).uid == os.geteuid()
        client.close()
        with pytest.raises(PeerRejected, match="cannot be determined"):
            authorize_peer(accepted)


def test_another_users_process_is_rejected_unless_allowed(owner_source):
    with (
        socket.create_server(("127.0.0.1", 0)) as listener,
        forward_as_user(NOBODY_UID, f"127.0.0.1:{listener.getsockname()[1]}") as address,
        socket.create_connection(split_address(address)),
        listener.accept()[0] as accepted,
    ):
        with pytest.raises(PeerRejected, match="add nobody to the_setting"):
            authorize_peer(accepted, AllowedUsers(reactor, [], "the_setting"))
        assert authorize_peer(accepted, AllowedUsers(reactor, ["nobody"], "the_setting")).uid == NOBODY_UID


def test_a_listener_on_the_peers_port_is_not_the_peer():
    with open_connection("127.0.0.1", "127.0.0.1") as (_, accepted):
        local = socket_owner.Endpoint.parse(accepted.getsockname())
        with socket.create_server(("127.0.0.1", 0)) as listener:
            source = socket_owner.Endpoint.parse(listener.getsockname())
            assert socket_owner.query_sock_diag(source, local) is None


def test_additional_rule_can_reject_process_of_allowed_user():
    async def reject_this_process(owner):
        if owner.inode == os.fstat(client.fileno()).st_ino:
            raise PeerRejected("it is this process")

    with (
        open_connection("127.0.0.1", "127.0.0.1") as (client, accepted),
        pytest.raises(PeerRejected, match="this process"),
    ):
        authorize_peer(accepted, AllowedUsers(reactor, [], "the_setting"), reject_this_process)


@pytest.mark.parametrize("host", ["127.0.0.1", "198.51.100.1"])
def test_peers_of_a_socket_from_another_network_namespace_are_rejected(host):
    with ExitStack() as sockets:
        with enter_network_namespace():
            run_ip("address add 198.51.100.1/32 dev lo")
            _, accepted = sockets.enter_context(open_connection(host, host))
        with pytest.raises(PeerRejected):
            authorize_peer(accepted)


def test_scan_does_not_block_reactor_and_stopped_port_resets_pending_connection(open_port, monkeypatch):
    started, release, scan_proc_net = threading.Event(), threading.Event(), socket_owner.scan_proc_net

    def scan_when_released(*endpoints):
        started.set()
        assert release.wait(30)
        return scan_proc_net(*endpoints)

    monkeypatch.setattr(socket_owner, "_request_socket", lambda *_: None)
    monkeypatch.setattr(socket_owner, "scan_proc_net", scan_when_released)
    port = open_port()
    with socket.create_connection(split_address(port.address), 5) as client:
        assert started.wait(30)
        call_in_reactor(port.stop)
        release.set()
        with pytest.raises(ConnectionResetError):
            client.recv(1)


def test_a_client_certificate_replaces_the_user_check(open_port, broker, tmp_path):
    authority = CertificateAuthority(tmp_path)
    server, client = authority.issue_certificate(), authority.issue_certificate("hub")
    port = open_port(tls_cert_file=server.cert, tls_key_file=server.key, tls_client_ca_file=authority.cert)
    pem_files = (Path(path).read_bytes() for path in (authority.cert, client.key, client.cert))
    with (
        forward_as_user(NOBODY_UID, port.address) as address,
        grpc.secure_channel(address, grpc.ssl_channel_credentials(*pem_files)) as channel,
    ):
        channel.unary_unary(CONFIGURE)(b"", timeout=30)
    assert broker.peers == [Peer("certificate:CN=hub", "127.0.0.1")]


def test_tls_without_a_client_certificate_keeps_the_user_check(open_port, broker, tmp_path):
    authority = CertificateAuthority(tmp_path)
    server = authority.issue_certificate()
    port = open_port(tls_cert_file=server.cert, tls_key_file=server.key)
    credentials = grpc.ssl_channel_credentials(Path(authority.cert).read_bytes())
    with (
        forward_as_user(NOBODY_UID, port.address) as address,
        grpc.secure_channel(address, credentials) as channel,
        pytest.raises(grpc.RpcError),
    ):
        channel.unary_unary(CONFIGURE)(b"", timeout=30)
    with grpc.secure_channel(port.address, credentials) as channel:
        channel.unary_unary(CONFIGURE)(b"", timeout=30)
    assert broker.peers == [Peer("user:root", "127.0.0.1")]


@pytest.mark.parametrize(
    ("settings", "expected_error"),
    [
        ({"allowed_users": ("no-such-user",)}, "plugin.allowed_users: .* no OS user 'no-such-user'"),
        ({"allowed_users": ("0",), "id_token_audience": "a", "id_token_subjects": ("b",)}, "has no effect"),
    ],
)
def test_unusable_allowed_users_are_an_error(open_port, settings, expected_error):
    with pytest.raises(PortError, match=expected_error):
        open_port(**settings)


def test_internal_grpc_server_accepts_calls_only_from_relay(open_port, broker, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    link = call_in_reactor(dial_plugin, reactor, open_port().address, "grpc")
    [path] = wait_until(lambda: list(tmp_path.glob("plugin*/grpc")))
    assert path.parent.stat().st_mode & 0o777 == 0o700
    with grpc.insecure_channel(f"unix:{path}") as channel, pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(CONFIGURE)(pb.ConfigureRequest(config={"a": "b"}).SerializeToString(), timeout=30)
    assert caught.value.code() == grpc.StatusCode.PERMISSION_DENIED
    call_in_reactor(link.configure, {"c": "d"})
    call_in_reactor(link.close)
    assert broker.configs == [{"c": "d"}]
