"""Turns that end on the harness's own signals, as those of real agents do."""

import pytest

from bridge.backends.hub.replies.handover import INITIAL_COOLDOWN_TURN_COUNT
from bridge.backends.hub.replies.output import AMBIGUOUS_REPLY
from bridge.backends.hub.replies.transition import DEFERRED
from bridge.config.snapshot import Replies, Timeouts
from bridge.hubsim import scripts
from bridge.hubsim.profile import MIDDLE, NEWER
from bridge.protocol.model import TaskState as State
from tests.support.core import ALICE, BOB
from tests.support.hub_environment import (
    get_artifact_texts,
    get_progress_texts,
    get_reply_texts,
    get_status_text,
    is_marked_incomplete,
)

IDLE_TIMEOUT = Replies().idle_timeout


@pytest.fixture(params=[(MIDDLE, ("stream", "publish")), (NEWER, ())], ids=["streaming", "polling"])
def environment(make_environment, request):
    """An agent whose harness counts turns."""
    environment = make_environment(*request.param)
    environment.agent.inline_max_turns = 10**9
    return environment


def get_matched_by(task):
    return task.artifacts[0].metadata["matchedBy"]


def end_initial_cooldown(environment):
    for _ in range(INITIAL_COOLDOWN_TURN_COUNT + 1):
        environment.send_and_wait("warm up")
    environment.clock.advance(Replies().trailing_window)
    environment.agent.prompt_count = 0


def wait_for_turn_end(environment, turn_count=1):
    environment.wait_until(lambda: environment.agent.current_turns == turn_count)


@pytest.mark.parametrize("seconds", [0, 7, 200])
def test_untagged_turn_ends_within_three_seconds_of_the_harness(environment, seconds):
    async def run_turn(turn):
        turn.send_message("one")
        await turn.sleep(seconds)
        turn.send_message("two")
        await turn.sleep(seconds)

    environment.agent.script = run_turn
    for turn_count, caller in enumerate((ALICE, BOB, ALICE), 1):
        handle = environment.submit_task("go", caller)
        wait_for_turn_end(environment, turn_count)
        task = handle.wait_for_result(3)
        assert (task.status.state, get_artifact_texts(task)) == (State.COMPLETED, ["one\ntwo"])
        assert get_matched_by(task) == "turn_counter"


@pytest.mark.parametrize("seconds", [0, 1, 3, 30])
def test_increment_of_the_previous_turn_does_not_end_the_next(environment, seconds):
    async def run_turn(turn):
        if turn.text == "first":
            turn.send_reply("first answer")
            await turn.sleep(seconds)
            return
        turn.send_message("working on it")
        turn.report_activity("idle")
        await turn.sleep(20)
        turn.send_reply("second answer")

    environment.agent.script = run_turn
    environment.submit_task("first", context_id="c1")
    task = environment.send_and_wait("second", context_id="c1")
    assert (get_reply_texts(task), get_matched_by(task)) == (["working on it", "second answer"], "tag")


@pytest.mark.parametrize("caller", [ALICE, BOB], ids=["same-caller", "other-caller"])
def test_trailing_window_closes_when_the_previous_turn_ends(environment, caller):
    async def run_turn(turn):
        if turn.text == "first":
            turn.send_reply("first answer")
            turn.report_activity("idle")
            await turn.sleep(3)
            turn.send_message("private " * 200)
        else:
            await turn.sleep(2.5)
            turn.send_message("second answer")

    end_initial_cooldown(environment)
    environment.agent.script = run_turn
    environment.submit_task("first", ALICE)
    second = environment.submit_task("second", caller)
    assert environment.wait_until(lambda: environment.agent.prompt_count == 2) < 3
    assert get_artifact_texts(second.wait_for_result(10)) == ["second answer"]


def test_new_agents_prompt_does_not_join_the_previous_turn(environment):
    async def run_turn(turn):
        if turn.text == "first":
            turn.send_reply("first answer")
            await turn.sleep(4)
            turn.send_message("private " * 200)
            turn = turn.join_queued_prompts()
        if turn:
            turn.send_message("second answer")

    environment.agent.script = run_turn
    environment.submit_task("first")
    assert get_artifact_texts(environment.submit_task("second").wait_for_result(15)) == ["second answer"]


