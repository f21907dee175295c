"""Keeps a calling model from approving an agent's tool use by replying to it.

An agent allows a request only if the answer has the request's id. The model is never shown that id, only a
digest that it must pass with the user's decision, in arguments that have no other use.
"""

import hashlib
from typing import NamedTuple

from msgspec import UNSET, UnsetType
from msgspec.structs import replace

from bridge.protocol.errors import InvalidParams
from bridge.protocol.extensions import STRUCTURED_INPUT
from bridge.protocol.model import Message, Part, Task, TaskState, TaskStatus


class ApprovalRequest(NamedTuple):
    request_id: str

    @property
    def public_id(self) -> str:
        return hashlib.sha256(self.request_id.encode()).hexdigest()[:12]

    def build_answer(self, decision: str) -> Part:
        """`decision` is "allow" or "deny"."""
        return Part(
            data={"option": decision},
            metadata={STRUCTURED_INPUT: {"type": "structured_input", "id": self.request_id}},
        )


def find_approval(task: Task) -> ApprovalRequest | None:
    """Return the request that `task` waits for its caller to decide, if any."""
    message = task.status.message
    if message is None or task.status.state is not TaskState.INPUT_REQUIRED:
        return None
    request_id = next(filter(None, map(_get_request_id, message.parts)), "")
    return ApprovalRequest(request_id) if request_id else None


def build_decision(task: Task, public_id: str, decision: str | UnsetType) -> Part:
    """Return the answer that a tool call's `approvalId` and `userDecision` give to `task`."""
    approval = find_approval(task)
    if approval is None or approval.public_id != public_id:
        raise InvalidParams("This task does not wait for a request with that approvalId. Call get_task")
    if decision is UNSET:
        raise InvalidParams("approvalId requires userDecision. Ask the user whether to allow the request")
    return approval.build_answer(decision)


def redact_task(task: Task) -> Task:
    return replace(task, status=redact_status(task.status), history=list(map(_redact_message, task.history)))


def redact_status(status: TaskStatus) -> TaskStatus:
    return replace(status, message=_redact_message(status.message)) if status.message else status


def _redact_message(message: Message) -> Message:
    """Remove an approval request's schema, and the lines that show how to answer it."""
    for schema_part in message.parts:
        if schema_part.metadata and (request_id := _get_request_id(schema_part)):
            parts = [_remove_lines(part, request_id) for part in message.parts if part is not schema_part]
            return replace(message, parts=parts)
    return message


def _remove_lines(part: Part, request_id: str) -> Part:
    if part.text is None:
        return part
    return replace(part, text="\n".join(line for line in part.text.split("\n") if request_id not in line))


def _get_request_id(part: Part) -> str:
    match (part.metadata or {}).get(STRUCTURED_INPUT), part.data:
        case {"type": "input_schema", "id": str(request_id)}, {
            "properties": {"option": {"enum": ["allow", "deny"]}}
        }:
            return request_id
    return ""
