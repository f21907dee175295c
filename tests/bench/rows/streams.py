"""Many open streams, each on a task of its own that waits for a busy agent."""

import asyncio
from functools import partial

from tests.bench.calls import make_unique_text
from tests.bench.environment import BRIDGE
from tests.bench.load import KB, MS, call_at_rate, get_percentile, open_streams, repeat_calls
from tests.bench.programs.hub import AGENTS, SPARE_AGENTS
from tests.bench.row import Row, Target, make_baseline_ratio, make_measure_getter
from tests.bench.wire import expect

STREAMS = 10_000
CALLS_PER_SECOND = 200
# Longer than the time between keep-alives, so that their cost is seen.
PROBE_SECONDS = 5
MEMORY_PER_STREAM = "memory per stream (KB)"
IDLE = "p99 of a new call, idle (ms)"
BUSY = "p99 of a new call, streams open (ms)"


async def measure_streams(environment, implementation, seconds):
    server = await environment.start_implementation(implementation, await environment.start_hub())
    probes = [server.create_caller(agent).check_echo for agent in AGENTS]
    await repeat_calls(probes, seconds / 2)
    idle = await call_at_rate(probes, CALLS_PER_SECOND, PROBE_SECONDS)

    memory_before = server.get_memory()
    callers = [server.create_caller(SPARE_AGENTS[number % len(SPARE_AGENTS)]) for number in range(STREAMS)]
    responses = await open_streams(
        partial(caller.open_stream, make_unique_text("work 600")) for caller in callers
    )
    # Reading the keep-alives would stall this process, and count against the server.
    for caller in callers:
        caller.connection.set_reading(False)
    busy = await call_at_rate(probes, CALLS_PER_SECOND, PROBE_SECONDS)
    memory = server.get_memory() - memory_before

    for caller in callers:
        caller.connection.set_reading(True)
    await asyncio.sleep(0.5)
    closed = sum(response.ended.done() for response in responses)
    expect(not closed and server.count_descriptors() > STREAMS, f"{closed} streams were closed")
    return {
        MEMORY_PER_STREAM: memory / STREAMS / KB,
        IDLE: get_percentile(idle, 0.99) * MS,
        BUSY: get_percentile(busy, 0.99) * MS,
    }


OPEN_STREAMS = Row(
    "streams",
    f"{STREAMS:,} open streams, beside {CALLS_PER_SECOND} new tasks a second",
    measure_streams,
    (BRIDGE,),
    (
        Target("KB per stream", make_measure_getter(MEMORY_PER_STREAM), at_most=30),
        Target("p99 of a new call against an idle server's", make_baseline_ratio(BUSY, IDLE), at_most=2),
    ),
)
