"""HTTP framing, and the size, time and connection limits."""

import gzip
import json
import random
import re
import socket
import tracemalloc

import pytest
from twisted.internet.defer import Deferred

from bridge.config.snapshot import MIB
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import (
    build_envelope,
    build_raw_post,
    build_send_params,
    get_state,
    read_until,
)
from tests.support.waiting import wait_until

LIST_REQUEST = build_envelope("ListTasks")
LIST_RESPONSE_SUFFIX = b'"totalSize":0}}'


def parse_statuses(received):
    return [int(status) for status in re.findall(rb"HTTP/1\.1 (\d+)", received)]


def list_connections(server):
    return call_in_reactor(lambda: list(server.http.factory.connections))


def count_received_body_bytes(server):
    return sum(
        transaction.body_size
        for connection in list_connections(server)
        for transaction in list(connection._transactions)
    )


def test_pipelined_responses_are_ordered_for_any_segmentation(server):
    rng = random.Random(8)
    calls = [build_envelope("ListTasks" if index % 2 else "Nope") | {"id": index} for index in range(100)]
    stream = b"".join(map(build_raw_post, calls[:-1])) + build_raw_post(calls[-1], "Connection: close")
    with server.connect() as connection:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        while stream:
            chunk_size = rng.choice([1, 7, 100, 5000])
            connection.sendall(stream[:chunk_size])
            stream = stream[chunk_size:]
        assert re.findall(rb'"id":(\d+)', read_until(connection)) == [b"%d" % index for index in range(100)]


def test_pipelined_requests_over_the_limit_get_429(server):
    with server.connect() as connection:
        connection.sendall(b"GET /healthz HTTP/1.1\r\n\r\n" * 2000 + b"GET / HTTP/1.0\r\n\r\n")
        assert parse_statuses(read_until(connection, b"]}}")) == [200] * 100 + [429]


def test_absolute_form_request_target_is_accepted(server):
    with server.connect() as connection:
        connection.sendall(
            build_raw_post(LIST_REQUEST, "Connection: close", path=f"{server.agent_url}/jsonrpc?a=b")
        )
        assert read_until(connection).endswith(LIST_RESPONSE_SUFFIX)


def test_authenticated_responses_set_no_store(server):
    paths = (
        "/rest/tasks",
        f"/rest/tasks/{server.start_blocked_task()}",
        "/rest/tasks/missing",
        "/rest/extendedAgentCard",
    )
    for url in (
        *(server.agent_url + path for path in paths),
        f"{server.url}/agents",
        f"{server.url}/metrics",
    ):
        assert server.client.get(url).headers.get("cache-control") == "no-store", url


def test_chunked_body_is_parsed_and_trailers_are_ignored(server):
    body = json.dumps(LIST_REQUEST).encode()
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\nX-API-Key: ignored\r\n\r\n"
    with server.connect() as connection:
        connection.sendall((build_raw_post(None, "Transfer-Encoding: chunked") + chunks) * 2)
        assert parse_statuses(read_until(connection, LIST_RESPONSE_SUFFIX + b"HTTP")) == [200, 200]


def test_100_continue_is_sent_only_after_authentication(server):
    body = json.dumps(LIST_REQUEST).encode()
    headers = "Expect: 100-continue", f"Content-Length: {len(body)}"
    with server.connect() as connection:
        connection.sendall(build_raw_post(None, *headers))
        assert parse_statuses(read_until(connection, b"\r\n\r\n")) == [100]
        connection.sendall(body)
        assert parse_statuses(read_until(connection, LIST_RESPONSE_SUFFIX)) == [200]
        connection.sendall(build_raw_post(None, *headers, key="wrong"))
        assert parse_statuses(read_until(connection, b"}}")) == [401]


def test_401_precedes_the_body_and_keeps_the_connection_usable(server):
    with server.connect() as connection:
        connection.sendall(build_raw_post(None, f"Content-Length: {MIB}", key="wrong"))
        assert parse_statuses(read_until(connection, b"}}")) == [401]
        connection.sendall(b"x" * MIB + build_raw_post(LIST_REQUEST))
        assert parse_statuses(read_until(connection, LIST_RESPONSE_SUFFIX)) == [200]


def test_content_length_over_the_limit_is_rejected_immediately(server):
    with server.connect() as connection:
        connection.sendall(build_raw_post(None, f"Content-Length: {16 * MIB + 1}"))
        response = read_until(connection, b"}}")
        assert parse_statuses(response) == [413] and b'"code":-32600' in response
        server.advance_clock(6)
        wait_until(lambda: not list_connections(server))


