"""Runs as a subprocess of a go-plugin host, which reads the plugin's address from one line on stdout."""

import os
from collections.abc import Callable
from tempfile import TemporaryDirectory
from typing import Any

from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IProtocolFactory

from plugin_rpc.broker import Broker
from plugin_rpc.errors import PortError
from plugin_rpc.port import PluginPort
from plugin_rpc.protocol_detector import ProtocolDetector
from plugin_rpc.service import Service
from plugin_rpc.settings import PortSettings, WireProtocol
lazy from plugin_rpc import tls

COOKIE_NAME = "SCION_PLUGIN"
COOKIE_VALUE = "scion-plugin-v1"
CORE_VERSION = "1"
APP_VERSION = "1"


def is_launched_by_host() -> bool:
    return os.environ.get(COOKIE_NAME) == COOKIE_VALUE


async def serve_launched_plugin(
    reactor: Any, broker: Broker, on_quit: Callable[[], None], protocol: WireProtocol = "netrpc"
) -> PluginPort:
    """Listen on a private socket and print the handshake line, which must be the first output on stdout.

    `on_quit` is called once, when the host requests an exit or disconnects. The process then has two
    seconds to stop the port and exit.
    """
    host_versions = os.environ.get("PLUGIN_PROTOCOL_VERSIONS", APP_VERSION)
    if APP_VERSION not in host_versions.split(","):
        raise PortError(
            f"the host supports plugin protocol {host_versions} (PLUGIN_PROTOCOL_VERSIONS), "
            f"and this plugin supports {APP_VERSION}"
        )
    detector = ProtocolDetector(reactor, Service(broker, on_quit), PortSettings(grpc_only=protocol == "grpc"))
    factory: IProtocolFactory = detector
    certificate = ""
    if host_certificate := os.environ.get("PLUGIN_CLIENT_CERT"):
        factory, certificate = tls.wrap_with_auto_mtls(reactor, host_certificate, detector)
    try:
        socket_directory = TemporaryDirectory(
            prefix="plugin", dir=os.environ.get("PLUGIN_UNIX_SOCKET_DIR") or None
        )
        path = f"{socket_directory.name}/socket"
        listener = reactor.listenUNIX(path, factory, mode=0o600)
    except (OSError, CannotListenError) as error:
        raise PortError(f"cannot open the plugin's socket: {error}") from None
    print(CORE_VERSION, APP_VERSION, "unix", path, protocol, certificate, sep="|", flush=True)
    return PluginPort(path, listener, detector, socket_directory.cleanup)
