"""10,000 seeded bad requests, none of which may cause a server error or a traceback."""

import copy
import json
import random
import socket
from collections import Counter
from contextlib import suppress
from datetime import UTC, datetime
from urllib.parse import quote, urlencode

import pytest
from google.protobuf import json_format
from msgspec.structs import replace

from bridge.config.snapshot import Limits
from bridge.protocol import operations as ops
from bridge.protocol.model import Part, PushConfig, TaskState
from bridge.protocol.protobuf import METHODS, to_protobuf
from bridge.protocol.requests import ListTasksRequest, PushConfigRequest, TaskRequest
from tests.support.binding_clients import (
    ALICE,
    BINDING_CLIENTS,
    build_send_request,
    serve_http_and_grpc,
    stream_grpc_responses,
)
from tests.support.mcp_client import VERSIONS, build_tool_call
from tests.support.server_harness import SNAPSHOT, build_send_params, read_until, serve_http

pytestmark = pytest.mark.slow


REJECTION_COUNT = 10_000
MCP_REQUEST_COUNT = 600
MALFORMED_TEXT = [
    *(
        "",
        " ",
        "\0",
        "é\u202e😀",
        "x" * 5000,
        "-1",
        "1e999",
        "9" * 5000,
        "²",
        "%",
        "%ff%00",
        "../..",
        "{}",
        "' OR 1",
    ),
    *("0001-01-01T00:00:00+23:59", "9999-12-31T23:59:59-23:59", "http://[", "tasks/", "a\r\nb", "AAAA"),
]
MALFORMED_JSON = [
    *MALFORMED_TEXT,
    *(None, True, 0, -1, 1.5, 2**31, 2**64, -(10**30), float("inf"), float("nan"), "\ud800"),
    *([], [None], [[]], [{}], {}, {"": None}, {"kind": []}, json.loads("[" * 70 + "]" * 70)),
]
FIELDS = [
    "tenant",
    "kind",
    "name",
    "parent",
    "id",
    "taskId",
    "task_id",
    "contextId",
    "status",
    "file",
    "content",
]
HEADERS = [
    *("authorization", "x-api-key", "x-forwarded-for", "a2a-version", "a2a-extensions", "a2a-agent"),
    *(
        "last-event-id",
        "traceparent",
        "x-request-id",
        "origin",
        "accept",
        "if-modified-since",
        "if-none-match",
    ),
]
FRAMING_HEADERS = ["content-type", "content-length", "transfer-encoding", "host", "expect", "upgrade"]
METADATA_PATHS = ["/", "/agents", "/readyz", "/.well-known/jwks.json", "/projects/demo/agents/echo/"]
SERVER_FAULTS = ("INTERNAL", "UNKNOWN", "DEADLINE_EXCEEDED", 503)


def build_valid_request(rng, operation, task_id):
    webhook = PushConfig(url="https://owner.invalid/", id="hook", token="t", task_id=task_id)
    if operation in (ops.SEND, ops.STREAM):
        request = build_send_request(
            "hi", webhook=rng.choice([None, webhook]), context_id="c", metadata={"a": {"b": [1]}}
        )
        request.message.parts += [Part(data={"a": 1}), Part(raw=b"x"), Part(url="https://a.invalid/")]
        return request
    return {
        TaskRequest: TaskRequest(task_id, 1),
        ListTasksRequest: ListTasksRequest(
            "c", TaskState.COMPLETED, datetime(2020, 1, 1, tzinfo=UTC), 2, "", 1
        ),
        PushConfig: webhook,
        PushConfigRequest: PushConfigRequest(task_id, "hook"),
    }.get(operation.request)


