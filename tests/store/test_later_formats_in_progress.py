"""Every release must resume the work that was stored in formats 4 and 6, on both engines.

`expected.json` has each task's id, agent and caller, and the Hub's agents and messages. An open task is named
after its state. Format 6 adds the paused pool `team`, and the stored key of the caller `partner`.
"""

import time

import pytest

from bridge.backends.hub.tags import find_tags
from bridge.protocol.model import ArtifactUpdate, Message
from bridge.store.opening import is_postgres
from tests.support.bridge import LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.commands import run_sql, wait_for_answer
from tests.support.fixture_database import HUB_SEED, KEY_PATH, load_fixture, rewind_wall_clock
from tests.support.reactor import call_in_reactor
from tests.support.tools import ROOT
from tests.support.upgrades import (
    assert_documents_are_decoded,
    redirect_webhooks,
    restore_agents,
    run_in_database,
    wait_for_delivery,
)

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("version", [4, 6])]

# Longer than the lease of the fixture's replica.
DOWNTIME_SECONDS = 3
POOL_PROJECTS = [{"slug": "demo", "pools": [{"name": "team", "agents": ["first", "second"]}]}]


@pytest.fixture
def stored_fixture(database, version):
    directory = ROOT / f"tests/store/format_{version}_in_progress"
    return load_fixture("postgres" if is_postgres(database) else "sqlite", database, directory)


def test_every_stored_json_field_is_decoded(database, stored_fixture):
    assert_documents_are_decoded(database, optional_types=[Message, ArtifactUpdate])


def test_each_task_finishes_and_no_prompt_is_sent_twice(
    new_hub, new_bridge, run_command, receiver, database, stored_fixture, version, tmp_path
):
    run_in_database(database, redirect_webhooks, receiver.url)
    tasks, wall_clock = stored_fixture["tasks"], rewind_wall_clock(tmp_path, stored_fixture)
    # The server's clock measures the downtime of a PostgreSQL store, and cannot be rewound.
    stopped_at = (time.time() if is_postgres(database) else wall_clock.seconds()) - DOWNTIME_SECONDS
    run_sql(database, f"UPDATE bridge_clock SET wall_time = {int(stopped_at * 1000)}")
    hub = new_hub(seed=HUB_SEED)
    agents = call_in_reactor(restore_agents, hub, stored_fixture, wall_clock)
    call_in_reactor(agents["stopped"].start)
    bridge = new_bridge(
        hub,
        env=wall_clock.env,
        auth={"api_key": "", "api_keys": stored_fixture["api_keys"]},
        state={"database": database, "key_file": str(KEY_PATH), "lease": "2s"},
        replies={"afterword": "1s"},
        admin={"listen_address": "127.0.0.1:0"},
        projects=POOL_PROJECTS,
        push=LOOPBACK_WEBHOOKS,
    )
    keys = {key["name"]: key["key"] for key in stored_fixture["api_keys"]}
    keys["partner"] = stored_fixture.get("stored_key")

    def get_options(name):
        return {"agent": tasks[name]["agent"], "headers": {"X-API-Key": keys[tasks[name]["caller"]]}}

    def assert_answered(*names):
        for name in names:
            assert wait_for_answer(bridge, tasks[name]["id"], **get_options(name)) == f"echo: {name}"

    def answer_open_turn(slug, name):
        [tag, *_] = find_tags(stored_fixture["agents"][slug]["messages"][-1]["msg"])
        call_in_reactor(agents[slug].send_message, hub.hub.admin, f"echo: {name} [a2a:{tag}]")
        assert_answered(name)

    answer_open_turn("busy", "running")
    answered = bridge.send_message("the blue one", taskId=tasks["question"]["id"], **get_options("question"))
    assert get_answer_text(answered) == "echo: the blue one"
    assert_answered("queued", "suspended", "in an outage", "queued in an outage")
    wait_for_delivery(receiver, tasks["running"]["id"], "TASK_STATE_COMPLETED")
    expected_prompts = {
        "busy": ["queued"],
        "question": ["the blue one"],
        "stopped": ["in an outage", "queued in an outage", "suspended"],
    }
    if version == 6:
        answer_open_turn("first", "running in the pool")
        assert_answered("finished in the pool")
        status = bridge.get_task(tasks["paused"]["id"], **get_options("paused"))["status"]
        assert status["state"] == "TASK_STATE_SUBMITTED"
        run_command("admin", "resume", "demo/team", "--config", bridge.config_path, env=wall_clock.env)
        assert_answered("paused")
        expected_prompts |= {"first": [], "second": ["paused"]}
    prompts = {slug: sorted(prompt.text for prompt in agent.prompts) for slug, agent in agents.items()}
    assert prompts == expected_prompts
