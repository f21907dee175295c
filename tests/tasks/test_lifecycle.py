import random
from contextlib import closing

import pytest
from msgspec.structs import replace

from bridge.protocol import errors
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.model import TERMINAL, Artifact, Part, PushAuthentication, PushConfig, TaskState
from bridge.protocol.requests import ListTasksRequest, PushConfigRequest, TaskRequest
from bridge.store import events
from bridge.store.lifecycle import build_agent_status
from bridge.store.tasks import add_late_output
from bridge.store.transaction import Transaction
from bridge.tasks.turn import StopReason
from tests.support.core import AGENT, ALICE, BOB, build_send_request, get_text


def test_a_blocking_send_returns_the_answer(environment, bridge):
    reply = environment.start_call(
        bridge.service.send_message(bridge.core.config.current, ALICE, AGENT, build_send_request("hi"), "1.0")
    )
    assert not reply
    bridge.finish_turn("hello")
    assert reply[0].status.state is TaskState.COMPLETED
    assert get_text(reply[0]) == "hello"
    assert bridge.get_task(reply[0]) == reply[0]


def test_blocking_send_timeout_leaves_the_task_working_and_a_retry_waits_again(environment, bridge):
    def start_send():
        request = build_send_request("hi", message_id="m")
        return environment.start_call(
            bridge.service.send_message(bridge.core.config.current, ALICE, AGENT, request, "1.0")
        )

    bridge.update_config("timeouts", send_message=5, retry_window=10)
    reply = start_send()
    environment.advance_clock(4)
    assert not reply
    environment.advance_clock(1)
    assert reply[0].status.state is TaskState.WORKING
    environment.advance_clock(70)  # beyond the retry window and one purge
    retry = start_send()
    bridge.finish_turn("late")
    assert (retry[0].id, get_text(retry[0])) == (reply[0].id, "late")
    assert start_send()[0].id == retry[0].id
    assert len(bridge.turns) == 1


def test_follow_up_keeps_the_task_and_context_ids(bridge):
    task = bridge.send_message("book")
    bridge.request_input("when?")
    assert get_text(bridge.get_task(task).status.message) == "when?"
    assert bridge.send_message("today", task_id=task.id).context_id == task.context_id
    bridge.finish_turn()
    assert [get_text(message) for message in bridge.get_task(task).history] == [
        "book",
        "when?",
        "today",
        "done",
    ]
    assert [get_text(message) for message in bridge.get_task(task, history_length=1).history] == ["done"]
    assert bridge.get_task(task, history_length=0).history == []


def test_follow_up_is_rejected_unless_input_is_required(bridge):
    task = bridge.send_message()
    with pytest.raises(errors.UnsupportedOperation, match="working"):
        bridge.send_message(task_id=task.id)
    with pytest.raises(errors.InvalidParams, match="another context"):
        bridge.send_message(task_id=task.id, context_id="other")
    bridge.finish_turn()
    with pytest.raises(errors.UnsupportedOperation, match="completed"):
        bridge.send_message(task_id=task.id)
    with pytest.raises(errors.TaskNotCancelable):
        bridge.cancel_task(task)


def test_task_of_another_caller_is_not_found(environment, bridge):
    task = bridge.send_message()
    for attempt in (bridge.get_task, bridge.cancel_task):
        with pytest.raises(errors.TaskNotFound):
            attempt(task, BOB)
    with pytest.raises(errors.TaskNotFound):
        environment.get_result(
            bridge.service.get_task(
                bridge.core.config.current, ALICE, AgentRef("demo", "other"), TaskRequest(task.id)
            )
        )


def test_unexposed_agent_is_not_found(bridge):
    limited = Caller("key:c", "c", agents=("demo/other",))
    for caller, agent in [
        (ALICE, AgentRef("demo", "missing")),
        (ALICE, AgentRef("x", "echo")),
        (limited, AGENT),
    ]:
        with pytest.raises(errors.AgentNotFound, match=f"^There is no agent {agent}$"):
            bridge.send_message(caller=caller, agent=agent)


def test_late_answer_does_not_change_the_canceled_state(bridge):
    task = bridge.send_message()
    turn = bridge.turns[0]
    assert bridge.cancel_task(task).status.state is TaskState.CANCELED
    assert turn.stop_reason is StopReason.CANCELED
    bridge.finish_turn("too late")
    assert bridge.get_state(task) is TaskState.CANCELED
    assert get_text(bridge.get_task(task)) == "too late"


