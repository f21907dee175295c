"""Tests the plugin port with the real go-plugin and grpc-go libraries."""

import dataclasses
import sys

import pytest

from plugin_rpc.limits import MAX_CONNECTIONS, MAX_MESSAGE_BYTES
from tests.support.go_host import GoError
from tests.support.recording_broker import FULL_MESSAGE, HEALTH
from tests.support.tools import ROOT
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run builds the host
both_protocols = pytest.mark.parametrize("protocol", ["netrpc", "grpc"])


def to_go_json(value):
    """Go matches JSON keys to field names without regard to case."""
    fields = {field.name.replace("_", ""): getattr(value, field.name) for field in dataclasses.fields(value)}
    return {
        name: to_go_json(field_value) if dataclasses.is_dataclass(field_value) else field_value
        for name, field_value in fields.items()
    }


@both_protocols
def test_all_broker_methods_round_trip(go, open_port, broker, protocol):
    hub = go.dial_plugin(open_port().address.replace("127.0.0.1", "localhost"), protocol)
    hub("publish", topic="before any Configure", message=to_go_json(FULL_MESSAGE))
    hub("publish", topic="no message")
    hub("subscribe", pattern="scion.>")
    hub("configure", config={"api_key": "clé", "empty": ""})
    assert broker.published == [("before any Configure", FULL_MESSAGE)]
    assert broker.configs[0].items() >= {"api_key": "clé", "empty": ""}.items()
    assert hub("health") == {"Status": "degraded", "Message": HEALTH.message, "Details": HEALTH.details}
    assert hub("info") == {
        "Name": "recorder",
        "Version": "1.2",
        "MinScionVersion": "0.1",
        "ChannelID": "c",
        "Capabilities": ["a"],
    }
    assert broker.link_changes == [True]


@both_protocols
def test_failures_leave_the_link_usable(go, open_port, protocol):
    hub = go.dial_plugin(open_port().address, protocol)
    with pytest.raises(GoError, match=r"rate_limit_rps is 100% naïve$"):
        hub("configure", config={"refuse": "rate_limit_rps is 100% naïve"})
    with pytest.raises(GoError, match=r"Configure failed; see the plugin's log$"):
        hub("configure", config={"crash": "a secret"})
    with pytest.raises(GoError, match=r"can't find method|Unimplemented"):
        hub("call", method="NoSuchMethod")
    hub("publish", topic="crash", message={})
    assert hub("info")["Name"] == "recorder"


@both_protocols
def test_large_and_concurrent_publishes_are_delivered(go, open_port, broker, protocol):
    hub = go.dial_plugin(open_port().address, protocol)
    large = "0123456789abcdef" * 40_000
    hub("publish", message={"Msg": large}, workers=4, count=3)
    hub("publish", message={"Msg": "small"}, workers=100, count=3)
    assert [message.msg for _, message in broker.published] == [large] * 12 + ["small"] * 300


def test_calls_over_concurrency_limit_are_queued(go, open_port, broker):
    go.dial_plugin(open_port().address, "grpc")("publish", message={"Msg": "small"}, workers=200, count=75)
    assert len(broker.published) == 15_000


@both_protocols
def test_message_over_size_limit_is_rejected(go, open_port, broker, protocol):
    port = open_port()
    hub = go.dial_plugin(port.address, protocol)
    hub("publish", message={"Msg": "x" * (MAX_MESSAGE_BYTES - 1000)})
    with pytest.raises(GoError):
        hub("publish", message={"Msg": "x" * MAX_MESSAGE_BYTES})
    assert len(broker.published) == 1
    assert go.dial_plugin(port.address, protocol)("info")["Name"] == "recorder"


def test_subscriptions_match_broker_patterns_after_hub_startup(go, open_port, broker):
    port = open_port()
    hub = go.dial_plugin(port.address, refuse_callbacks=1)
    hub("configure")
    wait_until(lambda: hub("subscriptions") == broker.patterns)
    broker.patterns = ["a.>", "b.>"]
    hub("configure")
    wait_until(lambda: hub("subscriptions") == ["a.>", "b.>"])
    broker.patterns = []
    hub("configure")
    wait_until(lambda: hub("subscriptions") == [])


def test_close_and_quit_on_stale_connection_do_not_affect_others(go, open_port, broker):
    port = open_port()
    old, new = go.dial_plugin(port.address), go.dial_plugin(port.address)
    old("configure")
    new("configure")
    old("call", method="Close")
    old("quit")
    new("ping")
    new("publish", message={})
    go.dial_plugin(port.address, "grpc")("publish", message={})
    wait_until(lambda: new("subscriptions") == broker.patterns)
    assert (len(broker.published), broker.link_changes) == (2, [True])


def test_stale_connections_are_evicted_at_connection_limit(go, open_port, broker):
    port = open_port()
    hubs = []
    for _ in range(MAX_CONNECTIONS + 2):
        hubs.append(go.dial_plugin(port.address))
        hubs[-1]("configure")
    with pytest.raises(GoError):
        hubs[0]("ping")
    go.process.kill()
    wait_until(lambda: broker.link_changes == [True, False])


def launch_plugin(go, tmp_path_factory, protocol, **options):
    temp_directory = tmp_path_factory.mktemp("tmp")
    argv = [sys.executable, "-m", "tests.plugin_rpc.launched_plugin", protocol]
    return go.launch_plugin(
        argv, protocol, env={"PYTHONPATH": ROOT, "TMPDIR": temp_directory}, **options
    ), temp_directory


@both_protocols
@pytest.mark.parametrize("auto_mtls", [False, True], ids=["plain", "AutoMTLS"])
def test_launched_plugin_serves_calls_and_exits_on_request(go, tmp_path_factory, protocol, auto_mtls):
    hub, temp_directory = launch_plugin(go, tmp_path_factory, protocol, auto_mtls=auto_mtls)
    hub("ping")
    hub("configure")
    hub("publish", message={"Msg": "x" * 1_000_000})
    assert hub("health")["Status"] == "degraded"
    assert {path.stat().st_mode & 0o777 for path in temp_directory.iterdir()} == {0o700}
    assert hub("kill") == 0
    assert list(temp_directory.iterdir()) == []


@both_protocols
def test_launched_plugin_exits_on_quit_without_prior_broker_call(go, tmp_path_factory, protocol):
    hub, _ = launch_plugin(go, tmp_path_factory, protocol)
    hub("ping")
    assert hub("kill") == 0


@both_protocols
def test_launched_plugin_exits_when_host_is_killed(go, tmp_path_factory, protocol):
    hub, temp_directory = launch_plugin(go, tmp_path_factory, protocol)
    hub("info")
    assert list(temp_directory.iterdir())
    go.process.kill()
    wait_until(lambda: not list(temp_directory.iterdir()))
