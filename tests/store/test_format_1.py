"""Every release must open a format 1 database and resume its tasks."""

import json
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from msgspec.structs import replace

from bridge.hubsim.turn import Prompt
from bridge.store import schema, webhooks
from bridge.store.cipher import SecretCipher, parse_key
from bridge.store.sqlite import Sqlite
from bridge.store.transaction import Transaction
from tests.support.bridge import LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.commands import ManualReplyScript, wait_for_answer
from tests.support.fixture_database import HUB_SEED, remove_derived_fields
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


FIXTURE = Path(__file__).with_name("format_1")
EXPECTED = json.loads((FIXTURE / "expected.json").read_text())


def load_database(path):
    connection = sqlite3.connect(path, isolation_level=None)
    connection.executescript((FIXTURE / "database.sql").read_text())
    return closing(connection)


def test_first_migration_matches_the_fixture_schema(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "MIGRATIONS", schema.MIGRATIONS[:1])
    definitions = "SELECT sql FROM sqlite_master ORDER BY name"
    with (
        load_database(":memory:") as old,
        closing(Sqlite(tmp_path / "new.db")) as engine,
        closing(engine.connect()) as new,
    ):
        schema.apply_migrations(Transaction(new, 0, ""), engine.schema_placeholders)
        assert new.execute(definitions).fetchall() == old.execute(definitions).fetchall()


def test_format_1_tasks_are_unchanged_and_resume(new_hub, new_bridge, receiver, tmp_path):
    with load_database(tmp_path / "state.db") as database:
        # The receiver's port is new on each run.
        cipher = SecretCipher(parse_key((FIXTURE / "test.key").read_text(), "test.key"))
        [(task_id, ciphertext)] = database.execute("SELECT task_id, config FROM bridge_webhooks")
        redirected_config = replace(webhooks.decrypt_config(cipher, task_id, ciphertext), url=receiver.url)
        database.execute(
            "UPDATE bridge_webhooks SET config = ?", [webhooks.encrypt_config(cipher, redirected_config)]
        )
    hub = new_hub(script=(slow := ManualReplyScript()), seed=HUB_SEED)
    call_in_reactor(
        hub.agent.receive_prompt, Prompt(EXPECTED["running_prompt"], f"user:{hub.hub.admin.email}")
    )
    state = {"key_file": str(FIXTURE / "test.key"), "retention": "0s"}
    bridge = new_bridge(hub, state=state, push=LOOPBACK_WEBHOOKS)

    tasks = EXPECTED["tasks"]
    assert {text: remove_derived_fields(bridge.get_task(task["id"])) for text, task in tasks.items()} == tasks
    states = [task["status"]["state"].removeprefix("TASK_STATE_") for task in tasks.values()]
    assert states == ["COMPLETED", "INPUT_REQUIRED", "WORKING", "SUBMITTED", "SUBMITTED"]
    assert get_answer_text(tasks["finished"]) == "echo: finished"

    for index, text in enumerate(("running", "queued first", "queued second")):
        slow.send_reply(index)
        assert wait_for_answer(bridge, tasks[text]["id"]) == f"echo: {text}"
    question = bridge.send_message("the blue one", wait=False, taskId=tasks["question"]["id"])
    slow.send_reply(3)
    assert wait_for_answer(bridge, question["id"]).endswith("the blue one")
    assert hub.agent.prompt_count == 4

    wait_until(lambda: any(b"TASK_STATE_COMPLETED" in body for _, _, body in receiver.posts))
    assert {headers["X-A2A-Notification-Token"] for _, headers, _ in receiver.posts} == {"t0k"}
