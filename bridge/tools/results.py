"""Formats a task, a message or a list of agents as a tool result of bounded size."""

from collections.abc import Callable, Container, Sequence
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import quote

from msgspec import UNSET, json

from bridge.protocol.answer import EMPTY_ANSWER_NOTE, Answer, find_answer, get_turn_messages, merge_messages
from bridge.protocol.errors import A2AError
from bridge.protocol.media_types import BINARY_MEDIA_TYPE, get_base_media_type
from bridge.protocol.model import (
    ANSWER_ARTIFACT_NAME,
    FINAL_STATES,
    STATE_NAMES,
    JsonObject,
    Message,
    Part,
    Task,
    TaskState,
)
from bridge.protocol.text import (
    escape_json_controls,
    format_single_line,
    get_message_text,
    printable,
    text_of,
)
from bridge.protocol.wire import truncate_text
from bridge.tools.approvals import find_approval, redact_task

# The limits apply to a whole result. Hosts reject a result over about 1 MB, and its text uses model context.
MAX_TEXT_CHARACTERS = 100_000
# A longer status is returned as the last artifact, whose text can be read in pages.
MAX_STATUS_CHARACTERS = MAX_TEXT_CHARACTERS // 2
MAX_CONTENT_BYTES = 512 * 1024
# The number of artifacts, files and data parts. Each costs some JSON even if its content is omitted.
MAX_ENTRIES = 100
MAX_MESSAGES = 100
# Each message that is not the next chunk of the artifacts costs one search of their whole text.
MAX_FULL_SEARCHES = 5 * MAX_MESSAGES
MAX_UNCOUNTED_URL_LENGTH = 500

_LONG_STATUS_NOTE = "\n[truncated; the artifact named status has the whole text]"
_RUNNING_HINT = "The task is still running. Call get_task with this taskId and wait: true."
_APPROVAL_HINT = (
    "Only the user may decide this request. Show it to them and wait for their reply. Then call send with "
    "this taskId, this approvalId and their userDecision."
)

# Saves a part's bytes under a fallback name, and returns the file's path.
SaveFile = Callable[[Part, str], str]


class ContentFile(NamedTuple):
    """A file that a result carries beside its JSON."""

    uri: str
    media_type: str
    content: str | bytes


class ToolResult(NamedTuple):
    """`text` is JSON, or a plain error message if `is_error`."""

    text: str
    is_error: bool = False
    files: Sequence[ContentFile] = ()


def encode_result(result: JsonObject, files: Sequence[ContentFile] = ()) -> ToolResult:
    return ToolResult(escape_json_controls(json.encode(result)), files=files)


def build_error_result(error: A2AError, task_id: str = "") -> ToolResult:
    suffix = f" (taskId {task_id})" if task_id else ""
    return ToolResult(printable(error.message[:MAX_TEXT_CHARACTERS] + suffix), is_error=True)


def format_agents(agents: Sequence[JsonObject], offset: int, *, include_urls: bool) -> JsonObject:
    """Return the entries of a bridge's directory from `offset`, as many as fit and at least one."""
    entries: list[JsonObject] = []
    size, keys = 0, ["description", "skills", *["url"] * include_urls]
    for agent in agents[offset:]:
        entry = {
            "agent": f"{agent.get('project')}/{agent.get('agent')}",
            **{key: agent[key] for key in keys if agent.get(key)},
        }
        size += len(json.encode(entry))
        if size > MAX_TEXT_CHARACTERS:
            if entries:
                break
            entry = {key: format_single_line(str(value)) for key, value in entry.items() if key != "skills"}
        entries.append(entry)
    next_offset = offset + len(entries)
    return {"agents": entries} | ({"nextOffset": next_offset} if next_offset < len(agents) else {})


