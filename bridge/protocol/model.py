"""The internal A2A model. msgspec encodes each value as its A2A 1.0 JSON."""

from enum import StrEnum
from typing import Any

from msgspec import UNSET, Struct

JsonObject = dict[str, Any]


class Model(Struct, rename="camel", omit_defaults=True, gc=False):
    """Instances are shared, so treat them as read-only. `gc=False` is safe because JSON has no cycles."""


class Role(StrEnum):
    USER = "ROLE_USER"
    AGENT = "ROLE_AGENT"


class TaskState(StrEnum):
    SUBMITTED = "TASK_STATE_SUBMITTED"
    WORKING = "TASK_STATE_WORKING"
    INPUT_REQUIRED = "TASK_STATE_INPUT_REQUIRED"
    AUTH_REQUIRED = "TASK_STATE_AUTH_REQUIRED"
    COMPLETED = "TASK_STATE_COMPLETED"
    FAILED = "TASK_STATE_FAILED"
    CANCELED = "TASK_STATE_CANCELED"
    REJECTED = "TASK_STATE_REJECTED"
    UNSPECIFIED = "TASK_STATE_UNSPECIFIED"


TERMINAL = frozenset({TaskState.COMPLETED, TaskState.FAILED, TaskState.CANCELED, TaskState.REJECTED})
INTERRUPTED = frozenset({TaskState.INPUT_REQUIRED, TaskState.AUTH_REQUIRED})
FINAL_STATES = TERMINAL | INTERRUPTED

# The name of each state in A2A 0.3, in metric labels and in user-facing messages.
STATE_NAMES = {
    state: state.name.lower().replace("_", "-").replace("unspecified", "unknown") for state in TaskState
}


class Part(Model):
    """Holds exactly one of `text`, `raw`, `url` and `data`. JSON null is valid data, hence UNSET."""

    text: str | None = None
    raw: bytes | None = None
    url: str | None = None
    data: Any = UNSET
    filename: str = ""
    media_type: str = ""
    metadata: JsonObject | None = None


class Message(Model):
    role: Role
    parts: list[Part]
    message_id: str = ""
    context_id: str = ""
    task_id: str = ""
    metadata: JsonObject | None = None
    extensions: tuple[str, ...] = ()
    reference_task_ids: tuple[str, ...] = ()


# The name of a task's first artifact, which has the whole text of the answer.
ANSWER_ARTIFACT_NAME = "answer"
ATTACHMENTS_ARTIFACT_NAME = "attachments"


class Artifact(Model):
    artifact_id: str
    parts: list[Part]
    name: str = ""
    description: str = ""
    metadata: JsonObject | None = None
    extensions: tuple[str, ...] = ()


class TaskStatus(Model):
    state: TaskState
    message: Message | None = None
    timestamp: str = ""


class Task(Model):
    id: str
    status: TaskStatus
    context_id: str = ""
    artifacts: list[Artifact] = []
    history: list[Message] = []
    metadata: JsonObject | None = None


class StatusUpdate(Model):
    task_id: str
    context_id: str
    status: TaskStatus
    metadata: JsonObject | None = None


class ArtifactUpdate(Model):
    task_id: str
    context_id: str
    artifact: Artifact
    append: bool = False
    last_chunk: bool = False
    metadata: JsonObject | None = None


Event = Task | Message | StatusUpdate | ArtifactUpdate

# The member that wraps each kind of event in a 1.0 stream item.
EVENT_MEMBERS: dict[type[Event], str] = {
    Task: "task",
    Message: "message",
    StatusUpdate: "statusUpdate",
    ArtifactUpdate: "artifactUpdate",
}


class PushAuthentication(Model):
    scheme: str = ""
    credentials: str = ""


class PushConfig(Model):
    url: str
    id: str = ""
    task_id: str = ""
    token: str = ""
    authentication: PushAuthentication | None = None
