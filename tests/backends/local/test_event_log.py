import asyncio

from bridge.backends.local.host.event_log import MAX_UNBATCHED_EVENTS, EventLog
from bridge.backends.local.messages import Progress, TextChunk


def test_text_is_joined_only_while_no_read_is_pending():
    async def run_reads():
        log = EventLog()
        for cursor, text in enumerate("ab"):
            read = asyncio.create_task(log.read_events(cursor))
            await asyncio.sleep(0)
            log.append_text(text)
            await asyncio.sleep(0)
            assert read.result() == [TextChunk(text)]
        for text in "cd":
            log.append_text(text)
        log.append_event(Progress("tool"))
        log.append_text("e")
        assert await log.read_events(1) == [TextChunk("b"), TextChunk("cd"), Progress("tool"), TextChunk("e")]

    asyncio.run(run_reads())


def test_a_long_prompt_is_batched_even_if_a_read_is_pending():
    async def run_read():
        log = EventLog()
        for _ in range(MAX_UNBATCHED_EVENTS):
            log.append_event(Progress("tool"))
        read = asyncio.create_task(log.read_events(MAX_UNBATCHED_EVENTS))
        for text in "ab":
            await asyncio.sleep(0)
            log.append_text(text)
        return await read

    assert asyncio.run(run_read()) == [TextChunk("ab")]
