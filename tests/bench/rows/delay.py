"""The delay from an agent's reply to the client. The agent writes the machine's monotonic time into it."""

import asyncio
import itertools
import secrets
import statistics
import time
from functools import partial
from urllib.parse import urlsplit

from msgspec import json

from tests.bench.calls import make_unique_text
from tests.bench.environment import IMPLEMENTATIONS, build_envelope, format_tag_instruction
from tests.bench.load import MS, get_percentile, repeat_calls, repeat_calls_after_warm_up
from tests.bench.peers.install import PEERS
from tests.bench.programs.hub import AGENTS
from tests.bench.row import Row, Target, make_peer_ratio
from tests.bench.wire import HttpConnection, expect

GENERATIONS = {"older": 1, "newer": 3}
POLLER = "poller"
MEDIAN = "median delay, 8 callers (ms)"
LOADED = "p99 delay, 32 callers with no pause (ms)"
# Replies fall evenly before the first poll. Slower agents would meet longer gaps, so this favours the poller.
AGENT_DELAYS = [(step + 0.5) / 8 for step in range(8)]
INITIAL_POLL_INTERVAL, POLL_INTERVAL_STEP, MAX_POLL_INTERVAL = 1, 0.5, 3


async def _poll_for_answer(hub, agent, text):
    """The Go bridge's schedule, straight at the Hub, so with no server's own delay added."""
    url, tag = urlsplit(hub["agents"][agent]), f"[a2a:{secrets.token_hex(4)}]"
    connection = HttpConnection(url.port, {"Authorization": f"Bearer {hub['jwt']}"})
    message = build_envelope(hub) | {"msg": f"{text}\n\n{format_tag_instruction(hub)} {tag}"}
    await connection.send_request("POST", f"{url.path}/message", json.encode({"structured_message": message}))
    intervals = itertools.count(INITIAL_POLL_INTERVAL, POLL_INTERVAL_STEP)
    while True:
        await asyncio.sleep(min(next(intervals), MAX_POLL_INTERVAL))
        for row in json.decode(await connection.send_request("GET", f"{url.path}/messages?limit=10"))[
            "items"
        ]:
            if row["sender"].startswith("agent:") and row["msg"].endswith(tag):
                connection.close()
                return row["msg"].removesuffix(f" {tag}")


async def _measure_reply_delay(fetch_answer, agent_delays):
    text = make_unique_text(f"stamp {next(agent_delays)}")
    answer = await fetch_answer(text)
    received_at = time.monotonic()
    echoed, _, stamp = answer.rpartition(" at ")
    expect(echoed == f"echo: {text}", answer)
    return received_at - float(stamp)


async def measure_delay(profile, environment, implementation, seconds):
    hub, figures = await environment.start_hub(profile), {}
    if implementation == POLLER:
        senders = [partial(_poll_for_answer, hub, agent) for agent in AGENTS]
    else:
        server = await environment.start_implementation(implementation, hub)
        senders = [server.create_caller(agent).fetch_answer for agent in AGENTS]
        load = await repeat_calls_after_warm_up(
            [partial(_measure_reply_delay, fetch_answer, itertools.repeat(0)) for fetch_answer in senders],
            seconds,
        )
        figures[LOADED] = get_percentile(load.results, 0.99) * MS
    agent_delays = itertools.cycle(AGENT_DELAYS)
    load = await repeat_calls(
        [
            partial(_measure_reply_delay, fetch_answer, agent_delays)
            for fetch_answer in senders[: len(AGENT_DELAYS)]
        ],
        seconds / 2,
    )
    return {MEDIAN: statistics.median(load.results) * MS} | figures


def _build_row(profile, charted=None):
    return Row(
        f"delay-{profile}",
        f"Delay from the agent's reply to the client, generation {GENERATIONS[profile]} Hub",
        partial(measure_delay, profile),
        (*IMPLEMENTATIONS, POLLER),
        (
            Target("Median against the poller", make_peer_ratio(MEDIAN, POLLER), at_most=1 / 50),
            Target("p99 under load against the best peer", make_peer_ratio(LOADED, *PEERS), at_most=1),
        ),
        charted=charted,
    )


NEWER = _build_row("newer", (LOADED, "lower"))
OLDER = _build_row("older")
