"""Finds the answer in a task or message, for the commands, the MCP tools and the plugin. No I/O."""

import re
from collections.abc import Container, Iterable, Sequence
from itertools import pairwise, takewhile
from typing import NamedTuple

from msgspec import UNSET, json
from msgspec.structs import replace

from bridge.protocol.model import INTERRUPTED, Artifact, Message, Part, Role, Task, TaskState

# Part metadata keys that mark a model's reasoning: Google ADK's, kagent's and Gemini's own.
_THOUGHT_KEYS = ("adk_thought", "kagent_thought", "thought")
# Google ADK reports each tool call as a data part in a `working` status.
_TOOL_CALL_TYPES = ("function_call", "function_response")
# Matches a complete progress message, such as "Thinking...".
_PROGRESS_TEXT = re.compile(r"[A-Z][\w ]*(\.{3}|…)")
EMPTY_ANSWER_NOTE = "The agent returned no output"


class Answer(NamedTuple):
    """Neither field contains a thought or an empty part."""

    artifacts: list[Artifact]
    # The output that is in messages and in no artifact: at most one text part, then the other parts.
    parts: list[Part]

    @property
    def is_empty(self) -> bool:
        return not (self.artifacts or self.parts)


def find_answer(result: Task | Message, artifact_ids: Container[str] | None = None) -> Answer:
    """Return the artifacts, else the final status message, else the agent's messages of the last turn.

    `artifact_ids` are the artifacts that the last turn updated; the default is all of them. The question
    of an interrupted task is returned beside its artifacts. A failed or running task has only artifacts.
    """
    if isinstance(result, Message):
        return Answer([], merge_messages([result]))
    artifacts = [
        replace(artifact, parts=parts)
        for artifact in result.artifacts
        if (artifact_ids is None or artifact.artifact_id in artifact_ids)
        and (parts := filter_output_parts(artifact.parts))
    ]
    state, status_message = result.status.state, result.status.message
    if state is not TaskState.COMPLETED and state not in INTERRUPTED:
        return Answer(artifacts, [])
    artifact_parts = [part for artifact in artifacts for part in artifact.parts]
    parts = merge_messages([status_message] if status_message else [])
    # Files alone may be attachments to a text that is in a message.
    if any(_has_text(part) or part.data is not UNSET for part in artifact_parts):
        parts = [part for part in parts if part.text is None or state in INTERRUPTED]
    elif not any(part.text is None or _has_text(part) for part in parts):
        parts = [part for part in merge_messages(get_turn_messages(result)) if not _is_tool_call(part)]
    if any(part.text is None for part in parts):
        encoded_parts = {json.encode(part) for part in artifact_parts}
        parts = [part for part in parts if part.text or json.encode(part) not in encoded_parts]
    return Answer(artifacts, parts)


def get_turn_messages(task: Task) -> list[Message]:
    """Return the agent's messages after the caller's last one, including the status message once."""
    messages = list(task.history)
    if task.status.message and messages[-1:] != [task.status.message]:
        messages.append(task.status.message)
    start = max((index + 1 for index, each in enumerate(messages) if each.role is Role.USER), default=0)
    return messages[start:]


def merge_messages(messages: Sequence[Message]) -> list[Part]:
    """Return the output of consecutive `messages` as one text part, followed by their other parts."""
    part_lists = [filter_output_parts(message.parts) for message in messages]
    texts = list(filter(None, map(_join_text_parts, part_lists)))
    is_cumulative = all(new != old and new.startswith(old) for old, new in pairwise(texts))
    ends_with_aggregate = len(texts) > 2 and texts[-1] == "".join(texts[:-1])
    text = _join_texts(texts[-1:] if is_cumulative or ends_with_aggregate else texts)
    other_parts = [part for parts in part_lists for part in parts if part.text is None]
    return ([Part(text=text)] if text else []) + other_parts


def filter_output_parts(parts: Iterable[Part]) -> list[Part]:
    """Remove thoughts and empty parts."""
    return [
        part
        for part in parts
        if (part.text or part.raw is not None or part.url or part.data is not UNSET) and not is_thought(part)
    ]


def is_thought(part: Part) -> bool:
    return part.metadata is not None and any(part.metadata.get(key) is True for key in _THOUGHT_KEYS)


def _has_text(part: Part) -> bool:
    return bool(part.text and not part.text.isspace())


def _is_tool_call(part: Part) -> bool:
    return (part.metadata or {}).get("adk_type") in _TOOL_CALL_TYPES


def _join_text_parts(parts: list[Part]) -> str:
    """Put each text part of one message on its own line, unless whitespace shows that they are chunks."""
    texts = [part.text for part in parts if part.text]
    return ("" if _has_spaced_boundary(texts) else "\n").join(texts)


def _has_spaced_boundary(texts: list[str]) -> bool:
    return any(old[-1].isspace() or new[0].isspace() for old, new in pairwise(texts))


def _join_texts(texts: list[str]) -> str:
    """Concatenate chunks of one text, and put complete messages on separate lines.

    A2A does not mark chunks. They have whitespace at some boundary, or no whitespace at all.
    Leading progress messages are complete, unless whitespace follows them.
    """
    lines = list(takewhile(_PROGRESS_TEXT.fullmatch, texts[:-1]))
    if lines and texts[len(lines)][0].isspace():
        lines.pop()
    rest = texts[len(lines) :]
    is_chunked = _has_spaced_boundary(rest) or all(len(text.split(maxsplit=1)) < 2 for text in rest)
    return "\n".join([*lines, ("" if is_chunked else "\n").join(rest)])
