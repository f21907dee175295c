import random

import pytest

from bridge.protocol import errors
from bridge.protocol.model import Artifact, ArtifactUpdate, Part, Task, TaskState
from bridge.store.errors import StoreUnavailable
from bridge.store.events import MAX_PAGE_BYTES
from bridge.tasks.streams import POLL_INTERVAL
from tests.support.core import AGENT, ALICE, build_send_request, get_text

pytestmark = pytest.mark.slow


def emit_chunk(turn, text):
    turn.emit_artifact(Artifact("a", [Part(text)]), append=True, last_chunk=False)


def get_chunk_texts(entries):
    return [get_text(e.event.artifact) for e in entries if e and isinstance(e.event, ArtifactUpdate)]


def test_streaming_send_yields_the_task_and_then_its_events(environment, bridge):
    received = environment.collect_entries(
        environment.get_result(
            bridge.service.send_streaming_message(
                bridge.core.config.current, ALICE, AGENT, build_send_request("hi"), "1.0"
            )
        )
    )
    bridge.turns[0].emit_status("thinking")
    bridge.request_input()
    assert isinstance(received[0].event, Task)
    assert [(entry.seq, entry.event.status.state.name, entry.is_final) for entry in received[:-1]] == [
        (1, "SUBMITTED", False),
        (2, "WORKING", False),
        (3, "WORKING", False),
        (4, "INPUT_REQUIRED", True),
    ]
    assert received[-1] is None


def test_subscription_to_input_required_task_stays_open(environment, bridge):
    task = bridge.send_message()
    bridge.request_input()
    received = environment.collect_entries(bridge.subscribe_to_task(task))
    assert [entry.event.status.state for entry in received] == [TaskState.INPUT_REQUIRED]
    bridge.send_message(task_id=task.id)
    bridge.finish_turn()
    assert (received[-2].event.status.state, received[-1]) == (TaskState.COMPLETED, None)
    with pytest.raises(errors.UnsupportedOperation):
        bridge.subscribe_to_task(task)


def test_resumed_stream_ends_after_input_request_and_trailing_output(environment, bridge):
    task = bridge.send_message()
    bridge.turns[0].request_input("which?")
    emit_chunk(bridge.turns[0], "an afterthought")
    bridge.release_turn(bridge.turns[0])
    assert [
        entry and entry.seq for entry in environment.collect_entries(bridge.subscribe_to_task(task, 2))
    ] == [
        3,
        4,
        None,
    ]
    assert [
        entry and entry.seq for entry in environment.collect_entries(bridge.subscribe_to_task(task, 3))
    ] == [4]


def test_resumed_stream_replays_exactly_the_missed_events(environment, bridge):
    task = bridge.send_message()
    bridge.request_input()
    bridge.send_message(task_id=task.id)
    bridge.finish_turn()
    bridge.simulate_crash()
    bridge = environment.start_replica()
    all_seqs = [entry.seq for entry in environment.collect_entries(bridge.subscribe_to_task(task, 0))[:-1]]
    assert all_seqs == [1, 2, 3, 5, 6, 7, 8]  # 4 is the caller's own follow-up
    for after in range(9):
        received = environment.collect_entries(bridge.subscribe_to_task(task, after))
        assert [entry and entry.seq for entry in received] == [seq for seq in all_seqs if seq > after] + [
            None
        ]
    with pytest.raises(errors.InvalidParams, match="no event 9"):
        bridge.subscribe_to_task(task, 9)


@pytest.mark.parametrize("seed", range(3))
def test_fast_and_slow_subscribers_receive_every_chunk_in_bounded_pages(environment, bridge, seed):
    rng = random.Random(seed)
    task = bridge.send_message()
    fast = environment.collect_entries(bridge.subscribe_to_task(task))
    slow, received, sent, pending = bridge.subscribe_to_task(task), [], [], [[]]
    for _ in range(40):
        for _ in range(rng.choice([1, 1, 30, 600])):
            sent.append(f"{len(sent)} " + "x" * rng.choice([0] * 40 + [20_000]))
            emit_chunk(bridge.turns[0], sent[-1])
        environment.clock.advance(0)
        assert get_chunk_texts(fast) == sent
        if pending and rng.random() < 0.5:
            received += pending[0]
            pending = environment.start_call(slow.read_entries())
            assert sum(len(entry.json) for page in pending for entry in page) < MAX_PAGE_BYTES + 21_000
    bridge.finish_turn("")
    assert get_chunk_texts(received + pending[0] + environment.collect_entries(slow)) == sent
    assert get_text(bridge.get_task(task)) == "".join(sent)


def test_failed_read_is_retried(environment, bridge, monkeypatch):
    def raise_unavailable(*args):
        raise StoreUnavailable("the database is restarting")

    task = bridge.send_message()
    emit_chunk(bridge.turns[0], "kept")
    bridge.finish_turn("")
    subscription = bridge.subscribe_to_task(task, 0)
    with monkeypatch.context() as patch:
        patch.setattr("bridge.store.events.read_events_after", raise_unavailable)
        received = environment.collect_entries(subscription)
        environment.advance_clock(5)
        assert get_chunk_texts(received) == []
    environment.advance_clock(POLL_INTERVAL)
    assert (get_chunk_texts(received), received[-1]) == (["kept"], None)


def test_a_large_message_is_not_echoed_to_its_sender(bridge):
    task = bridge.send_message("x" * 300_000)
    assert task.history == []
    assert len(get_text(bridge.get_task(task).history[0])) == 300_000
