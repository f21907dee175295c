"""SIGKILL under load."""

import random
import sqlite3
import time
from contextlib import closing

import pytest

from bridge.hubsim.profile import NEWER, OLDER
from tests.support.bridge import LOOPBACK_WEBHOOKS
from tests.support.fault_load import LoadGenerator, build_echo_script, find_sends_in_flight
from tests.support.reactor import call_in_reactor

pytestmark = pytest.mark.slow


AGENT_COUNT = 6


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("profile", "scheme", "kills"),
    [(NEWER, "apiKey", 40), (OLDER, "apiKey", 30), (NEWER, "hubUAT", 30)],
    ids=["newer", "older", "hubUAT"],
)
def test_no_acknowledged_task_is_lost(new_hub, new_bridge, tmp_path, record_property, profile, scheme, kills):
    rng = random.Random(kills)
    hub = new_hub(profile)
    agents = [hub.add_agent(f"agent-{n}", build_echo_script(n)) for n in range(AGENT_COUNT)]
    bridge = new_bridge(hub, auth={"scheme": scheme}, push=LOOPBACK_WEBHOOKS)
    hub.dial_bridge(bridge)
    token = call_in_reactor(hub.hub.accounts.issue_token, hub.hub.add_user("caller@example.com"), hub.project)
    headers = {"Authorization": f"Bearer {token}"} if scheme == "hubUAT" else None
    in_flight = set()
    with LoadGenerator(agents, [bridge], headers=headers) as load:
        for _ in range(kills):
            if rng.random() < 0.8:  # otherwise kill the bridge while it is resuming turns
                load.wait_for_tasks(rng.randint(1, 12))
            time.sleep(rng.random() * 0.03)
            bridge.kill()
            read_only = sqlite3.connect(f"file:{tmp_path}/state.db?mode=ro", uri=True)
            in_flight |= find_sends_in_flight(read_only, agents)
            assert not any(token.encode() in path.read_bytes() for path in tmp_path.iterdir())
            bridge.start()
        unknown = load.verify_tasks()
    record_property("outcome", f"{len(load.sent)} tasks, {len(unknown)} unknown, {len(in_flight)} in flight")
    assert {sent.task_id for sent in unknown} <= in_flight
    with closing(sqlite3.connect(tmp_path / "state.db")) as db:
        assert db.execute("SELECT count(token) FROM bridge_lanes").fetchone() == (0,)


def test_graceful_restart_leaves_no_delivery_unknown(new_hub, new_bridge):
    hub = new_hub()
    agents = [hub.add_agent(f"agent-{n}", build_echo_script(n)) for n in range(AGENT_COUNT)]
    bridge = new_bridge(hub, push=LOOPBACK_WEBHOOKS)
    with LoadGenerator(agents, [bridge]) as load:
        for _ in range(8):
            load.wait_for_tasks(10)
            assert bridge.stop() == 0
            bridge.start()
        assert load.verify_tasks() == []