@pytest.mark.parametrize("chunked", [False, True])
def test_client_receives_413_after_sending_an_oversized_body(server, chunked):
    server.update_config("limits", request_bytes=MIB)
    body = b" " * (8 * MIB)
    response = server.client.post(
        f"{server.agent_url}/rest/message:send", content=iter([body]) if chunked else body
    )
    assert (response.status_code, response.json()["error"]["status"]) == (413, "RESOURCE_EXHAUSTED")


@pytest.mark.slow
def test_a_request_of_exactly_the_limit_is_served(server):
    frame = json.dumps(build_envelope("SendMessage", build_send_params("@")))
    text = "x" * (16 * MIB - len(frame) + 1)
    task = server.client.post(server.agent_url, content=frame.replace("@", text)).json()["result"]["task"]
    assert get_state(task) == "COMPLETED" and task["artifacts"][0]["parts"] == [{"text": text}]


@pytest.mark.parametrize(
    ("request_bytes", "status"),
    [
        (b"not http\r\n\r\n", 400),
        (b"CONNECT localhost:1 HTTP/1.1\r\n\r\n", 400),
        (b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 400),
        (build_raw_post(b"{}", "Transfer-Encoding: chunked"), 400),
        (build_raw_post(b"{}", "Content-Length: 3"), 400),
        (build_raw_post(None, "Transfer-Encoding: chunked") + b"zz\r\n", 400),
        (build_raw_post(b"{}", "Padding: " + "x" * 200_000), 431),
        (build_raw_post(None, "Transfer-Encoding: chunked") + b"0\r\nTrailer: " + b"x" * 200_000, 431),
    ],
    ids=range(8),
)
def test_malformed_http_gets_a_json_error(server, request_bytes, status):
    with server.connect() as connection:
        connection.sendall(request_bytes)
        head, body = read_until(connection, b"}}").split(b"\r\n\r\n")
        assert parse_statuses(head) == [status] and b"Connection: close" in head
        assert json.loads(body)["error"]["message"]


def test_fuzzed_http_causes_no_server_error(server):
    rng = random.Random(9)
    valid = [
        build_raw_post(LIST_REQUEST),
        b"GET /.well-known/agent.json?a=%41 HTTP/1.1\r\nIf-Modified-Since: 1 Jan 2020 1:1\r\n\r\n",
    ]
    for _ in range(400):
        request = bytearray(rng.choice(valid))
        request[rng.randrange(len(request))] = rng.randrange(256)
        with server.connect() as connection:
            connection.sendall(request)
            connection.shutdown(socket.SHUT_WR)
            assert all(status < 500 for status in parse_statuses(read_until(connection)))
    wait_until(lambda: not list_connections(server))


def test_slow_upload_does_not_extend_the_request_deadline(server):
    with server.connect() as connection:
        wait_until(lambda: list_connections(server))
        server.advance_clock(50)  # idle time does not count
        connection.sendall(build_raw_post(None, "Content-Length: 100"))
        for sent in (1, 2, 3):
            connection.sendall(b" ")
            wait_until(lambda sent=sent: count_received_body_bytes(server) == sent)
            server.advance_clock(20.25)
        assert parse_statuses(read_until(connection, b"}}")) == [408]


def test_idle_timeout_does_not_close_a_blocking_call(server):
    with server.connect() as idle, server.connect() as waiting:
        waiting.sendall(build_raw_post(build_envelope("SendMessage", build_send_params("hold"))))
        [task_id] = wait_until(lambda: list(server.backend.blocked_turns))
        server.advance_clock(61)
        assert read_until(idle) == b""
        server.complete_task(task_id)
        assert parse_statuses(read_until(waiting, b"TASK_STATE_COMPLETED")) == [200]


def test_idle_connection_accepts_one_request_during_drain(server):
    with server.connect() as idle:
        wait_until(lambda: list_connections(server))
        [drained] = call_in_reactor(lambda: [Deferred.fromCoroutine(server.http.drain(30))])
        server.advance_clock(0.25)
        idle.sendall(build_raw_post(build_envelope("SendMessage", build_send_params("hold"))))
        head, body = read_until(idle).split(b"\r\n\r\n")
    assert b"Connection: close" in head
    info = json.loads(body)["error"]["data"][0]
    assert info["reason"] == "TASK_STILL_RUNNING"
    wait_until(lambda: info["metadata"]["taskId"] in server.backend.blocked_turns)
    wait_until(lambda: drained.called)


