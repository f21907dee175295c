"""Every release must continue the conversations that the `claude` service stored before it had workspaces.

That service wrote the fixture, and was killed during a turn. Its transcripts keep only messages and costs.
"""

import shutil

import pytest

from tests.support.claude_service import run_service
from tests.support.fixture_database import KEY_PATH, load_fixture, remove_derived_fields, rewind_wall_clock
from tests.support.jsonrpc_caller import get_answer, get_failure_text
from tests.support.mock_model import ScriptedResponse
from tests.support.tools import ROOT

pytestmark = pytest.mark.slow

FIXTURE_DIRECTORY = ROOT / "tests/store/format_6_in_progress/claude"


def test_each_context_keeps_its_memory(create_machine, model, tmp_path):
    # The path is longer than a Unix socket's can be.
    state_directory, machine = tmp_path / ("state" * 25), create_machine()
    state_directory.mkdir()
    shutil.copy(KEY_PATH, state_directory / "tasks.db.key")
    shutil.copytree(FIXTURE_DIRECTORY / "transcripts", machine.config / "projects/-srv-state-work")
    expected = load_fixture(FIXTURE_DIRECTORY, str(state_directory / "tasks.db"))
    tasks = expected["tasks"]
    machine.environment |= rewind_wall_clock(tmp_path, expected).env
    queued_script = ScriptedResponse(["Ran queued."], tasks["queued"]["history"][0]["parts"][0]["text"])
    model._scripts[queued_script.keyword] = queued_script
    first, second = model.add_script("First."), model.add_script("Second.")

    with run_service(machine, "--state-dir", state_directory) as caller:
        for name in ("idle", "finished"):
            assert remove_derived_fields(caller.wait_for_task(tasks[name]["id"])) == remove_derived_fields(
                tasks[name]
            )
        assert "server stopped" in get_failure_text(caller.wait_for_task(tasks["running"]["id"]))
        assert get_answer(caller.wait_for_task(tasks["queued"]["id"])) == "Ran queued."
        first_usage = caller.send_message(first, contextId="idle")["metadata"]["usage"]
    with run_service(machine, "--state-dir", state_directory) as caller:
        assert caller.send_message(second, contextId="idle")["metadata"]["usage"] == first_usage

    (queued_request,) = queued_script.requests
    assert "Stored busy." in queued_request.conversation_text
    memory = second.requests[0].conversation_text
    assert "Stored idle." in memory and first.keyword in memory and "Stored busy." not in memory
