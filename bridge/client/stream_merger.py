"""Merges a task's stream events, snapshots and poll results into one deduplicated sequence. No I/O."""

import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from bridge.protocol.answer import filter_output_parts, get_turn_messages, merge_messages
from bridge.protocol.errors import InvalidAgentResponse
from bridge.protocol.fold import TaskFold
from bridge.protocol.model import (
    FINAL_STATES,
    INTERRUPTED,
    Artifact,
    ArtifactUpdate,
    Event,
    Message,
    Part,
    Role,
    StatusUpdate,
    Task,
    TaskState,
    TaskStatus,
)
from bridge.protocol.text import text_of

OnEvent = Callable[[Event], object]
# After this many identical interrupted snapshots, the status is treated as a new input request.
MAX_STALE_SNAPSHOTS = 6
# Placeholder status of the first Task event. The actual status is emitted after the artifacts.
PLACEHOLDER_STATUS = TaskStatus(TaskState.SUBMITTED)
_VALID_EVENT_ID = re.compile(r"[!-~]{1,256}")


class TaskStreamMerger:
    """Emits to `listener` either one Message, or one Task without artifacts and then each update once."""

    def __init__(
        self, listener: OnEvent, interrupted_task: Task | None = None, sent_message: Message | None = None
    ) -> None:
        """`interrupted_task` is the task's snapshot from before `sent_message` resumed it."""
        self._listener = listener
        self._interrupted_task, self._sent_message = interrupted_task, sent_message
        self._interrupted_snapshot_count = 0
        self._fold: TaskFold | None = None
        self._reply: Message | None = None
        # Messages that precede any task. Some agents stream one Message for each chunk.
        self._pending_messages: list[Message] = []
        self._stream_is_new = self._has_gap = False
        self.task_id = ""
        self.last_event_id = ""
        self.change_count = 0
        self.is_done = self.has_events = False
        # Whether the last event was a complete task, as opposed to an update.
        self.is_from_snapshot = False

    @property
    def result(self) -> Task | Message:
        if self._fold is not None:
            return self._fold.build_task()
        if self._reply is None:
            raise InvalidAgentResponse("The agent's reply held neither a task nor a message")
        return self._reply

    def on_resubscribe(self) -> None:
        self._stream_is_new = True

    def on_stream_event(self, event_id: str, event: Event) -> bool:
        """Returns whether to stop reading."""
        if self._stream_is_new:
            # Without a snapshot or replay, chunks may be missing. Skip updates until the next snapshot.
            self._has_gap = not isinstance(event, Task) and not (self.last_event_id and event_id)
            self._stream_is_new = False
        if self._has_gap and isinstance(event, ArtifactUpdate):
            return False
        if self._has_gap and isinstance(event, StatusUpdate) and event.status.state in FINAL_STATES:
            return True
        self.apply_event(event)
        self.last_event_id = event_id if _VALID_EVENT_ID.fullmatch(event_id) and not self._has_gap else ""
        return self.is_done

    def apply_response(self, response: Task | Message) -> None:
        """Apply the result of a blocking send. Unlike a stream's first event, it follows the turn."""
        self._apply_event(response, may_precede_turn=False)

    def apply_event(self, event: Event) -> None:
        self._apply_event(event, may_precede_turn=self._fold is None)

    def flush_messages(self) -> None:
        """Emit the messages of a response that has ended without a task, as one Message."""
        messages, self._pending_messages = self._pending_messages, []
        if messages:
            self._reply, self.is_done = messages[-1], True
            if len(messages) > 1:
                context_id = next((each.context_id for each in messages if each.context_id), "")
                self._reply = replace(self._reply, parts=merge_messages(messages), context_id=context_id)
            self._listener(self._reply)

    def _apply_event(self, event: Event, *, may_precede_turn: bool) -> None:
        self.has_events, self.is_from_snapshot = True, isinstance(event, Task)
        if self._fold is None:
            if isinstance(event, Message):
                if not self._is_echo(event):
                    self._pending_messages.append(event)
                return
            self._fold = self._start_task(event)
        if isinstance(event, Task):
            if self._is_stale(event, may_precede_turn):
                event = replace(event, status=self._fold.status, history=self._fold.build_task().history)
            self._apply_snapshot(self._fold.build_task(), event)
        else:
            self._fold.apply_event(event)
            self._emit_event(event)
        self.is_done = self._fold.status.state in FINAL_STATES

    def _is_echo(self, message: Message) -> bool:
        sent = self._sent_message
        return sent is not None and message.role is Role.USER and message.message_id == sent.message_id

    def _is_stale(self, task: Task, may_precede_turn: bool) -> bool:
        """Return whether `task` still has the interrupted status from before the resuming message."""
        if self._interrupted_task is None or task.status.state not in INTERRUPTED:
            return False
        self._interrupted_snapshot_count += 1
        return may_precede_turn or (
            task.status == self._interrupted_task.status
            and self._interrupted_snapshot_count <= MAX_STALE_SNAPSHOTS
        )

    def _start_task(self, event: Task | StatusUpdate | ArtifactUpdate) -> TaskFold:
        if isinstance(event, Task):
            task = event
        else:
            task = replace(
                self._interrupted_task or Task(event.task_id, PLACEHOLDER_STATUS, event.context_id),
                status=PLACEHOLDER_STATUS,
            )
        if not task.id:
            raise InvalidAgentResponse("The agent's task has no id")
        # The messages of an earlier turn must not become part of this turn's answer.
        is_earlier_turn = self._interrupted_task and (task is not event or task.status.state in INTERRUPTED)
        history = list(task.history)
        if is_earlier_turn and self._sent_message and not any(map(self._is_echo, history)):
            history.append(self._sent_message)
        task = replace(task, history=history + self._pending_messages)
        self._pending_messages = []
        if task.status.state in FINAL_STATES:
            # The actual status is emitted after the artifacts.
            task = replace(task, status=PLACEHOLDER_STATUS)
        self.task_id = task.id
        self._emit_event(replace(task, artifacts=[]))
        return TaskFold(
            replace(task, artifacts=self._interrupted_task.artifacts if self._interrupted_task else [])
        )

    def _apply_snapshot(self, previous: Task, current: Task) -> None:
        current = restore_streamed_output(previous, current)
        self._fold = TaskFold(current)
        self.last_event_id = ""
        for update in _diff_artifacts(previous, current):
            self._emit_event(update)
        if current.status != previous.status:
            self._emit_event(StatusUpdate(current.id, current.context_id, current.status))

    def _emit_event(self, event: Event) -> None:
        self.change_count += 1
        self._listener(event)


