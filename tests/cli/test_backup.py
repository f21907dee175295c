import shutil
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from bridge.store.opening import is_postgres
from bridge.store.restore import MAX_TASKS_PER_WRITE
from tests.support.bridge import LOOPBACK_WEBHOOKS, get_answer_text
from tests.support.commands import (
    WITH_PG_DUMP,
    ManualReplyScript,
    list_webhooks,
    run_sql,
    send_with_webhook,
    wait_for_answer,
)
from tests.support.postgres import SEARCH_PATH
from tests.support.reactor import call_in_reactor
from tests.support.tools import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def restore_backup(bridge, backup_directory, request):
    """Point the stopped `bridge` at a new database that holds the backup."""
    if is_postgres(bridge.settings["state"]["database"]):
        new_database = request.getfixturevalue("postgres").create_database()
        restore = [
            require_program("pg_restore", SEARCH_PATH),
            "--no-owner",
            "--single-transaction",
            "--dbname",
            new_database,
        ]
        subprocess.run([*restore, backup_directory / "state.dump"], check=True)
        bridge.write_config(
            state={"database": new_database, "key_file": str(backup_directory / "state.dump.key")}
        )
    else:
        shutil.copytree(backup_directory, bridge.directory / "restored")
        bridge.write_config(state={"database": str(bridge.directory / "restored/state.db"), "key_file": ""})


def test_a_backup_taken_under_load_restores_and_resumes_tasks(
    new_hub, new_bridge, run_command, receiver, database, tmp_path, request
):
    hub = new_hub(script=(slow := ManualReplyScript()))
    hub.add_agent("quick")
    state = {"database": database, "key_file": str(tmp_path / "state-key"), "lease": "1s"}
    bridge = new_bridge(hub, state=state, push=LOOPBACK_WEBHOOKS)
    hub.dial_bridge(bridge, {"provider_org": "Pushed Ltd", "provider_url": "https://example.com"})
    finished = bridge.send_message("before", "quick")
    running = send_with_webhook(bridge, "running", receiver.url)
    wait_until(lambda: slow.turns)
    done = threading.Event()

    def send_until_done():
        while not done.is_set():
            assert get_answer_text(bridge.send_message("meanwhile", "quick")) == "echo: meanwhile"

    backup_directory = tmp_path / "backups" / "monday"
    with ThreadPoolExecutor() as pool:
        load = pool.submit(send_until_done)
        try:
            run_command("backup", "--config", bridge.config_path, backup_directory, env=WITH_PG_DUMP)
        finally:
            done.set()
        load.result()
    assert all(path.stat().st_mode & 0o077 == 0 for path in (backup_directory, *backup_directory.iterdir()))
    assert "exists already" in run_command(
        "backup", "--config", bridge.config_path, backup_directory, status=1
    )
    post_backup_task = bridge.send_message("after", "quick")
    bridge.kill()
    slow.send_reply()

    restore_backup(bridge, backup_directory, request)
    bridge.start()
    assert bridge.get_task(finished["id"], "quick") == finished
    assert "error" in bridge.call_rpc("GetTask", {"id": post_backup_task["id"]}, "quick").json()
    assert wait_for_answer(bridge, running["id"]) == "echo: running"
    assert len(slow.turns) == 1
    wait_until(lambda: any(b"TASK_STATE_COMPLETED" in body for _, _, body in receiver.posts))
    card = bridge.http.get(f"{bridge.get_agent_url()}/.well-known/agent-card.json").json()
    assert card["provider"]["organization"] == "Pushed Ltd"


@pytest.mark.parametrize("keep_queue", [False, True])
def test_a_restore_sends_queued_prompts_only_with_keep_queue(
    new_hub, new_bridge, run_command, database, tmp_path, request, keep_queue
):
    hub = new_hub()
    call_in_reactor(hub.agent.stop, "starting")
    state = {"database": database, "key_file": str(tmp_path / "state-key"), "lease": "1s"}
    bridge = new_bridge(hub, state=state)
    # The first task holds the agent's slot without having been sent, and the others are queued.
    texts = [f"task {index}" for index in range(MAX_TASKS_PER_WRITE + 2)]
    task_ids = [bridge.send_message(text, wait=False)["id"] for text in texts]
    flags = ["--keep-queue"] if keep_queue else []
    run_command("backup", "--config", bridge.config_path, *flags, tmp_path / "backup", env=WITH_PG_DUMP)
    bridge.kill()
    call_in_reactor(hub.agent.start)
    restore_backup(bridge, tmp_path / "backup", request)
    bridge.start()
    assert get_answer_text(bridge.send_message("new")) == "echo: new"
    assert [prompt.text for prompt in hub.agent.prompts] == [*(texts if keep_queue else []), "new"]
    for status in (bridge.get_task(task_id)["status"] for task_id in task_ids):
        assert status["state"] == ("TASK_STATE_COMPLETED" if keep_queue else "TASK_STATE_FAILED")
        assert keep_queue or "restored from a backup" in str(status)

    # The restored database is now the live one, so its queue survives a restart.
    call_in_reactor(hub.agent.stop, "starting")
    bridge.kill()
    queued = bridge.start().send_message("queued", wait=False)
    bridge.kill()
    call_in_reactor(hub.agent.start)
    assert wait_for_answer(bridge.start(), queued["id"]) == "echo: queued"


def test_a_stopped_bridge_stores_all_tasks_in_the_database_file(new_hub, new_bridge, tmp_path):
    bridge = new_bridge(new_hub())
    task = bridge.send_message("hi")
    bridge.stop()
    (moved := tmp_path / "moved").mkdir()
    for name in ("state.db", "state.db.key"):
        shutil.copy(tmp_path / name, moved)
    bridge.write_config(state={"database": str(moved / "state.db")})
    assert bridge.start().get_task(task["id"]) == task


def test_backup_rejects_an_uninitialized_database_or_a_wrong_key(new_hub, new_bridge, run_command, tmp_path):
    bridge = new_bridge(new_hub(), start=False)
    bridge.write_config()
    command = ["backup", "--config", bridge.config_path, "backups/one"]
    assert "no bridge has used it" in run_command(*command, status=1)
    bridge.start().stop()
    (tmp_path / "state.db.key").write_text("A" * 43 + "=")
    assert "does not hold this database's key" in run_command(*command, status=1)
    assert not (tmp_path / "backups").exists()


def test_resetting_a_lost_key_discards_only_the_stored_secrets(
    new_hub, new_bridge, run_command, receiver, database, tmp_path
):
    hub = new_hub(script=(slow := ManualReplyScript()))
    key = tmp_path / "state-key"
    bridge = new_bridge(hub, state={"database": database, "key_file": str(key)}, push=LOOPBACK_WEBHOOKS)
    task = send_with_webhook(bridge, "running", receiver.url)
    wait_until(lambda: slow.turns)
    assert len(list_webhooks(bridge, task["id"])) == 1
    bridge.stop()
    key.unlink()
    for command in ("serve", "check"):
        assert "If it is lost, see docs/operations.md" in run_command(
            command, "--config", bridge.config_path, status=1
        )
    assert not key.exists()

    run_sql(database, "DELETE FROM bridge_settings WHERE name = 'key_fingerprint'")
    bridge.start()
    slow.send_reply()
    assert wait_for_answer(bridge, task["id"]) == "echo: running"
    assert list_webhooks(bridge, task["id"]) == []
    send_with_webhook(bridge, "next", receiver.url + "/next")
    wait_until(lambda: any(path == "/next" for path, _, _ in receiver.posts))