def test_agent_that_tags_its_answers_costs_one_request_a_turn_after_the_initial_cooldown(make_environment):
    environment = make_environment(MIDDLE, merge_window=0)
    environment.agent.inline_max_turns = 10**9
    end_initial_cooldown(environment)
    environment.hub.traffic.clear()
    for caller in (ALICE, ALICE, BOB):
        environment.send_and_wait("go", caller)
    assert environment.hub.traffic.counts == {"send": 3}


@pytest.mark.parametrize("has_counter", [True, False])
@pytest.mark.parametrize("caller", [ALICE, BOB], ids=["same-caller", "other-caller"])
def test_prompt_waits_for_the_end_of_a_turn_that_sent_an_untagged_message(environment, caller, has_counter):
    async def run_turn(turn):
        turn.send_message(f"progress of {turn.text}")
        turn.send_reply(f"answer to {turn.text}")
        turn.report_activity("idle")
        await turn.sleep(3)
        turn.send_message(f"trailing message of {turn.text}")

    environment.agent.inline_max_turns *= has_counter
    end_initial_cooldown(environment)
    environment.agent.script = run_turn
    environment.send_and_wait("first")
    second = environment.submit_task("second", caller)
    environment.wait_until(lambda: environment.agent.terminal.turn is None)
    assert environment.agent.prompt_count == 1
    task = second.wait_for_result(5 if has_counter else 12)
    assert get_reply_texts(task) == ["progress of second", "answer to second"]


def test_prompt_waits_for_the_previous_turn_after_a_recent_untagged_answer(environment):
    async def run_turn(turn):
        (turn.send_reply if turn.text == "tagged" else turn.send_message)(f"answer to {turn.text}")
        await turn.sleep(3)

    environment.agent.script = run_turn
    *_, last = [environment.submit_task(text) for text in ("untagged", "tagged", "last")]
    wait_for_turn_end(environment, 2)
    assert environment.agent.prompt_count == 2
    assert get_artifact_texts(last.wait_for_result(10)) == ["answer to last"]


def test_immediate_untagged_answer_after_a_tagged_one_reaches_the_same_caller(make_environment, sources):
    environment = make_environment(NEWER, sources, merge_window=0)
    environment.send_and_wait("tagged")
    environment.agent.script = scripts.echo_without_tag
    assert get_artifact_texts(environment.send_and_wait("plain")) == ["echo: plain"]


def test_progress_after_a_timeout_follows_the_late_answer(newer_environment):
    async def run_turn(turn):
        await turn.sleep(20)
        turn.send_message("progress")
        turn.send_reply("answer")

    newer_environment.sections["timeouts"] = Timeouts(task=10)
    newer_environment.agent.script = run_turn
    handle = newer_environment.submit_task("go")
    newer_environment.clock.advance(30)
    assert (handle.state, get_artifact_texts(handle.task)) == (State.FAILED, ["answer", "progress"])


@pytest.mark.parametrize(
    ("caller", "texts", "expected_answers"),
    [(ALICE, ["answer"], ["answer"]), (ALICE, ["private", "answer"], []), (BOB, ["answer"], [])],
)
def test_without_a_counter_a_callers_one_withheld_message_is_its_answer(
    newer_environment, caller, texts, expected_answers
):
    async def run_turn(turn):
        for text in texts:
            turn.send_message(text)

    newer_environment.send_and_wait("first", ALICE)
    newer_environment.agent.script = run_turn
    assert get_artifact_texts(newer_environment.send_and_wait("second", caller)) == expected_answers


def test_tag_that_follows_only_withheld_messages_is_not_an_empty_answer(newer_environment):
    async def run_turn(turn):
        turn.send_message("the answer")
        turn.send_reply("")

    newer_environment.send_and_wait("first", ALICE)
    newer_environment.agent.script = run_turn
    task = newer_environment.send_and_wait("second", BOB)
    assert (task.status.state, get_status_text(task)) == (State.FAILED, AMBIGUOUS_REPLY)


