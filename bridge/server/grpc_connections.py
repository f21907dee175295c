"""Closes single connections of the gRPC port.

grpcio has no API for that, or for cancelling a call from the server, and `abort` blocks on a message that
the client does not read. This module scans the process's descriptors for the socket and shuts it down, which
grpcio handles like a peer's disconnect.
"""

import asyncio
import os
import socket
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address
from itertools import batched

from twisted.internet.interfaces import IReactorTime
from txaio.tx import make_logger

from bridge.config.addresses import split_address
from bridge.scheduling.throttled_warning import ThrottledWarning

log = make_logger()

MIN_SCAN_INTERVAL = 0.5
# The interval grows with the number of descriptors, which keeps scans near 1% of a core.
SCAN_INTERVAL_PER_DESCRIPTOR = 0.0005
DESCRIPTORS_PER_ITERATION = 200
# Fractions of the connection limit at which eviction starts and stops.
HIGH_WATERMARK, LOW_WATERMARK = 0.75, 0.5

type Host = IPv4Address | IPv6Address
type Endpoint = tuple[Host, int]


class GrpcConnections:
    """Peers are `HOST:PORT` strings, as grpcio reports them."""

    def __init__(self, clock: IReactorTime, get_limit: Callable[[], int]) -> None:
        self._get_limit = get_limit
        self._port = 0
        self._hosts: set[Host] = set()
        self._authenticated_peers: set[str] = set()
        self._peers_to_close: set[str] = set()
        self._close_requested = asyncio.Event()
        # The unauthenticated connections of the previous scan, oldest first.
        self._unauthenticated: list[Endpoint] = []
        self._eviction_warning = ThrottledWarning(
            clock,
            "The gRPC port has {open_count} of at most {limit} connections. Closing those that have not "
            "authenticated, such as one from {address}. See limits.connections and `ulimit -n`",
        )

    def record_authentication(self, peer: str) -> None:
        self._authenticated_peers.add(peer)

    def close_connection(self, peer: str) -> None:
        self._peers_to_close.add(peer)
        self._close_requested.set()

    async def monitor_port(self, address: str) -> None:
        """Scan and evict connections to the listen address `address` until cancelled."""
        host, self._port = split_address(address)
        resolved = await asyncio.get_running_loop().getaddrinfo(host, self._port)
        self._hosts = {_parse_host(str(entry[4][0])) for entry in resolved}
        interval = MIN_SCAN_INTERVAL
        scanned_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(scanned_at + interval - time.monotonic()):
                    await self._close_requested.wait()
            try:
                descriptors = [descriptor async for descriptor in _iter_descriptors()]
                if self._close_requested.is_set():
                    await self._close_requested_peers(descriptors)
                if time.monotonic() >= scanned_at + interval:
                    await self._evict_unauthenticated(descriptors)
                    scanned_at = time.monotonic()
                interval = max(MIN_SCAN_INTERVAL, len(descriptors) * SCAN_INTERVAL_PER_DESCRIPTOR)
            except OSError as error:
                log.debug("Cannot list the gRPC port's connections: {error}", error=str(error))
                await asyncio.sleep(interval)

    async def _close_requested_peers(self, descriptors: list[int]) -> None:
        self._close_requested.clear()
        peers, self._peers_to_close = self._peers_to_close, set()
        connections = await self._find_connections(descriptors)
        for endpoint in connections.keys() & map(_parse_peer, peers):
            self._shut_down_socket(connections[endpoint], endpoint)

    async def _evict_unauthenticated(self, descriptors: list[int]) -> None:
        """Near the limit, close connections that were already unauthenticated in the previous scan."""
        limit = self._get_limit()
        previous, self._unauthenticated = self._unauthenticated, []
        if max(len(descriptors), len(self._authenticated_peers)) <= limit * HIGH_WATERMARK:
            return
        known_peers = set(self._authenticated_peers)
        # Listed again, so that it includes the connection of every peer in `known_peers`.
        connections = await self._find_connections([descriptor async for descriptor in _iter_descriptors()])
        candidates = dict(connections)
        for peers in batched(list(self._authenticated_peers), DESCRIPTORS_PER_ITERATION, strict=False):
            for peer in peers:
                if candidates.pop(_parse_peer(peer), None) is None and peer in known_peers:
                    self._authenticated_peers.discard(peer)
            await asyncio.sleep(0)
        evictable = [endpoint for endpoint in previous if endpoint in candidates]
        self._unauthenticated = list(dict.fromkeys([*evictable, *candidates]))
        if len(connections) > limit * HIGH_WATERMARK:
            for endpoint in evictable[: len(connections) - int(limit * LOW_WATERMARK)]:
                self._eviction_warning.report(
                    open_count=len(connections), limit=limit, address=str(endpoint[0])
                )
                self._shut_down_socket(connections[endpoint], endpoint)
                await asyncio.sleep(0)

    async def _find_connections(self, descriptors: list[int]) -> dict[Endpoint, int]:
        connections: dict[Endpoint, int] = {}
        for batch in batched(descriptors, DESCRIPTORS_PER_ITERATION, strict=False):
            connections |= {peer: descriptor for descriptor in batch if (peer := self._get_peer(descriptor))}
            await asyncio.sleep(0)
        return connections

    def _get_peer(self, descriptor: int) -> Endpoint | None:
        """Return the peer if `descriptor` is a connection to this port. The descriptor stays open."""
        with suppress(OSError):
            connection = socket.socket(fileno=descriptor)
            try:
                if connection.family in (socket.AF_INET, socket.AF_INET6):
                    host, port = connection.getsockname()[:2]
                    if port == self._port and self._is_listen_host(_parse_host(host)):
                        host, port = connection.getpeername()[:2]
                        return _parse_host(host), port
            finally:
                connection.detach()
        return None

    def _is_listen_host(self, host: Host) -> bool:
        return host in self._hosts or any(listen_host.is_unspecified for listen_host in self._hosts)

    def _shut_down_socket(self, descriptor: int, peer: Endpoint) -> None:
        """grpcio's threads can close and reuse `descriptor` at any time, so a duplicate is checked and used.

        The first check keeps it from duplicating a SQLite file, whose locks the close would drop.
        """
        if self._get_peer(descriptor) == peer:
            with (
                suppress(OSError),
                socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as duplicate,
            ):
                if self._get_peer(duplicate.fileno()) == peer:
                    duplicate.shutdown(socket.SHUT_RDWR)


async def _iter_descriptors() -> AsyncIterator[int]:
    with os.scandir("/dev/fd") as entries:
        for batch in batched(entries, DESCRIPTORS_PER_ITERATION, strict=False):
            for entry in batch:
                yield int(entry.name)
            await asyncio.sleep(0)


def _parse_peer(peer: str) -> Endpoint:
    host, port = split_address(peer)
    return _parse_host(host), port


def _parse_host(text: str) -> Host:
    """Normalize `text`. grpcio and Python format IPv4-mapped addresses and scope ids differently."""
    host = ip_address(text.partition("%")[0])
    return getattr(host, "ipv4_mapped", None) or host
