"""Streams with the extension `ANSWER_ONLY`, for clients that join all text or read only messages."""

from collections.abc import Sequence

from msgspec.structs import replace
from twisted.internet.defer import Deferred

from bridge.protocol.model import (
    ANSWER_ARTIFACT_NAME,
    FINAL_STATES,
    TERMINAL,
    Artifact,
    ArtifactUpdate,
    Event,
    StatusUpdate,
    Task,
    TaskState,
)
from bridge.store import events
from bridge.store.database import Database
from bridge.store.events import EventEntry
from bridge.tasks.streams import EventSubscription, PageRange
from bridge.tasks.task_views import build_answer_message


class AnswerOnlySubscription(EventSubscription):
    """Omits progress text and the `answer` artifact, and puts the answer in the terminal status message.

    The answer is read from the store, so a resumed stream has all of it. Event ids are unchanged.
    """

    __slots__ = ("_db", "_source")

    def __init__(self, source: EventSubscription, db: Database) -> None:
        super().__init__()
        self._source = source
        self._db = db

    def read_entries(self) -> Deferred[Sequence[EventEntry]]:
        return Deferred.fromCoroutine(self._read_converted_entries())

    def reload_page(self, page: PageRange) -> Deferred[list[EventEntry]]:
        return Deferred.fromCoroutine(self._reload_converted_page(page))

    def close(self) -> None:
        self._source.close()

    async def _read_converted_entries(self) -> Sequence[EventEntry]:
        # An empty result ends the stream, so skip each page that has only chunks of the answer.
        while entries := await self._source.read_entries():
            if converted_entries := await self._convert_entries(entries):
                return converted_entries
        return ()

    async def _reload_converted_page(self, page: PageRange) -> list[EventEntry]:
        return await self._convert_entries(await self._source.reload_page(page))

    async def _convert_entries(self, entries: Sequence[EventEntry]) -> list[EventEntry]:
        converted_entries = []
        for entry in entries:
            event = await self._convert_event(entry.event, entry.seq)
            if event is entry.event:
                converted_entries.append(entry)
            elif event is not None:
                converted_entries.append(EventEntry.from_event(entry.seq, event))
        return converted_entries

    async def _convert_event(self, event: Event, seq: int) -> Event | None:
        match event:
            case ArtifactUpdate() if event.artifact.name == ANSWER_ARTIFACT_NAME:
                return None
            case Task() if event.status.state not in FINAL_STATES:
                files = [artifact for artifact in event.artifacts if artifact.name != ANSWER_ARTIFACT_NAME]
                return replace(event, status=replace(event.status, message=None), artifacts=files)
            case StatusUpdate() if event.status.state not in FINAL_STATES:
                return replace(event, status=replace(event.status, message=None))
            case StatusUpdate() if event.status.state in TERMINAL:
                loaded = await self._db.read(events.load_task, event.task_id, seq)
                return _add_answer(event, loaded[0].build_task(0).artifacts) if loaded else event
        return event


def _add_answer(update: StatusUpdate, artifacts: list[Artifact]) -> StatusUpdate:
    """Return `update` with the answer as its message. Unless the task completed, the reason comes first."""
    answer, status = build_answer_message(artifacts, update.task_id, update.context_id), update.status
    if answer is None:
        return update
    if status.message and status.state != TaskState.COMPLETED:
        answer.parts = [*status.message.parts, *answer.parts]
    return replace(update, status=replace(status, message=answer))