def test_late_output_is_stored_once(environment, bridge):
    task = bridge.send_message()
    bridge.finish_turn("")
    for _ in range(2):
        environment.get_result(add_late_output(bridge.core.db, task.id, Artifact("a", [Part("late")])))
    assert get_text(bridge.get_task(task)) == "late"
    assert bridge.query_rows("SELECT count(*) FROM bridge_events WHERE kind = 'artifactUpdate'") == [(1,)]


def test_only_working_time_counts_towards_the_timeout(environment, bridge):
    bridge.update_config("timeouts", task=10)
    task = bridge.send_message()
    environment.advance_clock(6)
    bridge.request_input()
    environment.advance_clock(30)
    bridge.send_message(task_id=task.id)
    environment.advance_clock(3)
    assert bridge.get_state(task) is TaskState.WORKING
    environment.advance_clock(2)
    assert "within 10 s" in get_text(bridge.get_task(task).status.message)
    assert bridge.turns[-1].stop_reason is StopReason.TIMED_OUT


@pytest.mark.parametrize("fault", [errors.Unavailable("The Hub is down"), KeyError("secret")])
def test_backend_error_fails_the_task_and_releases_the_slot(environment, bridge, fault):
    first, second = bridge.send_message(), bridge.send_message()
    bridge.open_turns[bridge.turns[0]].errback(fault)
    environment.clock.advance(0)
    reason = get_text(bridge.get_task(first).status.message)
    assert reason == getattr(fault, "message", "The bridge failed while running this task")
    assert bridge.get_state(second) is TaskState.WORKING


def test_output_that_cannot_be_stored_fails_only_its_own_task(environment, bridge):
    first, second = bridge.send_message(), bridge.send_message()
    bridge.finish_turn("\ud800")
    environment.advance_clock(1)
    assert "could not store" in get_text(bridge.get_task(first).status.message)
    assert bridge.get_state(second) is TaskState.WORKING


def test_a_repeated_send_reaches_the_agent_once(environment, bridge):
    bridge.update_config("timeouts", retry_window=30)
    first = bridge.send_message("hi", message_id="m")
    bridge.finish_turn("answer")
    retried = bridge.send_message("hi", message_id="m")
    assert (retried.id, get_text(retried), len(bridge.turns)) == (first.id, "answer", 1)
    assert bridge.send_message("other words", message_id="m").id != first.id
    assert bridge.send_message("hi", BOB, message_id="m").id != first.id
    environment.advance_clock(31)
    assert bridge.send_message("hi", message_id="m").id != first.id
    bridge.update_config("timeouts", retry_window=0)
    assert bridge.send_message("hi", message_id="n").id != bridge.send_message("hi", message_id="n").id


def test_retried_send_adds_new_webhooks_without_duplicates(environment, bridge):
    for url in ("https://a.example", "https://a.example", "https://b.example"):
        task = bridge.send_message(message_id="m", webhook=PushConfig(url))
    listed = environment.get_result(
        bridge.service.webhooks.list_configs(
            bridge.core.config.current, ALICE, AGENT, PushConfigRequest(task.id)
        )
    )
    assert sorted(config.url for config in listed) == ["https://a.example", "https://b.example"]
    assert len(bridge.turns) == 1


def test_retried_follow_up_is_not_rejected(bridge):
    task = bridge.send_message()
    bridge.request_input()
    for _ in range(2):
        assert bridge.send_message("yes", task_id=task.id, message_id="m").id == task.id
    assert len(bridge.turns) == 2


def test_list_tasks_paginates_newest_first(environment, bridge):
    sent = []
    for n in range(5):
        sent.append(bridge.send_message(context_id=f"c{n % 2}").id)
        bridge.finish_turn()
        environment.advance_clock(1)

    def list_page(caller=ALICE, **fields):
        return environment.get_result(
            bridge.service.list_tasks(bridge.core.config.current, caller, AGENT, ListTasksRequest(**fields))
        )

    listed_ids, token = [], ""
    for _ in range(3):
        listed = list_page(page_size=2, page_token=token)
        listed_ids, token = listed_ids + [task.id for task in listed.tasks], listed.next_page_token
        assert listed.total_size == 5
    assert (listed_ids, token) == (sent[::-1], "")
    assert [task.id for task in list_page(context_id="c1").tasks] == [sent[3], sent[1]]
    assert (
        list_page(status=TaskState.WORKING).tasks
        == list_page(BOB).tasks
        == list_page().tasks[0].artifacts
        == []
    )
    assert get_text(list_page(include_artifacts=True).tasks[0]) == "done"
    with pytest.raises(errors.InvalidParams, match="pageToken"):
        list_page(BOB, page_token=list_page(page_size=1).next_page_token)