def test_client_disconnect_does_not_cancel_the_task(server):
    with server.connect() as connection:
        connection.sendall(build_raw_post(build_envelope("SendMessage", build_send_params("hold"))))
        [task_id] = wait_until(lambda: list(server.backend.blocked_turns))
    wait_until(lambda: server.get_metric("requests_total", method="POST /jsonrpc", status="499"))
    server.complete_task(task_id)
    assert get_state(server.call_method("GetTask", {"id": task_id})) == "COMPLETED"


@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
@pytest.mark.parametrize("is_early", [True, False], ids=["with the request", "during the task"])
def test_half_closed_post_is_answered(server, method, is_early):
    with server.connect() as connection:
        connection.sendall(build_raw_post(build_envelope(method, build_send_params("hold"))))
        if not is_early:
            wait_until(lambda: server.backend.blocked_turns)
        connection.shutdown(socket.SHUT_WR)
        [task_id] = wait_until(lambda: list(server.backend.blocked_turns))
        response = read_until(connection, b"HTTP/1.1 ")
        server.advance_clock(2)
        server.complete_task(task_id)
        response += read_until(connection)
    assert response.startswith(b"HTTP/1.1 200 OK\r\n") and b"TASK_STATE_COMPLETED" in response


def test_client_that_half_closes_and_then_disconnects_is_released(server):
    with server.connect() as connection:
        connection.sendall(build_raw_post(build_envelope("SendMessage", build_send_params("hold"))))
        connection.shutdown(socket.SHUT_WR)
        connection.recv(1)  # the unread bytes make `close` send a reset
    wait_until(lambda: server.advance_clock(1) or not list_connections(server))


def test_half_close_before_the_end_of_the_body_closes_the_connection(server):
    with server.connect() as connection:
        connection.sendall(build_raw_post(LIST_REQUEST)[:-1])
        connection.shutdown(socket.SHUT_WR)
        assert read_until(connection) == b""


@pytest.mark.parametrize(
    ("encoding", "encode", "expected_status"),
    [
        ("gzip", gzip.compress, 200),
        ("X-Gzip, identity", gzip.compress, 200),
        ("UTF-8", bytes, 200),
        ("gzip", lambda body: gzip.compress(body.ljust(1000)), 200),
        ("gzip", lambda body: gzip.compress(body.ljust(1001)), 413),
        ("gzip", bytes, 400),
        ("gzip", lambda body: gzip.compress(body)[:-1], 400),
        ("gzip", lambda body: gzip.compress(body) + b"x", 400),
        ("gzip, gzip", lambda body: gzip.compress(gzip.compress(body)), 415),
        ("br", bytes, 415),
    ],
)
def test_gzip_body_is_accepted_within_the_size_limit(server, encoding, encode, expected_status):
    server.update_config("limits", request_bytes=1000)
    params, headers = build_send_params("hi"), {"Content-Encoding": encoding}
    for path, body in (("jsonrpc", build_envelope("SendMessage", params)), ("rest/message:send", params)):
        content = encode(json.dumps(body).encode())
        response = server.client.post(f"{server.agent_url}/{path}", content=content, headers=headers)
        assert response.status_code == expected_status
        assert ("TASK_STATE_COMPLETED" in response.text) == (expected_status == 200)


def test_decompression_stops_at_the_size_limit(server):
    server.update_config("limits", request_bytes=MIB)
    content = gzip.compress(bytes(64 * MIB), 1)
    tracemalloc.start()
    try:
        response = server.client.post(server.agent_url, content=content, headers={"Content-Encoding": "gzip"})
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert response.status_code == 413 and "after decompression" in response.text
    assert peak_bytes < 16 * MIB


def test_connections_over_the_limit_get_503_with_retry_after(server):
    server.update_config("limits", connections=1)
    with server.connect():
        wait_until(lambda: list_connections(server))
        response = server.post_rpc("ListTasks")
        assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    wait_until(lambda: not list_connections(server))
    assert server.post_rpc("ListTasks").is_success


def test_reload_updates_the_json_depth_limit(server):
    params = {"metadata": json.loads("[" * 70 + "]" * 70)}
    assert "limit is 64 levels" in server.post_rpc("ListTasks", params).json()["error"]["message"]
    server.update_config("limits", json_depth=80)
    assert server.call_method("ListTasks", params)["tasks"] == []


def test_json_values_limit_is_reloadable_and_independent_of_json_depth(server):
    params = {"metadata": [0] * 100_000}
    server.update_config("limits", json_depth=0)
    assert "limit is 100000" in server.post_rpc("ListTasks", params).json()["error"]["message"]
    server.update_config("limits", json_depth=64, json_values=0)
    assert server.call_method("ListTasks", params)["tasks"] == []
