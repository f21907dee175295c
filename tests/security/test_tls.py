import socket
import ssl
from pathlib import Path

import httpx
import pytest
from msgspec.structs import replace

from bridge.config.snapshot import Auth, Tls
from bridge.protocol import operations as ops
from bridge.protocol.requests import TaskRequest
from tests.support.binding_clients import (
    ALICE,
    BINDING_CLIENTS,
    ServerClients,
    build_send_request,
    serve_http_and_grpc,
)
from tests.support.certificates import CertificateAuthority
from tests.support.mcp_client import post_tool_call
from tests.support.server_harness import SNAPSHOT


@pytest.fixture
def authority(tmp_path):
    return CertificateAuthority(tmp_path)


def build_tls_snapshot(authority, *, mutual=False, **sections):
    tls = Tls(*authority.issue_certificate(), authority.cert if mutual else "")
    return replace(SNAPSHOT, bridge=replace(SNAPSHOT.bridge, tls=tls), **sections)


def get_status(clients, binding_client, authority, pair=None, headers=ALICE):
    """Return the response status on a new connection, or None if the TLS handshake fails."""
    with ServerClients(clients.server, clients.grpc_port, authority, pair) as client:
        try:
            response = binding_client.call_operation(client, ops.EXTENDED_CARD, None, headers)
        except httpx.TransportError:
            return None
    return response.status if response.status != 503 else None


def test_certificate_identifies_same_caller_on_every_binding(tmp_path, authority):
    with serve_http_and_grpc(tmp_path, build_tls_snapshot(authority, mutual=True, auth=Auth())) as clients:

        def create_clients(name):
            return ServerClients(
                clients.server, clients.grpc_port, authority, authority.issue_certificate(name)
            )

        with (
            create_clients("billing") as first,
            create_clients("billing") as renewed,
            create_clients("sales") as other,
        ):
            request = TaskRequest(
                BINDING_CLIENTS[0].fetch_result(first, ops.SEND, build_send_request("hi"), {}).id
            )
            for binding_client in BINDING_CLIENTS:
                assert not binding_client.call_operation(renewed, ops.GET, request, {}).failed
                assert "There is no task" in str(
                    binding_client.call_operation(other, ops.GET, request, {}).body
                )
            arguments = {"agent": "demo/echo", "taskId": request.id}
            assert "completed" in post_tool_call(renewed.http, "", "get_task", arguments).text
            assert "There is no task" in post_tool_call(other.http, "", "get_task", arguments).text
        assert clients.server.backend.turns[0].caller.name == "billing"


def test_mutual_tls_requires_valid_certificate_and_api_key(tmp_path, authority, binding_client):
    valid_pair = authority.issue_certificate("client")
    invalid_pairs = [
        None,
        CertificateAuthority(tmp_path, "other-ca").issue_certificate("forged"),
        authority.issue_certificate("expired", days=-1),
    ]
    with serve_http_and_grpc(tmp_path, build_tls_snapshot(authority, mutual=True)) as clients:
        assert get_status(clients, binding_client, authority, valid_pair) == 200
        assert get_status(clients, binding_client, authority, valid_pair, {}) == 401
        assert [get_status(clients, binding_client, authority, pair) for pair in invalid_pairs] == [None] * 3


def test_a_renewal_needs_no_restart_and_drops_no_connection(tmp_path, authority, binding_client):
    snapshot, successor = build_tls_snapshot(authority), CertificateAuthority(tmp_path, "successor")
    renewed, tls = successor.issue_certificate("renewed"), snapshot.bridge.tls
    with (
        serve_http_and_grpc(tmp_path, snapshot) as clients,
        ServerClients(clients.server, clients.grpc_port, authority) as connected,
    ):
        assert binding_client.call_operation(connected, ops.EXTENDED_CARD, None).status == 200
        Path(renewed.cert).replace(tls.cert)
        assert (
            get_status(clients, binding_client, authority),
            get_status(clients, binding_client, successor),
        ) == (200, None)
        Path(renewed.key).replace(tls.key)
        assert (
            get_status(clients, binding_client, authority),
            get_status(clients, binding_client, successor),
        ) == (None, 200)
        assert binding_client.call_operation(connected, ops.EXTENDED_CARD, None).status == 200


def test_a_new_client_ca_replaces_the_old(tmp_path, authority, binding_client):
    old, new = CertificateAuthority(tmp_path, "old"), CertificateAuthority(tmp_path, "new")
    snapshot = replace(
        SNAPSHOT, bridge=replace(SNAPSHOT.bridge, tls=Tls(*authority.issue_certificate(), old.cert))
    )
    pairs = old.issue_certificate("before"), new.issue_certificate("after")
    with serve_http_and_grpc(tmp_path, snapshot) as clients:
        assert [get_status(clients, binding_client, authority, pair) for pair in pairs] == [200, None]
        Path(new.cert).replace(old.cert)
        assert [get_status(clients, binding_client, authority, pair) for pair in pairs] == [None, 200]


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_alpn_selects_http_1_1_and_resumed_session_keeps_caller(tmp_path, authority, version):
    context, session, resumed = (
        authority.create_client_context(authority.issue_certificate("client")),
        None,
        [],
    )
    context.set_alpn_protocols(["h2", "http/1.1"])
    context.maximum_version = version
    with serve_http_and_grpc(tmp_path, build_tls_snapshot(authority, mutual=True, auth=Auth())) as clients:
        for _ in range(2):
            tcp_socket = socket.create_connection(("127.0.0.1", clients.server.port), timeout=30)
            with context.wrap_socket(tcp_socket, server_hostname="localhost", session=session) as connection:
                connection.sendall(b"GET /agents HTTP/1.1\r\nHost: localhost\r\n\r\n")
                assert connection.recv(4096).startswith(b"HTTP/1.1 200")
                assert connection.selected_alpn_protocol() == "http/1.1"
                session = connection.session
                resumed.append(connection.session_reused)
    assert resumed == [False, True]
