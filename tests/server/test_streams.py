import json
import socket
from contextlib import ExitStack

import pytest
from msgspec.structs import replace
from twisted.internet.defer import Deferred

from bridge.config.snapshot import ApiKey, Project
from bridge.http.server_transaction import WRITE_SLICE_BYTES
from bridge.protocol.caller import HubUser
from bridge.protocol.dialect_v03_jsonrpc import V03_JSONRPC
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import (
    OTHER_KEY,
    build_envelope,
    build_raw_post,
    build_send_params,
    build_send_params_0_3,
    get_state,
    parse_events,
    read_until,
)
from tests.support.waiting import wait_until


def count_open_streams(server):
    return server.get_metric("active_sse_connections")


def extract_texts(stream):
    updates = [item["result"].get("artifactUpdate") for _, item in stream]
    return [update["artifact"]["parts"][0]["text"] for update in updates if update]


def test_disconnect_keeps_the_task_and_resume_replays_missed_events(server):
    with server.open_stream("SendStreamingMessage", build_send_params("hold")) as stream:
        task_id = next(stream)[1]["result"]["task"]["id"]
        server.emit_chunks(task_id, "seen")
        last_id = next(event_id for event_id, item in stream if "artifactUpdate" in item["result"])
    wait_until(lambda: count_open_streams(server) == 0)
    server.emit_chunks(task_id, "missed", "missed too")
    server.complete_task(task_id)
    parts = server.call_method("GetTask", {"id": task_id})["artifacts"][0]["parts"]
    assert "".join(part["text"] for part in parts) == "seenmissedmissed too"

    with server.open_stream("SubscribeToTask", {"id": task_id}, headers={"Last-Event-ID": last_id}) as stream:
        missed = list(stream)
    assert extract_texts(missed) == ["missed", "missed too"]
    assert [int(event_id) - int(last_id) for event_id, _ in missed] == [1, 2, 3]
    url = f"{server.agent_url}/rest/v1/tasks/{task_id}:subscribe"
    [(_, last)] = parse_events(server.client.get(url, headers={"Last-Event-ID": missed[1][0]}).iter_lines())
    assert last["statusUpdate"]["final"] is True
    assert server.client.get(url, headers={"Last-Event-ID": missed[2][0]}).text == ""
    for invalid_id in ("abc", "-1", "999"):
        assert server.client.get(url, headers={"Last-Event-ID": invalid_id}).status_code == 400


def test_0_3_stream_marks_input_required_as_final(server):
    with server.open_stream("message/stream", build_send_params_0_3("ask")) as stream:
        items = [(get_state(item["result"]), item["result"].get("final")) for _, item in stream]
    assert items == [("submitted", None), ("working", False), ("input-required", True)]


def test_an_error_before_the_first_event_is_json_in_1_0_and_an_event_in_0_3(server):
    assert server.post_rpc("SubscribeToTask", {"id": "none"}).json()["error"]["code"] == -32001
    with server.open_stream("tasks/resubscribe", {"id": "none"}) as stream:
        assert [item["error"]["code"] for _, item in stream] == [-32001]


def test_idle_stream_sends_keep_alives_without_blank_lines(server):
    request = build_envelope("tasks/resubscribe", {"id": server.start_blocked_task()})
    with server.client.stream("POST", server.agent_url, json=request) as response:
        lines = response.iter_lines()
        assert [next(lines)[:3] for _ in range(3)] == ["id:", "dat", ""]
        server.advance_clock(8.5)
        server.complete_task(request["params"]["id"])
        assert [line[:3] for line in lines] == [": k", ": k", "id:", "dat", ""]


def test_subscribers_share_one_encoding(server, monkeypatch):
    task_id, encoded = server.start_blocked_task(), []
    write_event = V03_JSONRPC.write_event
    with ExitStack() as stack:
        streams = [
            stack.enter_context(server.open_stream("tasks/resubscribe", {"id": task_id})) for _ in range(20)
        ]
        assert all(next(stream) for stream in streams)
        monkeypatch.setattr(
            V03_JSONRPC, "write_event", lambda *a, **k: encoded.append(a) or write_event(*a, **k)
        )
        server.emit_chunks(task_id, "news")
        assert len({json.dumps(next(stream)) for stream in streams}) == len(encoded) == 1


@pytest.fixture
def stalled_subscriber(server):
    """A subscriber that never reads, with a backlog larger than the socket buffers."""
    task_id, chunks = server.start_blocked_task(), [f"{index}:" + "x" * 300_000 for index in range(40)]
    with socket.socket() as connection:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 65536)
        connection.settimeout(30)
        connection.connect(("127.0.0.1", server.port))
        connection.sendall(
            build_raw_post(build_envelope("SubscribeToTask", {"id": task_id})).replace(
                b"HTTP/1.1", b"HTTP/1.0"
            )
        )
        wait_until(lambda: count_open_streams(server) == 1)
        with server.open_stream("SubscribeToTask", {"id": task_id}) as fast_stream:
            next(fast_stream)
            server.emit_chunks(task_id, *chunks)
            server.complete_task(task_id)
            assert extract_texts(fast_stream) == chunks
        wait_until(lambda: count_open_streams(server) == 1)
        yield connection, chunks


def test_slow_subscriber_has_a_bounded_buffer_and_receives_all_events(server, stalled_subscriber):
    connection, chunks = stalled_subscriber

    def count_buffered_bytes():
        transports = [item.transport for item in server.http.factory.connections]
        return sum(len(item.dataBuffer) + item._tempDataLen for item in transports)

    assert wait_until(lambda: call_in_reactor(count_buffered_bytes)) < 3 * WRITE_SLICE_BYTES
    server.advance_clock(10)
    assert extract_texts(parse_events(read_until(connection).decode().splitlines())) == chunks


