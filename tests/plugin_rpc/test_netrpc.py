"""The plugin's net/rpc side on in-memory transports and a fake clock."""

from collections import defaultdict
from random import Random

import pytest
from twisted.internet.defer import Deferred, ensureDeferred
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport

from plugin_rpc import gob, limits, methods, yamux
from plugin_rpc.broker import BrokerError, Conversation, StructuredMessage
from plugin_rpc.mux import MuxConnection, RpcServer
from plugin_rpc.netrpc import Method
from plugin_rpc.protocol_detector import HTTP2_PREFACE, ProtocolDetector
from plugin_rpc.service import Service
from plugin_rpc.settings import PortSettings
from tests.support import plugin_captures


@pytest.fixture
def detector(broker):
    return ProtocolDetector(Clock(), Service(broker), PortSettings())


def accept_connection(detector):
    connection = detector.buildProtocol(None)
    connection.makeConnection(StringTransport())
    return connection


def drain_output(protocol):
    output = protocol.transport.value()
    protocol.transport.clear()
    return output


class Host:
    def __init__(self, detector):
        self.plugin_connection = accept_connection(detector)
        self.host_connection = MuxConnection(Clock(), client=True)
        self.host_connection.makeConnection(StringTransport())
        self.control, _, _ = (self.host_connection.open_stream() for _ in range(3))
        self.plugin = self.host_connection.dial_server(
            self.call_method(methods.DISPENSE, "broker", self.control)[0]
        )

    def pump_transports(self):
        self.host_connection.dataReceived(drain_output(self.plugin_connection))
        while data := drain_output(self.host_connection):
            self.plugin_connection.dataReceived(data)
            self.host_connection.dataReceived(drain_output(self.plugin_connection))

    def call_method(self, method, argument, client=None):
        """Return a list that receives the reply or the error message."""
        outcome = []
        call = ensureDeferred((client or self.plugin).call_method(method, argument))
        call.addErrback(lambda failure: failure.getErrorMessage()).addCallback(outcome.append)
        self.pump_transports()
        return outcome

    def register_callbacks(self, request, cancel=None):
        handlers = {methods.REQUEST_SUBSCRIPTION: request, methods.CANCEL_SUBSCRIPTION: cancel}
        self.host_connection.register_server(1, lambda send: RpcServer(send, handlers))
        return self.call_method(methods.CONFIGURE, {"Config": {"_host_callbacks": "true"}})

    @property
    def is_disconnected(self):
        return self.plugin_connection.transport.disconnecting


def decode_values_by_stream(output):
    streams = defaultdict(bytes)
    while output:
        _, kind, _, stream, length = yamux.HEADER.unpack_from(output)
        end = yamux.HEADER.size + (length if kind == yamux.DATA else 0)
        streams[stream] += output[yamux.HEADER.size : end]
        output = output[end:]
    return {
        stream: list(gob.Decoder().receive_data(data[0 if stream == 1 else 4 :]))
        for stream, data in streams.items()
    }


def replay_capture(detector, name, step=None):
    broker = detector.service.broker
    broker.patterns = ["scion.project.p1.user.>"]
    connections = defaultdict(lambda: accept_connection(detector))
    for read in plugin_captures.load_capture(f"{name}.tcp"):
        if read["dir"] == "h2p" and (data := bytes.fromhex(read.get("hex", ""))):
            for offset in range(0, len(data), step or len(data)):
                connections[read["conn"]].dataReceived(data[offset : offset + (step or len(data))])
            detector.reactor.advance(1)
            if broker.published and broker.published[-1][0] == "test.cancel":
                broker.patterns = []
                detector.service.refresh_subscriptions()
    return {
        number: decode_values_by_stream(drain_output(connection))
        for number, connection in connections.items()
    }


@pytest.mark.parametrize("name", plugin_captures.NETRPC)
def test_replies_match_captured_replies(detector, name):
    actual_values = replay_capture(detector, name)
    for stream in plugin_captures.load_capture(f"{name}.gob"):
        if stream["dir"] == "p2h":
            expected, actual = (
                plugin_captures.get_stream_values(stream),
                actual_values[stream["conn"]][stream["stream"]],
            )
            for header in expected[::2]:
                if header.get("Error") == "refused on purpose":
                    del header["Error"]
            assert actual[::2] == expected[::2]
            if stream["role"] != "plugin":
                assert actual == expected


@pytest.mark.parametrize("step", [None, 1])
def test_captured_messages_are_delivered_to_broker(detector, broker, step):
    replay_capture(detector, "netrpc-new", step)
    _, full, empty, malformed = (message for _, message in broker.published[:4])
    assert (full.msg, full.recipient_id, full.thread_id) == ('héllo 世界 🎉\n"q"\x00end', "u-1", "th-1")
    assert (full.attachments, full.delivery_text) == (("/workspace/a.txt", "", "b.png"), "rendered")
    assert full.conversation == Conversation(
        surface="native", external_ref="x", parent_ref="y", display_name="Z"
    )
    assert empty == StructuredMessage()
    assert (malformed.version, malformed.msg) == (-3, "cut \ufffd")


def test_corrupt_input_does_not_affect_other_connections(detector):
    random = Random(3)
    data = plugin_captures.load_host_bytes("netrpc-new")
    unaffected_host = Host(detector)
    for _ in range(300):
        connection = accept_connection(detector)
        connection.dataReceived(plugin_captures.corrupt_bytes(data, random))
        connection.connectionLost()
    assert unaffected_host.call_method(methods.GET_INFO, {})[0]["Info"]["Name"] == "recorder"
    assert len(detector.reactor.getDelayedCalls()) == 1