def iter_members(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from iter_members(value[key])


def corrupt_json(rng, value):
    container, key = rng.choice(list(iter_members(value)) or [(value, "id")])
    chance = rng.random()
    if chance < 0.15 and container:
        del container[key]
    else:
        key = rng.choice(FIELDS) if chance < 0.35 and isinstance(container, dict) else key
        container[key] = copy.deepcopy(rng.choice(MALFORMED_JSON))
    return value


def corrupt_bytes(rng, data):
    offset = rng.randrange(len(data) + 1)
    insertion = rng.choice(
        [b"", rng.randbytes(1), rng.randbytes(8), b"\xff", b"\r\n", b"[" * 2000, data[:offset]]
    )
    return data[:offset] + insertion + data[offset + rng.choice([0, 1, 1, 10, len(data)]) :]


def build_http_request(rng, binding_client, operation, request):
    method, path, query, params = binding_client.build_http_call(operation, request)
    defect = rng.choice(["value"] * 6 + ["body", "header", "header", "path", "message", "page"])
    headers = ALICE | {"host": "localhost", "content-type": "application/json", "connection": "close"}
    if defect == "value":
        corrupt_json(rng, query if params is None else params)
    body = b"" if params is None else json.dumps(params).encode()
    if defect == "body":
        body = corrupt_bytes(rng, body)
    headers["content-length"] = len(body)
    if defect == "page":
        method, path = rng.choice(["GET", "GET", "HEAD", "OPTIONS", "CONNECT"]), rng.choice(METADATA_PATHS)
    if defect in ("header", "page"):
        headers[rng.choice(HEADERS + FRAMING_HEADERS)] = rng.choice(["", "Bearer "]) + rng.choice(
            MALFORMED_TEXT
        )
    if defect == "path":
        segments = path.split("/")
        segments[rng.randrange(len(segments))] = quote(rng.choice(MALFORMED_TEXT), safe="%/[:")
        path = "/".join(segments)
    lines = [f"{method} {path}?{urlencode(query, errors='surrogatepass')} HTTP/1.1"]
    message = "\r\n".join([*lines, *(f"{name}: {value}" for name, value in headers.items()), "", ""])
    return corrupt_bytes(rng, message.encode() + body) if defect == "message" else message.encode() + body


def send_http_request(rng, clients, binding_client, operation, request):
    message = build_http_request(rng, binding_client, operation, request)
    with clients.server.connect() as connection:
        connection.sendall(message)
        response = read_until(connection, b"\r\n\r\n") if is_complete_request(message) else b""
        if b"text/event-stream" not in response:
            with suppress(OSError):  # the server may have closed first
                connection.shutdown(socket.SHUT_WR)
        response += read_until(connection)
    status = int(response[9:12] or 0)
    assert status < 500, (message[:2000], response)
    assert b"Internal error" not in response, message[:2000]
    return status == 200 and b'"code"' not in response


def is_complete_request(message):
    """Whether `message` is complete. If not, the server waits for more data or for the next request."""
    head, _, body = message.partition(b"\r\n\r\n")
    header_suffix = b"\r\nconnection: close\r\ncontent-length: %d" % len(body)
    return head.endswith(header_suffix) or (
        header_suffix + b"\r\n" in head and b"transfer-encoding" not in head
    )


def send_grpc_request(rng, clients, binding_client, operation, request):
    method, headers = METHODS[binding_client.version][operation], dict(ALICE)
    params = binding_client.dialect.write_request(operation, request)
    data, defect = to_protobuf(method.request, params), rng.choice(["value", "value", "bytes", "header"])
    if defect == "header":
        headers[rng.choice(HEADERS)] = rng.choice(
            [t for t in MALFORMED_TEXT if t.isascii() and t.isprintable()]
        )
    else:
        data = (defect == "value" and build_corrupt_protobuf(rng, method.request, params)) or corrupt_bytes(
            rng, data
        )
    with stream_grpc_responses(clients, method, data, headers) as responses:
        last = list(responses)[-1]
    assert last.status not in SERVER_FAULTS, (operation, data[:2000], headers, last)
    return not last.failed


def build_corrupt_protobuf(rng, kind, params):
    try:
        return json_format.ParseDict(
            corrupt_json(rng, params), kind(), max_recursion_depth=200
        ).SerializeToString()
    except Exception:  # protobuf cannot encode this mutation
        return None


@pytest.mark.filterwarnings("ignore:Bool value:FutureWarning")
def test_malformed_requests_cause_no_server_error(tmp_path, binding_client):
    rng, accepted = random.Random(str(binding_client)), Counter()
    send_request = send_grpc_request if binding_client.binding == "grpc" else send_http_request
    with serve_http_and_grpc(
        tmp_path, replace(SNAPSHOT, limits=Limits(auth_failures_per_minute=0))
    ) as clients:
        clients.server.update_config("rate_limit", trust_proxy=1)
        task = binding_client.fetch_result(clients, ops.SEND, build_send_request("hi"))
        while accepted[False] < REJECTION_COUNT / len(BINDING_CLIENTS) and accepted.total() < REJECTION_COUNT:
            operation = rng.choice([*binding_client.operations, ops.SEND, ops.SEND, ops.STREAM])
            accepted[
                send_request(
                    rng, clients, binding_client, operation, build_valid_request(rng, operation, task.id)
                )
            ] += 1
        assert binding_client.fetch_result(clients, ops.GET, TaskRequest(task.id)) == task
    # Some mutations are accepted, which shows that the rejected requests were close to valid ones.
    assert accepted.total() / 20 < accepted[True] < accepted.total() / 2


def build_mcp_request(rng, version, task_id):
    agent = {"agent": "demo/echo"}
    name, arguments = rng.choice(
        [
            ("list_agents", {"offset": 0}),
            ("send", agent | {"message": "hi", "contextId": "c", "data": {"a": [1]}, "idempotencyKey": "k"}),
            (
                "send",
                agent | {"message": "hi", "taskId": task_id, "approvalId": "0", "userDecision": "allow"},
            ),
            ("get_task", agent | {"taskId": task_id, "wait": True, "artifactIndex": 0, "textOffset": 1}),
            ("list_tasks", agent | {"contextId": "c", "state": "completed", "pageSize": 2, "pageToken": ""}),
            ("cancel_task", agent | {"taskId": task_id}),
        ]
    )
    responses = {"input": {"action": "accept", "content": {"answer": "a"}}}
    params = rng.choice([{}, {}, {"requestState": "AAAA", "inputResponses": responses}])
    headers, body = build_tool_call(
        name, arguments, version=version, can_elicit=True, meta={"progressToken": 1}, **params
    )
    if rng.random() < 0.1:
        client_info = {"name": "test", "version": "1"}
        body["method"] = rng.choice(["initialize", "tools/list", "server/discover", "subscriptions/listen"])
        body["params"] |= {"protocolVersion": version, "capabilities": {}, "clientInfo": client_info}
        headers["mcp-method"] = body["method"]
    defect = rng.choice(["value"] * 4 + ["argument"] * 4 + ["body", "header"])
    if defect == "header":
        headers[rng.choice([*headers, "origin", "mcp-session-id", "mcp-param-a", "a2a-extensions"])] = (
            rng.choice([text.encode() for text in MALFORMED_TEXT if text.strip() and text.isprintable()])
        )
    elif defect != "body":
        corrupt_json(rng, body if defect == "value" else arguments)
    content = json.dumps(body).encode()
    return headers, corrupt_bytes(rng, content) if defect == "body" else content


@pytest.mark.parametrize("version", VERSIONS)
def test_malformed_mcp_requests_cause_no_server_error(tmp_path, version, caplog):
    rng, accepted = random.Random(version), Counter()
    with serve_http(tmp_path) as server:
        task = server.call_method("SendMessage", build_send_params("hi"))["task"]
        for _ in range(MCP_REQUEST_COUNT):
            headers, content = build_mcp_request(rng, version, task["id"])
            headers["content-type"] = "application/json"
            response = server.client.post(f"{server.url}/mcp", content=content, headers=headers)
            assert response.status_code < 500 and "-32603" not in response.text, (
                content[:2000],
                response.text,
            )
            assert "Internal error" not in response.text, content[:2000]
            accepted['"isError":false' in response.text] += 1
        assert server.call_method("GetTask", {"id": task["id"]}) == task
    assert [record for record in caplog.records if record.levelname in ("WARNING", "ERROR")] == []
    assert accepted.total() / 20 < accepted[True] < accepted.total() / 2
