"""The Hub sorts messages by timestamp, so messages listed after a prompt are not necessarily its replies."""

import bisect
import shutil
from operator import itemgetter

import pytest

from bridge.hubsim import records
from bridge.hubsim.message_index import MessageIndex
from bridge.hubsim.profile import NEWER
from tests.support.core import ALICE, BOB
from tests.support.hub_environment import (
    get_reply_texts,
    is_marked_incomplete,
)


@pytest.fixture
def environment(make_environment, sources):
    environment = make_environment(NEWER, sources)
    environment.agent.script = report_progress_and_answer
    return environment


@pytest.fixture
def step_hub_clock(monkeypatch):
    """Returns a function that shifts the times of later messages. As on a real Hub, they sort by time."""
    monkeypatch.setattr(
        MessageIndex,
        "add_row",
        lambda index, row: bisect.insort(index.rows, row, key=itemgetter("createdAt")),
    )
    return lambda step: monkeypatch.setattr(
        "bridge.hubsim.hub.format_timestamp", lambda seconds: records.format_timestamp(seconds + step)
    )


async def report_progress_and_answer(turn):
    turn.report_activity("executing")
    await turn.sleep(40)
    turn.send_message(f"progress of {turn.text}")
    await turn.sleep(10)
    turn.send_reply(f"answer to {turn.text}")


@pytest.mark.slow
@pytest.mark.parametrize("step", [-300, -60, 3600])
def test_clock_step_between_turns_misroutes_no_message(environment, step_hub_clock, step):
    environment.send_and_wait("alice", ALICE)
    environment.clock.advance(30)
    step_hub_clock(step)
    assert get_reply_texts(environment.submit_task("bob", BOB).wait_for_result(60)) == [
        "progress of bob",
        "answer to bob",
    ]


def test_a_step_backwards_during_a_turn_completes_it_with_a_warning(environment, step_hub_clock):
    task = environment.submit_task("alice")
    environment.clock.advance(10)
    step_hub_clock(-300)
    result = task.wait_for_result(60)
    assert get_reply_texts(result) == ["answer to alice"]
    assert is_marked_incomplete(result)


def test_a_turn_from_an_older_copy_of_the_database_gets_no_later_turns_messages(
    environment, tmp_path_factory
):
    task = environment.submit_task("alice", ALICE)
    environment.clock.advance(10)
    environment.stop_bridge()
    older_copy = shutil.copytree(environment.directory, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    task.wait_for_result()
    environment.send_and_wait("bob", BOB)
    environment.kill_bridge()
    environment.directory = older_copy
    assert get_reply_texts(task.wait_for_result()) == ["progress of alice", "answer to alice"]
