"""Accumulates a task's events during a tool call, so that a call that times out has the output so far."""

from bridge.protocol.fold import TaskFold
from bridge.protocol.model import FINAL_STATES, ArtifactUpdate, Event, Task
from bridge.protocol.text import format_status_line
from bridge.tools.approvals import redact_status


class TaskProgress:
    def __init__(self) -> None:
        # Empty until the first `Task` event. The other methods require it.
        self.task_id = ""
        self.updated_artifact_ids: set[str] = set()
        self.initial_task: Task | None = None
        self._fold: TaskFold

    @property
    def is_final(self) -> bool:
        return self._fold.status.state in FINAL_STATES

    def apply_event(self, event: Event) -> None:
        if isinstance(event, Task):
            self.task_id, self.initial_task, self._fold = event.id, event, TaskFold(event)
        elif self.task_id:
            self._fold.apply_event(event)
            if isinstance(event, ArtifactUpdate):
                self.updated_artifact_ids.add(event.artifact.artifact_id)

    def build_task(self) -> Task:
        return self._fold.build_task()

    def format_status_line(self) -> str:
        return format_status_line(redact_status(self._fold.status))
