"""The console's pages over a large store, and their effect on callers."""

import asyncio
import os
import re
import statistics
import subprocess
import sys
import time
from functools import partial
from urllib.parse import urlsplit

import httpx

from bridge.admin.sessions import SESSION_KEY_HEADER
from bridge.admin.token_file import read_token_file
from tests.bench.load import MS, call_at_rate, get_percentile, repeat_calls_after_warm_up
from tests.bench.programs.hub import AGENTS
from tests.bench.row import Row, Target
from tests.bench.rows.blocking import start_postgres
from tests.bench.wire import HttpConnection, expect
from tests.support.commands import run_sql
from tests.support.tools import ROOT

TASK_COUNT = int(os.environ.get("BENCH_CONSOLE_TASKS", 1_000_000))
ENGINES = ("SQLite", "PostgreSQL")
CALL_RATE = 100
# As in console.js.
REFRESH_INTERVAL = 2
LIVE_PAGES = ("overview", "tasks", "agents")
STALL_SAMPLE_COUNT = 25
PAGE_SUFFIX = ", median (ms)"
P99_CLOSED, P99_OPEN = "callers' p99, no console (ms)", "callers' p99, three live pages open (ms)"


def _build_pages(task_id):
    """Return each page's path, and a text that it must contain, by the page's name."""
    table_row, day_ago = b'id="task-', int((time.time() - 86400) * 1000)
    return {
        "overview": ("/", b"Completed tasks"),
        "overview of 24 hours": ("/?minutes=1440", b"Completed tasks"),
        "tasks": ("/tasks", table_row),
        "tasks by id": (f"/tasks?id={task_id}", table_row),
        # `fetch_page` varies the id, because the result of a scan is cached.
        "tasks by an unknown id": ("/tasks?id=UNIQUE", b"No task matches"),
        "tasks by caller": ("/tasks?caller=key:c7", table_row),
        "tasks by agent": ("/tasks?agent=demo/a7", table_row),
        "tasks by state": ("/tasks?state=failed", table_row),
        "open tasks": ("/tasks?state=open", table_row),
        "tasks by time": (f"/tasks?until={day_ago}", table_row),
        "tasks with no match": ("/tasks?caller=key:c7&state=rejected", b"No task matches"),
        "one task": (f"/tasks/{task_id}", b"Timeline"),
        "agents": ("/agents", b'id="agent-'),
        "webhooks": ("/webhooks", b'id="failure-'),
        "keys": ("/keys", b'id="caller-'),
        "playground": ("/playground", b"Choose an agent"),
        "settings": ("/settings", b"hub.endpoint"),
    }


async def seed_databases(environment):
    directory, postgres = environment.create_directory(), await start_postgres(environment)
    states = {}
    for engine, database in zip(
        ENGINES, (str(directory / "state.db"), postgres.create_database()), strict=True
    ):
        states[engine] = {"database": database, "key_file": str(directory / "state.key")}
        command = [
            sys.executable,
            "-m",
            "tests.bench.programs.seed",
            *states[engine].values(),
            str(TASK_COUNT),
        ]
        subprocess.run(command, cwd=ROOT, check=True)
    # Autovacuum would do this long before a real database had grown to this size.
    run_sql(states["PostgreSQL"]["database"], "VACUUM ANALYZE")
    return states


async def measure_console(environment, engine, seconds, states):
    token_path = environment.create_directory() / "admin-token"
    admin = {"listen_address": "127.0.0.1:0", "token_file": str(token_path)}
    server = await environment.start_bridge(await environment.start_hub(), state=states[engine], admin=admin)
    await server.wait_until(token_path.exists)
    endpoint = read_token_file([token_path])
    connection = HttpConnection(urlsplit(endpoint.url).port, await _log_in(endpoint))
    callers = [server.create_caller(agent) for agent in AGENTS]
    pages = _build_pages((await callers[0].send_message("Hello"))["id"])

    async def fetch_page(name):
        path, expected_text = pages[name]
        body = await connection.send_request("GET", path.replace("UNIQUE", str(time.monotonic_ns())))
        expect(expected_text in body, (path, body[-500:]))

    figures = {}
    for name in pages:
        load = await repeat_calls_after_warm_up([partial(fetch_page, name)], seconds / 4)
        figures[f"{name}{PAGE_SUFFIX}"] = statistics.median(load.latencies) * MS
    probe = partial(server.create_connection().send_request, "GET", "/healthz")
    for name in LIVE_PAGES:
        stalls = [await _measure_longest_stall(probe, fetch_page(name)) for _ in range(STALL_SAMPLE_COUNT)]
        figures[f"longest stall in a refresh of {name} (ms)"] = statistics.median(stalls) * MS

    async def refresh_pages():
        for name in LIVE_PAGES:
            await asyncio.gather(fetch_page(name), asyncio.sleep(REFRESH_INTERVAL / len(LIVE_PAGES)))

    send_calls = partial(call_at_rate, [caller.check_echo for caller in callers], CALL_RATE, REFRESH_INTERVAL)
    await send_calls()
    latencies = {P99_CLOSED: [], P99_OPEN: []}
    # Short windows in this order cancel drift, and spread the periodic jobs over both samples.
    for measure in (P99_CLOSED, P99_OPEN, P99_OPEN, P99_CLOSED) * round(5 * seconds):
        window, *_ = await asyncio.gather(send_calls(), *([refresh_pages()] if measure == P99_OPEN else []))
        latencies[measure] += window
    return figures | {measure: get_percentile(values, 0.99) * MS for measure, values in latencies.items()}


async def _log_in(endpoint):
    """Return a browser's session headers, which cost each request a database read."""
    async with httpx.AsyncClient(base_url=endpoint.url, trust_env=False) as client:
        link = await client.post("/auth/link", headers={"Authorization": f"Bearer {endpoint.token}"})
        response = await client.get(link.json()["url"])
    return {
        "Cookie": response.headers["Set-Cookie"].partition(";")[0],
        SESSION_KEY_HEADER: re.search(r'data-session-key="(.+?)"', response.text)[1],
    }


async def _measure_longest_stall(probe, request):
    """Return the greatest latency of consecutive calls of `probe` while `request` runs."""
    request_task, longest_latency = asyncio.create_task(request), 0
    while not request_task.done():
        started_at = time.monotonic()
        await probe()
        longest_latency = max(longest_latency, time.monotonic() - started_at)
    await request_task
    return longest_latency


def _get_slowest_page(engine, medians):
    return max(value for measure, value in medians[engine].items() if measure.endswith(PAGE_SUFFIX))


def _get_p99_ratio(engine, medians):
    return medians[engine][P99_OPEN] / medians[engine][P99_CLOSED]


CONSOLE = Row(
    "console",
    f"Console pages with {TASK_COUNT:,} tasks stored; callers' p99 at {CALL_RATE} blocking tasks a second",
    measure_console,
    ENGINES,
    tuple(
        target
        for engine in ENGINES
        for target in (
            Target(f"Slowest page on {engine} (ms)", partial(_get_slowest_page, engine), at_most=100),
            Target(
                f"p99 with a console against without, {engine}", partial(_get_p99_ratio, engine), at_most=1.25
            ),
        )
    ),
    seed_databases,
)
