"""The commands and the tools return the same answer, whichever way an agent delivers it."""

import json
import random
import threading
from pathlib import Path

import pytest

from bridge.cli.agent_commands import send_and_stream
from bridge.cli.printer import Printer
from bridge.client.agent import user_message
from bridge.client.bindings import decode_agent_json
from bridge.client.errors import Dropped, Unreachable
from bridge.client.tools import Tools
from bridge.protocol.answer import EMPTY_ANSWER_NOTE
from bridge.protocol.error_details import write_jsonrpc_error
from bridge.protocol.errors import TaskStillRunning
from bridge.protocol.text import text_of
from tests.support.blocking_client import send_message, start_on_reactor
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import build_rpc_result, build_sse_response, build_task
from tests.support.waiting import wait_until

NOT_FOUND = {"error": {"code": -32001, "message": "Task not found"}}
THOUGHT = {"text": "Let me think. ", "metadata": {"adk_thought": True}}
TOOL_CALL = {"data": {"name": "add"}, "metadata": {"adk_type": "function_call"}}
IDS = {"taskId": "t1", "contextId": "c1"}
STARTED = {"task": build_task("SUBMITTED")}


def build_message(*parts, role="AGENT"):
    return {"role": f"ROLE_{role}", "parts": [{"text": p} if isinstance(p, str) else p for p in parts]}


def build_status(state, *parts):
    message = {"message": build_message(*parts)} if parts else {}
    return {"statusUpdate": {**IDS, "status": {"state": f"TASK_STATE_{state}", **message}}}


def build_artifact(*parts):
    return {
        "artifactUpdate": {**IDS, "artifact": {"artifactId": "a", "parts": build_message(*parts)["parts"]}}
    }


def build_progress(*texts):
    return [STARTED, *(build_status("WORKING", text) for text in texts)]


def serve_methods(stub, streaming=True, **replies):
    """Each reply is a response, or a function that returns one. Other methods answer TaskNotFound."""

    def handle_request(request):
        reply = replies.get(json.loads(request.body)["method"], NOT_FOUND)
        return reply() if callable(reply) else reply

    stub.serve_card(capabilities={"streaming": streaming})
    stub.routes["/rpc"] = handle_request


def get_methods(stub):
    return [json.loads(request.body)["method"] for request in stub.get_requests("/rpc")]


@pytest.fixture
def print_answer(stub, make_client, capsys):
    """A function that runs the body of the `send` command, and returns its stdout and stderr."""

    def send_and_capture(**ids):
        agent = call_in_reactor(make_client().connect, stub.url)
        call_in_reactor(send_and_stream, agent, Printer([], Path(), as_json=False), user_message("hi", **ids))
        return capsys.readouterr()

    return send_and_capture


@pytest.fixture
def call_tool(stub, make_client):
    def call_and_parse(name, **arguments):
        outcome = call_in_reactor(Tools(make_client()).call_tool, name, {"url": stub.url, **arguments})
        assert not outcome.is_error, outcome.text
        return json.loads(outcome.text)

    return call_and_parse