@pytest.mark.parametrize("seed", range(5))
def test_listed_task_equals_the_task_without_artifacts(environment, bridge, seed):
    rng, task = random.Random(seed), bridge.send_message()
    for _ in range(100):
        state, text = bridge.get_state(task), rng.choice(["", "words"])
        if state in TERMINAL:
            task = bridge.send_message()
        elif rng.random() < 0.1:
            bridge.cancel_task(task)
            for turn in list(bridge.open_turns):
                bridge.release_turn(turn)
        elif state is TaskState.INPUT_REQUIRED:
            bridge.send_message(task_id=task.id)
        elif rng.random() < 0.2:
            bridge.turns[-1].emit_artifact(Artifact("a", [Part("chunk")]))
        else:
            rng.choice([bridge.turns[-1].emit_status] * 3 + [bridge.request_input, bridge.finish_turn])(text)
        environment.clock.advance(rng.choice([0, 0, 0.002]))
        request = ListTasksRequest(context_id=task.context_id)
        [listed] = environment.get_result(
            bridge.service.list_tasks(bridge.core.config.current, ALICE, AGENT, request)
        ).tasks
        expected = bridge.get_task(task)
        answer_ids = {artifact.artifact_id for artifact in expected.artifacts}
        history = [message for message in expected.history if message.message_id not in answer_ids]
        assert listed == replace(expected, artifacts=[], history=history)
        length = request.history_length = rng.choice([0, 1, 2, 5, 2**70])
        for request.include_artifacts, whole in ((False, listed), (True, expected)):
            page = environment.get_result(
                bridge.service.list_tasks(bridge.core.config.current, ALICE, AGENT, request)
            )
            assert page.tasks == [replace(whole, history=whole.history[-length:] if length else [])]
        assert page.tasks == [bridge.get_task(task, history_length=length)]


def test_page_is_read_from_one_snapshot(environment, bridge, monkeypatch):
    task, load = bridge.send_message(), events.load_without_artifacts

    def load_after_a_commit(*args, **kwargs):
        with closing(bridge.core.db.engine.connect()) as other:
            done = build_agent_status(task.id, task.context_id, TaskState.COMPLETED, "done", 0)
            events.append_events(txn := Transaction(other, 0, ""), task.id, [done])
            txn.flush()
        return load(*args, **kwargs)

    with monkeypatch.context() as patch:
        patch.setattr(events, "load_without_artifacts", load_after_a_commit)
        list_page = environment.get_result(
            bridge.service.list_tasks(
                bridge.core.config.current, ALICE, AGENT, ListTasksRequest(status=TaskState.WORKING)
            )
        )
    assert [(listed.status.state, len(listed.history)) for listed in list_page.tasks] == [
        (TaskState.WORKING, 1)
    ]
    assert bridge.get_state(task) is TaskState.COMPLETED


def test_webhook_secrets_are_encrypted_and_redacted(environment, bridge):
    task = bridge.send_message()
    config = PushConfig("https://h.example/hush", "", task.id, "hush", PushAuthentication("Bearer", "hush"))
    created = environment.get_result(
        bridge.service.webhooks.create_config(bridge.core.config.current, ALICE, AGENT, config, "1.0")
    )
    assert (created.token, created.authentication) == ("", PushAuthentication("Bearer"))
    assert environment.get_result(
        bridge.service.webhooks.list_configs(
            bridge.core.config.current, ALICE, AGENT, PushConfigRequest(task.id)
        )
    ) == [created]
    assert b"hush" not in bridge.query_rows("SELECT config FROM bridge_webhooks")[0][0]
    for _ in range(2):
        environment.get_result(
            bridge.service.webhooks.delete_config(
                bridge.core.config.current, ALICE, AGENT, PushConfigRequest(task.id, created.id)
            )
        )
    with pytest.raises(errors.TaskNotFound):
        environment.get_result(
            bridge.service.webhooks.get_config(
                bridge.core.config.current, ALICE, AGENT, PushConfigRequest(task.id, created.id)
            )
        )


def test_retention_purges_only_expired_finished_tasks(environment, bridge):
    bridge.update_config("state", retention=100)
    bridge.update_config("timeouts", retry_window=10)
    for n in range(130):
        old = bridge.send_message(message_id=f"m{n}")
        bridge.finish_turn()
    running = bridge.send_message()
    environment.advance_clock(60)
    assert bridge.get_state(old) is TaskState.COMPLETED
    environment.advance_clock(60)
    assert bridge.query_rows("SELECT DISTINCT task_id FROM bridge_events") == [(running.id,)]
    assert bridge.query_rows("SELECT id FROM bridge_tasks") == [(running.id,)]
    assert bridge.query_rows("SELECT * FROM bridge_retries") == []
