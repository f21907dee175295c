"""Which OS users can use the plugin port of the real command, and the audit line for Configure."""

import re
import socket
import struct
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from plugin_rpc import yamux
from plugin_rpc.broker import BrokerError
from plugin_rpc.errors import LinkDown
from plugin_rpc.host import dial_plugin
from plugin_rpc.limits import MAX_CONNECTIONS
from plugin_rpc.settings import split_address
from tests.support.bridge import API_KEY, COMMAND, get_answer_text
from tests.support.commands import read_log_records
from tests.support.os_users import (
    NOBODY_UID,
    create_socket_as_user,
    enter_network_namespace,
    forward_as_user,
    require_root,
    run_ip,
)
from tests.support.reactor import call_in_reactor, reactor
from tests.support.socket_activation import SERVICE, SocketActivator
from tests.support.tools import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


PROTOCOLS = ["netrpc", "grpc"]
NEW_KEY = "new-key-0123456789-0123456789-0123456789"
PING = yamux.HEADER.pack(0, yamux.PING, yamux.SYN, 0, 0)
REJECTION = "OS user nobody (uid 65534) is not allowed. To allow it, add nobody to plugin.allowed_users"


def push_settings(address, protocol, config):
    link = call_in_reactor(dial_plugin, reactor, address, protocol)
    try:
        call_in_reactor(link.configure, config)
    finally:
        # The host logs a failure if it closes while the bridge is still requesting its two subscriptions.
        wait_until(lambda: protocol == "grpc" or len(link.subscriptions) == 2)
        call_in_reactor(link.close)


def is_ping_answered(client, address):
    with client, suppress(ConnectionError):
        client.connect(address)
        client.sendall(PING)
        return bool(client.recv(100))
    return False


def count_log_lines(bridge, text):
    return sum(text in line for line in bridge.log.splitlines())


def list_configure_audits(bridge):
    return [record for record in read_log_records(bridge) if record.get("action") == "configure"]


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_another_os_user_cannot_configure_the_bridge(new_hub, new_bridge, protocol):
    bridge = new_bridge(new_hub())
    with forward_as_user(NOBODY_UID, bridge.plugin_address) as address, pytest.raises(LinkDown):
        push_settings(address, protocol, {"api_key": NEW_KEY})
    assert bridge.wait_for_log(REJECTION)["level"] == "warn"
    assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
    readiness = bridge.http.get(f"{bridge.url}/readyz")
    assert readiness.status_code == 503 and "never dialed" in readiness.text


@pytest.mark.parametrize(("protocol", "user"), [("netrpc", "nobody"), ("grpc", NOBODY_UID)])
def test_an_allowed_user_configures_the_bridge_and_is_audited(new_hub, new_bridge, protocol, user):
    bridge = new_bridge(new_hub(), plugin={"allowed_users": [user]})
    config = {"api_key": NEW_KEY, "provider_org": "Example", "push_retry_max": "3"}
    with forward_as_user(NOBODY_UID, bridge.plugin_address) as address:
        push_settings(address, protocol, config)
    push_settings(bridge.plugin_address, protocol, config)
    with pytest.raises(BrokerError, match="uat_cache_ttl"):
        push_settings(bridge.plugin_address, protocol, {"uat_cache_ttl": "1h"})
    assert [
        (record["who"], record["address"], record["outcome"], record.get("changed_keys"))
        for record in list_configure_audits(bridge)
    ] == [
        ("user:nobody", "127.0.0.1", "applied", ["api_key", "provider_org"]),
        ("user:root", "127.0.0.1", "applied", []),
        ("user:root", "127.0.0.1", "rejected", None),
    ]
    assert NEW_KEY not in bridge.log and API_KEY not in bridge.log
    assert not is_ping_answered(create_socket_as_user(54321), split_address(bridge.plugin_address))


def test_rejected_connections_do_not_displace_the_hub_or_change_readiness(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub)
    link = hub.dial_bridge(bridge).link
    before = bridge.http.get(f"{bridge.url}/readyz")
    with ExitStack() as clients:
        for _ in range(2 * MAX_CONNECTIONS):
            client = clients.enter_context(create_socket_as_user(NOBODY_UID))
            with suppress(ConnectionResetError):
                client.connect(split_address(bridge.plugin_address))
        wait_until(lambda: count_log_lines(bridge, REJECTION) == 2 * MAX_CONNECTIONS)
    after = bridge.http.get(f"{bridge.url}/readyz")
    assert (after.status_code, after.text) == (200, before.text)
    assert call_in_reactor(link.get_info).name == "scion-a2a-bridge"


