"""A response that is slightly wrong still delivers its answer."""

import json

import pytest

from bridge.client.answer import find_answer
from bridge.client.text import text_of
from bridge.protocol import operations as ops
from bridge.protocol.dialect import V1
from bridge.protocol.dialect_v03_jsonrpc import V03_JSONRPC
from bridge.protocol.dialect_v03_proto import V03_PROTO
from bridge.protocol.errors import InvalidAgentResponse, InvalidParams
from bridge.protocol.model import TaskState
from tests.support.blocking_client import send_message
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import build_rpc_result, build_sse_response

PARTS = [{"text": "42"}]
UNKNOWN_PART = {"kind": "markdown", "content": "42"}


def build_completed_task(parts=PARTS, **fields):
    artifacts = [{"artifactId": "a", "parts": parts}] if parts else []
    return {"id": "t1", "status": {"state": "completed"}, "artifacts": artifacts} | fields


def get_answer_parts(result):
    answer = find_answer(result)
    return [part for artifact in answer.artifacts for part in artifact.parts] + answer.parts


TASKS = {
    "no artifact ids": build_completed_task(artifacts=[{"index": 0, "parts": [{"text": t}]} for t in "42"]),
    "integer id": build_completed_task(id=7),
    "numeric timestamp": build_completed_task(status={"state": "completed", "timestamp": 1767000000}),
    "string status": build_completed_task(status="COMPLETED"),
    "string status message": build_completed_task([], status={"state": "completed", "message": "42"}),
    "wrapped part": build_completed_task([{"root": {"kind": "text", "text": "42"}}]),
    "class name as kind": build_completed_task([{"kind": "TextPart", "text": "42"}]),
    "chat roles": build_completed_task(
        [],
        history=[
            {"role": "user", "parts": [{"text": "Question"}]},
            {"role": "tool", "parts": [{"text": "Tool output"}]},
            {"role": "assistant", "parts": PARTS},
        ],
    ),
}


@pytest.mark.parametrize("dialect", [V1, V03_JSONRPC, V03_PROTO])
@pytest.mark.parametrize("task", TASKS.values(), ids=TASKS)
def test_a_nonstandard_task_keeps_its_answer(dialect, task):
    sent, fetched = dialect.read_result(ops.SEND, {"task": task}), dialect.read_result(ops.GET, task)
    assert sent == fetched
    assert sent.status.state is TaskState.COMPLETED
    assert len({artifact.artifact_id for artifact in sent.artifacts}) == len(sent.artifacts)
    assert text_of(get_answer_parts(sent)) == "42"


@pytest.mark.parametrize(
    ("state", "expected"), [("cancelled", TaskState.CANCELED), ("input_required", TaskState.INPUT_REQUIRED)]
)
def test_a_state_may_have_another_spelling(state, expected):
    assert V03_JSONRPC.read_result(ops.GET, {"id": "t1", "status": {"state": state}}).status.state is expected


def test_an_unknown_state_is_an_error():
    with pytest.raises(InvalidAgentResponse, match="paused"):
        V03_JSONRPC.read_result(ops.GET, {"id": "t1", "status": {"state": "paused"}})


@pytest.mark.parametrize("dialect", [V1, V03_JSONRPC, V03_PROTO])
def test_unknown_parts_are_data_only_if_there_is_no_standard_part(dialect):
    (part,) = get_answer_parts(dialect.read_result(ops.GET, build_completed_task([UNKNOWN_PART])))
    assert part.data == UNKNOWN_PART
    (part,) = get_answer_parts(dialect.read_result(ops.GET, build_completed_task([UNKNOWN_PART, *PARTS])))
    assert part.text == "42"


def test_requests_are_not_repaired():
    with pytest.raises(InvalidParams, match="assistant"):
        V03_JSONRPC.read_request(ops.SEND, {"message": {"role": "assistant", "parts": PARTS}})


def test_a_stream_with_pings_and_no_artifact_ids_keeps_every_chunk(stub, make_client):
    updates = [{"artifactUpdate": {"taskId": 7, "artifact": {"parts": [{"text": text}]}}} for text in "42"]
    status, chunks, headers = build_sse_response(updates)
    ping = b"event: ping\ndata: 2026-01-01 10:00:00\n\n"
    completed = build_rpc_result({"statusUpdate": {"taskId": 7, "status": "completed"}})
    last_chunk = b"data: %b\n\n" % json.dumps(completed).encode()
    stub.serve_card(capabilities={"streaming": True})
    stub.routes["/rpc"] = (status, ping.join([*chunks, last_chunk]), headers)
    task = send_message(call_in_reactor(make_client().connect, stub.url), "hi")
    assert (task.id, text_of(get_answer_parts(task))) == ("7", "42")


def test_a_stream_of_messages_may_end_with_a_done_marker(stub, make_client):
    messages = [{"message": {"role": "assistant", "parts": [{"text": text}]}} for text in "42"]
    status, chunks, headers = build_sse_response(messages)
    stub.serve_card(capabilities={"streaming": True})
    stub.routes["/rpc"] = (status, b"".join(chunks) + b"data: [DONE]\n\n", headers)
    assert text_of(send_message(call_in_reactor(make_client().connect, stub.url), "hi").parts) == "42"


@pytest.mark.parametrize(
    ("version", "events"),
    [
        ("1.0", [{"task": build_completed_task()}]),
        ("0.3", [build_completed_task(kind="task")]),
        (
            "0.3",
            [
                {"artifactUpdate": {"taskId": "t1", "artifact": {"parts": PARTS}}},
                {"statusUpdate": {"taskId": "t1", "status": {"state": "completed"}}},
            ],
        ),
    ],
)
def test_stream_events_need_no_jsonrpc_envelope(stub, make_client, version, events):
    stub.serve_card(capabilities={"streaming": True})
    body = b"".join(b"data: %b\n\n" % json.dumps(event).encode() for event in events)
    stub.routes["/rpc"] = (200, body, {"Content-Type": "text/event-stream"})
    task = send_message(call_in_reactor(make_client().connect, stub.url, version=version), "hi")
    assert text_of(get_answer_parts(task)) == "42"
