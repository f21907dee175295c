"""Converts an agent's JSON-RPC responses to what the playground's script displays. No I/O."""

from collections import defaultdict
from hashlib import sha256
from typing import Any

from msgspec import Struct, json

from bridge.admin.console.formatting import format_json
from bridge.admin.console.messages import parse_event
from bridge.admin.console.rendering import render_macro
from bridge.protocol.model import (
    FINAL_STATES,
    INTERRUPTED,
    STATE_NAMES,
    TERMINAL,
    ArtifactUpdate,
    Message,
    Part,
    Role,
    StatusUpdate,
    Task,
    TaskState,
    TaskStatus,
)

# A longer raw frame, which usually holds a file, is truncated.
MAX_RAW_LENGTH = 20_000

_STATUS_CLASSES = dict.fromkeys(INTERRUPTED, "warning") | {
    TaskState.FAILED: "danger",
    TaskState.REJECTED: "danger",
    TaskState.COMPLETED: "",
}


class FrameTask(Struct):
    id: str
    context_id: str
    is_open: bool
    needs_input: bool


class TextChunk(Struct):
    element_id: str
    text: str


class Frame(Struct):
    raw: str = ""
    # HTML elements for the transcript. One with a known id replaces the earlier element.
    messages: list[str] = []
    # HTML by the id of its container.
    panels: dict[str, str] = {}
    chunk: TextChunk | None = None
    task: FrameTask | None = None


def render_fragment(name: str, *arguments: object) -> str:
    return render_macro("playground_fragments.html", name, *arguments)


def format_raw_frame(document: object) -> str:
    text = format_json(document)
    return text if len(text) <= MAX_RAW_LENGTH else f"{text[:MAX_RAW_LENGTH]}… (truncated)"


def build_error_frame(message: str) -> Frame:
    return Frame(messages=[render_fragment("message", "danger", [Part(text=message)])])


class FrameBuilder:
    """Builds the frames of one call."""

    def __init__(self) -> None:
        # Whether the task has ended or needs input, or the call has failed.
        self.is_final = False
        self._artifact_parts: dict[str, list[Part]] = defaultdict(list)

    def build_frame(self, data: bytes) -> Frame:
        """`data` is a JSON-RPC response to SendStreamingMessage or CancelTask."""
        response: dict[str, Any] = json.decode(data)
        if "error" in response:
            self.is_final = True
            frame = build_error_frame(response["error"]["message"])
        else:
            frame, result = Frame(), response["result"]
            kind, body = ("task", result) if "status" in result else next(iter(result.items()))
            match event := parse_event(kind, body):
                case Task():
                    self._add_status(frame, event.id, event.context_id, event.status)
                case StatusUpdate():
                    self._add_status(frame, event.task_id, event.context_id, event.status)
                case ArtifactUpdate():
                    self._add_artifact(frame, event)
                case Message() if event.role is Role.AGENT:
                    frame.messages.append(render_fragment("message", "", event.parts))
        frame.raw = format_raw_frame(response)
        return frame

    def _add_status(self, frame: Frame, task_id: str, context_id: str, status: TaskStatus) -> None:
        state = status.state
        self.is_final = state in FINAL_STATES
        frame.task = FrameTask(task_id, context_id, state not in TERMINAL, state in INTERRUPTED)
        frame.panels["playground-status"] = render_fragment("status", task_id, STATE_NAMES[state])
        # A completed task's message repeats its answer.
        if status.message and not (state is TaskState.COMPLETED and self._artifact_parts):
            classes = _STATUS_CLASSES.get(state, "progress")
            element_id = _build_element_id(task_id, status.message.message_id)
            frame.messages.append(render_fragment("message", classes, status.message.parts, element_id))

    def _add_artifact(self, frame: Frame, update: ArtifactUpdate) -> None:
        """Text chunks are appended as they arrive, and the whole text is rendered once after the last."""
        element_id = _build_element_id(update.task_id, update.artifact.artifact_id)
        parts, new_parts = self._artifact_parts[element_id], update.artifact.parts
        is_text_chunk = update.append and parts and all(part.text is not None for part in new_parts)
        if not update.append:
            parts.clear()
        parts += new_parts
        text_parts = new_parts if is_text_chunk and not update.last_chunk else parts
        text = "".join(part.text or "" for part in text_parts)
        if text_parts is new_parts:
            frame.chunk = TextChunk(element_id, text)
        else:
            merged_parts = [Part(text=text)] if text else []
            merged_parts += (part for part in parts if part.text is None)
            frame.messages.append(render_fragment("message", "", merged_parts, element_id))


def _build_element_id(task_id: str, item_id: str) -> str:
    return "item-" + sha256(f"{task_id}/{item_id}".encode()).hexdigest()[:16]
