"""A real server process with 1,024 file descriptors, and clients that hold more sockets than that."""

import os
import resource
import sys
from contextlib import suppress

import grpc
import pytest
from a2a.types import a2a_pb2, a2a_pb2_grpc

from bridge.app.sockets import raise_file_limit
from tests.support.bridge import API_KEY
from tests.support.certificates import CertificateAuthority
from tests.support.server_harness import build_envelope, build_raw_post, read_until
from tests.support.server_process import AGENT_PATH, GRPC_METADATA, run_server
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


DESCRIPTOR_LIMIT = 1024
SOCKET_COUNT = 1200
LIST_TASKS = build_raw_post(build_envelope("ListTasks"), path=AGENT_PATH, key=API_KEY)
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000 04 00 00000000")


@pytest.fixture(autouse=True)
def allow_many_client_sockets():
    raise_file_limit()


@pytest.fixture
def server(tmp_path):
    with run_server(tmp_path, descriptor_limit=DESCRIPTOR_LIMIT) as server:
        yield server


def open_sockets(server, port, first_bytes=b"", count=SOCKET_COUNT):
    for _ in range(count):
        with suppress(ConnectionError):
            server.connect(port).sendall(first_bytes)


def assert_serves_http(connection):
    connection.sendall(LIST_TASKS)
    assert b"totalSize" in read_until(connection, b"}}")


def list_tasks_on_grpc(channel):
    stub = a2a_pb2_grpc.A2AServiceStub(channel)
    return stub.ListTasks(a2a_pb2.ListTasksRequest(), metadata=GRPC_METADATA, timeout=8, wait_for_ready=True)


@pytest.mark.parametrize(
    "first_bytes",
    [
        b"",
        b"POST / HTTP/1.1\r\nHost:",
        b"GET /healthz HTTP/1.1\r\n\r\n",
        build_raw_post(None, "Content-Length: 1000", path=AGENT_PATH, key=""),
    ],
    ids=["silent", "partial head", "public route", "rejected with a pending body"],
)
def test_unauthenticated_http_sockets_do_not_block_callers(server, first_bytes):
    authenticated = server.connect()
    assert_serves_http(authenticated)
    open_sockets(server, server.http_port, first_bytes)
    assert server.send_message("complete 1")["status"]["state"] == "TASK_STATE_COMPLETED"
    assert_serves_http(authenticated)
    list_tasks_on_grpc(server.open_channel())
    assert server.log.count("limits.connections") == 1
    assert "EMFILE" not in server.log


def test_sockets_without_a_tls_handshake_do_not_block_callers(tmp_path):
    authority = CertificateAuthority(tmp_path)
    tls = {"tls": authority.issue_certificate()._asdict()}
    with run_server(tmp_path, descriptor_limit=DESCRIPTOR_LIMIT, bridge=tls) as server:
        open_sockets(server, server.http_port)
        context = authority.create_client_context()
        with context.wrap_socket(server.connect(), server_hostname="localhost") as connection:
            assert_serves_http(connection)


@pytest.mark.skipif(sys.platform != "linux", reason="needs a second loopback address")
def test_one_address_cannot_evict_a_new_connection_of_another(server):
    new_connection = server.connect(source_host="127.0.0.2")
    open_sockets(server, server.http_port)
    assert_serves_http(server.connect())
    assert_serves_http(new_connection)


def test_idle_authenticated_connections_are_evicted_at_the_limit(tmp_path):
    with run_server(tmp_path, limits={"connections": 3}) as server:
        for _ in range(3):
            assert_serves_http(server.connect())
        wait_until(lambda: server.call_rpc("ListTasks", {}).is_success, timeout=10)


@pytest.mark.parametrize("first_bytes", [b"", HTTP2_PREFACE], ids=["silent", "greeting only"])
def test_unauthenticated_grpc_sockets_do_not_block_callers(server, first_bytes):
    task_id = server.send_message("wait", wait=False)["id"]
    stub = a2a_pb2_grpc.A2AServiceStub(server.open_channel())
    stream = stub.SubscribeToTask(a2a_pb2.SubscribeToTaskRequest(id=task_id), metadata=GRPC_METADATA)
    next(stream)
    open_sockets(server, server.grpc_port, first_bytes)
    assert_serves_http(server.connect())
    assert list_tasks_on_grpc(server.open_channel()).total_size == 1
    server.call_rpc("CancelTask", {"id": task_id})
    assert list(stream)[-1].status_update.status.state == a2a_pb2.TASK_STATE_CANCELED
    assert stream.code() == grpc.StatusCode.OK
    assert "The gRPC port has" in server.log


@pytest.mark.skipif(sys.platform != "linux", reason="needs prlimit")
def test_a_failed_accept_is_logged(server):
    assert_serves_http(server.connect())
    open_descriptors = set(map(int, os.listdir(f"/proc/{server.process.pid}/fd")))
    lowest_free = min(set(range(DESCRIPTOR_LIMIT)) - open_descriptors)
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (lowest_free, DESCRIPTOR_LIMIT))
    server.connect()
    assert "ulimit -n" in server.wait_for_log("EMFILE")["msg"]
    resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (DESCRIPTOR_LIMIT, DESCRIPTOR_LIMIT))
    assert_serves_http(server.connect())
    assert server.log.count("Cannot accept") == 1
