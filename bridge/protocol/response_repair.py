"""Corrects nonstandard JSON in another agent's tasks, messages and updates, in place. No I/O.

The agent has already done the work, so rejecting its response would lose the answer. Requests are never
repaired. A value that has no correction is left unchanged, for type validation to report.
"""

from typing import Any

from bridge.protocol.model import JsonObject, Role, TaskState
from bridge.protocol.wire import filter_objects

_STATE_PREFIX = "TASK_STATE_"
_STATES = {state.name: state.value for state in TaskState} | {"CANCELLED": TaskState.CANCELED.value}
_ROLES = {"USER": Role.USER.value} | dict.fromkeys(("AGENT", "ASSISTANT", "MODEL"), Role.AGENT.value)
# Chat roles whose messages are neither the caller's input nor the agent's output.
_INTERNAL_ROLES = frozenset({"SYSTEM", "DEVELOPER", "TOOL", "FUNCTION"})
_ID_FIELDS = ("id", "taskId", "contextId", "messageId", "artifactId")
_CONTENT_FIELDS = frozenset({"text", "raw", "url", "data", "file"})
_LABEL_FIELDS = frozenset({"kind", "type", "metadata", "mediaType", "filename"})


def repair_event(member: str, event: Any) -> None:
    """`member` is the event's name in a 1.0 stream item. Call this before the dialect's `Rewrite`."""
    if not isinstance(event, dict):
        return
    if member == "message":
        _repair_message(event, Role.AGENT)
        return
    _convert_integer_ids(event)
    event.setdefault("contextId", "")
    if isinstance(event.get("status"), str):
        event["status"] = {"state": event["status"]}
    if isinstance(status := event.get("status"), dict):
        _repair_status(status)
    if isinstance(history := event.get("history"), list):
        event["history"] = [message for message in history if _get_role_name(message) not in _INTERNAL_ROLES]
        for message in filter_objects(event["history"]):
            _repair_message(message, Role.USER)
    for index, artifact in enumerate(filter_objects(event.get("artifacts"))):
        _repair_artifact(artifact, index)
    for artifact in filter_objects([event.get("artifact")]):
        if "artifactId" not in artifact:
            # These updates share one generated id, so each would otherwise replace the previous one.
            event["append"] = True
        _repair_artifact(artifact, artifact.get("index", 0))


def preserve_unknown_parts(member: str, event: Any) -> None:
    """Convert parts of unknown types to data, in each message or artifact that has no standard part.

    Call this after the dialect's `Rewrite`, since the dialects encode data parts differently.
    """
    if not isinstance(event, dict):
        return
    status = event.get("status")
    status_message = status.get("message") if isinstance(status, dict) else None
    containers = [event] if member == "message" else [status_message, event.get("artifact")]
    for container in filter_objects(containers + filter_objects(event.get("artifacts"))):
        parts = filter_objects(container.get("parts"))
        if not any(part.keys() & _CONTENT_FIELDS for part in parts):
            for part in parts:
                if part.keys() - _LABEL_FIELDS:
                    part["data"] = dict(part)


def _repair_status(status: JsonObject) -> None:
    if isinstance(state := status.get("state"), str):
        status["state"] = _STATES.get(state.upper().replace("-", "_").removeprefix(_STATE_PREFIX), state)
    if not isinstance(status.get("timestamp", ""), str):
        del status["timestamp"]
    if isinstance(status.get("message"), str):
        status["message"] = {"parts": [{"text": status["message"]}]}
    if isinstance(message := status.get("message"), dict):
        _repair_message(message, Role.AGENT)


def _repair_message(message: JsonObject, default_role: Role) -> None:
    _convert_integer_ids(message)
    message["role"] = _ROLES.get(_get_role_name(message), message.get("role", default_role.value))
    _repair_parts(message)


def _repair_artifact(artifact: JsonObject, index: object) -> None:
    _convert_integer_ids(artifact)
    artifact.setdefault("artifactId", f"artifact-{index}")
    _repair_parts(artifact)


def _repair_parts(container: JsonObject) -> None:
    for part in filter_objects(container.get("parts")):
        if isinstance(part.get("root"), dict):  # the wrapper of a Pydantic `RootModel`
            part.update(part.pop("root"))
        # The 0.3 reader discards content that does not match `kind`, such as the text of a "TextPart".
        has_content = any(part.get(field) is not None for field in _CONTENT_FIELDS)
        if has_content and str(part.get("kind")) not in part:
            part.pop("kind", None)


def _get_role_name(message: Any) -> str:
    role = message.get("role") if isinstance(message, dict) else None
    return role.upper().removeprefix("ROLE_") if isinstance(role, str) else ""


def _convert_integer_ids(container: JsonObject) -> None:
    for field in _ID_FIELDS:
        if type(container.get(field)) is int:
            container[field] = str(container[field])
