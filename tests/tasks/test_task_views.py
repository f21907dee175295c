import pytest

from bridge.protocol.model import Artifact, Part, Role, TaskState
from bridge.store import dispatch, queue
from tests.support.core import AGENT, ALICE, BOB, build_send_request, get_text

pytestmark = pytest.mark.slow


def get_position(task):
    return get_text(task.status.message).partition("Position in the queue: ")[2]


def open_queued_stream(environment, bridge):
    """Return the subscription of a task that is second in the queue."""
    bridge.send_message("running")
    bridge.send_message("queued")
    return environment.get_result(
        bridge.service.send_streaming_message(
            bridge.core.config.current, ALICE, AGENT, build_send_request("streamed"), "1.0"
        )
    )


def test_position_follows_the_queue_without_stored_events(bridge):
    assert bridge.send_message("running").status.message is None
    first, second = bridge.send_message("a1"), bridge.send_message("a2")
    assert [get_position(first), get_position(second)] == ["1", "2"]
    assert get_position(bridge.send_message("b1", BOB)) == "2"
    assert get_position(bridge.get_task(second)) == "3"
    bridge.finish_turn()
    assert get_position(bridge.get_task(second)) == "2"
    assert bridge.get_task(first).status.message is None
    assert bridge.query_rows("SELECT last_seq FROM bridge_tasks WHERE id = ?", second.id) == [(1,)]


def test_position_beyond_the_limit_is_a_lower_bound(bridge, monkeypatch):
    monkeypatch.setattr(queue, "MAX_EXACT_POSITION", 1)
    tasks = [bridge.send_message() for _ in range(3)]
    assert get_position(tasks[1]) == "1"
    assert get_position(tasks[2]).startswith("over ")


def test_stream_receives_each_changed_position_once(environment, bridge):
    subscription = open_queued_stream(environment, bridge)
    entries = environment.collect_entries(subscription)
    for _ in range(2):
        environment.advance_clock(6)
        bridge.finish_turn()
    environment.advance_clock(6)
    snapshot, *positions, working = [entry.event for entry in entries]
    assert snapshot.status.message is None
    assert [get_position(update) for update in positions] == ["2", "1"]
    assert working.status.state is TaskState.WORKING


def test_a_stream_beyond_the_exact_positions_is_reread_only_after_a_change(environment, bridge, monkeypatch):
    monkeypatch.setattr(queue, "MAX_EXACT_POSITION", 1)
    subscription = open_queued_stream(environment, bridge)
    entries = environment.collect_entries(subscription)
    environment.advance_clock(6)
    read_ids, read_positions = [], queue.read_positions
    monkeypatch.setattr(
        queue,
        "read_positions",
        lambda txn, ids, *args: read_ids.extend(ids) or read_positions(txn, ids, *args),
    )
    environment.advance_clock(6)
    assert read_ids == []
    for is_paused in (True, False):
        environment.get_result(bridge.core.db.write(dispatch.set_paused, bridge.turns[0].pool_key, is_paused))
        environment.advance_clock(6)
    bridge.finish_turn()
    environment.advance_clock(6)
    updates = [entry.event for entry in entries[1:]]
    assert [get_position(update).split()[0] for update in updates] == ["over", "over", "over", "1"]
    assert ["operator" in get_text(update.status.message) for update in updates] == [
        False,
        True,
        False,
        False,
    ]


def test_a_stream_that_was_not_reading_at_a_pause_receives_it_later(environment, bridge):
    subscription = open_queued_stream(environment, bridge)
    environment.get_result(subscription.read_entries())
    first_position = subscription.read_entries()
    environment.advance_clock(6)
    assert first_position.called
    environment.get_result(bridge.core.db.write(dispatch.set_paused, bridge.turns[0].pool_key, True))
    environment.advance_clock(6)
    entries = environment.collect_entries(subscription)
    environment.advance_clock(6)
    assert ["operator" in get_text(entry.event.status.message) for entry in entries] == [True]


def test_chunked_answer_is_one_history_message_and_is_stored_once(bridge):
    task = bridge.send_message("question")
    turn = bridge.turns[0]
    turn.emit_status("on it")
    turn.emit_artifact(Artifact("a", [Part("Forty")], "answer"), last_chunk=False)
    turn.emit_artifact(Artifact("a", [Part("-two")], "answer"), append=True)
    bridge.finish_turn("")
    history = bridge.get_task(task).history
    assert [get_text(message) for message in history] == ["question", "on it", "Forty-two"]
    assert (history[-1].role, len(history[-1].parts)) == (Role.AGENT, 1)
    assert bridge.get_task(task, history_length=0).history == []
    assert (
        sum(b"Forty" in bytes(body) for (body,) in bridge.query_rows("SELECT body FROM bridge_events")) == 1
    )


def test_history_ends_with_the_question_and_has_it_once_after_the_reply(bridge):
    task = bridge.send_message("book it")
    bridge.turns[0].request_input("Which day?")
    bridge.finish_turn("")
    assert [get_text(message) for message in bridge.get_task(task).history] == ["book it", "Which day?"]
    bridge.send_message("Monday", task_id=task.id)
    texts = [get_text(message) for message in bridge.get_task(task).history]
    assert texts == ["book it", "Which day?", "Monday"]


def test_history_of_a_failed_task_ends_with_the_reason(environment, bridge):
    task = bridge.send_message("question")
    turn = bridge.turns[0]
    turn.emit_status("on it")
    turn.fail("crashed")
    environment.get_result(turn.flush())
    task = bridge.get_task(task)
    assert [get_text(message) for message in task.history] == ["question", "on it", "crashed"]
    assert task.history[-1] == task.status.message
