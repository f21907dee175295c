"""A Hub limits message size, so an agent sends a long answer as untagged chunks and a tagged final chunk."""

import pytest

from bridge.backends.hub.api import PAGE_SIZE
from bridge.backends.hub.replies.rows import MAX_HISTORY_PAGES
from bridge.hubsim.profile import NEWER
from bridge.protocol.model import TaskState as State
from tests.support.core import ALICE, BOB, get_result
from tests.support.hub_environment import (
    HELPER,
    get_artifact_texts,
    get_reply_texts,
    is_marked_incomplete,
)

CHUNKS = [f"Piece {n}. ".ljust(1900, "x") for n in range(15)]
FULL_ANSWER = "\n".join([*CHUNKS, "The end."])


def make_chunked_script(delay=0, chunks=CHUNKS):
    async def run_turn(turn):
        if turn.text == "short":
            turn.send_reply("short answer")
            return
        await turn.sleep(delay)
        for chunk in chunks:
            turn.send_message(chunk)
        turn.send_reply("The end.")

    return run_turn


def test_chunks_form_one_artifact(any_environment):
    async def run_turn(turn):
        turn.send_message("Working on it.")
        await make_chunked_script()(turn)

    any_environment.agent.script = run_turn
    handle = any_environment.submit_task("go")
    handle.wait_for_result()
    any_environment.clock.advance(60)
    assert [artifact.name for artifact in handle.task.artifacts] == ["answer"]
    assert (get_reply_texts(handle.task), handle.task.status.message) == (
        ["Working on it.", FULL_ANSWER],
        None,
    )


def test_answer_is_streamed_as_one_artifact_update(newer_environment):
    newer_environment.agent.script = make_chunked_script(chunks=CHUNKS[:2])
    handle = newer_environment.submit_task("go")
    handle.wait_for_result()
    stream = newer_environment.run_coroutine(
        newer_environment.core.service.subscribe_to_task(
            newer_environment.core.config.current, ALICE, HELPER, handle.id, 2
        )
    )
    chunks = [entry.event for entry in get_result(newer_environment.clock, stream.read_entries())[:-1]]
    assert [(c.append, c.last_chunk) for c in chunks] == [(False, True)]
    stream.close()


def test_marked_pieces_form_the_answer_and_progress_between_them_does_not(any_environment):
    async def run_turn(turn):
        turn.send_piece("one")
        turn.send_message("Still working.")
        turn.send_piece("two")
        turn.send_reply("three")

    any_environment.agent.script = run_turn
    assert get_reply_texts(any_environment.send_and_wait("go")) == ["Still working.", "one\ntwo\nthree"]


@pytest.mark.parametrize("text", ["42", CHUNKS[0]], ids=["short", "long"])
def test_tagged_answer_that_repeats_an_earlier_message_is_the_answer(environment, text):
    async def run_turn(turn):
        turn.send_message(text)
        await turn.sleep(3)
        turn.send_reply(text)

    environment.agent.script = run_turn
    (artifact,) = environment.send_and_wait("go").artifacts
    assert (artifact.name, artifact.parts[0].text) == ("answer", text)


def test_all_messages_of_an_untagged_turn_are_the_answer(environment):
    async def run_turn(turn):
        turn.send_message("one")
        await turn.sleep(3)
        turn.send_message("two")
        turn.report_activity("completed")

    environment.agent.script = run_turn
    (artifact,) = environment.send_and_wait("go").artifacts
    assert (artifact.name, artifact.parts[0].text) == ("answer", "one\ntwo")


def test_pieces_are_kept_if_the_agent_crashes(newer_environment):
    async def run_turn(turn):
        turn.send_piece("one")
        await turn.sleep(3)
        turn.simulate_crash()

    newer_environment.agent.script = run_turn
    task = newer_environment.send_and_wait("go")
    assert (task.status.state, get_artifact_texts(task)) == (State.FAILED, ["one"])


@pytest.mark.parametrize("stop", ["kill_bridge", "stop_bridge"])
def test_chunks_sent_during_bridge_downtime_are_recovered(any_environment, stop):
    any_environment.agent.script = make_chunked_script(delay=20)
    handle = any_environment.submit_task("go")
    any_environment.clock.advance(0.05)
    getattr(any_environment, stop)()
    any_environment.clock.advance(60)
    assert "\n".join(get_artifact_texts(handle.wait_for_result())) == FULL_ANSWER


def test_restart_between_chunks_emits_no_duplicate(any_environment):
    async def run_turn(turn):
        for chunk in CHUNKS:
            turn.send_message(chunk)
            await turn.sleep(1)
        turn.send_reply("The end.")

    any_environment.agent.script = run_turn
    handle = any_environment.submit_task("go")
    any_environment.clock.advance(9)
    any_environment.kill_bridge()
    assert get_artifact_texts(handle.wait_for_result()) == [FULL_ANSWER]


def test_chunked_answers_delay_the_next_callers_prompt(make_environment, sources):
    environment = make_environment(NEWER, sources)
    environment.agent.script = make_chunked_script()
    handles = [environment.submit_task("long", caller) for caller in (ALICE, BOB, ALICE, BOB)]
    assert [get_artifact_texts(handle.wait_for_result()) for handle in handles] == [[FULL_ANSWER]] * 4


def test_answer_with_withheld_chunks_is_marked_incomplete(make_environment, sources):
    environment = make_environment(NEWER, sources)
    environment.agent.script = make_chunked_script()
    environment.submit_task("short", ALICE)
    task = environment.send_and_wait("long", BOB)
    assert (task.status.state, get_artifact_texts(task)) == (State.COMPLETED, ["The end."])
    assert is_marked_incomplete(task)


def test_answer_with_unreadable_chunks_is_marked_incomplete(newer_environment):
    newer_environment.agent.script = make_chunked_script(delay=5)
    handle = newer_environment.submit_task("long")
    newer_environment.clock.advance(4)
    newer_environment.hub.faults.inject_error("messages", 503, times=1000)
    assert get_artifact_texts(handle.wait_for_result()) == ["The end."]
    assert is_marked_incomplete(handle.task)


def test_answer_exceeding_the_page_limit_is_marked_incomplete(any_environment):
    async def run_turn(turn):
        await turn.sleep(20)
        for number in range(MAX_HISTORY_PAGES * PAGE_SIZE + 1):
            turn.send_message(f"Step {number}")
        turn.send_reply("The end.")

    any_environment.agent.script = run_turn
    handle = any_environment.submit_task("go")
    any_environment.clock.advance(10)
    any_environment.kill_bridge()
    any_environment.clock.advance(60)
    assert is_marked_incomplete(handle.wait_for_result())
