"""Builds the task that a caller reads. Its derived fields need no write."""

from collections.abc import Sequence

from msgspec.structs import replace

from bridge.protocol.model import (
    ANSWER_ARTIFACT_NAME,
    ATTACHMENTS_ARTIFACT_NAME,
    FINAL_STATES,
    Artifact,
    Message,
    Part,
    Role,
    Task,
    TaskState,
)
from bridge.store import queue
from bridge.store.database import Database
from bridge.tasks.queue_positions import build_position_status


async def add_derived_fields(db: Database, tasks: Sequence[Task], history_length: int | None) -> None:
    """Add a task's result or question to its history, and a queued task's position to its status."""
    queued_tasks = {}
    for task in tasks:
        sort_artifacts(task)
        if task.status.state in FINAL_STATES and history_length != 0:
            _add_result_to_history(task, history_length)
        elif task.status.state is TaskState.SUBMITTED and not task.status.message:
            queued_tasks[task.id] = task
    if queued_tasks:
        for task_id, position in (await db.read(queue.read_positions, list(queued_tasks))).items():
            task = queued_tasks[task_id]
            task.status = replace(task.status, message=build_position_status(task_id, position).message)


def sort_artifacts(task: Task) -> None:
    """A shutdown or a question stores files before the answer, which clients expect first."""
    if len(task.artifacts) > 1 and task.artifacts[0].name == ATTACHMENTS_ARTIFACT_NAME:
        task.artifacts = sorted(task.artifacts, key=lambda item: item.name != ANSWER_ARTIFACT_NAME)


def build_answer_message(artifacts: Sequence[Artifact], task_id: str, context_id: str) -> Message | None:
    """Return the `answer` artifacts as one agent message, or None if there are none."""
    message_id, texts, other_parts = None, [], []
    for artifact in artifacts:
        if artifact.name == ANSWER_ARTIFACT_NAME:
            message_id = message_id or artifact.artifact_id
            for part in artifact.parts:
                if part.text is None:
                    other_parts.append(part)
                else:
                    texts.append(part.text)
    if message_id is None:
        return None
    # Clients put separators between text parts, so chunks are joined here.
    return Message(Role.AGENT, [Part("".join(texts)), *other_parts], message_id, context_id, task_id)


def _add_result_to_history(task: Task, history_length: int | None) -> None:
    """Append the answer, or else the status message. Some clients return the last message as the result."""
    if task.status.state is TaskState.COMPLETED:
        result = build_answer_message(task.artifacts, task.id, task.context_id)
    else:
        result = task.status.message
    if result:
        history = [*task.history, result]
        task.history = history[-history_length:] if history_length else history
