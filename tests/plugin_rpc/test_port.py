import socket
import subprocess
import sys
from ipaddress import ip_address

import grpc
import pytest
from twisted.internet.defer import Deferred
from twisted.logger import capturedLogs

from plugin_rpc import launch
from plugin_rpc import scion_broker_pb2 as pb
from plugin_rpc.broker import StructuredMessage
from plugin_rpc.errors import LinkDown, PortError
from plugin_rpc.host import dial_plugin
from plugin_rpc.methods import convert_value
from plugin_rpc.protocol_detector import HTTP2_PREFACE
from plugin_rpc.relay import GrpcBackend
from plugin_rpc.settings import split_address
from tests.support import plugin_captures
from tests.support.reactor import call_in_reactor, reactor
from tests.support.tools import ROOT
from tests.support.waiting import wait_until


def can_connect(port, protocol):
    try:
        link = call_in_reactor(dial_plugin, reactor, port.address, protocol)
    except LinkDown:
        return False
    name = call_in_reactor(link.get_info).name
    call_in_reactor(link.close)
    return name == "recorder"


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"address": "0.0.0.0:0"}, "plugin.allow_remote"),
        ({"address": ":0"}, "plugin.allow_remote"),
        ({"address": "[::]:0"}, "plugin.allow_remote"),
        ({"address": "9090"}, "not HOST:PORT"),
        ({"address": "localhost:65536"}, "not HOST:PORT"),
        ({"allowed_peers": ("hub",)}, "'hub' is not an IP address"),
        ({"id_token_audience": "https://bridge.example"}, "allowed subjects"),
        ({"id_token_subjects": ("42",)}, "an audience"),
    ],
)
def test_unsafe_or_malformed_settings_are_rejected(open_port, settings, reason):
    with pytest.raises(PortError, match=reason):
        open_port(**settings)


def test_localhost_reserves_the_port_on_ipv6_loopback_until_it_stops(open_port):
    port = open_port()
    address = "::1", split_address(port.address)[1]
    with pytest.raises(OSError, match="in use"):
        socket.create_server(address, family=socket.AF_INET6).close()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(address)
    call_in_reactor(port.stop)
    socket.create_server(address, family=socket.AF_INET6).close()


def test_hostname_resolving_to_non_loopback_address_requires_allow_remote(open_port, monkeypatch):
    requested_addresses = []

    def bind_loopback_instead(address, **_):
        requested_addresses.append(ip_address(address[0]))
        return create_server(("127.0.0.1", 0))

    create_server = socket.create_server
    address_infos = [(0, 0, 0, "", (host, 0)) for host in ("::1", "192.0.2.1")]
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: address_infos)
    monkeypatch.setattr(socket, "create_server", bind_loopback_instead)
    with pytest.raises(PortError, match="not loopback"):
        open_port("bridge.example:0")
    open_port("bridge.example:0", allow_remote=True)
    assert requested_addresses == [ip_address("192.0.2.1")]


def test_bind_error_names_address_and_stop_releases_port(open_port):
    first = open_port()
    assert can_connect(first, "grpc")
    with pytest.raises(PortError, match=f"{first.address}: Address already in use"):
        open_port(first.address)
    call_in_reactor(first.stop)
    assert can_connect(open_port(first.address), "netrpc")


@pytest.mark.parametrize("protocol", ["netrpc", "grpc"])
def test_allowed_peers_filters_by_address(open_port, protocol):
    assert can_connect(open_port(allowed_peers=("::1", " 127.0.0.1/8")), protocol)
    assert not can_connect(open_port(allowed_peers=("127.0.0.2",)), protocol)


def test_grpc_only_rejects_netrpc(open_port):
    port = open_port(grpc_only=True)
    assert (can_connect(port, "grpc"), can_connect(port, "netrpc")) == (True, False)