@pytest.mark.parametrize(
    ("message_type", "expected_prompt_count"),
    [("decision-prompt", 2), ("command-request", 1), ("secret-request", 1)],
)
def test_message_without_ids_answers_no_approval(newer_environment, message_type, expected_prompt_count):
    async def run_turn(turn):
        turn.agent.send_message(turn.sender, "Proceed?", type=message_type)

    newer_environment.agent.script = run_turn
    assert newer_environment.send_and_wait("go").status.state is State.INPUT_REQUIRED
    newer_environment.submit_task("yes")
    newer_environment.clock.advance(30)
    assert newer_environment.agent.prompt_count == expected_prompt_count


@pytest.mark.parametrize("activity", ["executing", "idle"])
def test_without_a_counter_a_trailing_message_is_withheld_from_another_context(newer_environment, activity):
    async def run_turn(turn):
        turn.send_reply(f"answer to {turn.text}")
        turn.report_activity(activity)
        await turn.sleep(3)
        turn.send_message("private " * 200)

    newer_environment.agent.script = run_turn
    newer_environment.submit_task("first")
    assert get_reply_texts(newer_environment.send_and_wait("second")) == ["answer to second"]


@pytest.mark.parametrize(
    ("seconds", "is_blocked", "expected_state"),
    [(3, False, State.INPUT_REQUIRED), (3, True, State.INPUT_REQUIRED), (None, False, State.COMPLETED)],
)
def test_standard_question_ends_promptly(environment, seconds, is_blocked, expected_state):
    async def run_turn(turn):
        turn.report_activity("waiting_for_input", "Asking for the size")
        if seconds:
            await turn.sleep(seconds)
        turn.send_message("Which size?")
        if is_blocked:
            turn.report_activity("blocked")

    environment.agent.script = run_turn
    handle = environment.submit_task("go")
    wait_for_turn_end(environment)
    task = handle.wait_for_result(3)
    assert task.status.state is expected_state
    assert (get_artifact_texts(task) or [get_status_text(task)]) == ["Which size?"]


def test_blocked_turn_requires_input_after_the_idle_timeout(environment):
    async def run_turn(turn):
        turn.send_message("Which file?")
        turn.report_activity("blocked", "Waiting for the user")

    environment.agent.script = run_turn
    environment.hub.add_agent(environment.project, "unrelated").report_activity("executing")
    handle = environment.submit_task("go")
    environment.clock.advance(IDLE_TIMEOUT)
    assert handle.state is State.WORKING
    task = handle.wait_for_result(8)
    assert (task.status.state, get_status_text(task)) == (State.INPUT_REQUIRED, "Which file?")


def test_blocked_turn_waits_while_a_child_agent_works(environment):
    async def run_turn(turn):
        child = environment.hub.add_agent(environment.project, "child", parent=turn.agent)
        child.report_activity("executing")
        turn.send_message("Delegating.")
        turn.report_activity("blocked")
        turn.end_harness_turn()
        await turn.sleep(4 * IDLE_TIMEOUT)
        child.report_activity("completed")
        turn.report_activity("idle")
        await turn.sleep(10)
        turn.send_reply("The child is done.")

    environment.agent.script = run_turn
    assert get_reply_texts(environment.send_and_wait("go")) == ["Delegating.", "The child is done."]


async def block_and_run_silent_turn(turn):
    """Block, then run a turn with no message, as after a notification that needs no action."""
    turn.send_message("Delegating.")
    turn.report_activity("blocked")
    turn.end_harness_turn()
    await turn.sleep(10)
    turn.report_activity("thinking")
    await turn.sleep(0.5)
    turn.report_activity("idle")
    turn.end_harness_turn()


def test_silent_turn_of_a_blocked_agent_does_not_end_the_wait_for_its_child(environment):
    async def run_turn(turn):
        child = environment.hub.add_agent(environment.project, "child", parent=turn.agent)
        child.report_activity("executing")
        await block_and_run_silent_turn(turn)
        await turn.sleep(2 * IDLE_TIMEOUT)
        turn.send_message("Reviewing.")
        await turn.sleep(5)
        turn.send_message("The child is done.")

    environment.agent.script = run_turn
    handle = environment.submit_task("go")
    wait_for_turn_end(environment, 3)
    task = handle.wait_for_result(3)
    assert get_artifact_texts(task) == ["Delegating.\nReviewing.\nThe child is done."]
    assert get_matched_by(task) == "turn_counter"


