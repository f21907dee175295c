import pytest

from bridge.protocol.model import Part, TaskState
from tests.support.core import ALICE, BOB, get_text

pytestmark = pytest.mark.slow


def get_prompts(bridge):
    return [get_text(turn.message) for turn in bridge.turns]


@pytest.mark.parametrize("is_draining", [False, True])
@pytest.mark.parametrize(
    ("context_id", "expected_state"), [("c1", TaskState.CANCELED), ("", TaskState.INPUT_REQUIRED)]
)
def test_answer_without_task_id_takes_the_reserved_slot(
    environment, bridge, is_draining, context_id, expected_state
):
    bridge.update_config("limits", queued_per_agent=1)
    question = bridge.send_message("ask", context_id="c1")
    bridge.send_message("other", BOB)
    bridge.turns[0].request_input("which?")
    environment.clock.advance(0)
    if not is_draining:
        bridge.release_turn(bridge.turns[0])
    answer = bridge.send_message("this one", context_id=context_id)
    if is_draining:
        bridge.release_turn(bridge.turns[0])
    assert answer.id != question.id
    assert bridge.get_state(question) is expected_state
    bridge.finish_turn()
    assert get_prompts(bridge) == ["ask", "this one", "other"]


@pytest.mark.parametrize(("caller", "context_id"), [(BOB, ""), (BOB, "c1"), (ALICE, "c2")])
def test_other_caller_or_context_waits_for_the_reservation(bridge, caller, context_id):
    question = bridge.send_message("ask", context_id="c1")
    bridge.request_input()
    bridge.send_message("other", caller, context_id=context_id)
    assert get_prompts(bridge) == ["ask"]
    assert bridge.get_state(question) is TaskState.INPUT_REQUIRED


@pytest.mark.parametrize(
    "request_approval",
    [
        lambda turn: turn.request_authorization("Log in"),
        lambda turn: turn.request_input("Run it?", Part(data={"tool": "Bash"})),
    ],
)
def test_message_without_ids_does_not_answer_an_approval(bridge, request_approval):
    bridge.send_message("ask", context_id="c1")
    request_approval(bridge.turns[0])
    bridge.release_turn(bridge.turns[0])
    bridge.send_message("no ids")
    bridge.send_message("same context", context_id="c1")
    assert get_prompts(bridge) == ["ask", "same context"]
