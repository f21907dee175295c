import random
from collections import Counter

import pytest

from bridge.protocol import errors
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.model import TERMINAL, TaskState
from tests.support.core import ALICE, BOB, get_text

pytestmark = pytest.mark.slow


def get_prompts(bridge):
    return [get_text(turn.message) for turn in bridge.turns]


def test_queue_is_round_robin_between_callers_and_fifo_per_caller(bridge):
    for text in ("a0", "a1", "a2", "a3"):
        bridge.send_message(text)
    queued = [bridge.send_message(text, BOB) for text in ("b1", "b2")]
    assert bridge.get_state(queued[0], BOB) is TaskState.SUBMITTED
    for _ in range(6):
        bridge.finish_turn()
    assert get_prompts(bridge) == ["a0", "a1", "b1", "a2", "b2", "a3"]


def test_slot_is_not_reused_while_it_drains(environment, bridge):
    first, second = bridge.send_message("1"), bridge.send_message("2")
    bridge.turns[0].complete("done")
    environment.clock.advance(0)
    assert (bridge.get_state(first), bridge.get_state(second)) == (TaskState.COMPLETED, TaskState.SUBMITTED)
    bridge.turns[0].slot_state = {"seen": 7}
    bridge.release_turn(bridge.turns[0])
    assert bridge.turns[1].slot_state == {"seen": 7}


@pytest.mark.parametrize("draining", [False, True])
def test_follow_up_has_priority_over_queued_turns(environment, bridge, draining):
    task = bridge.send_message("ask")
    bridge.send_message("other", BOB)
    bridge.turns[0].request_input("which?")
    environment.clock.advance(0)
    if not draining:
        bridge.release_turn(bridge.turns[0])
    bridge.send_message("this one", task_id=task.id)
    if draining:
        bridge.release_turn(bridge.turns[0])
    assert get_prompts(bridge) == ["ask", "this one"]


def test_input_request_reserves_the_slot_until_timeout(environment, bridge):
    bridge.update_config("timeouts", input_reservation_timeout=20)
    task = bridge.send_message("ask")
    bridge.send_message("other", BOB)
    bridge.request_input()
    environment.advance_clock(19)
    assert get_prompts(bridge) == ["ask"]
    environment.advance_clock(4)
    assert bridge.send_message("slow", task_id=task.id).status.state is TaskState.SUBMITTED
    bridge.finish_turn()
    assert get_prompts(bridge) == ["ask", "other", "slow"]


def test_canceling_a_queued_task_does_not_stop_the_running_task(bridge):
    bridge.send_message("running")
    queued = bridge.send_message("queued", BOB)
    bridge.send_message("next")
    bridge.cancel_task(queued, BOB)
    assert bridge.turns[0].stop_reason is None
    bridge.finish_turn()
    assert get_prompts(bridge) == ["running", "next"]


@pytest.mark.parametrize(
    ("limit", "allowed"), [("concurrent_tasks", 3), ("tasks_per_caller", 3), ("queued_per_agent", 4)]
)
def test_sends_are_rejected_while_a_concurrency_limit_is_reached(bridge, limit, allowed):
    bridge.update_config("limits", **{limit: 3})
    for _ in range(allowed):
        bridge.send_message()
    with pytest.raises(errors.LimitExceeded, match="at most 3") as raised:
        bridge.send_message()
    assert raised.value.retry_after
    bridge.finish_turn()
    assert bridge.send_message().status.state is TaskState.SUBMITTED


def test_rate_limit_counts_only_accepted_sends(environment, bridge):
    bridge.update_config("limits", tasks_per_minute=2, refuse_tasks_with="failed_task")
    for _ in range(3):
        bridge.send_message(message_id="same")
    assert bridge.send_message().status.state is TaskState.SUBMITTED
    assert "2 tasks a minute" in get_text(bridge.send_message().status.message)
    assert bridge.send_message(caller=BOB).status.state is TaskState.SUBMITTED
    environment.advance_clock(60)
    assert bridge.send_message().status.state is TaskState.SUBMITTED


@pytest.mark.parametrize("seed", range(3))
def test_random_actions_keep_one_turn_per_slot_and_finish_every_task(environment, seed):
    rng = random.Random(seed)
    callers = [ALICE, BOB, Caller("key:carol", "carol")]
    bridge = environment.start_replica()
    bridge.update_config("timeouts", input_reservation_timeout=3, task=0)
    sent, started = [], []

    def choose_open_turn():
        return rng.choice(list(bridge.open_turns)) if bridge.open_turns else None

    for step in range(400):
        action = rng.choice(
            ["send"] * 4 + ["end"] * 4 + ["ask", "release", "answer", "cancel", "wait", "crash"]
        )
        if action == "send":
            caller = rng.choice(callers)
            sent.append((bridge.send_message(str(step), caller, context_id=str(step)), caller))
            bridge.send_message("noise", caller, AgentRef("demo", "other"))
        elif action in ("end", "ask", "release") and (turn := choose_open_turn()):
            (turn.request_input if action == "ask" else turn.complete)(turn.task_id)
            if action == "release" or rng.random() < 0.7:
                bridge.release_turn(turn)
        elif action in ("answer", "cancel") and sent:
            task, caller = rng.choice(sent[-8:])
            environment.clock.advance(0)
            state = bridge.get_state(task, caller)
            if action == "cancel" and state not in TERMINAL:
                bridge.cancel_task(task, caller)
            elif state is TaskState.INPUT_REQUIRED:
                bridge.send_message("answer", caller, task_id=task.id)
        elif action == "wait":
            environment.advance_clock(2)
        elif action == "crash" and rng.random() < 0.2:
            environment.clock.advance(0)
            started += bridge.turns
            bridge.simulate_crash()
            bridge = environment.start_replica()
        assert max(Counter(turn.slot_key for turn in bridge.open_turns).values(), default=0) <= 1

    while bridge.query_rows("SELECT 1 FROM bridge_lanes WHERE phase <> 'free'"):
        while turn := choose_open_turn():
            turn.complete(turn.task_id)
            bridge.release_turn(turn)
        environment.advance_clock(2)
    for task, caller in sent:
        final = bridge.get_task(task, caller)
        assert final.status.state in (TaskState.COMPLETED, TaskState.CANCELED, TaskState.INPUT_REQUIRED)
        assert {get_text(artifact) for artifact in final.artifacts} <= {task.id}
    initial_turns = [
        turn for turn in started + bridge.turns if not turn.is_resumed and get_text(turn.message).isdigit()
    ]
    for caller in callers:
        order = [int(get_text(turn.message)) for turn in initial_turns if turn.caller == caller]
        assert order == sorted(set(order))
    assert bridge.query_rows("SELECT * FROM bridge_queue") == []
