"""Tests the Python host against the plugin port, on both protocols."""

import dataclasses

import pytest
from twisted.internet.defer import Deferred, ensureDeferred
from twisted.logger import capturedLogs

from plugin_rpc.broker import BrokerError
from plugin_rpc.errors import LinkDown
from plugin_rpc.host import dial_plugin
from tests.support.reactor import call_in_reactor, reactor
from tests.support.recording_broker import FULL_MESSAGE, HEALTH, INFO
from tests.support.waiting import wait_until

both_protocols = pytest.mark.parametrize("protocol", ["netrpc", "grpc"])


@both_protocols
def test_all_broker_methods_round_trip(open_port, broker, protocol):
    lost = []
    link = call_in_reactor(dial_plugin, reactor, open_port().address, protocol, lambda: lost.append(True))
    assert broker.link_changes == []

    large = dataclasses.replace(FULL_MESSAGE, msg="0123456789" * 100_000)
    call_in_reactor(link.configure, {"key": "value"})
    call_in_reactor(link.publish, "topic", FULL_MESSAGE)
    call_in_reactor(link.publish, "large", large)
    with pytest.raises(BrokerError, match=r"^not that$"):
        call_in_reactor(link.configure, {"refuse": "not that"})
    assert call_in_reactor(link.get_info) == INFO
    assert call_in_reactor(link.check_health) == HEALTH
    assert broker.configs[0]["key"] == "value"
    assert broker.published == [("topic", FULL_MESSAGE), ("large", large)]
    wait_until(lambda: link.subscriptions == (set(broker.patterns) if protocol == "netrpc" else set()))

    call_in_reactor(link.close)
    wait_until(lambda: broker.link_changes == [True, False])
    assert lost == []


@both_protocols
def test_connection_loss_calls_on_lost_and_fails_pending_calls(open_port, broker, protocol):
    port = open_port()
    lost, outcomes = [], []
    link = call_in_reactor(dial_plugin, reactor, port.address, protocol, lambda: lost.append(True))
    broker.configure_blocker = Deferred()
    call_in_reactor(lambda: [ensureDeferred(link.configure({})).addBoth(outcomes.append)])
    wait_until(lambda: broker.configs)
    call_in_reactor(port.stop)
    wait_until(lambda: lost == [True])
    assert wait_until(lambda: outcomes)[0].check(LinkDown)
    with pytest.raises(LinkDown):
        call_in_reactor(link.get_info)
    with pytest.raises(LinkDown, match="cannot reach"):
        call_in_reactor(dial_plugin, reactor, port.address, protocol)


@pytest.mark.parametrize("patterns", [["a", "b"], []], ids=["subscribe", "unsubscribe"])
def test_close_during_subscription_callback_logs_no_failure(open_port, broker, monkeypatch, patterns):
    calls = []

    def stall_after_first_call(argument):
        calls.append(argument)
        return Deferred() if len(calls) > 1 else None

    monkeypatch.setattr("plugin_rpc.netrpc_plugin._handle_noop", stall_after_first_call)
    link = call_in_reactor(dial_plugin, reactor, open_port().address)
    broker.patterns = ["a"]
    call_in_reactor(link.configure, {})
    wait_until(lambda: link.subscriptions == {"a"})
    broker.patterns = patterns
    call_in_reactor(link.configure, {})
    wait_until(lambda: len(calls) == 2)
    with capturedLogs() as logs:
        call_in_reactor(link.close)
        wait_until(lambda: broker.link_changes == [True, False])
    assert [event["log_failure"] for event in logs if "log_failure" in event] == []
    assert link.subscriptions == {"a"}
