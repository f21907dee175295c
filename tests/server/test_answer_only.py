"""Streams with the answer-only extension."""

import pytest
from twisted.internet.defer import succeed

from bridge.config.snapshot import ApiKey
from bridge.http.memory_budget import Reservation
from bridge.protocol.extensions import ANSWER_ONLY
from bridge.protocol.model import Artifact, Part
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY, OTHER_KEY, build_send_params, get_state

HEADERS = {"A2A-Extensions": ANSWER_ONLY}


def emit_output(turn):
    turn.emit_status("On it.")
    turn.emit_artifact(Artifact("a", [Part("Forty")], "answer"), last_chunk=False)
    turn.emit_artifact(Artifact("a", [Part("-two.")], "answer"), append=True)
    turn.emit_artifact(Artifact("f", [Part(raw=b"x")], "chart"))


async def complete_with_output(turn):
    emit_output(turn)
    turn.complete()


def summarize_events(stream):
    """Return the name of each artifact, and the state and texts of each status that has a message."""
    summary = []
    for _, item in stream:
        [event] = item["result"].values()
        summary += [artifact["name"] for artifact in event.get("artifacts", ())]
        if "artifact" in event:
            summary.append(event["artifact"]["name"])
        elif message := event["status"].get("message"):
            summary.append((get_state(event), *(part["text"] for part in message["parts"])))
    return summary


def stream_message(server, text="go", headers=HEADERS):
    with server.open_stream("SendStreamingMessage", build_send_params(text), headers=headers) as stream:
        return list(stream)


def test_only_text_is_the_whole_answer_and_the_stored_task_is_unchanged(server):
    server.backend.script = complete_with_output
    events = stream_message(server)
    assert summarize_events(events) == ["chart", ("COMPLETED", "Forty-two.")]
    task = server.call_method("GetTask", {"id": events[0][1]["result"]["task"]["id"]}, headers=HEADERS)
    assert [artifact["name"] for artifact in task["artifacts"]] == ["answer", "chart"]
    assert "message" not in task["status"]


def test_stream_without_the_extension_has_progress_and_the_artifact(server):
    server.backend.script = complete_with_output
    events = stream_message(server, headers={})
    assert summarize_events(events) == [("WORKING", "On it."), "answer", "answer", "chart"]


def test_api_key_can_select_the_extension(server):
    keys = ApiKey(name="alice", key=KEY), ApiKey(name="crew", key=OTHER_KEY, answer_only=True)
    server.update_config("auth", api_keys=keys)
    server.backend.script = complete_with_output
    events = stream_message(server, headers={"X-API-Key": OTHER_KEY})
    assert summarize_events(events) == ["chart", ("COMPLETED", "Forty-two.")]
    assert "answer" in summarize_events(stream_message(server, headers={}))


def test_question_is_unchanged(server):
    assert summarize_events(stream_message(server, "ask")) == [("INPUT_REQUIRED", "Which one?")]


def test_failure_has_its_reason_and_then_the_answer(server):
    async def fail_with_output(turn):
        emit_output(turn)
        turn.fail("Too many files")

    server.backend.script = fail_with_output
    assert summarize_events(stream_message(server))[-1] == ("FAILED", "Too many files", "Forty-two.")


def test_resumed_stream_has_the_whole_answer(server):
    server.backend.script = complete_with_output
    events = stream_message(server)
    params = {"id": events[0][1]["result"]["task"]["id"]}
    headers = HEADERS | {"Last-Event-ID": events[-2][0]}
    with server.open_stream("SubscribeToTask", params, headers=headers) as stream:
        assert list(stream) == events[-1:]


@pytest.mark.parametrize("is_budget_full", [False, True])
def test_subscription_during_the_answer_has_it_once(server, monkeypatch, is_budget_full):
    task_id = server.start_blocked_task()
    turn, _ = server.backend.blocked_turns[task_id]
    call_in_reactor(lambda: (emit_output(turn), turn.flush())[1])
    if is_budget_full:  # each page is then discarded and read again
        monkeypatch.setattr(Reservation, "try_acquire", lambda self, size: not size)
        monkeypatch.setattr(Reservation, "acquire", lambda self, size: succeed(None))
    with server.open_stream("SubscribeToTask", {"id": task_id}, headers=HEADERS) as stream:
        snapshot = next(stream)
        chunk = Artifact("a", [Part(" Done.")], "answer")
        call_in_reactor(lambda: (turn.emit_artifact(chunk, append=True), turn.flush())[1])
        call_in_reactor(turn.complete)
        assert summarize_events([snapshot, *stream]) == ["chart", ("COMPLETED", "Forty-two. Done.")]
