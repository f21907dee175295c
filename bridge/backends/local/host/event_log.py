"""A prompt's events, kept until the bridge closes the prompt, so that a restarted bridge misses none."""

import asyncio
from contextlib import suppress

import msgspec

from bridge.backends.local.messages import PromptEvent, TextChunk

READ_TIMEOUT = 20
MAX_EVENTS_PER_READ = 200
# Each event stays in the task's history. After this many, text is batched for `TEXT_BATCH_INTERVAL` seconds.
MAX_UNBATCHED_EVENTS = 2000
TEXT_BATCH_INTERVAL = 0.1


class EventLog:
    """Text becomes an event when it is read, so chunks that arrive while the bridge is busy are joined."""

    def __init__(self) -> None:
        self.size_bytes = 0
        self._events: list[PromptEvent] = []
        self._appended = asyncio.Event()
        self._buffered_text: list[str] = []

    def append_text(self, text: str) -> None:
        self.size_bytes += len(text)
        self._buffered_text.append(text)
        self._appended.set()

    def append_event(self, event: PromptEvent) -> None:
        self._flush_text()
        self.size_bytes += len(msgspec.json.encode(event))
        self._events.append(event)
        self._appended.set()

    async def read_events(self, cursor: int) -> list[PromptEvent]:
        if cursor == len(self._events) >= MAX_UNBATCHED_EVENTS:
            await asyncio.sleep(TEXT_BATCH_INTERVAL)
        with suppress(TimeoutError):
            async with asyncio.timeout(READ_TIMEOUT):
                while len(self._events) <= cursor and not self._buffered_text:
                    self._appended.clear()
                    await self._appended.wait()
        self._flush_text()
        return self._events[cursor : cursor + MAX_EVENTS_PER_READ]

    def _flush_text(self) -> None:
        if text := "".join(self._buffered_text):
            self._events.append(TextChunk(text))
        self._buffered_text.clear()
