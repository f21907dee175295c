"""Throughput on a distant PostgreSQL beside DBOS, and the throughput of pools."""

import asyncio
import functools
import itertools
import random
import statistics
import subprocess
from datetime import datetime
from typing import NamedTuple

from tests.bench.calls import get_answer, make_unique_text
from tests.bench.load import MS, get_percentile, repeat_calls_after_warm_up
from tests.bench.peers.install import PEERS_DIRECTORY
from tests.bench.process import build_environment
from tests.bench.programs.hub import ALL_AGENTS
from tests.bench.row import Row, Target
from tests.bench.rows.blocking import RATE, make_round_robin_call, start_postgres
from tests.bench.wire import expect
from tests.support.peers import install_python_environment
from tests.support.sockets import reserve_port
from tests.support.tools import CACHE, require_program

DBOS_PACKAGES = ("dbos==3.9.0", "sqlalchemy==2.1.11", "psycopg[binary]==3.3.11")
REPLICA_COUNTS = {"1 replica": 1, "3 replicas": 3}
# All callers send to one pool, whose members are all the agents.
ONE_POOL = ", one pool"
# Each agent's calls go to one replica, so no other replica reads its message stream.
ROUTED_BY_AGENT = "3 replicas, routed by agent"
DEPLOYMENTS = (*REPLICA_COUNTS, ROUTED_BY_AGENT, *(name + ONE_POOL for name in REPLICA_COUNTS))
POOL_SIZES = {f"pool of {size}": size for size in (1, 4, 16, 64)}
TURN_SECONDS = 1
# Equal turns that start together also end together, so each member waits for the others' writes.
# These pools' turns differ by up to half of `TURN_SECONDS`, which shows the gap outside such a burst.
VARIED_POOL_SIZES = {f"pool of {size}, varied": size for size in (16, 64)}
LINEARITY = "share of linear (%)"
MEDIAN_GAP = "freed slot to prompt, median (ms)"


def build_pool_projects(members):
    return [{"slug": "bench", "pools": [{"name": "team", "agents": members}]}]


async def prepare_database(environment, *, needs_dbos):
    source, proxy = PEERS_DIRECTORY.parent / "programs/delay_proxy.go", CACHE / "bench-delay-proxy"
    subprocess.run([require_program("go"), "build", "-o", proxy, source], check=True)
    dbos_python = install_python_environment(*DBOS_PACKAGES) if needs_dbos else None
    return await start_postgres(environment), proxy, dbos_python


async def measure_distant_database(environment, implementation, seconds, prepared, *, round_trip):
    (postgres, proxy, dbos_python), port = prepared, reserve_port()
    directory, addresses = environment.create_directory(), (f"127.0.0.1:{port}", f"127.0.0.1:{postgres.port}")
    await environment.start_server([proxy, *addresses, round_trip], directory, port)
    url = postgres.create_database().replace(addresses[1], addresses[0])
    if implementation == "DBOS":
        command = [dbos_python, PEERS_DIRECTORY / "dbos_peer.py", url, str(len(ALL_AGENTS)), str(2 * seconds)]
        result = await asyncio.to_thread(
            subprocess.run, command, env=build_environment(directory), capture_output=True, timeout=240
        )
        expect(result.returncode == 0, result.stderr[-900:])
        return {RATE: float(result.stdout.split()[-1])}
    hub, state = await environment.start_hub(), {"database": url, "key_file": str(directory / "state.key")}
    replicas, is_pool = implementation.partition(",")[0], implementation.endswith(ONE_POOL)
    sections = {"projects": build_pool_projects(ALL_AGENTS)} if is_pool else {}
    servers = [
        await environment.start_bridge(hub, state=state, **sections) for _ in range(REPLICA_COUNTS[replicas])
    ]
    calls = [
        servers[index % len(servers)].create_caller(agent).check_echo
        if implementation == ROUTED_BY_AGENT
        else make_round_robin_call(servers, index, "team" if is_pool else agent)
        for index, agent in enumerate(ALL_AGENTS)
    ]
    # A timed warm-up can end before every replica has looked up every agent and opened its stream.
    for _ in servers:
        await asyncio.gather(*(call() for call in calls))
    return {RATE: (await repeat_calls_after_warm_up(calls, 2 * seconds)).rate}