def test_silent_turn_of_a_blocked_agent_without_a_child_requires_input(environment):
    environment.agent.script = block_and_run_silent_turn
    task = environment.send_and_wait("go")
    assert (task.status.state, get_status_text(task)) == (State.INPUT_REQUIRED, "Delegating.")


def test_blocked_agent_that_reports_completion_needs_no_further_message(environment):
    async def run_turn(turn):
        await block_and_run_silent_turn(turn)
        await turn.sleep(10)
        turn.report_activity("completed")

    environment.agent.script = run_turn
    handle = environment.submit_task("go")
    wait_for_turn_end(environment, 3)
    assert get_artifact_texts(handle.wait_for_result(3)) == ["Delegating."]


def test_idle_ends_a_turn_on_a_newer_hub(newer_environment):
    async def run_turn(turn):
        turn.send_message("done")
        turn.declare_idle()

    newer_environment.agent.script = run_turn
    task = newer_environment.submit_task("go").wait_for_result(5)
    assert (get_artifact_texts(task), get_matched_by(task)) == (["done"], "activity")


def test_harness_error_fails_only_the_turn_in_flight(newer_environment):
    async def run_turn(turn):
        if turn.text == "first":
            turn.report_activity("harness_error", "the model is overloaded")
        else:
            turn.send_reply("recovered")

    newer_environment.agent.script = run_turn
    first, second = newer_environment.submit_task("first"), newer_environment.submit_task("second")
    expected = "The harness of the agent helper failed: the model is overloaded"
    assert get_status_text(first.wait_for_result(3)) == expected
    assert get_artifact_texts(second.wait_for_result(15)) == ["recovered"]


def test_halted_agent_fails_the_turn(newer_environment):
    newer_environment.agent.script = lambda turn: turn.sleep(600)
    handle = newer_environment.submit_task("go")
    newer_environment.clock.advance(20)
    newer_environment.agent.stop("halted")
    assert get_status_text(handle.wait_for_result(3)) == "The agent helper is halted"


def test_deferred_prompt_is_awaited_past_the_idle_timeout(newer_environment):
    newer_environment.hub.delivery_delay = 3 * IDLE_TIMEOUT
    handle = newer_environment.submit_task("hi")
    newer_environment.clock.advance(5)
    newer_environment.agent.report_activity("completed", "another user's work")
    task = handle.wait_for_result()
    assert (get_progress_texts(task), get_artifact_texts(task)) == ([DEFERRED], ["echo: hi"])
    assert newer_environment.hub.traffic.counts["send"] == 1


def test_pieces_that_the_stream_drops_are_read_from_the_rows(make_environment, profile):
    async def run_turn(turn):
        environment.hub.streams_lose_rows = True
        turn.send_piece("one")
        turn.send_piece("two")
        environment.hub.streams_lose_rows = False
        turn.send_reply("three")

    environment = make_environment(profile, ("stream",))
    environment.agent.script = run_turn
    task = environment.send_and_wait("go")
    assert (get_artifact_texts(task), is_marked_incomplete(task)) == (["one\ntwo\nthree"], False)


@pytest.mark.parametrize("seconds", [0, 30])
def test_confirmation_adds_no_read_to_those_of_the_polls(newer_environment, seconds):
    async def run_turn(turn):
        await turn.sleep(seconds)
        turn.send_reply("done")

    newer_environment.agent.script = run_turn
    newer_environment.send_and_wait("warm up")
    newer_environment.hub.traffic.clear()
    newer_environment.send_and_wait("go")
    counts = newer_environment.hub.traffic.counts
    assert 0 < counts["messages"] <= counts["agent"]


def test_answer_is_not_delayed_when_the_web_ui_takes_the_published_replies(make_environment):
    environment = make_environment(MIDDLE)
    environment.hub.has_web_ui = True
    for text in ("first", "second", "third"):
        assert get_artifact_texts(environment.submit_task(text).wait_for_result(2.6)) == [f"echo: {text}"]
