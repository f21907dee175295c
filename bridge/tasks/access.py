"""Validates ids, and builds the key under which a caller may look up a task."""

from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import InvalidParams, TaskNotFound
from bridge.store.tasks import TaskKey
from bridge.tasks.backend_registry import BackendRegistry

MAX_ID_LENGTH = 256


def check_id(value: str, field: str) -> None:
    if len(value) > MAX_ID_LENGTH or not value.isprintable():
        raise InvalidParams(f"{field} must be at most {MAX_ID_LENGTH} printable characters", field=field)


def build_task_key(
    backends: BackendRegistry,
    snapshot: Snapshot,
    caller: Caller,
    agent: AgentRef,
    task_id: str,
    field: str = "id",
) -> TaskKey:
    """Raise `TaskNotFound` if `caller` cannot use `agent`, as for an agent that does not exist."""
    if not task_id:
        raise InvalidParams(f"{field} is required", field=field)
    check_id(task_id, field)
    if not backends.can_use_agent(snapshot, caller, agent):
        raise TaskNotFound.from_id(task_id)
    return TaskKey(task_id, caller.id, str(agent))