class ResultFormatter:
    """Formats one result. The status is counted against the limits first, then artifacts, then messages."""

    def __init__(self, save_file: SaveFile | None = None, *, can_return_files: bool = True) -> None:
        """With `save_file`, every file and all text that does not fit is saved, and its path is returned."""
        self.files: list[ContentFile] = []
        self._save_file = save_file
        self._can_return_files = can_return_files
        self._free_characters = MAX_TEXT_CHARACTERS
        self._free_bytes = MAX_CONTENT_BYTES
        self._free_entries = MAX_ENTRIES

    def format_response(
        self,
        response: Task | Message,
        *,
        updated_artifact_ids: Container[str] | None = None,
        artifact_index: int = 0,
        text_offset: int = 0,
    ) -> JsonObject:
        """`updated_artifact_ids` is set for the result of a send, which includes its turn's messages."""
        approval = None
        if isinstance(response, Task):
            approval, response = find_approval(response), redact_task(response)
        answer = find_answer(response, updated_artifact_ids)
        result: JsonObject
        status_artifacts: list[tuple[str, list[Part]]] = []
        if isinstance(response, Message):
            state, task_id, message_text = TaskState.COMPLETED, response.task_id, text_of(answer.parts)
            result, artifacts = {"status": "", "messages": [self._fit_text(message_text)]}, []
        else:
            state, task_id = response.status.state, response.id
            message_text = get_message_text(response.status.message)
            if len(message_text) > MAX_STATUS_CHARACTERS:
                result = {"status": format_single_line(message_text) + _LONG_STATUS_NOTE}
                status_artifacts.append(("status", [Part(message_text)]))
            else:
                result = {"status": self._fit_text(message_text)}
            task_answer = answer if updated_artifact_ids is None else find_answer(response)
            artifacts = [(each.name or each.artifact_id, each.parts) for each in task_answer.artifacts]
        if text_of(answer.parts) not in ("", message_text):
            artifacts.append((ANSWER_ARTIFACT_NAME, answer.parts))
        elif attachments := _list_attachments(response, answer):
            artifacts.append(("message", attachments))
        result |= self._format_artifacts(artifacts + status_artifacts, artifact_index, text_offset)
        if isinstance(response, Task) and (updated_artifact_ids is not None or state not in FINAL_STATES):
            result["messages"] = self._format_messages(response, answer)
        if state not in FINAL_STATES:
            result["next"] = _RUNNING_HINT
        elif approval:
            result |= {"approvalId": approval.public_id, "next": _APPROVAL_HINT}
        elif state is TaskState.COMPLETED and answer.is_empty:
            result["note"] = EMPTY_ANSWER_NOTE
        return {"taskId": task_id, "contextId": response.context_id, "state": STATE_NAMES[state], **result}

    def _format_artifacts(
        self, artifacts: list[tuple[str, list[Part]]], start_index: int, text_offset: int
    ) -> JsonObject:
        entries: list[JsonObject] = []
        for index in range(start_index, len(artifacts)):
            part_count = sum(part.text is None for part in artifacts[index][1])
            if entries and self._free_entries <= part_count:
                note = f"{len(artifacts) - index} more artifacts: call get_task with artifactIndex {index}"
                return {"artifacts": entries, "omitted": note}
            entries.append(self._format_artifact(*artifacts[index], index, 0 if entries else text_offset))
        return {"artifacts": entries}

    def _format_artifact(self, name: str, parts: list[Part], index: int, text_offset: int) -> JsonObject:
        self._free_entries -= 1
        name = truncate_text(name)
        entry: JsonObject = {"name": name, "text": self._fit_text(text_of(parts), index, text_offset)}
        other_parts = [part for part in parts if part.text is None]
        included_parts = other_parts[: self._free_entries]
        self._free_entries -= len(included_parts)
        for part in included_parts:
            if part.data is not UNSET:
                encoded = json.encode(part.data)
                if self._try_reserve_characters(len(encoded)):
                    entry.setdefault("data", []).append(part.data)
                    continue
                part = Part(raw=encoded, media_type="application/json")
            entry.setdefault("files", []).append(self._format_file(part, name, index))
        if omitted_count := len(other_parts) - len(included_parts):
            entry["omitted"] = f"{omitted_count} more files and data parts"
            if self._save_file:
                remainder = Part(raw=json.encode(other_parts[len(included_parts) :]), filename="parts.json")
                entry["omitted"] += f", as A2A parts in {self._save_file(remainder, name)}"
        return entry

    def _format_file(self, part: Part, artifact_name: str, artifact_index: int) -> JsonObject:
        media_type = truncate_text(part.media_type)
        if part.raw is None:
            url = part.url or ""
            is_included = len(url) <= MAX_UNCOUNTED_URL_LENGTH or self._try_reserve_characters(len(url))
            location = {"url": url} if is_included else {"omitted": self._describe_overflow(url)}
            return location | {"mediaType": media_type}
        name = truncate_text(part.filename) or artifact_name
        entry: JsonObject = (
            {"path": self._save_file(part, artifact_name)} if self._save_file else {"name": name}
        )
        entry |= {"mediaType": media_type, "bytes": len(part.raw)}
        if self._can_return_files and (content := self._fit_content(part.raw, part.media_type)) is not None:
            uri = f"a2a://files/{len(self.files) + 1}/{quote(name[:40], safe='')}"
            base_type = get_base_media_type(media_type) or BINARY_MEDIA_TYPE
            self.files.append(ContentFile(uri, base_type, content))
            entry["content"] = uri
        elif not self._save_file:
            entry["omitted"] = "It does not fit in this result. " + (
                f"It may fit in get_task with artifactIndex {artifact_index}"
                if ResultFormatter()._fit_content(part.raw, part.media_type) is not None
                else "An A2A client can read it from the task"
            )
        return entry

    def _fit_content(self, raw: bytes, media_type: str) -> str | bytes | None:
        """Return `raw`, decoded if it is text, or None if it exceeds what remains of its limit."""
        base_type = get_base_media_type(media_type)
        if base_type.startswith("text/") or base_type.endswith(("json", "xml", "yaml")):
            if len(raw) > MAX_CONTENT_BYTES:
                return None
            with suppress(UnicodeDecodeError):
                text = raw.decode()
                return text if self._try_reserve_characters(len(text)) else None
        if len(raw) > self._free_bytes:
            return None
        self._free_bytes -= len(raw)
        return raw

    def _format_messages(self, task: Task, answer: Answer) -> list[str]:
        """Return the last turn's progress, without text that is also in an artifact."""
        is_in_status = text_of(answer.parts) == get_message_text(task.status.message)
        part_lists = [*(each.parts for each in task.artifacts), [] if is_in_status else answer.parts]
        artifact_text = "\n".join(map(text_of, part_lists))
        messages = get_turn_messages(task)
        if task.status.state not in FINAL_STATES:
            # An agent that streams its answer as statuses has no other output yet.
            text = text_of(merge_messages(messages))
            is_duplicate = text in artifact_text or text == get_message_text(task.status.message)
            return [] if is_duplicate else [self._fit_text(text)]
        texts: list[str] = []
        end, search_count = len(artifact_text), 0
        for message in reversed(messages):
            if len(texts) == MAX_MESSAGES or search_count == MAX_FULL_SEARCHES or not self._free_characters:
                break
            text = get_message_text(message)
            # Streamed chunks are in order, so a search from the previous match takes constant time.
            if (start := artifact_text.rfind(text, 0, end)) >= 0:
                end = start
                continue
            search_count += 1
            if text not in artifact_text:
                texts.append(self._fit_text(text))
        return texts[::-1]

    def _fit_text(self, text: str, artifact_index: int | None = None, offset: int = 0) -> str:
        included = text[offset : offset + self._free_characters]
        self._free_characters -= len(included)
        if (end := offset + len(included)) >= len(text):
            return included
        return f"{included}\n[truncated; {self._describe_overflow(text, artifact_index, end)}]"

    def _describe_overflow(self, text: str, artifact_index: int | None = None, end: int = 0) -> str:
        if self._save_file:
            path = self._save_file(Part(raw=text.encode(), filename="text.txt"), "")
            return f"all {len(text)} characters are in {path}"
        if artifact_index is None:
            return f"the text has {len(text)} characters"
        return (
            f"for the rest of {len(text)} characters, call get_task with artifactIndex {artifact_index} "
            f"and textOffset {end}"
        )

    def _try_reserve_characters(self, count: int) -> bool:
        if count > self._free_characters:
            return False
        self._free_characters -= count
        return True


def _list_attachments(response: Task | Message, answer: Answer) -> list[Part]:
    """Return the data and files of the answer's messages, or of the status of a failed or running task."""
    parts = answer.parts
    if not parts and isinstance(response, Task) and response.status.state is not TaskState.COMPLETED:
        parts = response.status.message.parts if response.status.message else []
    return [part for part in parts if part.text is None]
