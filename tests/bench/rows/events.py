"""Events a second from a scripted backend: many chunks to one reader, and one task to many.

An implementation that times out is rated on the events it has delivered. That favours one whose cost per
chunk grows with the task.
"""

import asyncio
import time
from functools import partial

from tests.bench.calls import (
    build_message,
    decode_events,
    expect_completed,
    get_streamed_artifacts,
    join_artifact_text,
)
from tests.bench.environment import BRIDGE
from tests.bench.load import US, open_streams, repeat_calls
from tests.bench.peers.install import PEERS
from tests.bench.row import Row, Target, make_baseline_ratio, make_peer_ratio
from tests.bench.wire import expect

CHUNKS = 10_000
SUBSCRIBERS = 1000
SHARED_CHUNKS = 100
WARM_UP_CHUNKS = 100
RATE = "events a second"
COST = "CPU per event (us)"
BASELINE_COST = f"CPU per event with {CHUNKS // 10:,} chunks (us)"


def _count_chunks(response, expected):
    """Checks that they are whole and in order, and that a stream that ended had them all."""
    events = decode_events(response)
    artifacts = get_streamed_artifacts(events)
    expect(
        join_artifact_text(artifacts) == "".join(f"chunk {index} " for index in range(len(artifacts))),
        artifacts,
    )
    if response.ended.done():
        expect(len(artifacts) == expected, f"{len(artifacts)} chunks of {expected}")
        expect_completed(events)
    return len(artifacts)


async def _time_events(server, start_streams, chunks, seconds):
    cpu_before, started = server.get_cpu_seconds(), time.monotonic()
    responses = await start_streams()
    await asyncio.wait([response.ended for response in responses], timeout=seconds)
    elapsed, cpu = time.monotonic() - started, server.get_cpu_seconds() - cpu_before
    events = sum(_count_chunks(response, chunks) for response in responses)
    expect(events, f"no event in {seconds} s")
    share = events / (chunks * len(responses))
    return {RATE: events / elapsed, COST: cpu / events * US, "delivered before time ran out (%)": share * 100}


async def _stream_all_chunks(caller, chunks):
    response = await caller.open_stream(f"chunks {chunks}")
    await response.read_body()
    _count_chunks(response, chunks)


async def _start_warm_server(environment, implementation, seconds):
    server = await environment.start_implementation(implementation)
    await repeat_calls(
        [partial(_stream_all_chunks, server.create_caller("scripted"), WARM_UP_CHUNKS)], seconds / 2
    )
    return server


async def measure_chunks(environment, implementation, seconds):
    server = await _start_warm_server(environment, implementation, seconds)
    caller = server.create_caller("scripted")

    async def start_streams():
        return [await caller.open_stream(f"chunks {CHUNKS}")]

    figures = await _time_events(server, start_streams, CHUNKS, seconds)
    if implementation == BRIDGE:
        load = await repeat_calls([partial(_stream_all_chunks, caller, CHUNKS // 10)], seconds / 2, server)
        figures[BASELINE_COST] = load.cpu_per_call / (CHUNKS // 10) * US
    return figures


async def measure_subscribers(environment, implementation, seconds):
    server = await _start_warm_server(environment, implementation, seconds)
    caller = server.create_caller("scripted")
    task = await caller.start_task(f"held {SHARED_CHUNKS}")
    responses = await open_streams(
        partial(server.create_caller("scripted").start_call, "SubscribeToTask", {"id": task["id"]})
        for _ in range(SUBSCRIBERS)
    )

    async def start_streams():
        await caller.start_call("SendMessage", {"message": build_message("release")})
        return responses

    return await _time_events(server, start_streams, SHARED_CHUNKS, seconds)


_TWICE_THE_BEST = Target(
    "Events a second against the best peer", make_peer_ratio(RATE, *PEERS, best=max), at_least=2
)

ONE_READER = Row(
    "chunks",
    f"One task streaming {CHUNKS:,} chunks",
    measure_chunks,
    targets=(
        _TWICE_THE_BEST,
        Target(
            "Linear cost: CPU per chunk against a tenth as many",
            make_baseline_ratio(COST, BASELINE_COST),
            at_most=1.5,
        ),
    ),
    charted=(RATE, "higher"),
)
MANY_READERS = Row(
    "subscribers",
    f"One task with {SUBSCRIBERS:,} subscribers, {SHARED_CHUNKS} chunks",
    measure_subscribers,
    targets=(_TWICE_THE_BEST,),
    charted=(RATE, "higher"),
)
