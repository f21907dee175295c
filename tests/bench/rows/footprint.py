"""Memory and time: for one very large request, and from a cold start."""

import asyncio
import time

from tests.bench.calls import build_message, decode_result, encode_request, get_answer
from tests.bench.load import MB, MS, repeat_calls
from tests.bench.programs.hub import AGENTS
from tests.bench.row import Row, Target, make_measure_getter, make_peer_ratio
from tests.bench.wire import expect

REQUEST_BYTES = 16 * 1024 * 1024
PEAK = "peak memory added (times the request)"
LARGE = "the large request (ms)"
OTHERS = "longest call by another caller meanwhile (ms)"
START = "start to first finished task (ms)"
IDLE = "idle memory (MB)"
IDLE_SECONDS = 0.5


async def measure_large_request(environment, implementation, seconds):
    server = await environment.start_implementation(implementation)
    caller, other = server.create_caller("scripted"), server.create_caller("scripted")
    await repeat_calls([lambda: other.check_text_length("small")], seconds / 6)
    # The answer repeats the request in the task's history, as it does by default.
    wrapping = len(encode_request("SendMessage", {"message": build_message("")})) + 1
    text = "x" * (REQUEST_BYTES - wrapping)
    memory_before, waits = server.get_memory(), []

    response = await caller.start_call("SendMessage", {"message": build_message(text)})
    started = time.monotonic()
    ended = asyncio.create_task(_get_completion_time(response.ended))
    while not response.ended.done():
        call_started_at = time.monotonic()
        await other.check_text_length("small")
        waits.append(time.monotonic() - call_started_at)
    answer = get_answer(decode_result(await response.read_body())["task"])
    expect(answer == f"length {len(text)}", answer)
    return {
        PEAK: (server.get_peak_memory() - memory_before) / REQUEST_BYTES,
        LARGE: (await ended - started) * MS,
        OTHERS: max(waits) * MS,
    }


async def _get_completion_time(future):
    await future
    return time.monotonic()


async def measure_start(environment, implementation, seconds):
    hub = await environment.start_hub()
    # The first start of an installation compiles its modules and reads them from disk.
    (await environment.start_implementation(implementation, hub)).stop()
    server = await environment.start_implementation(implementation, hub)
    await server.create_caller(AGENTS[0]).check_echo()
    elapsed = time.monotonic() - server.started_at
    await asyncio.sleep(IDLE_SECONDS)
    return {START: elapsed * MS, IDLE: server.get_memory() / MB}


LARGE_REQUEST = Row(
    "size",
    "A 16 MiB request",
    measure_large_request,
    targets=(
        Target("Peak memory against the request's size", make_measure_getter(PEAK), at_most=5),
        Target("Others are served: their longest call in ms", make_measure_getter(OTHERS), at_most=1000),
    ),
    charted=(PEAK, "lower"),
)
COLD_START = Row(
    "start",
    "A start with a new database",
    measure_start,
    targets=(
        Target("Start against the Python peer", make_peer_ratio(START, "python"), at_most=1),
        Target("Idle memory against the Python peer", make_peer_ratio(IDLE, "python"), at_most=1),
    ),
    charted=(IDLE, "lower"),
)