def test_a_stop_while_grpc_is_starting_logs_no_failure(open_port, monkeypatch):
    blockers, start = [], GrpcBackend._start_server

    async def start_when_released(backend):
        blockers.append(Deferred())
        await blockers[0]
        return await start(backend)

    monkeypatch.setattr(GrpcBackend, "_start_server", start_when_released)
    port, stopped = open_port(), []
    with capturedLogs() as logs, socket.create_connection(split_address(port.address), 30) as hub:
        hub.sendall(HTTP2_PREFACE)
        wait_until(lambda: blockers)
        call_in_reactor(lambda: [Deferred.fromCoroutine(port.stop()).addBoth(stopped.append)])
        assert hub.recv(100) == b""
        call_in_reactor(blockers[0].callback, None)
        assert wait_until(lambda: stopped) == [None]
    assert [line["log_failure"] for line in logs if "log_failure" in line] == []


def test_captured_grpc_calls_are_handled(open_port, broker):
    calls = plugin_captures.load_capture("grpc-calls.calls")
    replies = {}
    with grpc.insecure_channel(open_port().address) as channel:
        for call in calls:
            path = dict(call["request_headers"])[":path"]
            replies[path.rpartition("/")[2]] = channel.unary_unary(path)(
                bytes.fromhex(call["request_hex"])[5:]
            )
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            channel.unary_unary("/plugin.GRPCController/Shutdown")(b"")
    publishes = [call["request"] for call in calls if "message" in call["request"]]
    assert broker.published == [
        (request["topic"], convert_value(request["message"], StructuredMessage)) for request in publishes
    ]
    assert broker.configs == [{"empty": "", "external_url": "https://bridge.example"}]
    assert (
        pb.BrokerQueryResponse.FromString(replies["BrokerQuery"]).error
        == "unsupported broker query operation"
    )


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("PLUGIN_PROTOCOL_VERSIONS", "2,3", "supports plugin protocol 2,3"),
        ("PLUGIN_CLIENT_CERT", "garbage", "not a PEM certificate"),
        ("PLUGIN_UNIX_SOCKET_DIR", "/dev/null/absent", "cannot open the plugin's socket"),
    ],
)
def test_a_failed_launch_prints_no_handshake(broker, monkeypatch, capsys, name, value, reason):
    monkeypatch.setenv(name, value)
    with pytest.raises(PortError, match=reason):
        call_in_reactor(launch.serve_launched_plugin, reactor, broker, print)
    assert capsys.readouterr().out == ""


def test_stopping_a_launched_port_is_not_a_request_to_quit(broker, capsys):
    quits = []
    port = call_in_reactor(launch.serve_launched_plugin, reactor, broker, lambda: quits.append(True))
    assert capsys.readouterr().out == f"1|1|unix|{port.address}|netrpc|\n"
    with socket.socket(socket.AF_UNIX) as host:
        host.connect(port.address)
        up_to_first_callback_reply = plugin_captures.load_host_bytes("netrpc-old").partition(b"Response")[0]
        host.sendall(up_to_first_callback_reply)
        wait_until(lambda: broker.link_changes)
        call_in_reactor(port.stop)
    assert (broker.link_changes, quits) == ([True, False], [])


@pytest.mark.slow
def test_netrpc_needs_no_grpc_import():
    script = """
import sys
from tests.support.reactor import call_in_reactor, reactor
from tests.support.recording_broker import RecordingBroker
from plugin_rpc import host, launch, port, settings
port_settings = settings.PortSettings(address="localhost:0")
opened = call_in_reactor(port.open_plugin_port, reactor, RecordingBroker(), port_settings)
call_in_reactor(call_in_reactor(host.dial_plugin, reactor, opened.address).get_info)
print([name for name in ("grpc", "google.protobuf", "jwt") if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True) == "[]\n"


def test_generated_modules_match_proto_sources(tmp_path):
    names = ["scion_broker", "go_plugin"]
    protoc = [sys.executable, "-m", "grpc_tools.protoc", "-Iplugin_rpc=proto"]
    outputs = [f"--python_out={tmp_path}", f"--pyi_out={tmp_path}"]
    subprocess.run([*protoc, *outputs, *(f"plugin_rpc/{name}.proto" for name in names)], cwd=ROOT, check=True)
    for path in (f"plugin_rpc/{name}_pb2.{suffix}" for name in names for suffix in ("py", "pyi")):
        assert (ROOT / path).read_text() == (tmp_path / path).read_text()
