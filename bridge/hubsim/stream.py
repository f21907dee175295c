"""One subscription to an agent's message stream."""

from collections.abc import Callable, Sequence

from twisted.internet.interfaces import IReactorTime

from bridge.hubsim.files import File
from bridge.hubsim.records import Json

HEARTBEAT_INTERVAL = 30
HEARTBEATS_PER_STREAM = 20


def build_event(row: Json, files: Sequence[File]) -> Json:
    """Unlike the stored row, an event lists attachments and truncates `createdAt` to milliseconds."""
    event = row | {"createdAt": row["createdAt"][:-4] + "Z"}
    if files:
        event["attachments"] = [file.to_json() for file in files]
    return event


class MessageStream:
    """Has no replay, like the Hub's stream: rows stored before `open` are not emitted."""

    def __init__(self, clock: IReactorTime, readers: list[MessageStream], only_user_id: str | None) -> None:
        self._clock = clock
        self._readers = readers
        self._only_user_id = only_user_id

    def open(self, on_event: Callable[[str, Json], object], on_end: Callable[[], object]) -> None:
        """Start calling `on_event` with `message`, `heartbeat` and `timeout` events."""
        self._on_event = on_event
        self._on_end = on_end
        self._readers.append(self)
        self._timer = self._clock.callLater(HEARTBEAT_INTERVAL, self._send_heartbeat, 1)

    def emit_event(self, event: Json) -> None:
        if self._only_user_id in (None, event["senderId"], event["recipientId"]):
            self._on_event("message", event)

    def close(self) -> None:
        """Unsubscribe without calling `on_end`. Used when the client disconnects."""
        if self in self._readers:
            self._readers.remove(self)
            if self._timer.active():
                self._timer.cancel()

    def end_stream(self) -> None:
        """Close the stream from the server side, and call `on_end`."""
        self.close()
        self._on_end()

    def _send_heartbeat(self, count: int) -> None:
        if count < HEARTBEATS_PER_STREAM:
            self._timer = self._clock.callLater(HEARTBEAT_INTERVAL, self._send_heartbeat, count + 1)
            self._on_event("heartbeat", {})
        else:
            self._on_event("timeout", {"message": "reconnect"})
            self.end_stream()
