"""Rebuilds a task from its events."""

from msgspec.structs import replace

from bridge.protocol.model import Artifact, ArtifactUpdate, Event, Message, Task


class TaskFold:
    """Applying an event is linear in its size. Neither the initial task nor any event is mutated."""

    def __init__(self, task: Task) -> None:
        self._initial_task = task
        self.status = task.status
        self._history = list(task.history)
        self._artifacts: dict[str, Artifact] = {}
        for artifact in task.artifacts:
            self._store_artifact(artifact)

    def apply_event(self, event: Event) -> None:
        if isinstance(event, ArtifactUpdate):
            existing = self._artifacts.get(event.artifact.artifact_id)
            if event.append and existing is not None:
                existing.parts.extend(event.artifact.parts)
            else:
                self._store_artifact(event.artifact)
            return
        # The next status or message moves the current status message to the history.
        if self.status.message is not None:
            self._history.append(self.status.message)
        if isinstance(event, Message):
            self._history.append(event)
            self.status = replace(self.status, message=None)
        else:
            self.status = event.status
            if event.metadata:
                metadata = (self._initial_task.metadata or {}) | event.metadata
                self._initial_task = replace(self._initial_task, metadata=metadata)

    def build_task(self, history_length: int | None = None) -> Task:
        history = self._history
        if history_length is not None:
            history = history[-history_length:] if history_length else []
        return replace(
            self._initial_task, status=self.status, artifacts=list(self._artifacts.values()), history=history
        )

    def _store_artifact(self, artifact: Artifact) -> None:
        self._artifacts[artifact.artifact_id] = replace(artifact, parts=list(artifact.parts))
