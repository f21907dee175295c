"""Answers, files, isolation and process limits, through the real command and bubblewrap."""

import base64

import psutil
import pytest

from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import (
    OTHER_CALLER,
    get_state,
    get_status_text,
    list_agent_parts,
    list_agent_texts,
)
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


def count_agent_processes(workspace):
    return sum(process.info["cwd"] == str(workspace) for process in psutil.process_iter(["cwd"]))


def test_the_answer_is_the_text_after_the_last_tool_call(bridge):
    task = bridge.send_message("say Let me look.\nplan Look\nask think\nsay , done")
    assert get_answer(task) == "id-allow_once, done" and len(task["artifacts"]) == 1
    task = bridge.get_task(task["id"])
    assert list_agent_texts(task)[0] == "Let me look."
    plan, started, completed = (part["data"] for part in list_agent_parts(task) if "data" in part)
    assert plan == {"plan": [{"content": "Look", "status": "pending"}]}
    assert completed["toolCall"] == started["toolCall"] | {"status": "completed"}


def test_text_arrives_while_the_turn_runs_and_a_cancel_interrupts_it(bridge):
    task = bridge.send_message("shell touch live; echo early\nwait nothing", wait=False)
    bridge.wait_for_text(task["id"], "early")
    assert get_state(bridge.call_rpc("CancelTask", {"id": task["id"]}).json()["result"]) == "canceled"
    assert get_answer(bridge.send_message("shell ls canceled", contextId=task["contextId"])) == "canceled"


@pytest.mark.parametrize(
    ("script", "state", "reason"),
    [
        ("stop max_tokens", "failed", "limit of output tokens"),
        ("stop max_turn_requests", "failed", "limit of model requests"),
        ("stop cancelled", "failed", "stopped before it finished"),
        ("stop future_reason", "failed", "unknown reason"),
        ("stop refusal", "rejected", "refused"),
        ("error key model-key-value was rejected", "failed", "ACP error -32603"),
        ("crash", "failed", "exited with status 3"),
    ],
)
def test_an_unfinished_turn_keeps_its_text_and_does_not_complete(bridge, script, state, reason):
    task = bridge.send_message(f"say partial\n{script}", contextId="unfinished")
    assert get_state(task) == state and reason in get_status_text(task)
    assert task["artifacts"][0]["parts"] == [{"text": "partial"}]
    assert "model-key-value" not in get_status_text(task) + bridge.log
    assert get_answer(bridge.send_message("say next", contextId="unfinished")) == "next"


def test_an_empty_turn_fails_and_invalid_unicode_is_replaced(bridge):
    assert "no text and no files" in get_status_text(bridge.send_message("nothing", contextId="text"))
    assert get_answer(bridge.send_message("surrogate", contextId="text")) == "a?b"


def test_files_go_both_ways_and_an_upload_stays_for_the_next_turn(bridge):
    upload = {"raw": base64.b64encode(b"\x00data").decode(), "filename": "../in.bin"}
    first = bridge.send_parts("say stored", upload)
    task = bridge.send_message(
        "shell cp a2a-inbox/*/*in.bin a2a-outbox/out.bin", contextId=first["contextId"]
    )
    assert [artifact["name"] for artifact in task["artifacts"]] == ["answer", "out"]
    assert base64.b64decode(task["artifacts"][1]["parts"][0]["raw"]) == b"\x00data"
    assert len(bridge.send_message("say again", contextId=first["contextId"])["artifacts"]) == 1


def test_links_cannot_make_the_host_read_or_write_outside_the_workspace(bridge):
    task = bridge.send_message(f"shell ln -s {bridge.config_path} a2a-outbox/settings.txt")
    assert "not a plain file" in get_status_text(task) and len(task["artifacts"]) == 1
    script = "for d in a2a-inbox a2a-outbox; do mv $d moved 2>/dev/null || echo pinned; done"
    assert get_answer(bridge.send_message(f"shell {script}", contextId=task["contextId"])) == "pinned\npinned"


def test_the_sandbox_has_only_the_conversation_and_the_configured_environment(bridge):
    first = bridge.send_message("remember secret\nshell touch private; cat README", contextId="shared")
    assert get_answer(first) == "from the template"
    workspace = bridge.find_workspace("private")
    paths = [
        workspace,
        bridge.config_path,
        bridge.directory / "state.db",
        bridge.host_directory / "host.sock",
    ]
    assert all(path.exists() for path in paths)
    checks = "; ".join(f"test -e {path} && echo {path}" for path in [*paths, f"/proc/{bridge.process.pid}"])
    other = bridge.send_message(f"recall\nshell {checks}", contextId="shared", headers=OTHER_CALLER)
    assert get_answer(other) == "history: (no output)"
    names = get_answer(bridge.send_message("shell env | cut -d= -f1", contextId="shared")).split()
    assert set(names) - {"PWD", "SHLVL", "_"} == {"HOME", "LANG", "MODEL_KEY", "PATH"}


def test_tasks_queue_for_a_process_and_an_evicted_conversation_reopens(bridge):
    first = bridge.send_message("remember one\nshell touch capped\nwait go", "single", wait=False)
    workspace = bridge.find_workspace("capped")
    second = bridge.send_message("recall", "single", wait=False)
    assert get_state(bridge.get_task(second["id"], "single")) == "submitted"
    assert count_agent_processes(workspace) > 0
    (workspace / "go").touch()
    assert get_answer(bridge.wait_for_state(second["id"], "completed", "single")) == "history: "
    assert count_agent_processes(workspace) == 0
    assert get_answer(bridge.send_message("recall", "single", contextId=first["contextId"])) == "history: one"


def test_an_idle_process_stops_and_a_lost_session_is_reported(bridge):
    first = bridge.send_message("shell touch idle; rm ~/history.json", "transient")
    workspace = bridge.find_workspace("idle")
    wait_until(lambda: count_agent_processes(workspace) == 0)
    task = bridge.send_message("shell ls idle", "transient", contextId=first["contextId"])
    assert get_answer(task) == "idle"
    assert "could not reopen" in list_agent_texts(bridge.get_task(task["id"], "transient"))[0]


def test_metadata_has_the_tokens_and_the_cost_of_each_task(bridge):
    first = bridge.send_message("cost 0.25\nsay a")
    second = bridge.send_message("cost 0.5\ncost 1\nsay b", contextId=first["contextId"])
    expected = {"inputTokens": 7, "outputTokens": 3, "currency": "USD"}
    assert first["metadata"] == {"usage": expected | {"cost": 0.25}}
    assert bridge.get_task(second["id"])["metadata"] == {"usage": expected | {"cost": 0.75}}


def test_budgets_interrupt_a_task_and_reject_only_the_caller_that_spent_its_own(bridge):
    for cost, setting in ((1.5, "max_cost_per_task"), (0.75, "max_daily_cost_per_caller")):
        task = bridge.send_message(f"cost {cost}\nwait nothing", "budgeted")
        assert get_state(task) == "failed" and setting in get_status_text(task)
    assert get_state(bridge.send_message("say a", "budgeted")) == "rejected"
    assert get_answer(bridge.send_message("say a", "budgeted", headers=OTHER_CALLER)) == "a"
    assert "2.25" in (bridge.host_directory / "spending.json").read_text()


def test_readyz_names_an_agent_without_a_credential_and_stays_ready(bridge):
    wait_until(lambda: "starting" not in bridge.http.get(f"{bridge.url}/readyz").text, 60)
    response = bridge.http.get(f"{bridge.url}/readyz")
    assert response.status_code == 200 and "broker" not in response.text
    assert '"local/keyless":"The agent has no valid model credential"' in response.text