def test_stalled_subscriber_is_disconnected(server, stalled_subscriber):
    def is_disconnected():
        server.advance_clock(61)
        return count_open_streams(server) == 0

    wait_until(is_disconnected)


def test_streams_are_limited_for_each_caller_before_a_task_starts(server):
    server.update_config("limits", streams_per_caller=1)
    with server.open_stream("SubscribeToTask", {"id": server.start_blocked_task()}) as stream:
        next(stream)
        response = server.post_rpc("SendStreamingMessage", build_send_params("hi"))
        assert (response.status_code, response.headers["retry-after"]) == (429, "1")
        assert server.call_method("ListTasks")["totalSize"] == 1
        assert server.post_rpc(
            "SendStreamingMessage", build_send_params("hi"), headers={"X-API-Key": OTHER_KEY}
        ).is_success
    wait_until(lambda: count_open_streams(server) == 0)
    assert server.post_rpc("SubscribeToTask", {"id": "none"}).json()["error"]["code"] == -32001
    assert server.post_rpc("SendStreamingMessage", build_send_params("hi")).is_success


def extract_error_reasons(stream):
    return [item["error"]["data"][0]["reason"] for _, item in stream]


def test_stream_of_a_rotated_key_ends_after_the_cache_ttl(server):
    task_id = server.start_blocked_task()
    with server.open_stream("SubscribeToTask", {"id": task_id}) as stream:
        next(stream)
        server.update_config("auth", api_keys=(ApiKey(name="alice", key="new"),))
        server.advance_clock(50)
        server.emit_chunks(task_id, "still here")
        assert extract_texts([next(stream)]) == ["still here"]
        server.advance_clock(10)
        assert extract_error_reasons(stream) == ["UNAUTHENTICATED"]


def test_an_agent_that_is_no_longer_exposed_ends_its_streams(server):
    with server.client.stream(
        "GET", f"{server.agent_url}/rest/tasks/{server.start_blocked_task()}:subscribe"
    ) as response:
        hidden = replace(server.config.current, projects=(Project(slug="demo", exposed_agents=("other",)),))
        call_in_reactor(server.config.set_snapshot, hidden)
        server.advance_clock(2.5)
        assert b'event: error\ndata: {"error":{"code":404' in response.read()


@pytest.mark.parametrize(("revoked", "seconds"), [("key", 60), ("agent", 2.5)])
def test_blocking_send_returns_no_output_emitted_after_revocation(server, revoked, seconds):
    server.update_config("limits", streams_per_caller=1)
    with server.connect() as blocked:
        blocked.sendall(
            build_raw_post(build_envelope("SendMessage", build_send_params("hold")), "Connection: close")
        )
        [task_id] = wait_until(lambda: list(server.backend.blocked_turns))
        assert server.post_rpc(
            "SendStreamingMessage", build_send_params("hi")
        ).is_success  # blocking sends are not counted
        if revoked == "key":
            server.update_config("auth", api_keys=(ApiKey(name="alice", key="new"),))
        else:
            call_in_reactor(server.config.set_snapshot, replace(server.config.current, projects=()))
        server.advance_clock(seconds)
        turn, released = server.backend.blocked_turns[task_id]
        server.emit_chunks(task_id, "too late")
        call_in_reactor(lambda: (turn.complete(), released.callback(None)))
        body = read_until(blocked).partition(b"\r\n\r\n")[2]
    assert json.loads(body)["error"]["data"][0]["metadata"] == {"taskId": task_id}
    assert b"too late" not in body


@pytest.mark.parametrize("ttl", [5, 59, 60])
def test_stream_of_a_revoked_hub_token_ends_within_the_cache_ttl(server, ttl):
    users = {"scion_pat_a": HubUser("ada@example.com", "u1")}

    async def look_up_user(token):
        return users.get(token)

    server.hub_lookup = look_up_user
    server.update_config("auth", scheme="hubUAT", uat_cache_ttl=ttl)
    server.client.headers["X-API-Key"] = "scion_pat_a"
    task_id = server.start_blocked_task()
    users.clear()
    server.advance_clock(1.5)
    with server.open_stream("SubscribeToTask", {"id": task_id}) as stream:
        next(stream)
        server.advance_clock(ttl - 1.5)
        assert extract_error_reasons(stream) == ["UNAUTHENTICATED"]


def test_drain_aborts_streams_and_returns_task_ids_to_blocking_sends(server):
    with (
        server.open_stream("SubscribeToTask", {"id": server.start_blocked_task()}) as stream,
        server.connect() as blocked,
    ):
        next(stream)
        blocked.sendall(build_raw_post(build_envelope("SendMessage", build_send_params("hold"))))
        wait_until(lambda: len(server.backend.blocked_turns) == 2)
        [drained] = call_in_reactor(lambda: [Deferred.fromCoroutine(server.http.drain(30))])
        assert extract_error_reasons(stream) == ["UNAVAILABLE"]
        head, body = read_until(blocked).split(b"\r\n\r\n")
        assert b"Connection: close" in head
        assert json.loads(body)["error"]["data"][0]["metadata"]["taskId"] in server.backend.blocked_turns
        server.advance_clock(
            1
        )  # the stream's connection is now idle, and closes after the shutdown grace period
        wait_until(lambda: drained.called)