DONE = build_status("COMPLETED")
STREAMS = {
    "messages": ([{"message": build_message(text)} for text in ("", "Hello ", "there")], "Hello there"),
    "status chunks": ([*build_progress("The total ", "is 42", "."), DONE], "The total is 42."),
    "tokens without spaces": ([*build_progress("4", "2"), DONE], "42"),
    "progress then one word": ([*build_progress("Thinking...", "42"), DONE], "Thinking...\n42"),
    "progress then chunks": ([*build_progress("Working…", "It ", "is 42"), DONE], "Working…\nIt is 42"),
    "ellipsis in a chunk": (
        [*build_progress("Well...", " see main...", "HEAD"), DONE],
        "Well... see main...HEAD",
    ),
    "cumulative statuses": ([*build_progress("It", "It is", "It is 42"), DONE], "It is 42"),
    "chunks then aggregate": ([*build_progress("It ", "is", "It is"), DONE], "It is"),
    "complete statuses": ([*build_progress("Adding up", "It is 42"), DONE], "Adding up\nIt is 42"),
    "snapshot without history": ([*build_progress("a ", "b"), {"task": build_task("COMPLETED")}], "a b"),
    "snapshot without artifacts": ([STARTED, build_artifact("42"), {"task": build_task("COMPLETED")}], "42"),
    "message in a task": ([STARTED, {"message": build_message("42")}, DONE], "42"),
    "message before a task": (
        [{"message": build_message("On it")}, STARTED, build_artifact("42"), DONE],
        "42",
    ),
    "progress then artifact": ([*build_progress("On it"), build_artifact("42"), DONE], "42"),
    "progress then status": ([*build_progress("On it"), build_status("COMPLETED", "42")], "42"),
    "artifact and status": ([STARTED, build_artifact("42"), build_status("COMPLETED", "42")], "42"),
    "empty artifact": ([STARTED, build_artifact(""), build_status("COMPLETED", "42")], "42"),
    "blank final status": ([*build_progress("It is ", "42"), build_status("COMPLETED", "\n")], "It is 42"),
    "thought in an artifact": ([STARTED, build_artifact(THOUGHT, "42"), DONE], "42"),
    "thought in a message": ([{"message": build_message(THOUGHT, "42")}], "42"),
    "tool call in a status": ([*build_progress(THOUGHT, TOOL_CALL, "42"), DONE], "42"),
    "lone surrogate": ([STARTED, build_artifact("a\ud83d \U0001f600"), DONE], "a\ufffd \U0001f600"),
}


@pytest.mark.parametrize(("events", "expected"), STREAMS.values(), ids=STREAMS)
def test_a_streamed_answer_is_returned_once(stub, print_answer, call_tool, events, expected):
    serve_methods(stub, SendStreamingMessage=lambda: build_sse_response(events))
    assert print_answer().out == expected + "\n"
    result = call_tool("send", message="hi")
    texts = [artifact["text"] for artifact in result["artifacts"]] or result["messages"][-1:]
    assert [text.removesuffix("\n") for text in texts] == [expected]
    assert "think" not in str(result)


def test_a_blank_artifact_does_not_hide_the_answer(stub, print_answer):
    events = [*build_progress("42"), build_artifact("\n"), DONE]
    serve_methods(stub, SendStreamingMessage=build_sse_response(events))
    assert print_answer().out == "\n42\n"


def test_progress_goes_to_stderr(stub, print_answer):
    serve_methods(stub, SendStreamingMessage=build_sse_response(STREAMS["progress then artifact"][0]))
    assert print_answer().err.endswith("working: On it\ncompleted\n")


def test_an_answer_in_the_history_is_from_the_last_turn(stub, call_tool):
    question = build_message("?", role="USER")
    history = [question, build_message("Old"), question, build_message("New")]
    serve_methods(stub, GetTask=build_rpc_result(build_task("COMPLETED") | {"history": history}))
    assert call_tool("get_task", taskId="t1")["artifacts"] == [{"name": "answer", "text": "New"}]


def test_a_resumed_task_omits_the_output_of_its_earlier_turn(stub, print_answer):
    interrupted = build_task("INPUT_REQUIRED", [{"text": "Draft"}]) | {"history": [build_message("Old")]}
    events = [build_status("WORKING", "New"), DONE]
    serve_methods(
        stub, GetTask=build_rpc_result(interrupted), SendStreamingMessage=build_sse_response(events)
    )
    assert print_answer(task_id="t1").out == "New\n"


def test_an_answer_that_was_not_streamed_is_fetched(stub, print_answer):
    stored = build_rpc_result(build_task("COMPLETED", [{"text": "42"}]))
    serve_methods(stub, SendStreamingMessage=build_sse_response([STARTED, DONE]), GetTask=stored)
    assert print_answer().out == "42\n"


def test_an_empty_answer_is_reported(stub, print_answer, call_tool):
    serve_methods(stub, SendStreamingMessage=lambda: build_sse_response([STARTED, DONE]))
    assert EMPTY_ANSWER_NOTE in print_answer().err
    assert call_tool("send", message="hi")["note"] == EMPTY_ANSWER_NOTE


