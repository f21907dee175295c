"""An agent that cannot start, a reload, and large files and workspaces."""

import asyncio
import base64
import signal
import threading

import pytest

from bridge.backends.local.host import conversations
from bridge.config.snapshot import LocalAgent
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import PYTHON, SCRIPT, build_scripted_agent, get_state, get_status_text
from tests.support.waiting import wait_until


@pytest.mark.slow
def test_tasks_wait_for_an_agent_that_cannot_start_and_each_runs_once(new_local_bridge, tmp_path):
    script = f"test -e {tmp_path}/broken -o -e ~/broken && exit 7; exec {PYTHON} -IS {SCRIPT}"
    agent = build_scripted_agent(
        sandbox="none", command=["sh", "-c", script], max_processes=1, idle_timeout="0s"
    )
    bridge = new_local_bridge(agent).start()
    wait_until(lambda: bridge.http.get(f"{bridge.url}/readyz").status_code == 200, 60)
    bridge.send_message("shell touch ~/broken", contextId="broken")
    bridge.send_message("remember kept\nsay ok", contextId="old")
    # A conversation that has broken its own HOME affects no other.
    task = bridge.send_message("say a", contextId="broken")
    assert get_state(task) == "failed" and "status 7" in get_status_text(task)

    (tmp_path / "broken").touch()
    tasks = [
        bridge.send_message("recall", wait=False, contextId=context) for context in ("old", "old", "new")
    ]
    for task in tasks:
        wait_until(lambda task=task: "the agent cannot start" in str(bridge.get_task(task["id"])["status"]))
    assert [get_state(bridge.get_task(task["id"])) for task in tasks] == ["working", "submitted", "submitted"]
    (tmp_path / "broken").unlink()
    answers = [get_answer(bridge.wait_for_state(task["id"], "completed")) for task in tasks]
    assert answers == ["history: kept", "history: kept", "history: "]


@pytest.mark.slow
def test_queued_tasks_wait_for_a_credential_that_is_rejected_at_the_prompt(new_local_bridge, tmp_path):
    bridge = new_local_bridge(build_scripted_agent(sandbox="none", max_processes=1)).start()
    script = f"remember once\nauthenticate {tmp_path}/key\nrecall"
    first, *queued_tasks = (bridge.send_message(script, wait=False) for _ in range(3))
    assert "no valid model credential" in get_status_text(bridge.wait_for_state(first["id"], "failed"))
    wait_until(lambda: bridge.log.count("Invalid key") >= 2, 60)
    (tmp_path / "key").touch()
    for task in queued_tasks:
        assert get_answer(bridge.wait_for_state(task["id"], "completed")) == "history: once"


@pytest.mark.slow
def test_a_rejected_prompt_is_not_resent_after_output_or_past_the_task_timeout(new_local_bridge):
    bridge = new_local_bridge(build_scripted_agent(), timeouts={"task": "10s"}).start()
    bridge.send_message("authenticate missing")
    task = bridge.send_message("say started\nauthenticate missing")
    assert get_status_text(task) == "The agent has no valid model credential"
    task = bridge.send_message("authenticate missing")
    assert get_state(task) == "failed" and "the agent has no valid model credential" in get_status_text(task)


@pytest.mark.slow
def test_a_reload_rejects_a_key_file_that_agents_can_read(new_local_bridge, tmp_path):
    (shared := tmp_path / "shared").mkdir()
    bridge = new_local_bridge(build_scripted_agent(home_template=str(shared))).start()
    (shared / "key").write_text(key := "shared-key-0123456789-0123456789-0123456789")
    bridge.write_config(auth={"api_keys": [{"name": "c", "key_file": str(shared / "key")}]})
    bridge.process.send_signal(signal.SIGHUP)
    assert "its callers could read" in bridge.wait_for_log("Kept the previous settings")["msg"]
    assert bridge.call_rpc("ListTasks", {}, headers={"X-API-Key": key}).status_code == 401


@pytest.mark.slow
def test_files_that_span_several_pieces_arrive_whole(bridge):
    task = bridge.send_message(
        "shell cd a2a-outbox; seq 400000 > a.txt; touch b.txt; echo '{\"n\": 1}' > c.json"
    )
    large, empty, data = (artifact["parts"][0] for artifact in task["artifacts"][1:])
    assert base64.b64decode(large["raw"]).split() == [b"%d" % n for n in range(1, 400001)]
    assert (empty["raw"], data["data"]) == ("", {"n": 1})


def test_a_canceled_prompt_holds_its_conversation_until_the_workspace_is_created(tmp_path, monkeypatch):
    """Otherwise the copy or git would still write to the workspace of the next prompt's agent."""
    conversation = conversations.Conversation(LocalAgent("a", ("true",), sandbox="none"), tmp_path / "first")
    is_copying, can_finish = threading.Event(), threading.Event()
    monkeypatch.setattr(conversation.files, "load_record", lambda _: (is_copying.set(), can_finish.wait(10)))

    async def cancel_opening():
        task = asyncio.create_task(conversation.open_session())
        await asyncio.to_thread(is_copying.wait, 10)
        task.cancel()
        done_tasks, _ = await asyncio.wait([task], timeout=0.05)
        can_finish.set()
        await asyncio.wait([task])
        assert not done_tasks and task.cancelled()

    asyncio.run(cancel_opening())


def test_a_conversation_opens_while_an_expired_one_is_being_deleted(tmp_path, monkeypatch):
    store, is_deleting, can_finish = (
        conversations.Conversations(tmp_path),
        threading.Event(),
        threading.Event(),
    )
    (tmp_path / "conversations/expired").mkdir()
    monkeypatch.setattr(conversations, "remove_paths", lambda *_: (is_deleting.set(), can_finish.wait(10)))

    async def open_conversation():
        purge = asyncio.create_task(store.purge_conversations(-1))
        await asyncio.to_thread(is_deleting.wait, 10)
        async with store.use_conversation("expired", LocalAgent("a", ("true",))):
            assert not purge.done() and not (tmp_path / "conversations/expired").exists()
        can_finish.set()
        await purge

    asyncio.run(open_conversation())