def test_invalid_arguments_are_rejected_and_stream_stays_usable(detector, broker):
    host = Host(detector)
    mistyped_method = Method("Plugin.Publish", gob.Struct(Msg=gob.Struct(Sender=gob.INT)))
    assert (
        "Expected `str`, got `int` - at `$.sender`"
        in host.call_method(mistyped_method, {"Msg": {"Sender": 1}})[0]
    )
    assert "malformed" in host.call_method(Method("Plugin.Configure", gob.STRING), "text")[0]
    assert host.call_method(methods.DISPENSE, "other", host.control) == ["unknown plugin type: other"]
    assert host.call_method(methods.CONFIGURE, {"Config": {"refuse": ""}}) == [
        "Plugin.Configure was rejected"
    ]
    assert host.call_method(methods.PUBLISH, {"Msg": {}}) == [{}]
    assert broker.published == [("", StructuredMessage())]


def test_configure_calls_are_serialized_without_blocking_other_calls(detector, broker):
    host = Host(detector)
    blocker = broker.configure_blocker = Deferred()
    count = limits.MAX_QUEUED_CONFIGURES + 1
    replies = [host.call_method(methods.CONFIGURE, {"Config": {"n": str(n)}}) for n in range(count)]
    assert host.call_method(methods.CONFIGURE, {}) == ["too many Configure calls are waiting"]
    assert host.call_method(methods.PUBLISH, {"Msg": {}}) == [{}]
    assert (len(broker.configs), replies) == (1, [[]] * count)
    blocker.callback(None)
    host.pump_transports()
    assert [config["n"] for config in broker.configs] == list(map(str, range(count)))
    assert replies == [[{}]] * count


def test_subscriptions_are_retried_with_back_off_until_the_connection_ends(detector):
    attempts = []

    def reject_subscription(_):
        attempts.append(detector.reactor.seconds())
        raise BrokerError("host callbacks not yet available")

    host = Host(detector)
    assert host.register_callbacks(reject_subscription) == [{}]
    for _ in range(100):
        detector.reactor.advance(1)
        host.pump_transports()
    assert attempts == [0, 1, 3, 7, 15, 31, 61, 91]
    host.plugin_connection.connectionLost()
    assert detector.reactor.getDelayedCalls() == []


def test_callbacks_use_newest_open_connection(detector, broker):
    old, new = Host(detector), Host(detector)
    requests = {old: [], new: []}
    broker.patterns = []
    for host in (old, new):
        host.register_callbacks(requests[host].append)
    broker.patterns = ["a"]
    detector.service.refresh_subscriptions()
    old.pump_transports(), new.pump_transports()
    assert requests == {old: [], new: [{"Pattern": "a"}]}
    new.plugin_connection.connectionLost()
    old.pump_transports()
    assert requests[old] == [{"Pattern": "a"}]


def test_only_a_broker_call_counts_as_a_link(detector, broker):
    first, second = Host(detector), Host(detector)
    assert first.call_method(methods.PING, True, first.control) == [{}]
    assert broker.link_changes == []
    for host in (first, second):
        host.call_method(methods.HEALTH_CHECK, {})
    first.plugin_connection.connectionLost()
    assert broker.link_changes == [True]
    second.plugin_connection.connectionLost()
    assert broker.link_changes == [True, False]


def test_connection_limit_evicts_unlinked_then_least_recently_used(detector):
    hosts = [Host(detector) for _ in range(limits.MAX_CONNECTIONS)]
    *linked, unlinked_host = hosts
    for host in [*linked, linked[0]]:
        host.call_method(methods.GET_INFO, {})
    Host(detector).call_method(methods.GET_INFO, {})
    assert [host for host in hosts if host.is_disconnected] == [unlinked_host]
    Host(detector)
    assert [host for host in hosts if host.is_disconnected] == [linked[1], unlinked_host]


def test_keepalive_disconnects_unresponsive_host_but_not_idle_host(detector):
    idle, unresponsive = Host(detector), Host(detector)
    unresponsive.pump_transports()
    for _ in range(2):
        detector.reactor.advance(limits.KEEPALIVE_INTERVAL)
        idle.pump_transports()
    assert (idle.is_disconnected, unresponsive.is_disconnected) == (False, True)


def test_a_host_that_never_reads_is_dropped(detector, monkeypatch):
    monkeypatch.setattr("plugin_rpc.mux.MAX_UNSENT_BYTES", 1000)
    host = Host(detector)
    pings = yamux.HEADER.pack(0, yamux.PING, yamux.SYN, 0, 0) * 100
    host.plugin_connection.dataReceived(pings)
    assert not host.is_disconnected
    host.plugin_connection.transport.producer.pauseProducing()
    host.plugin_connection.dataReceived(pings)
    assert host.is_disconnected


@pytest.mark.parametrize("preface", [b"POST / HTTP/1.1\r\n", b"\x16\x03\x01", b"PRI * HTTP/1.1"])
def test_unknown_protocol_is_disconnected_without_response(detector, preface):
    connection = accept_connection(detector)
    for offset in range(len(preface)):
        if not connection.transport.disconnecting:
            connection.dataReceived(preface[offset : offset + 1])
    assert (connection.transport.disconnecting, drain_output(connection)) == (True, b"")


def test_incomplete_preface_times_out(detector):
    connection = accept_connection(detector)
    connection.dataReceived(HTTP2_PREFACE[:-1])
    assert not connection.transport.disconnecting
    detector.reactor.advance(limits.PREFACE_TIMEOUT)
    assert (connection.transport.disconnecting, drain_output(connection)) == (True, b"")
