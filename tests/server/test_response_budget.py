"""Server behavior while unread responses fill `limits.response_buffer_bytes`, on a fake clock."""

import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import grpc
import pytest
from a2a.types import a2a_pb2
from twisted.logger import formatEvent

from bridge.config.snapshot import MIB
from tests.support.grpc_harness import (
    CHANNEL_OPTIONS,
    ECHO_METADATA,
)
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import (
    OTHER_KEY,
    build_envelope,
    build_raw_post,
    build_send_params,
    build_send_params_0_3,
    get_state,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


# Larger than the kernel's socket buffers.
UNREAD_TEXT = "x" * (8 * MIB)
LARGE_TEXT = "y" * 200_000


@pytest.fixture
def executor():
    executor = ThreadPoolExecutor()
    yield executor
    executor.shutdown(wait=False)


def create_working_task(server, *chunks):
    task_id = server.start_blocked_task()
    server.emit_chunks(task_id, *chunks)
    wait_until(lambda: server.call_method("GetTask", {"id": task_id}).get("artifacts"))
    return task_id


def count_waiters(server):
    return call_in_reactor(lambda: sum(map(len, server.gateway.response_budget._waiters.values())))


def count_stalled_writers(server):
    holders = server.gateway.response_budget._holders
    return call_in_reactor(lambda: sum(holder.stalls_at < float("inf") for holder in holders))


def open_unread_response(server, task_id):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
    connection.settimeout(30)
    connection.connect(("127.0.0.1", server.port))
    connection.sendall(build_raw_post(build_envelope("GetTask", {"id": task_id})))
    return connection


@contextmanager
def fill_budget(server):
    """Hold the whole budget with one unread response until the block ends."""
    task_id = create_working_task(server, UNREAD_TEXT)
    server.update_config("limits", response_buffer_bytes=MIB)
    with open_unread_response(server, task_id) as connection:
        wait_until(lambda: count_stalled_writers(server))
        yield connection, task_id


def run_after_waiting(server, executor, function):
    """Return the result of `function`, which must first wait for the budget."""
    with fill_budget(server):
        future = executor.submit(function)
        wait_until(lambda: count_waiters(server) == 1)
    result = future.result(30)
    wait_until(lambda: server.get_metric("response_buffer_bytes") == 0)
    return result


def read_stream(server, method, params, **options):
    with server.open_stream(method, params, **options) as stream:
        return list(stream)


@pytest.mark.parametrize("method", ["GetTask", "tasks/get", "ListTasks"])
def test_a_read_that_waited_returns_the_same_result(server, executor, method):
    task = server.call_method("SendMessage", build_send_params(LARGE_TEXT))["task"]
    params = {"contextId": task["contextId"]} if method == "ListTasks" else {"id": task["id"]}
    expected = server.call_method(method, params | {"includeArtifacts": True})
    actual = run_after_waiting(
        server, executor, lambda: server.call_method(method, params | {"includeArtifacts": True})
    )
    assert actual == expected


@pytest.mark.parametrize(
    ("method", "params"),
    [
        ("SendMessage", build_send_params(LARGE_TEXT)),
        ("SendMessage", build_send_params(LARGE_TEXT, historyLength=0)),
        ("message/send", build_send_params_0_3(LARGE_TEXT)),
    ],
    ids=["1.0", "no history", "0.3"],
)
def test_a_send_that_waited_runs_once_and_returns_its_task(server, executor, method, params):
    result = run_after_waiting(server, executor, lambda: server.call_method(method, params))
    task = result.get("task", result)
    assert len(server.backend.turns) == 2  # the other one is that of `fill_budget`
    assert task["artifacts"][0]["parts"][0]["text"] == LARGE_TEXT
    assert bool(task.get("history")) == ("historyLength" not in params["configuration"])


def test_a_streaming_send_that_waited_misses_no_event(server, executor):
    actual = run_after_waiting(
        server, executor, lambda: read_stream(server, "SendStreamingMessage", build_send_params(LARGE_TEXT))
    )
    task_id = actual[0][1]["result"]["task"]["id"]
    assert actual == read_stream(server, "SubscribeToTask", {"id": task_id}, headers={"Last-Event-ID": "0"})


@pytest.mark.parametrize("method", ["SubscribeToTask", "tasks/resubscribe"])
def test_delayed_subscription_starts_with_the_original_task_snapshot(server, executor, method):
    task_id = create_working_task(server, LARGE_TEXT)
    with server.open_stream(method, {"id": task_id}) as stream:
        first_event = next(stream)
        with fill_budget(server):
            future = executor.submit(read_stream, server, method, {"id": task_id})
            wait_until(lambda: count_waiters(server) == 1)
            server.emit_chunks(task_id, "later")
            server.complete_task(task_id)
        assert future.result(30) == [first_event, *stream]


def test_grpc_calls_that_waited_return_the_whole_result(harness, executor):
    task_id = create_working_task(harness, LARGE_TEXT)
    get_request, subscribe_request = (
        a2a_pb2.GetTaskRequest(id=task_id),
        a2a_pb2.SubscribeToTaskRequest(id=task_id),
    )
    expected = harness.stub_1_0.GetTask(get_request, metadata=ECHO_METADATA)
    with fill_budget(harness):
        fetched = harness.stub_1_0.GetTask.future(get_request, metadata=ECHO_METADATA)
        stream = harness.stub_1_0.SubscribeToTask(subscribe_request, metadata=ECHO_METADATA)
        wait_until(lambda: count_waiters(harness) == 2)
    assert fetched.result(30) == next(stream).task == expected
    wait_until(lambda: harness.get_metric("response_buffer_bytes") == 0)


def test_small_responses_do_not_wait(server):
    with fill_budget(server):
        assert (
            get_state(server.call_method("SendMessage", build_send_params("z" * 20_000))["task"])
            == "COMPLETED"
        )


def test_a_stalled_reader_is_disconnected_only_when_its_memory_is_needed(server, executor, log_records):
    with fill_budget(server) as (connection, task_id):
        server.advance_clock(30)
        assert server.get_metric("response_buffer_bytes") > len(UNREAD_TEXT)
        future = executor.submit(server.call_method, "GetTask", {"id": task_id})
        wait_until(lambda: server.advance_clock(0.25) or future.done())
        assert future.result()["artifacts"][0]["parts"] == [{"text": UNREAD_TEXT}]
        with pytest.raises(ConnectionResetError):
            while connection.recv(MIB):
                pass
    assert any("limits.response_buffer_bytes" in formatEvent(record) for record in log_records)


def test_another_caller_does_not_queue_behind_a_callers_unread_responses(server, executor):
    other_caller = {"X-API-Key": OTHER_KEY}
    other_task = server.call_method("SendMessage", build_send_params(LARGE_TEXT), headers=other_caller)[
        "task"
    ]
    with fill_budget(server) as (connection, task_id):
        queued = []
        for _ in range(5):
            queued.append(open_unread_response(server, task_id))
            wait_until(lambda: count_waiters(server) == len(queued))
        future = executor.submit(
            server.call_method, "GetTask", {"id": other_task["id"]}, headers=other_caller
        )
        wait_until(lambda: count_waiters(server) == 6)
        connection.close()
        wait_until(lambda: count_stalled_writers(server) and count_waiters(server) <= 5)
        queued[0].close()
        assert future.result(30)["artifacts"] == other_task["artifacts"]
        for queued_connection in queued:
            queued_connection.close()


@pytest.mark.parametrize("method", ["GetTask", "SubscribeToTask"])
def test_a_stalled_grpc_reader_is_disconnected_and_other_channels_are_not(harness, executor, method):
    task_id = create_working_task(harness, "x" * MIB)
    idle_stream = harness.stub_1_0.SubscribeToTask(
        a2a_pb2.SubscribeToTaskRequest(id=task_id), metadata=ECHO_METADATA
    )
    next(idle_stream)
    wait_until(lambda: harness.get_metric("response_buffer_bytes") == 0)
    harness.update_config("limits", response_buffer_bytes=MIB)
    with grpc.insecure_channel(harness.address, [*CHANNEL_OPTIONS, ("grpc.http2.bdp_probe", 0)]) as channel:
        request = getattr(a2a_pb2, f"{method}Request")(id=task_id).SerializeToString()
        unread = channel.unary_stream(f"/lf.a2a.v1.A2AService/{method}")(request, metadata=ECHO_METADATA)
        wait_until(lambda: count_stalled_writers(harness))
        future = executor.submit(harness.call_method, "GetTask", {"id": task_id})
        wait_until(lambda: harness.advance_clock(0.25) or future.done())
        assert future.result()["id"] == task_id
        assert unread.code() == grpc.StatusCode.UNAVAILABLE
    harness.complete_task(task_id)
    assert list(idle_stream)[-1].status_update.status.state == a2a_pb2.TASK_STATE_COMPLETED


def test_a_shutdown_ends_a_stream_that_is_waiting(server, executor):
    with fill_budget(server) as (_, task_id):
        future = executor.submit(read_stream, server, "SubscribeToTask", {"id": task_id})
        wait_until(lambda: count_waiters(server) == 1)
        call_in_reactor(server.gateway.end_streams)
        [(_, event)] = future.result(30)
        assert "shutting down" in event["error"]["message"]