def restore_streamed_output(previous: Task, current: Task) -> Task:
    """Add what `previous` received to the snapshot `current`. Servers may omit history and artifacts."""
    history = list(previous.history)
    if previous.status.message and previous.status.message != current.status.message:
        history.append(previous.status.message)
    current = replace(current, artifacts=current.artifacts or previous.artifacts)
    return max(current, replace(current, history=history), key=lambda task: len(get_turn_messages(task)))


def _diff_artifacts(previous: Task, current: Task) -> Iterator[ArtifactUpdate]:
    previous_by_id = {artifact.artifact_id: artifact for artifact in previous.artifacts}
    for artifact in current.artifacts:
        previous_artifact = previous_by_id.get(artifact.artifact_id)
        appended_parts = (
            None if previous_artifact is None else _get_appended_parts(previous_artifact, artifact)
        )
        if appended_parts is None:
            yield ArtifactUpdate(current.id, current.context_id, artifact)
        elif appended_parts:
            yield ArtifactUpdate(
                current.id, current.context_id, replace(artifact, parts=appended_parts), append=True
            )


def _get_appended_parts(previous: Artifact, current: Artifact) -> list[Part] | None:
    """Return the parts appended since `previous`, or None on replacement. Servers may merge text chunks."""
    if current.parts[: len(previous.parts)] == previous.parts:
        return current.parts[len(previous.parts) :]
    old_parts, new_parts = filter_output_parts(previous.parts), filter_output_parts(current.parts)
    old, new = text_of(old_parts), text_of(new_parts)
    old_others, new_others = ([part for part in each if part.text is None] for each in (old_parts, new_parts))
    if not new.startswith(old) or new_others[: len(old_others)] != old_others:
        return None
    return ([Part(text=new[len(old) :])] if new != old else []) + new_others[len(old_others) :]
