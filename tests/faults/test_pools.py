"""A pool under load, during kills and a Hub outage, on one SQLite bridge and on PostgreSQL replicas."""

import sqlite3

import psycopg
import pytest

from bridge.store.opening import is_postgres
from tests.support.bridge import LOOPBACK_WEBHOOKS
from tests.support.fault_load import (
    LoadGenerator,
    build_echo_script,
    build_pool_projects,
    find_sends_in_flight,
)
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


@pytest.mark.timeout(400)
def test_each_prompt_reaches_one_member_once(new_hub, new_bridge, database):
    hub = new_hub()
    agents = [hub.add_agent(f"agent-{index}", build_echo_script(index)) for index in range(4)]
    settings = {"state": {"database": database, "lease": "3s"}, "projects": build_pool_projects(agents)}
    replica_count, connect = (2, psycopg.connect) if is_postgres(database) else (1, sqlite3.connect)
    bridges = [new_bridge(hub, push=LOOPBACK_WEBHOOKS, **settings) for _ in range(replica_count)]
    in_flight = set()
    with LoadGenerator(agents, bridges, pool="team") as load:
        for index in range(2):
            load.wait_for_tasks(10)
            bridges[index % replica_count].kill()
            in_flight |= find_sends_in_flight(connect(database), agents)
            bridges[index % replica_count].start()
        call_in_reactor(hub.hub.faults.inject_error, "send", 503, times=4)
        wait_until(lambda: not hub.hub.faults.pending, 60)
        load.wait_for_tasks(10)
        assert {sent.task_id for sent in load.verify_tasks()} <= in_flight
    assert all(agent.prompt_count for agent in agents)
