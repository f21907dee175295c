"""Every release must open the `claude` service's database of release 1.0.0, and finish its open tasks."""

import shutil

import pytest

from tests.support.claude_service import run_service
from tests.support.fixture_database import KEY_PATH, load_fixture, remove_derived_fields, rewind_wall_clock
from tests.support.jsonrpc_caller import get_answer, get_failure_text
from tests.support.mock_model import ScriptedResponse

pytestmark = pytest.mark.slow


def test_the_running_task_fails_and_the_queued_one_runs_once(create_machine, model, tmp_path):
    state_directory = tmp_path / "state"
    state_directory.mkdir()
    shutil.copy(KEY_PATH, state_directory / "tasks.db.key")
    expected = load_fixture("claude", str(state_directory / "tasks.db"))
    tasks, machine = expected["tasks"], create_machine()
    machine.environment |= rewind_wall_clock(tmp_path, expected).env
    scripts = {
        name: ScriptedResponse([f"Ran {name}."], task["history"][0]["parts"][0]["text"])
        for name, task in tasks.items()
    }
    model._scripts |= {script.keyword: script for script in scripts.values()}

    with run_service(machine, "--state-dir", state_directory) as caller:
        assert remove_derived_fields(caller.wait_for_task(tasks["finished"]["id"])) == tasks["finished"]
        assert "server stopped" in get_failure_text(caller.wait_for_task(tasks["running"]["id"]))
        queued = caller.wait_for_task(tasks["queued"]["id"])
    assert get_answer(queued) == "Ran queued."
    # The slot's stored session id was decoded, and this machine has no transcript for it.
    assert "earlier conversation" in str(queued["history"])
    assert {name: len(script.requests) for name, script in scripts.items()} == {
        "finished": 0,
        "running": 0,
        "queued": 1,
    }
