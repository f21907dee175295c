"""Queries the operating system for the user that owns a TCP socket on this machine.

Each lookup takes the socket's own endpoint (`source`) and the endpoint that it is connected to
(`destination`). It returns None unless a process still holds that socket: Linux reports uid 0 for a socket
that its process has closed, which must not be mistaken for a socket of root.
"""

import errno
import os
import socket
import struct
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path
from typing import Any, NamedTuple

lazy import psutil  # a dependency only where there is no /proc

# From linux/netlink.h, linux/sock_diag.h and linux/inet_diag.h.
_NETLINK_SOCK_DIAG = 4
_SOCK_DIAG_BY_FAMILY = 20
_NLM_F_REQUEST = 1
_NLMSG_ERROR = 2
_ALL_STATES = 0xFFFFFFFF
_NO_COOKIE = b"\xff" * 8
_NLMSGHDR = struct.Struct("=IHHII")
_INET_DIAG_REQ_V2 = struct.Struct("=BBxxI2s2s16s16sI8s")
_INET_DIAG_MSG = struct.Struct("=xB62xII")  # idiag_state, idiag_uid, idiag_inode
_MAX_RESPONSE_BYTES = 8192
# ESTABLISHED, FIN_WAIT1 and FIN_WAIT2. With no connected match, sock_diag returns a socket in LISTEN.
_CONNECTED_STATES = (1, 4, 5)
_NOT_LOCAL_ERRNOS = (errno.EADDRNOTAVAIL, errno.ENETUNREACH, errno.EHOSTUNREACH, errno.EINVAL)


class Endpoint(NamedTuple):
    address: IPv4Address | IPv6Address
    port: int
    # The interface index of an IPv6 link-local address.
    scope_id: int = 0

    @classmethod
    def parse(cls, socket_address: tuple[Any, ...]) -> Endpoint:
        """Convert a result of `getsockname` or `getpeername`. An IPv4-mapped address becomes IPv4."""
        host, port, *ipv6_fields = socket_address
        address = ip_address(host.partition("%")[0])
        return cls(getattr(address, "ipv4_mapped", None) or address, port, *ipv6_fields[1:])

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET if self.address.version == 4 else socket.AF_INET6

    def __str__(self) -> str:
        return f"{self.address}:{self.port}" if self.address.version == 4 else f"[{self.address}]:{self.port}"


class SocketOwner(NamedTuple):
    uid: int
    # On Linux, the N of `socket:[N]` in /proc/PID/fd of each process that holds the socket. Elsewhere 0.
    inode: int = 0


def is_local_address(endpoint: Endpoint) -> bool:
    """Whether this network namespace has the endpoint's address. Sends no packet. Raises OSError."""
    if endpoint.address.is_loopback:
        return True
    host = str(endpoint.address)
    with socket.socket(endpoint.family, socket.SOCK_DGRAM) as probe:
        try:
            # With ip_nonlocal_bind any address can be bound, so the route lookup in `connect` decides:
            # IPv4 rejects a source that is not local, and IPv6 selects a local destination as the source.
            if endpoint.address.version == 4:
                probe.bind((host, 0))
                probe.connect((host, endpoint.port))
            else:
                probe.connect((host, endpoint.port, 0, endpoint.scope_id))
        except OSError as error:
            if error.errno in _NOT_LOCAL_ERRNOS:
                return False
            raise
        return Endpoint.parse(probe.getsockname()).address == endpoint.address


def query_sock_diag(source: Endpoint, destination: Endpoint) -> SocketOwner | None:
    """One hash table lookup in the Linux kernel, which does not block. Raises OSError if unavailable."""
    if message := _request_socket(source, destination):
        return _get_owner(*_INET_DIAG_MSG.unpack_from(message))
    # A kernel without tcp_diag also returns ENOENT. One with it finds this process's end of the connection.
    if not _request_socket(destination, source):
        raise OSError(errno.ENOENT, "sock_diag finds neither end of the connection")
    return None


def scan_proc_net(source: Endpoint, destination: Endpoint) -> SocketOwner | None:
    """For Linux without sock_diag. It reads every TCP socket, so call it in a thread."""
    port_suffixes = f":{source.port:04X}", f":{destination.port:04X}"
    for table_name in ("tcp", "tcp6"):
        with suppress(FileNotFoundError), Path("/proc/self/net", table_name).open() as table:
            for line in table:
                _, local, remote, state, _, _, _, uid, _, inode, *_ = line.split()
                if (
                    (local[-5:], remote[-5:]) == port_suffixes
                    and _parse_proc_address(local) == source.address
                    and _parse_proc_address(remote) == destination.address
                    and (owner := _get_owner(int(state, 16), int(uid), int(inode)))
                ):
                    return owner
    return None


def scan_processes(source: Endpoint, destination: Endpoint) -> SocketOwner | None:
    """For macOS, where only root can see the sockets of other users' processes. Call it in a thread."""
    expected = source[:2], destination[:2]
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            for connection in process.net_connections("tcp"):
                if (
                    connection.raddr
                    and (Endpoint.parse(connection.laddr)[:2], Endpoint.parse(connection.raddr)[:2])
                    == expected
                ):
                    return SocketOwner(process.uids().effective)
    return None


def get_unmapped_uid() -> int | None:
    """The uid that Linux reports for every user outside this process's user namespace, if there are any."""
    with suppress(FileNotFoundError):
        ranges = Path("/proc/self/uid_map").read_text().splitlines()
        if sum(int(line.split()[2]) for line in ranges) < 2**32 - 1:
            with suppress(OSError):
                return int(Path("/proc/sys/kernel/overflowuid").read_text())
            return 65534
    return None


def _request_socket(source: Endpoint, destination: Endpoint) -> bytes | None:
    request = _INET_DIAG_REQ_V2.pack(
        source.family,
        socket.IPPROTO_TCP,
        _ALL_STATES,
        source.port.to_bytes(2),
        destination.port.to_bytes(2),
        source.address.packed,
        destination.address.packed,
        source.scope_id or destination.scope_id,
        _NO_COOKIE,
    )
    header = _NLMSGHDR.pack(_NLMSGHDR.size + len(request), _SOCK_DIAG_BY_FAMILY, _NLM_F_REQUEST, 0, 0)
    with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, _NETLINK_SOCK_DIAG) as netlink:
        netlink.setblocking(False)  # the kernel queues the response before `send` returns
        netlink.connect((0, 0))
        netlink.send(header + request)
        response = netlink.recv(_MAX_RESPONSE_BYTES)
    payload = response[_NLMSGHDR.size :]
    if _NLMSGHDR.unpack_from(response)[1] != _NLMSG_ERROR:
        return payload
    code = -struct.unpack_from("=i", payload)[0]
    if code != errno.ENOENT:
        raise OSError(code, os.strerror(code))
    return None


def _get_owner(state: int, uid: int, inode: int) -> SocketOwner | None:
    return SocketOwner(uid, inode) if inode and state in _CONNECTED_STATES else None


def _parse_proc_address(field: str) -> IPv4Address | IPv6Address:
    """/proc/net/tcp prints an address as 32-bit words in host byte order."""
    words = struct.iter_unpack(">I", bytes.fromhex(field.partition(":")[0]))
    address = ip_address(b"".join(struct.pack("=I", *word) for word in words))
    return getattr(address, "ipv4_mapped", None) or address
