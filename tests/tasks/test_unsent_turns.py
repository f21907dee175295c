"""Turns that wait before their message is sent: for access, for an outage to end, or as an answer."""

import pytest
from msgspec.structs import replace

from bridge.config.snapshot import Project
from bridge.protocol.errors import LimitExceeded
from bridge.protocol.model import TaskState
from tests.support.core import ALICE, BOB, SNAPSHOT, get_text

UNEXPOSED = (Project(slug="demo", exposed_agents=("other",)),)
OUTAGE_REASON = "the agent echo is stopped"


def set_projects(bridge, projects):
    bridge.environment.snapshot = replace(bridge.core.config.current, projects=projects)
    bridge.core.config.set_snapshot(bridge.environment.snapshot)
    bridge.environment.advance_clock(1)


def get_prompts(bridge):
    return [get_text(turn.message) for turn in bridge.turns]


def get_status(bridge, task):
    status = bridge.get_task(task).status
    return status.state, status.message and get_text(status.message)


def report_outage(bridge, seconds, reason=OUTAGE_REASON):
    for _ in range(seconds):
        bridge.turns[-1].outage.report_failure(reason)
        bridge.environment.advance_clock(1)


@pytest.mark.slow
def test_turns_wait_while_the_agent_is_unexposed_and_keep_their_order(bridge):
    prompts = [f"n{index}" for index in range(60)]
    for prompt in prompts:
        bridge.send_message(prompt)
    set_projects(bridge, UNEXPOSED)
    bridge.finish_turn()
    bridge.environment.advance_clock(10)
    assert get_prompts(bridge) == ["n0"]
    set_projects(bridge, SNAPSHOT.projects)
    for _ in prompts[1:]:
        bridge.finish_turn()
    assert get_prompts(bridge) == prompts


def test_turn_fails_with_the_reason_if_the_agent_stays_unexposed(bridge):
    bridge.update_config("timeouts", task=20)
    _, task = bridge.send_message(), bridge.send_message()
    set_projects(bridge, UNEXPOSED)
    bridge.finish_turn()
    bridge.environment.advance_clock(26)
    set_projects(bridge, SNAPSHOT.projects)
    assert get_status(bridge, task) == (
        TaskState.FAILED,
        "The message was not sent within 20 s (timeouts.task): the agent demo/echo is no longer exposed",
    )
    assert len(bridge.turns) == 1


@pytest.mark.parametrize("is_sent", [True, False])
def test_resumed_turn_needs_access_only_before_its_send(environment, bridge, is_sent):
    bridge.send_message()
    bridge.turns[0].checkpoint = "sent" if is_sent else None
    environment.get_result(bridge.turns[0].flush())
    bridge.simulate_crash()
    environment.snapshot = replace(SNAPSHOT, projects=UNEXPOSED)
    restarted = environment.start_replica()
    environment.advance_clock(25)
    assert len(restarted.turns) == is_sent


def test_suspended_turn_resumes_with_its_token_after_a_restart(environment, bridge):
    bridge.send_message()
    bridge.send_message("suspended", replace(ALICE, forwarded_token="secret"))
    set_projects(bridge, UNEXPOSED)
    bridge.finish_turn()
    assert len(bridge.turns) == 1
    bridge.simulate_crash()
    environment.snapshot = SNAPSHOT
    restarted = environment.start_replica()
    assert [(get_text(turn.message), turn.caller.forwarded_token) for turn in restarted.turns] == [
        ("suspended", "secret")
    ]


def test_outage_is_reported_cleared_and_inherited_across_a_restart(environment, bridge):
    _, second, third = bridge.send_message(), bridge.send_message(), bridge.send_message()
    report_outage(bridge, 3)
    assert OUTAGE_REASON in get_status(bridge, third)[1]
    bridge.simulate_crash()
    environment.clock.advance(7200)
    restarted = environment.start_replica()
    environment.advance_clock(25)
    # The outage was not confirmed after the restart, so its age fails no task.
    assert restarted.get_state(second) is TaskState.SUBMITTED
    restarted.turns[0].outage.report_recovery()
    restarted.finish_turn()
    environment.advance_clock(11)
    state, text = get_status(restarted, third)
    assert state is TaskState.SUBMITTED and text.endswith("Position in the queue: 1")


def test_each_queued_task_times_out_after_its_own_wait(bridge):
    bridge.update_config("timeouts", task=20)
    _, early = bridge.send_message(), bridge.send_message()
    report_outage(bridge, 10)
    late = bridge.send_message()
    report_outage(bridge, 12)
    assert get_status(bridge, early) == (
        TaskState.FAILED,
        f"The message was not sent within 20 s (timeouts.task): {OUTAGE_REASON}",
    )
    assert bridge.get_state(late) is TaskState.SUBMITTED
    bridge.release_turn(bridge.turns[0])
    report_outage(bridge, 6)
    assert bridge.get_state(late) is TaskState.WORKING
    report_outage(bridge, 4)
    assert bridge.get_state(late) is TaskState.FAILED


def test_alternating_reasons_add_few_statuses(bridge):
    _, task = bridge.send_message(), bridge.send_message()
    for index in range(100):
        report_outage(bridge, 3, f"reason {index}")
    assert 2 < len(bridge.get_task(task).history) <= 7


@pytest.mark.parametrize("limit", ["concurrent_tasks", "tasks_per_caller", "queued_per_agent"])
@pytest.mark.parametrize("delay", [0, 130], ids=["reserved", "reservation-expired"])
def test_answer_is_accepted_when_the_queue_is_full(environment, bridge, limit, delay):
    bridge.update_config("limits", **{limit: 3})
    question = bridge.send_message("question")
    bridge.request_input()
    environment.advance_clock(delay)
    with pytest.raises(LimitExceeded):
        for _ in range(5):
            bridge.send_message("filler")
    bridge.send_message("answer", task_id=question.id)
    with pytest.raises(LimitExceeded):
        bridge.send_message("filler")
    while bridge.open_turns:
        bridge.finish_turn()
    assert bridge.get_state(question) is TaskState.COMPLETED


@pytest.mark.parametrize("attribute", ["checkpoint", "slot_state"])
@pytest.mark.parametrize("value", [object(), "\ud800"], ids=["object", "surrogate"])
def test_unencodable_checkpoint_fails_only_its_task(environment, bridge, attribute, value):
    task, _ = bridge.send_message(), bridge.send_message("next", BOB)
    turn = bridge.turns[0]
    turn.slot_state = "valid"
    environment.get_result(turn.flush())
    setattr(turn, attribute, value)
    environment.get_result(turn.flush())
    assert turn.stop_reason is not None
    bridge.release_turn(turn)
    assert get_status(bridge, task) == (TaskState.FAILED, "The bridge could not encode the turn's checkpoint")
    assert (get_prompts(bridge)[1:], bridge.turns[1].slot_state) == (["next"], "valid")


def test_unencodable_checkpoint_does_not_discard_an_answer(bridge):
    task = bridge.send_message()
    bridge.turns[0].slot_state = object()
    bridge.finish_turn("answer")
    assert (bridge.get_state(task), get_text(bridge.get_task(task))) == (TaskState.COMPLETED, "answer")