def test_connections_queued_on_a_systemd_socket_are_checked(new_hub, new_bridge):
    """The kernel reports uid 0 for a closed socket, and the endpoints of a reset one can be reused."""
    unit = SocketActivator(new_bridge(new_hub(), start=False))
    address = unit.sockets[1].getsockname()
    with unit.sockets[0], unit.sockets[1], socket.socket() as own_client:
        for is_reset in (False, True):
            with create_socket_as_user(NOBODY_UID) as client:
                client.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", is_reset, 0))
                client.bind(("127.0.0.1", 0))
                client.connect(address)
                client.sendall(b"not a plugin protocol")
                source_address = client.getsockname()
        own_client.bind(source_address)
        own_client.connect(address)
        unit.start_bridge()
        own_client.sendall(PING)
        assert own_client.recv(100)
        assert not is_ping_answered(create_socket_as_user(NOBODY_UID), address)
    assert count_log_lines(unit.bridge, "its OS user cannot be determined") == 2
    assert "it uses neither" not in unit.bridge.log


def test_the_service_unit_allows_sock_diag():
    assert "AF_NETLINK" in re.search(r"^RestrictAddressFamilies=(.*)", SERVICE.read_text(), re.M)[1].split()


@pytest.mark.parametrize("allow_nonlocal_bind", ["0", "1"])
def test_every_address_of_this_machine_is_checked_and_remote_peers_are_not(
    new_hub, new_bridge, allow_nonlocal_bind
):
    hub = new_hub()
    local_hosts = ["127.0.0.1", "127.0.0.9", "198.51.100.1", "198.51.100.3", "::1", "2001:db8::1"]
    local_hosts += ["::ffff:127.0.0.1", "::ffff:198.51.100.1", "fe80::1%local0"]
    with enter_network_namespace(), ExitStack() as sockets:
        for version in ("ipv4", "ipv6"):
            Path(f"/proc/sys/net/{version}/ip_nonlocal_bind").write_text(allow_nonlocal_bind)
        with enter_network_namespace() as bridge_namespace:
            run_ip(
                f"link add remote0 type veth peer name local0 netns {bridge_namespace}",
                "address add 198.51.100.2/24 dev remote0",
                "address add 2001:db8::2/64 dev remote0 nodad",
                "link set remote0 up",
            )
            remote_clients = {
                host: sockets.enter_context(create_socket_as_user(NOBODY_UID, family))
                for host, family in (("198.51.100.1", socket.AF_INET), ("2001:db8::1", socket.AF_INET6))
            }
        run_ip(
            *(f"address add 198.51.100.{index}/24 dev local0" for index in (1, 3)),
            *(f"address add {host}/64 dev local0 nodad" for host in ("2001:db8::1", "fe80::1")),
            "link set local0 up",
        )
        bridge = new_bridge(hub, plugin={"listen_address": ":0", "allow_remote": True})
        port = split_address(bridge.plugin_address)[1]
        for host in local_hosts:
            family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            for uid in (0, NOBODY_UID):
                client = create_socket_as_user(uid, family)
                client.bind((address[0], 0, *address[2:]))
                assert is_ping_answered(client, address) == (uid == 0), (host, uid)
        for host, client in remote_clients.items():
            assert is_ping_answered(client, (host, port)), host
    assert count_log_lines(bridge, REJECTION) == len(local_hosts)


def test_users_outside_the_user_namespace_are_not_treated_as_nobody(new_hub, new_bridge):
    require_root()
    bridge = new_bridge(new_hub(), start=False, plugin={"allowed_users": ["nobody"]})
    bridge.write_config()
    command = [require_program("unshare"), "--map-root-user", COMMAND, "--config", bridge.config_path]
    with bridge.log_path.open("wb") as log:
        bridge.process = subprocess.Popen(command, stderr=log, env={})
    wait_until(lambda: "Serving A2A" in bridge.log, 60)
    address = split_address(re.search(r'"plugin":"(.*?)"', bridge.log)[1])
    assert is_ping_answered(create_socket_as_user(0), address)
    assert not is_ping_answered(create_socket_as_user(54321), address)
    assert "not mapped into the user namespace" in bridge.log
