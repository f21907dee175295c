"""Prints an agent's output to stdout and diagnostics to stderr, with terminal escapes removed from both."""

import io
import shlex
import sys
from pathlib import Path

import msgspec
from msgspec import UNSET

from bridge.client.files import save_file
from bridge.client.stream_merger import PLACEHOLDER_STATUS
from bridge.protocol.answer import EMPTY_ANSWER_NOTE, Answer, filter_output_parts, find_answer
from bridge.protocol.errors import A2AError
from bridge.protocol.model import (
    EVENT_MEMBERS,
    FINAL_STATES,
    INTERRUPTED,
    STATE_NAMES,
    ArtifactUpdate,
    Event,
    Message,
    Part,
    Task,
    TaskState,
    TaskStatus,
)
from bridge.protocol.text import (
    escape_json_controls,
    format_single_line,
    format_status_line,
    get_message_text,
    printable,
    text_of,
)


class Printer:
    def __init__(self, agent_arguments: list[str], files_directory: Path, *, as_json: bool) -> None:
        self._agent_arguments, self.files_directory, self.as_json = agent_arguments, files_directory, as_json
        # The task being streamed. None once it is terminal or interrupted.
        self.open_task: Task | None = None
        self._interrupted_task_id = ""
        self._printed_chunks: dict[str, list[str]] = {}
        self._last_artifact: str | None = None
        self._is_mid_line = False
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(encoding="utf-8" if as_json else None, errors="replace")

    def print_json(self, value: object) -> None:
        self._write_stdout(escape_json_controls(msgspec.json.encode(value)) + "\n")

    def print_json_event(self, event: Event) -> None:
        self.print_json({EVENT_MEMBERS[type(event)]: event})

    def print_line(self, text: str) -> None:
        self._end_line()
        self._write_stdout(printable(text) + "\n")

    def print_diagnostic(self, text: str) -> None:
        if sys.stdout.isatty():
            self._end_line()
        print(printable(text), file=sys.stderr, flush=True)

    def print_error(self, error: A2AError) -> None:
        self._end_line()
        if self.as_json:
            task = self.open_task
            ids = {"taskId": task.id, "contextId": task.context_id} if task else {}
            self.print_json({"error": {"reason": error.reason, "message": error.message, **ids}})
        self.print_diagnostic(f"Error: {error.message}")

    def print_resume_hint(self) -> None:
        """Print the commands that resume, answer or cancel the unfinished task, if there is one."""

        def format_command(name: str, *arguments: str) -> str:
            return shlex.join(["scion-a2a-bridge", name, *self._agent_arguments, *arguments])

        if self.open_task:
            self.print_diagnostic(
                f"The task may still be running. To follow it: {format_command('watch', self.open_task.id)}"
            )
        elif self._interrupted_task_id:
            self.print_diagnostic(
                f"To answer: {format_command('send', '--task', self._interrupted_task_id, 'TEXT')}"
            )
            self.print_diagnostic(f"To drop it: {format_command('cancel', self._interrupted_task_id)}")
        self.reset_task()

    def reset_task(self) -> None:
        self._end_line()
        self.open_task, self._interrupted_task_id, self._printed_chunks = None, "", {}

    def on_event(self, event: Event) -> None:
        if isinstance(event, Task):
            self.open_task = event
            self.print_diagnostic(format_single_line(f"task {event.id}, context {event.context_id}"))
        if isinstance(event, ArtifactUpdate):
            self._print_artifact(event)
        elif isinstance(event, Message):
            # `print_result` prints a direct reply. A message within a task is progress.
            if self.open_task and (text := get_message_text(event)):
                self.print_diagnostic(text)
        elif event.status.state not in FINAL_STATES and event.status is not PLACEHOLDER_STATUS:
            self.print_diagnostic(format_status_line(event.status))

    def print_task(self, task: Task) -> None:
        """Print the artifacts and status of a `task` that was fetched, not streamed."""
        if self.as_json:
            self.print_json(task)
            return
        for artifact in task.artifacts:
            self._print_artifact(ArtifactUpdate(task.id, task.context_id, artifact))
        self.print_result(task)

    def print_result(self, result: Task | Message) -> None:
        """Print the part of the answer that was not streamed as artifacts, then the status."""
        answer = find_answer(result, self._printed_chunks)
        if not self.as_json:
            self._end_line()
            self._write_stdout(printable(text_of(answer.parts)))
            self._print_attachments(answer.parts, "")
            self._end_line()
        if isinstance(result, Task):
            self._print_final_status(result.status, answer)
        elif result.context_id:
            self.print_diagnostic(format_single_line(f"context {result.context_id}"))
        if answer.is_empty and (isinstance(result, Message) or result.status.state is TaskState.COMPLETED):
            self.print_diagnostic(EMPTY_ANSWER_NOTE)
        self.reset_task()
        if isinstance(result, Task) and result.status.state in INTERRUPTED:
            self._interrupted_task_id = result.id

    def _print_final_status(self, status: TaskStatus, answer: Answer) -> None:
        """Print the state, with the status message unless that repeats the answer."""
        detail = get_message_text(status.message)
        if detail in (text_of(answer.parts), *(text_of(artifact.parts) for artifact in answer.artifacts)):
            detail = ""
        self.print_diagnostic(STATE_NAMES[status.state] + (f": {detail}" if detail else ""))

    def _print_artifact(self, update: ArtifactUpdate) -> None:
        artifact = update.artifact
        chunks = self._printed_chunks.setdefault(artifact.artifact_id, [])
        if self.as_json:
            return
        text = new_text = text_of(artifact.parts)
        if not update.append:
            # Some agents resend the accumulated text in every update, so print only the new suffix.
            previous_text = "".join(chunks)
            chunks.clear()
            if text.startswith(previous_text):
                new_text = text[len(previous_text) :]
            else:
                self._end_line()
        chunks.append(text)
        if new_text:
            if artifact.artifact_id != self._last_artifact:
                self._end_line()
            self._last_artifact = artifact.artifact_id
            self._write_stdout(printable(new_text))
        self._print_attachments(filter_output_parts(artifact.parts), artifact.name)

    def _print_attachments(self, parts: list[Part], name: str) -> None:
        for part in parts:
            if part.data is not UNSET:
                self._end_line()
                self.print_json(part.data)
            elif part.url is not None:
                self.print_line(part.url)
            elif part.raw is not None:
                self.print_diagnostic(f"saved {save_file(self.files_directory, part, name)}")

    def _end_line(self) -> None:
        if self._is_mid_line:
            self._write_stdout("\n")

    def _write_stdout(self, text: str) -> None:
        if text:
            print(text, end="", flush=True)
            self._is_mid_line = not text.endswith("\n")
