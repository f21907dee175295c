"""Listening sockets, bound by this process or inherited from systemd."""

import errno
import os
import resource
import socket
from collections.abc import Sequence
from contextlib import suppress

from bridge.config.addresses import split_address
from bridge.config.errors import ConfigError

# After a restart, all subscribers reconnect simultaneously.
BACKLOG = 4096
_WILDCARD_HOSTS = ("", "::", "0.0.0.0")


def bind_listener(address: str, key: str) -> socket.socket:
    host, port = split_address(address)
    is_dual_stack = host in ("", "::") and socket.has_dualstack_ipv6()
    try:
        listener = socket.create_server(
            ("127.0.0.1" if host == "localhost" else host, port),
            family=socket.AF_INET6 if is_dual_stack or ":" in host else socket.AF_INET,
            dualstack_ipv6=is_dual_stack,
        )
    except OSError as error:
        reason = (
            os.strerror(error.errno) if error.errno and error.errno > 0 else "the host name does not resolve"
        )
        if error.errno == errno.EADDRINUSE:
            reason += ". Stop the program that has it, or choose another port"
        raise ConfigError(key, f"cannot listen on {address}: {reason}") from None
    listener.setblocking(False)
    return listener


def match_inherited_sockets(
    inherited_sockets: Sequence[socket.socket], addresses: dict[str, str]
) -> dict[str, socket.socket]:
    """Map each setting in `addresses` to the inherited socket that listens on its address.

    Access control is derived from the settings, so a socket on any other address raises ConfigError.
    """
    matched: dict[str, socket.socket] = {}
    for listener in inherited_sockets:
        is_tcp = listener.family in (socket.AF_INET, socket.AF_INET6) and listener.type == socket.SOCK_STREAM
        key = next((key for key in addresses if is_tcp and _is_listening_at(listener, addresses[key])), None)
        if key is None:
            actual = (
                "port {1} of {0}".format(*listener.getsockname()) if is_tcp else "something other than TCP"
            )
            expected = " and ".join(f"{key} is {address}" for key, address in addresses.items())
            raise ConfigError(
                "ListenStream",
                f"systemd listens on {actual}, but {expected}. Make the socket unit and the YAML agree",
            )
        matched[key] = listener
        addresses = {other: address for other, address in addresses.items() if other != key}
    return matched


def _is_listening_at(listener: socket.socket, address: str) -> bool:
    host, port = split_address(address)
    bound_host, bound_port = listener.getsockname()[:2]
    if bound_port != port:
        return False
    if not host:
        return bound_host in _WILDCARD_HOSTS
    try:
        return any(address_info[4][0] == bound_host for address_info in socket.getaddrinfo(host, port))
    except OSError:
        return False


def get_local_url(listener: socket.socket, *, tls: bool) -> str:
    host, port = listener.getsockname()[:2]
    name = "localhost" if host in _WILDCARD_HOSTS else f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{name}:{port}"


def raise_file_limit() -> None:
    """Raise the soft RLIMIT_NOFILE (usually 1,024) to the hard limit: each stream uses a file descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
