"""Generates load, and measures its latency and CPU time."""

import asyncio
import time
from typing import NamedTuple

from tests.bench.calls import read_first_event

MS, US, KB, MB = 1e3, 1e6, 1e3, 1e6
MAX_CONCURRENT_OPENS = 100


class LoadResult(NamedTuple):
    # What each call returned, and how long each took.
    results: list
    latencies: list
    seconds: float
    cpu_seconds: float

    @property
    def cpu_per_call(self):
        return self.cpu_seconds / len(self.results)

    @property
    def rate(self):
        return len(self.results) / self.seconds


def get_percentile(values, fraction):
    return sorted(values)[min(int(len(values) * fraction), len(values) - 1)]


async def repeat_calls(calls, seconds, *processes):
    """Run each of `calls` in its own loop for `seconds`. A call that has started is finished and counted."""
    results, latencies = [], []

    async def loop_call(call):
        while (call_started_at := time.monotonic()) < started + seconds:
            results.append(await call())
            latencies.append(time.monotonic() - call_started_at)

    cpu_before = sum(process.get_cpu_seconds() for process in processes)
    started = time.monotonic()
    await asyncio.gather(*map(loop_call, calls))
    elapsed = time.monotonic() - started
    return LoadResult(
        results, latencies, elapsed, sum(process.get_cpu_seconds() for process in processes) - cpu_before
    )


async def repeat_calls_after_warm_up(calls, seconds, *processes):
    """A first run, half as long, is not counted: it opens connections and lets a JIT compile."""
    await repeat_calls(calls, seconds / 2)
    return await repeat_calls(calls, seconds, *processes)


async def call_at_rate(calls, rate, seconds):
    """Return the latencies of calls at a fixed `rate`. Calls continue during a stall, which thus counts."""
    idle = asyncio.Queue()
    for call in calls:
        idle.put_nowait(call)

    async def time_call():
        call_started_at = time.monotonic()
        call = await idle.get()
        await call()
        idle.put_nowait(call)
        return time.monotonic() - call_started_at

    started, running = time.monotonic(), []
    for number in range(int(rate * seconds)):
        await asyncio.sleep(started + number / rate - time.monotonic())
        running.append(asyncio.create_task(time_call()))
    return await asyncio.gather(*running)


async def open_streams(openers):
    """Return each opener's response once its first event has arrived."""
    semaphore = asyncio.Semaphore(MAX_CONCURRENT_OPENS)

    async def open_stream(opener):
        async with semaphore:
            response = await opener()
            await read_first_event(response)
            return response

    return await asyncio.gather(*map(open_stream, openers))
