"""The resident memory of a real server process whose clients disconnect, or do not read."""

import socket
import sys
from contextlib import closing

import pytest
from a2a.types import a2a_pb2
from google.protobuf.json_format import ParseDict

from bridge.config.snapshot import MIB
from tests.support.bridge import API_KEY, LOOPBACK_WEBHOOKS
from tests.support.server_harness import build_envelope, build_raw_post, build_send_params, read_until
from tests.support.server_process import AGENT_PATH, GRPC_METADATA, run_server
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")]

OUTPUT_BYTES = 8 * MIB
CLIENT_COUNT = 32
BUFFER_LIMIT = {"response_buffer_bytes": 2 * OUTPUT_BYTES}
# Less than one copy for each client, and more than the budget plus the copies of concurrent conversions.
MAX_GROWTH = CLIENT_COUNT * OUTPUT_BYTES * 3 // 4
OPERATIONS = ["GetTask", "SendMessage", "SendStreamingMessage", "SubscribeToTask", "resume"]
GRPC_REQUESTS = {
    "GetTask": a2a_pb2.GetTaskRequest,
    "SendMessage": a2a_pb2.SendMessageRequest,
    "SendStreamingMessage": a2a_pb2.SendMessageRequest,
    "SubscribeToTask": a2a_pb2.SubscribeToTaskRequest,
}


def create_large_task(server, size=OUTPUT_BYTES):
    task_id = server.send_message(f"pause {size}", wait=False)["id"]
    wait_until(lambda: server.get_task(task_id).get("artifacts"))
    return task_id


def build_request(operation, task_id, size):
    """Return the method, parameters and headers of a call whose response holds `size` bytes of output."""
    if operation.startswith("Send"):
        return operation, build_send_params(f"complete {size}"), {}
    if operation == "resume":
        return "SubscribeToTask", {"id": task_id}, {"last-event-id": "1"}
    return operation, {"id": task_id}, {}


class HttpClient:
    def __init__(self, server, method, params, headers):
        self._connection = server.connect()
        lines = [f"{name}: {value}" for name, value in headers.items()]
        request = build_raw_post(build_envelope(method, params), *lines, path=AGENT_PATH, key=API_KEY)
        self._connection.sendall(request)

    def disconnect_during_output(self):
        read_until(self._connection, b"x" * 1000)
        self.close()

    def close(self):
        self._connection.close()


class GrpcClient:
    """Calls every method as a stream, so that grpcio does not read the response automatically."""

    def __init__(self, server, method, params, headers):
        self._channel = server.open_channel()
        request = ParseDict(params, GRPC_REQUESTS[method]()).SerializeToString()
        invoke = self._channel.unary_stream(f"/lf.a2a.v1.A2AService/{method}")
        self._call = invoke(request, metadata=(*GRPC_METADATA, *headers.items()), timeout=120)

    def close(self):
        self._channel.close()


CLIENTS = {"http": HttpClient, "grpc": GrpcClient}


def start_call(server, binding, operation, task_id, size=OUTPUT_BYTES):
    return CLIENTS[binding](server, *build_request(operation, task_id, size))


def wait_until_idle(server):
    """Return once the process has used less than 10 ms of CPU time in 30 consecutive polls."""
    cpu_ticks = []

    def is_idle():
        with open(f"/proc/{server.process.pid}/stat") as stat:
            cpu_ticks.append(sum(map(int, stat.read().rpartition(")")[2].split()[11:13])))
        return len(cpu_ticks) > 30 and cpu_ticks[-1] - cpu_ticks[-30] <= 1

    wait_until(is_idle, 120)


def test_a_disconnect_releases_the_response(tmp_path):
    with run_server(tmp_path, limits={"response_buffer_bytes": 0}) as server:
        task_id = create_large_task(server)
        baseline = server.get_memory()
        for operation in ("GetTask", "SubscribeToTask", "resume"):
            for _ in range(CLIENT_COUNT):
                start_call(server, "http", operation, task_id).disconnect_during_output()
            wait_until_idle(server)
            assert server.get_memory() - baseline < MAX_GROWTH, operation


def abandon_upload(server):
    with server.connect() as connection:
        head = build_raw_post(None, f"Content-Length: {OUTPUT_BYTES + 1}", path=AGENT_PATH, key=API_KEY)
        connection.sendall(head + b" " * OUTPUT_BYTES)
        connection.shutdown(socket.SHUT_WR)
        assert connection.recv(1) == b""


def exceed_task_limit(server):
    assert (
        server.call_rpc("SendMessage", build_send_params("wait", {"text": "x" * OUTPUT_BYTES})).status_code
        == 429
    )


def abandon_blocking_send(server):
    """A repeated messageId is deduplicated to one task, which holds one copy of the message."""
    params = build_send_params("wait", {"text": "x" * OUTPUT_BYTES}, message={"messageId": "same"})
    with closing(HttpClient(server, "SendMessage", params, {})):
        server.call_rpc("SendMessage", params | {"configuration": {"returnImmediately": True}})


@pytest.mark.parametrize("fail_request", [abandon_upload, exceed_task_limit, abandon_blocking_send])
def test_a_request_that_fails_is_released(tmp_path, fail_request):
    with run_server(tmp_path, limits={"tasks_per_caller": 1}) as server:
        abandon_blocking_send(server)
        baseline = server.get_memory()
        for _ in range(CLIENT_COUNT):
            fail_request(server)
        wait_until_idle(server)
        assert server.get_memory() - baseline < MAX_GROWTH


def start_unread_calls(server, binding, operation, task_id, count, size=OUTPUT_BYTES):
    """Sends run one at a time, so that the agent's own output is not measured."""
    clients, completed = [], {"status": "TASK_STATE_COMPLETED", "pageSize": 1}
    for _ in range(count):
        clients.append(start_call(server, binding, operation, task_id, size))
        if operation.startswith("Send"):
            wait_until(
                lambda: server.call_rpc("ListTasks", completed).json()["result"]["totalSize"] == len(clients)
            )
        else:
            server.call_rpc("ListTasks", completed)
    wait_until_idle(server)
    return clients


@pytest.mark.parametrize("binding", CLIENTS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_unread_responses_are_bounded(tmp_path, binding, operation):
    with run_server(tmp_path, limits=BUFFER_LIMIT) as server:
        task_id = create_large_task(server)
        baseline = server.get_memory()
        clients = start_unread_calls(server, binding, operation, task_id, CLIENT_COUNT)
        assert server.get_memory("VmHWM") - baseline < MAX_GROWTH
        for client in clients:
            client.close()
        wait_until(lambda: server.get_metric("a2a_bridge_response_buffer_bytes") == 0)


def test_bodies_that_webhook_receivers_do_not_read_are_bounded(tmp_path):
    with (
        run_server(
            tmp_path, limits=BUFFER_LIMIT | {"webhooks_per_task": 0}, push=LOOPBACK_WEBHOOKS
        ) as server,
        socket.create_server(("127.0.0.1", 0)) as receiver,
    ):
        task_id = create_large_task(server)
        baseline = server.get_memory()
        for index in range(CLIENT_COUNT):
            config = {"url": f"http://127.0.0.1:{receiver.getsockname()[1]}/{index}"}
            params = {"taskId": task_id, "pushNotificationConfig": config}
            assert "result" in server.call_rpc("tasks/pushNotificationConfig/set", params).json()
        server.call_rpc("CancelTask", {"id": task_id})  # each 0.3 webhook gets the whole task
        wait_until_idle(server)
        assert server.get_memory("VmHWM") - baseline < MAX_GROWTH
