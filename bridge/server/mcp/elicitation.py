"""Turns an agent's question or approval request into a form for the user, and the response into its answer.

The server keeps nothing between the two calls. The host returns an encrypted `requestState` instead.
"""

import base64
import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from msgspec import UNSET, Struct, json
from twisted.internet.interfaces import IReactorTime

from bridge.protocol.errors import InvalidParams
from bridge.protocol.model import JsonObject, Part, Task, TaskState
from bridge.protocol.text import escape_json_controls, get_message_text, printable
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.tools.approvals import find_approval, redact_status
from bridge.tools.results import MAX_TEXT_CHARACTERS

REQUEST_STATE_TTL = 3600
# Clients fail a call that needs more than 10 rounds, so the result after this many asks for a new call.
MAX_ROUNDS = 8
_LONG_REQUEST_LENGTH = 1000

_QUESTION_SCHEMA = {
    "type": "object",
    "properties": {"answer": {"type": "string", "title": "Your answer", "minLength": 1}},
    "required": ["answer"],
}
# It has no default, so a host that accepts a form unchanged allows nothing.
_APPROVAL_SCHEMA = {
    "type": "object",
    "properties": {"decision": {"type": "string", "title": "Decision", "enum": ["deny", "allow"]}},
    "required": ["decision"],
}


class Elicitation(NamedTuple):
    message: str
    schema: JsonObject
    request_state: str


class UserResponse(NamedTuple):
    # "accept", "decline" or "cancel"
    action: str
    content: Mapping[str, Any]


class RequestState(Struct, frozen=True, array_like=True):
    task_id: str
    question_id: str
    round_count: int
    # In store time, on which replicas agree.
    expires_at: float


class Elicitor:
    def __init__(self, cipher: SecretCipher, store_clock: IReactorTime) -> None:
        self._cipher = cipher
        self._clock = store_clock

    def build_elicitation(self, task: Task, agent: str, round_count: int, call_digest: str) -> Elicitation:
        """`task` must be input-required. `round_count` includes this round."""
        state = RequestState(
            task.id, _compute_question_id(task), round_count, self._clock.seconds() + REQUEST_STATE_TTL
        )
        return Elicitation(
            printable(f"{agent}: {_format_question(task)}"),
            _APPROVAL_SCHEMA if find_approval(task) else _QUESTION_SCHEMA,
            base64.b64encode(self._cipher.encrypt(json.encode(state), call_digest)).decode(),
        )

    def decrypt_state(self, request_state: str, call_digest: str) -> RequestState:
        try:
            plaintext = self._cipher.decrypt(base64.b64decode(request_state), call_digest)
        except DecryptionError, ValueError:
            raise InvalidParams(
                "requestState was not issued for this caller and these arguments. Call list_tasks to find "
                "the task, and do not send the message again"
            ) from None
        return json.decode(plaintext, type=RequestState)

    def is_current(self, state: RequestState, task: Task) -> bool:
        """Whether `task` still waits for the answer to the question that the user was shown."""
        return (
            task.status.state is TaskState.INPUT_REQUIRED
            and state.question_id == _compute_question_id(task)
            and self._clock.seconds() < state.expires_at
        )


def compute_call_digest(caller_id: str, tool_name: str, arguments: Mapping[str, Any]) -> str:
    """Return the associated data that binds a `requestState` to one caller and one call."""
    encoded = json.encode([caller_id, tool_name, arguments], order="deterministic")
    return f"mcp:{hashlib.sha256(encoded).hexdigest()}"


def build_answer(task: Task, response: UserResponse) -> Part | None:
    """Return None if the user gave no answer. Declining an approval denies it."""
    content = response.content if response.action == "accept" else {}
    if approval := find_approval(task):
        decision = "deny" if response.action == "decline" else content.get("decision")
        return approval.build_answer(decision) if decision in ("allow", "deny") else None
    answer = content.get("answer")
    return Part(answer) if isinstance(answer, str) and answer.strip() else None


def _format_question(task: Task) -> str:
    message = redact_status(task.status).message
    text = get_message_text(message) or "It needs more input."
    if message and find_approval(task):
        details = [part.data for part in message.parts if part.data is not UNSET]
        # The user must see all that they allow. A long text is truncated, and escape sequences are removed.
        if (
            len(text) > _LONG_REQUEST_LENGTH
            or printable(text) != text
            or any(map(_has_file_details, details))
        ):
            text += f"\nThe whole request: {escape_json_controls(json.encode(details))}"
    suffix = "\n[truncated: the rest is not shown]" if len(text) > MAX_TEXT_CHARACTERS else ""
    return text[:MAX_TEXT_CHARACTERS] + suffix


def _has_file_details(data: object) -> bool:
    """Whether `data` is a tool call with a diff or paths. A request's text has only its title and input."""
    match data:
        case {"toolCall": dict(tool_call)}:
            return bool(tool_call.get("content") or tool_call.get("locations"))
    return False


def _compute_question_id(task: Task) -> str:
    return hashlib.sha256(json.encode([task.id, task.status], order="deterministic")).hexdigest()[:32]
