"""CPU per finished blocking task: beside the peers, and on PostgreSQL with replicas."""

import asyncio
import itertools
import json
from collections import Counter
from pathlib import Path

from tests.bench.load import US, repeat_calls, repeat_calls_after_warm_up
from tests.bench.programs.hub import AGENTS, COUNTS_INTERVAL
from tests.bench.row import Row, Target, make_peer_ratio
from tests.bench.wire import expect
from tests.support.postgres import PostgresServer

CPU = "CPU per task (us)"
RATE = "tasks a second"
REPLICAS = {"1 replica": 1, "2 replicas": 2, "3 replicas": 3}


async def read_request_counts(hub):
    await asyncio.sleep(2 * COUNTS_INTERVAL)
    return Counter(json.loads(Path(hub["request_counts_path"]).read_text()))


async def measure_blocking(environment, implementation, seconds):
    hub = await environment.start_hub()
    server = await environment.start_implementation(implementation, hub)
    calls = [server.create_caller(agent).check_echo for agent in AGENTS]
    await repeat_calls(calls, seconds)
    initial_counts = await read_request_counts(hub)
    load = await repeat_calls(calls, 2 * seconds, server)
    counts, task_count = await read_request_counts(hub) - initial_counts, len(load.results)
    expect(counts["send"] == task_count, (counts, task_count))
    return {CPU: load.cpu_per_call * US, RATE: load.rate, "Hub calls per task": counts.total() / task_count}


def make_round_robin_call(servers, offset, agent):
    """Each call goes to the next replica, as behind a load balancer with no affinity."""
    callers, turns = [server.create_caller(agent) for server in servers], itertools.count(offset)
    return lambda: callers[next(turns) % len(callers)].check_echo()


async def start_postgres(environment):
    postgres = PostgresServer()
    environment.callback(postgres.destroy_cluster)
    return postgres


async def measure_replicas(environment, implementation, seconds, postgres):
    hub = await environment.start_hub()
    state = {
        "database": postgres.create_database(),
        "key_file": str(environment.create_directory() / "state.key"),
    }
    servers = [await environment.start_bridge(hub, state=state) for _ in range(REPLICAS[implementation])]
    calls = [make_round_robin_call(servers, index, agent) for index, agent in enumerate(AGENTS)]
    load = await repeat_calls_after_warm_up(calls, seconds, *servers)
    return {CPU: load.cpu_per_call * US, RATE: load.rate}


def _get_cost_spread(medians):
    costs = [medians[name][CPU] for name in REPLICAS]
    return max(costs) / min(costs)


BLOCKING = Row(
    "blocking",
    "Blocking tasks, 32 callers",
    measure_blocking,
    targets=(
        Target("CPU against the JS peer", make_peer_ratio(CPU, "js"), at_most=1 / 2),
        Target("CPU against the Python peer", make_peer_ratio(CPU, "python"), at_most=1 / 15),
        Target("CPU against the Go peer", make_peer_ratio(CPU, "go"), at_most=1),
        Target("CPU against the Go peer (an aim)", make_peer_ratio(CPU, "go"), at_most=1 / 2),
    ),
    charted=(CPU, "lower"),
)
POSTGRES = Row(
    "replicas",
    "Blocking tasks on PostgreSQL, 32 callers; the CPU is all replicas', without the database's",
    measure_replicas,
    tuple(REPLICAS),
    (Target("Most CPU per task against least", _get_cost_spread, at_most=1.25),),
    start_postgres,
)
