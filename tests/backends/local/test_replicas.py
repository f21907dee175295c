"""Two replicas on PostgreSQL, each with its own agent host."""

import base64

import pytest

from tests.admin.conftest import AdminCommands
from tests.backends.local.test_erasure import erase_tasks
from tests.support.jsonrpc_caller import get_answer
from tests.support.local_agents import (
    LocalBridge,
    build_scripted_agent,
    get_approval_id,
    get_state,
    get_status_text,
    list_agent_texts,
)
from tests.support.waiting import wait_until


@pytest.fixture
def start_replicas(postgres, tmp_path):
    replicas = []

    def start_two_replicas(failover_timeout="10m", **agent_settings):
        (tmp_path / "state.key").write_bytes(base64.b64encode(bytes(32)))
        state = {
            "database": postgres.create_database(),
            "key_file": str(tmp_path / "state.key"),
            "lease": "3s",
        }
        for name in ("a", "b"):
            (directory := tmp_path / name).mkdir()
            replicas.append(
                LocalBridge(
                    directory,
                    [build_scripted_agent(**{"max_processes": 1} | agent_settings)],
                    state=state,
                    agent_host={
                        "directory": str(directory / "state.db.agents"),
                        "failover_timeout": failover_timeout,
                    },
                    admin={"listen_address": "127.0.0.1:0"},
                )
            )
            replicas[-1].start()
        return replicas

    yield start_two_replicas
    for replica in replicas:
        replica.close()
    for replica in replicas:
        assert "traceback" not in replica.log.lower(), replica.log


def start_context_on_each_host(replicas):
    """Send both tasks to the first replica. Return the context ids, in the order of `replicas`."""
    script = "remember kept\nshell touch marker; pwd\nwait go"
    tasks = [replicas[0].send_message(script, wait=False) for _ in replicas]
    workspaces = [replica.find_workspace("marker") for replica in replicas]
    for workspace in workspaces:
        (workspace / "go").touch()
    context_ids = {
        get_answer(replicas[0].wait_for_state(task["id"], "completed")): task["contextId"] for task in tasks
    }
    return [context_ids[str(workspace)] for workspace in workspaces]


def test_a_context_stays_on_its_host_and_approvals_and_budgets_span_replicas(start_replicas):
    replicas = first, second = start_replicas(max_daily_cost_per_caller=2, approvals={"execute": "operator"})
    context_ids = start_context_on_each_host(replicas)
    for owner, other, context_id in zip(replicas, reversed(replicas), context_ids, strict=True):
        task = other.send_message("ask edit", contextId=context_id)
        answered = other.send_message(f"allow {get_approval_id(task)}", taskId=task["id"])
        assert get_answer(answered) == "id-allow_once"
        assert owner.find_workspace("decisions") == owner.find_workspace("marker")

    task, admin = (
        first.send_message("ask execute", contextId=context_ids[1], wait=False),
        AdminCommands(first),
    )
    [approval] = wait_until(lambda: admin.get_json("approvals", "list"))
    admin.get_text("approvals", "allow", approval["id"], "--yes")
    assert get_answer(second.wait_for_state(task["id"], "completed")) == "id-allow_once"

    assert get_answer(first.send_message("cost 1.5\nsay a", contextId=context_ids[0])) == "a"
    task = first.send_message("cost 0.75\nwait nothing", contextId=context_ids[1])
    assert get_state(task) == "failed" and "max_daily_cost_per_caller" in get_status_text(task)
    assert get_state(second.send_message("say a", contextId=context_ids[0])) == "rejected"


def test_a_context_waits_for_its_killed_replica_while_new_contexts_run_elsewhere(start_replicas):
    replicas = first, second = start_replicas()
    context_id = start_context_on_each_host(replicas)[1]
    running = first.send_message("shell echo run >> runs\nwait end\nrecall", contextId=context_id, wait=False)
    workspace = second.find_workspace("runs")
    second.kill()
    first.wait_for_text(
        running["id"], "Waiting, because the machine that has this context's workspace is not running"
    )
    for _ in range(2):
        assert get_answer(first.send_message("shell pwd")).startswith(str(first.host_directory))
    (workspace / "end").touch()
    second.start()
    assert get_answer(first.wait_for_state(running["id"], "completed")) == "(no output)history: kept"
    assert (workspace / "runs").read_text() == "run\n"
    assert get_answer(first.send_message("shell pwd", contextId=context_id)) == str(workspace)


def test_a_context_stays_on_its_host_when_its_slot_is_removed(start_replicas):
    first, second = start_replicas(max_processes=2)
    script = "shell touch marker; pwd\nwait go"
    tasks = [first.send_message(script, wait=False) for _ in range(4)]
    pattern = "conversations/*/workspace/marker"
    for replica in (first, second):
        wait_until(lambda replica=replica: len(list(replica.host_directory.glob(pattern))) == 2, 60)
    # A slot that is freed earlier could take a task while a replica that has just joined is still skipped.
    for replica in (first, second):
        for marker in replica.host_directory.glob(pattern):
            marker.with_name("go").touch()
    workspaces = [get_answer(first.wait_for_state(task["id"], "completed")) for task in tasks]
    second.stop()
    second.write_config(local_agents=[build_scripted_agent(max_processes=1)])
    second.start()
    # The second host's slot is now the last to be chosen for a context that has none.
    for _ in range(3):
        if get_answer(first.send_message("shell pwd")).startswith(str(second.host_directory)):
            break
    for workspace, context_id in sorted(zip(workspaces, (task["contextId"] for task in tasks), strict=True))[
        2:
    ]:
        assert get_answer(first.send_message("shell pwd", contextId=context_id)) == workspace


def test_after_the_failover_timeout_the_turn_fails_and_the_context_starts_anew(start_replicas):
    replicas = first, second = start_replicas(failover_timeout="5s")
    context_id = start_context_on_each_host(replicas)[1]
    asking = first.send_message("ask edit", contextId=context_id)
    second.close()
    assert "The prompt was not repeated" in get_status_text(first.wait_for_state(asking["id"], "failed"))
    task = first.send_message("recall", contextId=context_id)
    assert get_answer(task) == "history: " and "starts with a new one" in list_agent_texts(task)[0]


def test_an_erasure_deletes_the_workspaces_of_every_replica(start_replicas):
    replicas = start_replicas()
    start_context_on_each_host(replicas)
    roots = [replica.find_workspace("marker").parent for replica in replicas]
    erase_tasks(AdminCommands(replicas[0]), "--caller", "api-key")
    wait_until(lambda: not any(root.exists() for root in roots), 60)
