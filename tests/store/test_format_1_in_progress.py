"""Every release must resume the work that release 1.0.0 stored, on both engines.

Each of the fixture's agents is named after the state of its slot. `expected.json` has each task as `GetTask`
returned it, the tags of the open turns, and the Hub's agents and messages.
"""

import json
import shutil
from unittest.mock import patch

import msgspec
import pytest

from bridge.store import events
from bridge.store.opening import is_postgres
from tests.support.bridge import LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.fixture_database import (
    FIXTURE_DIRECTORY,
    HUB_SEED,
    KEY_PATH,
    load_fixture,
    remove_derived_fields,
    rewind_wall_clock,
)
from tests.support.reactor import call_in_reactor
from tests.support.upgrades import (
    assert_documents_are_decoded,
    redirect_webhooks,
    restore_agents,
    run_in_database,
    wait_for_delivery,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


# By agent: the prompts that the old release had not sent, in the order in which they are due.
UNSENT_PROMPTS = {
    "launching": ["launching"],
    "partial": ["queued 1", "queued 3", "queued 2"],
    "token": ["queued with a token"],
    "question": ["the blue one", "after question"],
    "canceled": ["after canceled"],
    "draining": ["after draining"],
    "copied": ["after copied"],
}


@pytest.fixture
def stored_fixture(database, tmp_path):
    if is_postgres(database):
        return load_fixture("postgres", database)
    shutil.copy(FIXTURE_DIRECTORY / "sqlite/overlay.json", tmp_path / "admin-overlay.json")
    return load_fixture("sqlite", database)


def test_every_stored_json_field_is_decoded(database, stored_fixture):
    assert_documents_are_decoded(database)


def restore_hub(simulated_hub, stored_fixture, wall_clock):
    """Like `restore_agents`, with the fixture's user and token."""
    hub, agents = simulated_hub.hub, restore_agents(simulated_hub, stored_fixture, wall_clock)
    with patch.object(hub, "generate_id", return_value=stored_fixture["hub_user"]["id"]):
        user = hub.add_user(stored_fixture["hub_user"]["email"])
    tokens = hub.accounts._tokens
    tokens[stored_fixture["hub_token"]] = tokens.pop(hub.accounts.issue_token(user))
    return agents


class UpgradedBridge:
    """The current bridge on the fixture database. Tasks are addressed by their names in `expected.json`."""

    def __init__(self, process, stored_fixture):
        self.process = process
        self._tasks = stored_fixture["tasks"]
        self._credentials = {key["name"]: key["key"] for key in stored_fixture["api_keys"]}
        self._credentials["token"] = stored_fixture["hub_token"]

    def get_task(self, name):
        stored = self._tasks[name]
        return self.process.get_task(stored["task"]["id"], stored["agent"], headers=self._get_headers(name))

    def get_state(self, name):
        return self.get_task(name)["status"]["state"].removeprefix("TASK_STATE_")

    def wait_for_task(self, name):
        wait_until(lambda: self.get_state(name) not in ("SUBMITTED", "WORKING"), 60)
        return self.get_task(name)

    def send_as_owner(self, name, text, **fields):
        return self.process.send_message(
            text, self._tasks[name]["agent"], headers=self._get_headers(name), **fields
        )

    def _get_headers(self, name):
        return {"X-API-Key": self._credentials[self._tasks[name]["caller"]]}


def get_texts(task):
    return ["".join(part["text"] for part in artifact["parts"]) for artifact in task.get("artifacts", ())]


def test_each_task_finishes_and_no_prompt_is_sent_twice(
    new_hub, new_bridge, receiver, database, stored_fixture, tmp_path
):
    run_in_database(database, redirect_webhooks, receiver.url)
    stored = {name: entry["task"] for name, entry in stored_fixture["tasks"].items()}
    tags, wall_clock = stored_fixture["tags"], rewind_wall_clock(tmp_path, stored_fixture)
    hub = new_hub(seed=HUB_SEED)
    agents = call_in_reactor(restore_hub, hub, stored_fixture, wall_clock)
    process = new_bridge(
        hub,
        env=wall_clock.env,
        auth={"scheme": "hubUAT", "api_key": "", "api_keys": stored_fixture["api_keys"]},
        state={"database": database, "key_file": str(KEY_PATH), "lease": "2s"},
        replies={"afterword": "1s"},
        push=LOOPBACK_WEBHOOKS,
    )
    bridge = UpgradedBridge(process, stored_fixture)
    service_user, carol = hub.hub.admin, f"user:{stored_fixture['hub_user']['email']}"

    def send_reply(slug, text, user=service_user, **options):
        call_in_reactor(agents[slug].send_message, user, text, **options)

    # The end-of-turn message was already received, so this slot is released when its turn resumes.
    assert get_answer_text(bridge.wait_for_task("after copied")) == "echo: after copied"
    assert "Delivery unknown" in json.dumps(bridge.wait_for_task("unsent")["status"])
    for name in ("copied", "draining", "canceled", "provisioned", "question", "untagged with a token"):
        assert remove_derived_fields(bridge.get_task(name)) == stored[name]
    for name in ("after question", "after draining", "after canceled", "queued 1", "queued with a token"):
        assert bridge.get_state(name) == "SUBMITTED", name

    call_in_reactor(agents["launching"].start)
    send_reply("partial", f"last piece {tags['partial']}")
    send_reply("token", f"echo: token {tags['token']}", carol)
    send_reply("follow-up", f"echo: follow-up {tags['follow-up']}")
    send_reply("draining", f"echo: draining {tags['draining']}", type="assistant-reply")
    send_reply("canceled", f"Stopped {tags['canceled']}")
    answered = bridge.send_as_owner("question", "the blue one", taskId=stored["question"]["id"])
    assert get_answer_text(answered) == "echo: the blue one"
    assert get_texts(bridge.wait_for_task("partial")) == [get_texts(stored["partial"])[0] + "\nlast piece"]
    for name in {"token"}.union(*UNSENT_PROMPTS.values()) - {"the blue one"}:
        assert get_texts(task := bridge.wait_for_task(name)) == [get_answer_text(task)] == [f"echo: {name}"]
    assert [remove_derived_fields(bridge.get_task(name)) for name in ("draining", "canceled")] == [
        stored["draining"],
        stored["canceled"],
    ]

    # The slot state records an unfinished turn, so an untagged message is ambiguous and is discarded.
    send_reply("unfinished", "an ambiguous message", carol)
    send_reply("unfinished", f"late answer {tags['unfinished']}", carol)
    send_reply("unfinished", f"own answer {tags['after unfinished']}", carol)
    task = bridge.wait_for_task("after unfinished")
    assert (get_texts(task), get_answer_text(task)) == (["own answer"], "own answer")
    assert "may be missing" in json.dumps(task["history"])
    assert wait_until(lambda: get_texts(bridge.get_task("unfinished"))) == ["late answer"]

    # No turn runs in this slot, so the bridge subscribes only because of the stored slot state.
    wait_until(lambda: agents["late"].streams, 60)
    send_reply("late", f"late answer {tags['late']}")
    wait_until(lambda: get_texts(bridge.get_task("late")) == ["an untagged answer", "late answer"], 60)

    # Only the overlay enables provisioning, and the bridge starts only an agent that it recorded as its own.
    task = bridge.send_as_owner("provisioned", "again", contextId=stored["provisioned"]["contextId"])
    assert get_answer_text(task) == "echo: again"
    card = process.http.get(f"{process.url}/.well-known/agent-card.json").json()
    assert card["provider"]["organization"] == "Example Ltd"

    [provisioned_slug] = [slug for slug, agent in agents.items() if agent.labels]
    prompts = {agent.slug: [prompt.text for prompt in agent.prompts] for agent in hub.hub.agents.values()}
    assert {slug: texts for slug, texts in prompts.items() if texts} == UNSENT_PROMPTS | {
        provisioned_slug: ["again"]
    }
    assert agents["token"].prompts[0].sender == carol
    for name in stored.keys() - {"follow-up"}:
        history = stored[name]["history"]
        assert bridge.get_task(name)["history"][: len(history)] == history

    for name, text in (("partial", "last piece"), ("late", "late answer")):
        for fragment in (text, "TASK_STATE_COMPLETED", "TASK_STATE_SUBMITTED"):
            wait_for_delivery(receiver, stored[name]["id"], fragment)
    credentials = {
        (headers["X-A2A-Notification-Token"], headers["Authorization"]) for _, headers, _ in receiver.posts
    }
    assert credentials == {("t0k", "Bearer receiver-secret")}

    # The issuer of this caller is no longer configured, so the result is read from the database.
    process.stop()
    task_id = stored["follow-up"]["id"]
    assert not any(task_id.encode() in body for *_, body in receiver.posts)
    task = run_in_database(database, lambda txn, engine: events.load_task(txn, task_id)[0].build_task())
    assert get_answer_text(msgspec.to_builtins(task)) == "echo: follow-up"