def test_a_truncated_stream_of_messages_is_an_error(stub, print_answer):
    status, chunks, headers = build_sse_response([{"message": build_message("Hello ")}])
    serve_methods(stub, SendStreamingMessage=(status, chunks, headers | {"Content-Length": "9999"}))
    with pytest.raises(Dropped):
        print_answer()


def reset_connection():
    raise ConnectionResetError


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("reply", [reset_connection, (504, b"<html>", {})])
def test_an_unanswered_send_reports_that_the_message_may_have_arrived(stub, print_answer, streaming, reply):
    serve_methods(stub, streaming, SendMessage=reply, SendStreamingMessage=reply)
    with pytest.raises(Unreachable, match="may have received the message"):
        print_answer()
    assert len(get_methods(stub)) == 1


def test_a_blocking_send_has_no_timeout_and_needs_no_poll(stub, make_client, clock, cleanup):
    released = threading.Event()
    cleanup.callback(released.set)
    reply = build_rpc_result({"task": build_task("COMPLETED", [{"text": "42"}])})
    serve_methods(stub, streaming=False, SendMessage=lambda: released.wait() and reply)
    agent = call_in_reactor(make_client(clock=clock).connect, stub.url)
    sending = start_on_reactor(agent.send, user_message("hi"))
    (request,) = wait_until(lambda: stub.get_requests("/rpc"))
    call_in_reactor(clock.advance, 86400)
    released.set()
    assert text_of(sending.result(15).artifacts[0].parts) == "42"
    assert b"returnImmediately" not in request.body
    assert get_methods(stub) == ["SendMessage"]


def test_a_blocking_send_has_no_timeout_after_the_response_headers(
    stub, make_client, clock, cleanup, body_read_started
):
    released = threading.Event()
    cleanup.callback(released.set)

    def generate_body():
        released.wait()
        yield json.dumps(build_rpc_result({"task": build_task("COMPLETED", [{"text": "42"}])})).encode()

    serve_methods(stub, streaming=False, SendMessage=(200, generate_body(), {}))
    agent = call_in_reactor(make_client(clock=clock).connect, stub.url)
    body_read_started.clear()
    sending = start_on_reactor(agent.send, user_message("hi"))
    assert body_read_started.wait(15)
    call_in_reactor(clock.advance, 86400)
    released.set()
    assert text_of(sending.result(15).artifacts[0].parts) == "42"


def test_a_question_is_answered_at_an_agent_that_cannot_be_polled(stub, print_answer):
    question = build_task("INPUT_REQUIRED", status_text="And the size?")
    serve_methods(stub, streaming=False, SendMessage=build_rpc_result({"task": question}))
    assert print_answer(task_id="t1").out == "And the size?\n"
    assert get_methods(stub) == ["GetTask", "SendMessage"]


@pytest.mark.parametrize(
    "reply",
    [
        {"error": write_jsonrpc_error(TaskStillRunning("The send stopped waiting", task_id="t1"))},
        build_rpc_result({"task": build_task("WORKING")}),
    ],
)
def test_a_task_is_polled_after_a_blocking_send_stops_waiting(stub, print_answer, reply):
    polls = iter([NOT_FOUND, build_rpc_result(build_task("COMPLETED", [{"text": "42"}]))])
    serve_methods(stub, streaming=False, SendMessage=reply, GetTask=lambda: next(polls))
    assert print_answer().out == "42\n"
    assert get_methods(stub) == ["SendMessage", "GetTask", "GetTask"]


def test_a_card_that_wrongly_declares_streaming_is_usable(stub, make_client):
    reply = build_rpc_result({"task": build_task("COMPLETED")})
    serve_methods(stub, SendStreamingMessage={"error": {"code": -32004}}, SendMessage=reply)
    assert send_message(call_in_reactor(make_client().connect, stub.url), "hi").id == "t1"


def test_only_lone_surrogates_are_replaced():
    rng = random.Random(1)
    for _ in range(2000):
        text = "".join(rng.choices(["\ud83d", "\ude00", "\\", "ud83d", "\ud7ff", "a"], k=8))
        expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
        assert decode_agent_json(json.dumps(text).encode(), str, "") == expected
