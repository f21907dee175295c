"""The tools of `/mcp` at two input sizes, beside the A2A calls that do the same work."""

import asyncio
import statistics
import time
from functools import partial

from msgspec import json

from tests.bench.environment import API_KEY
from tests.bench.load import MS
from tests.bench.wide.sizes import MEGABYTE_TEXT
from tests.bench.wire import expect
from tests.support.mcp_client import CURRENT_VERSION, HANDSHAKE_VERSION, build_tool_call

AGENT = {"agent": "bench/scripted"}
CALL_COUNT = 21
PROBE_INTERVAL = 0.005


def create_tool_caller(server, name, version=CURRENT_VERSION):
    headers, _ = build_tool_call(name, {}, version=version)
    connection = server.create_connection({"X-API-Key": API_KEY} | headers)

    async def call_tool(arguments, expected):
        _, request = build_tool_call(name, arguments, version=version)
        body = await connection.send_request("POST", "/mcp", json.encode(request))
        expect(expected.encode() in body and b'"isError":false' in body, body)

    return call_tool


async def measure_median(read_clock, call, call_count=CALL_COUNT):
    durations = []
    for _ in range(call_count):
        started_at = read_clock()
        await call()
        durations.append(read_clock() - started_at)
    return statistics.median(durations) * MS


async def measure_first_call(server):
    """The first request imports the `mcp` package. Health checks show how long that delays other requests."""
    headers, request = build_tool_call("", {})
    connection = server.create_connection(headers | {"X-API-Key": API_KEY, "mcp-method": "server/discover"})
    body = json.encode(request | {"method": "server/discover"})
    discover_ms = await measure_median(
        time.monotonic, partial(connection.send_request, "POST", "/mcp", body), 1
    )
    call = partial(create_tool_caller(server, "list_agents"), {}, "A scripted agent")
    probe = partial(server.create_connection().send_request, "GET", "/healthz")
    first_call, delays = asyncio.create_task(measure_median(time.monotonic, call, 1)), []
    while not first_call.done():
        delays.append(await measure_median(time.monotonic, probe, 1))
        await asyncio.sleep(PROBE_INTERVAL)
    return {
        "/mcp first server/discover (ms)": discover_ms,
        "/mcp first tool call (ms)": first_call.result(),
        "slowest /healthz during it (ms)": max(delays),
    }


async def measure_endpoint(server):
    first_call_figures, figures = await measure_first_call(server), {}
    caller, measure_cpu = server.create_caller("scripted"), partial(measure_median, server.get_cpu_seconds)
    send, get_task, list_agents, list_tasks, cancel_task = (
        create_tool_caller(server, name)
        for name in ("send", "get_task", "list_agents", "list_tasks", "cancel_task")
    )
    texts = {"small": "small", "100 kB": MEGABYTE_TEXT[: len(MEGABYTE_TEXT) // 10], "1 MB": MEGABYTE_TEXT}
    for label, text in texts.items():
        figures[f"send, {label}"] = await measure_cpu(
            partial(send, AGENT | {"message": text}, f"length {len(text)}")
        )
        figures[f"send, {label}, A2A"] = await measure_cpu(partial(caller.send_message, text))
    handshake_send = create_tool_caller(server, "send", HANDSHAKE_VERSION)
    figures[f"send, small, {HANDSHAKE_VERSION}"] = await measure_cpu(
        partial(handshake_send, AGENT | {"message": "small"}, "length 5")
    )
    for chunk_count in (1, 1_000, 10_000):
        label, text = f"{chunk_count:,} chunks" if chunk_count > 1 else "1 chunk", f"chunks {chunk_count}"
        task_id = (await caller.send_message(text))["id"]
        for name, call in {
            f"send, {label} back": partial(send, AGENT | {"message": text}, "chunk 0 "),
            f"send, {label} back, A2A": partial(caller.send_message, text),
            f"get_task, {label}": partial(get_task, AGENT | {"taskId": task_id}, "chunk 0 "),
            f"get_task, {label}, A2A": partial(caller.call_method, "GetTask", {"id": task_id}),
        }.items():
            figures[name] = await measure_cpu(call, 3 if chunk_count > 1 else CALL_COUNT)
    open_ids = [(await caller.start_task("held 1"))["id"] for _ in range(100)]
    for count in (10, 100):
        figures[f"list_agents, {count}"] = await measure_cpu(
            partial(list_agents, {"offset": 100 - count}, "bench/a99")
        )
        figures[f"list_tasks, {count}"] = await measure_cpu(
            partial(list_tasks, AGENT | {"pageSize": count}, open_ids[-1])
        )
    figures["cancel_task"] = await measure_cpu(
        lambda: cancel_task(AGENT | {"taskId": open_ids.pop()}, "canceled")
    )
    return first_call_figures | {f"/mcp {label} (CPU ms)": value for label, value in figures.items()}