class TurnTimes(NamedTuple):
    member: str
    prompted_at: float
    replied_at: float
    # The timestamp of the transaction that completes the task and frees its slot.
    freed_at: float
    # How long the agent was told to take, in seconds.
    duration: float


async def measure_pool(environment, implementation, seconds):
    """All tasks are sent at once, so the queue is not empty between a member's consecutive turns."""
    size, turn_count = (POOL_SIZES | VARIED_POOL_SIZES)[implementation], 2 + round(2 * seconds)
    spread, rng = 0.5 if implementation in VARIED_POOL_SIZES else 0, random.Random(0)
    projects = build_pool_projects(ALL_AGENTS[:size])
    server = await environment.start_bridge(await environment.start_hub(), projects=projects)

    async def run_turn():
        duration = TURN_SECONDS * rng.uniform(1 - spread, 1 + spread)
        text = make_unique_text(f"span {duration}")
        task = await server.create_caller("team").send_message(text)
        echo, member, prompted_at, replied_at = get_answer(task).split("|")
        expect(echo == f"echo: {text}", echo)
        freed_at = datetime.fromisoformat(task["status"]["timestamp"]).timestamp()
        return TurnTimes(member, float(prompted_at), float(replied_at), freed_at, duration)

    turns = sorted(await asyncio.gather(*(run_turn() for _ in range(size * turn_count))))
    pairs = [(first, second) for first, second in itertools.pairwise(turns) if first.member == second.member]
    reply_gaps = [second.prompted_at - first.replied_at for first, second in pairs]
    expect(min(reply_gaps) >= 0, "two turns overlapped on one member")
    slot_gaps = [second.prompted_at - first.freed_at for first, second in pairs]
    mean_period = statistics.mean(second.prompted_at - first.prompted_at for first, second in pairs)
    rate = len({turn.member for turn in turns}) / mean_period
    return {
        RATE: rate,
        LINEARITY: 100 * rate * statistics.mean(first.duration for first, _ in pairs) / size,
        MEDIAN_GAP: get_percentile(slot_gaps, 0.5) * MS,
        "freed slot to prompt, p99 (ms)": get_percentile(slot_gaps, 0.99) * MS,
        "reply to prompt, median (ms)": get_percentile(reply_gaps, 0.5) * MS,
    }


def make_rate_target(name, baseline, at_least):
    return Target(
        f"{name} against {baseline}",
        lambda medians: medians[name][RATE] / medians[baseline][RATE],
        at_least=at_least,
    )


REPLICA_TARGETS = tuple(
    make_rate_target(f"3 replicas{suffix}", f"1 replica{suffix}", 1) for suffix in ("", ONE_POOL)
)
DISTANT = Row(
    "distant",
    f"PostgreSQL 2 ms away, 96 callers, beside one-step workflows on {DBOS_PACKAGES[0]}",
    functools.partial(measure_distant_database, round_trip="2ms"),
    (*DEPLOYMENTS, "DBOS"),
    (make_rate_target("1 replica", "DBOS", 2), *REPLICA_TARGETS),
    functools.partial(prepare_database, needs_dbos=True),
)
REMOTE = Row(
    "remote",
    "PostgreSQL 20 ms away, 96 callers",
    functools.partial(measure_distant_database, round_trip="20ms"),
    DEPLOYMENTS,
    REPLICA_TARGETS,
    functools.partial(prepare_database, needs_dbos=False),
)
POOLS = Row(
    "pools",
    "One pool with a full queue and 1 s turns",
    measure_pool,
    (*POOL_SIZES, *VARIED_POOL_SIZES),
    (
        Target("Least share of linear", lambda m: min(m[n][LINEARITY] for n in POOL_SIZES), at_least=95),
        Target("Longest median gap", lambda m: max(m[n][MEDIAN_GAP] for n in POOL_SIZES), at_most=10),
    ),
)
