"""Several backends in one process, and the outcomes that a turn can have."""

import pytest
from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock

from bridge.config.snapshot import Project
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import AgentNotFound
from bridge.protocol.model import Part, TaskState
from bridge.protocol.requests import TaskRequest
from bridge.store import slots
from bridge.tasks.backend import Readiness
from bridge.tasks.backend_registry import BackendRegistry
from tests.support.core import (
    AGENT,
    ALICE,
    SNAPSHOT,
    ScriptedBackend,
    build_send_request,
    get_result,
    get_text,
    make_core,
)

LOCAL_AGENT = AgentRef("local", "echo")


class LocalBackend(ScriptedBackend):
    """Serves one agent that is not in `projects`, under the same local slot key as `AGENT`."""

    name = "local"

    def has_project(self, project):
        return project == "local"

    def is_exposed(self, snapshot, agent):
        return agent == LOCAL_AGENT

    async def list_agents(self, snapshot, caller):
        return [await self.describe_agent(snapshot, caller, agent) for agent in (LOCAL_AGENT, AGENT)]

    async def route_message(self, snapshot, caller, agent, message, *, context_chosen):
        return str(AGENT)


async def store_state_and_wait(turn):
    turn.slot_state = turn.agent.project
    await turn.flush()
    await Deferred()


@pytest.fixture
def start_core(tmp_path, database):
    clock, cores = Clock(), []

    def start_core(*backends):
        if cores:
            cores[-1].simulate_crash()
        creation = make_core(list(backends), directory=tmp_path, clock=clock, database=database)
        cores.append(get_result(clock, creation))
        return clock, cores[-1]

    yield start_core
    cores[-1].simulate_crash()


def send_text(clock, core, agent, snapshot=SNAPSHOT):
    request = build_send_request("hi", wait=False)
    return get_result(clock, core.service.send_message(snapshot, ALICE, agent, request, "1.0"))


def test_each_backend_has_its_own_projects_slots_and_state(start_core):
    local, default = LocalBackend(store_state_and_wait), ScriptedBackend(store_state_and_wait)
    clock, core = start_core(local, default)
    for agent in (LOCAL_AGENT, AGENT):
        send_text(clock, core, agent)
    assert [turn.slot_key for turn in local.turns] == ["local:demo/echo"]
    assert [turn.slot_key for turn in default.turns] == ["scripted:demo/echo"]
    assert get_result(clock, core.db.read(slots.list_recent_slot_states, "local", 1000)) == [b'"local"']
    listed = get_result(clock, core.service.backends.list_agents(SNAPSHOT, ALICE))
    assert [info.ref for info in listed] == [LOCAL_AGENT, AGENT]
    with pytest.raises(AgentNotFound):
        send_text(clock, core, AgentRef("local", "other"), replace(SNAPSHOT, projects=(Project("local"),)))


def test_turn_of_a_removed_backend_fails_and_reaches_no_other(start_core):
    async def store_checkpoint_and_wait(turn):
        turn.checkpoint = "sent"
        await store_state_and_wait(turn)

    task = send_text(*start_core(LocalBackend(store_checkpoint_and_wait)), LOCAL_AGENT)
    default = ScriptedBackend()
    clock, core = start_core(default)
    clock.pump([1] * 30)
    snapshot = replace(SNAPSHOT, projects=(Project("local"),))
    status = get_result(
        clock, core.service.get_task(snapshot, ALICE, LOCAL_AGENT, TaskRequest(task.id))
    ).status
    assert (status.state, default.turns) == (TaskState.FAILED, [])
    assert "the backend local" in get_text(status.message)


def test_send_uses_only_the_snapshot_of_its_request(start_core):
    clock, core = start_core(ScriptedBackend())
    core.config.set_snapshot(replace(SNAPSHOT, projects=()))
    assert send_text(clock, core, AGENT).id
    with pytest.raises(AgentNotFound):
        send_text(clock, core, AGENT, core.config.current)


def test_registry_is_ready_while_any_backend_is():
    class UnreadyBackend(LocalBackend):
        async def get_health(self):
            return Readiness(False, {"local": "down"})

    for others, expected in (([], False), ([ScriptedBackend()], True)):
        registry = BackendRegistry([UnreadyBackend(), *others])
        assert get_result(Clock(), registry.get_health()) == (expected, {"local": "down"})


def test_turn_can_end_as_rejected(bridge):
    task, queued = bridge.send_message(), bridge.send_message("next")
    bridge.turns[0].reject("Out of scope")
    bridge.release_turn(bridge.turns[0])
    status = bridge.get_task(task).status
    assert (status.state, get_text(status.message)) == (TaskState.REJECTED, "Out of scope")
    assert bridge.get_state(queued) is TaskState.WORKING


def test_turn_can_emit_data_and_require_authorization(bridge):
    task = bridge.send_message()
    bridge.turns[0].emit_status("", Part(data={"step": 1}))
    bridge.turns[0].request_authorization("Log in", Part(data={"scope": "repo"}))
    bridge.release_turn(bridge.turns[0])
    stored = bridge.get_task(task)
    assert stored.status.state is TaskState.AUTH_REQUIRED
    assert stored.status.message.parts == [Part("Log in"), Part(data={"scope": "repo"})]
    assert [Part(data={"step": 1})] in [message.parts for message in stored.history]
    bridge.send_message("done", task_id=task.id)
    bridge.finish_turn()
    assert bridge.get_state(task) is TaskState.COMPLETED
