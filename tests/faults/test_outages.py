"""The bridge keeps running while a dependency fails, and recovers automatically."""

import resource
import sqlite3
from contextlib import closing, contextmanager

import pytest

from bridge.hubsim.profile import NEWER, OLDER
from tests.support.bridge import LOOPBACK_WEBHOOKS
from tests.support.fault_load import LoadGenerator, build_echo_script
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


AGENT_COUNT = 4
parametrize_profile = pytest.mark.parametrize("profile", [OLDER, NEWER], ids=["older", "newer"])


@pytest.fixture
def load_factory(new_hub, new_bridge):
    @contextmanager
    def start_load(profile=NEWER):
        hub = new_hub(profile)
        agents = [hub.add_agent(f"agent-{n}", build_echo_script(n)) for n in range(AGENT_COUNT)]
        bridge = new_bridge(hub, push=LOOPBACK_WEBHOOKS)
        hub.dialer = hub.dial_bridge(bridge)
        with LoadGenerator(agents, [bridge]) as load:
            load.wait_for_tasks(10)
            yield hub, bridge, load

    return start_load


def get_readiness(bridge):
    return bridge.http.get(f"{bridge.url}/readyz").json()


@parametrize_profile
def test_load_continues_after_hub_restart(load_factory, profile):
    with load_factory(profile) as (hub, bridge, load):
        call_in_reactor(hub.server.stop)
        wait_until(lambda: get_readiness(bridge)["hub"] == "unreachable")
        call_in_reactor(hub.server.start)
        load.wait_for_tasks(20)
        assert len(load.verify_tasks()) <= AGENT_COUNT  # the restart can interrupt one send per agent


@parametrize_profile
def test_no_task_is_lost_on_hub_5xx_timeout_or_disconnect(load_factory, profile):
    with load_factory(profile) as (hub, _, load):
        faults = hub.hub.faults
        for inject in (
            lambda: faults.inject_error(None, 503, times=8),
            lambda: faults.inject_error("send", 429, times=3, retry_after=1),
            lambda: faults.inject_error("send", 502, times=3, handled=True, text="Bad Gateway"),
            lambda: faults.inject_disconnect("send", times=3, handled=True),
            lambda: faults.inject_hang("send", times=2, handled=True),
        ):
            call_in_reactor(inject)
            wait_until(lambda: not faults.pending, 60)
            load.wait_for_tasks(10)
        assert load.verify_tasks() == []


def test_send_with_unknown_outcome_is_not_retried(load_factory):
    with load_factory() as (hub, _, load):
        call_in_reactor(hub.hub.faults.inject_error, "send", 500, times=2)
        wait_until(lambda: not hub.hub.faults.pending)
        assert len(load.verify_tasks()) == 2


@parametrize_profile
def test_tasks_complete_without_plugin_connection_or_message_stream(load_factory, profile):
    with load_factory(profile) as (hub, bridge, load):
        hub.hub.streams_enabled = False
        call_in_reactor(hub.hub.end_streams)
        call_in_reactor(hub.dialer.stop)
        load.wait_for_tasks(20)
        assert get_readiness(bridge) | {"broker": "disconnected", "status": "ready"} == get_readiness(bridge)
        assert load.verify_tasks() == []


@contextmanager
def lock_database(bridge):
    with closing(sqlite3.connect(bridge.settings["state"]["database"], timeout=60)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        yield


@contextmanager
def simulate_full_disk(bridge):
    if not hasattr(resource, "prlimit"):
        pytest.skip("needs Linux")
    unlimited = resource.RLIM_INFINITY
    resource.prlimit(bridge.process.pid, resource.RLIMIT_FSIZE, (0, unlimited))
    yield
    resource.prlimit(bridge.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))


@pytest.mark.parametrize("fault", [lock_database, simulate_full_disk])
def test_unwritable_database_returns_503_and_recovers(load_factory, fault):
    with load_factory() as (_, bridge, load):
        with fault(bridge):
            message = {"messageId": "refused", "role": "ROLE_USER", "parts": [{"text": "hi"}]}
            response = bridge.call_rpc("SendMessage", {"message": message})
            assert response.status_code == 503
            assert "database" in response.json()["error"]["message"]
            assert get_readiness(bridge)["database"] == "not writable"
        load.wait_for_tasks(20)
        assert get_readiness(bridge)["status"] == "ready"
        assert load.verify_tasks() == []
