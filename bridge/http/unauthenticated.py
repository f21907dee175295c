"""Selects the connection to evict when a port reaches its connection limit."""

from collections import OrderedDict
from typing import Protocol

# An address with this many unauthenticated connections replaces its own before those of other addresses.
MAX_PROTECTED_PER_ADDRESS = 16


class _HasAddress(Protocol):
    address: str


class UnauthenticatedConnections[T: _HasAddress]:
    """The open connections on which no request has been authenticated, oldest first."""

    def __init__(self) -> None:
        self._opened_at: OrderedDict[T, float] = OrderedDict()
        self._by_address: dict[str, OrderedDict[T, None]] = {}

    def add(self, connection: T, now: float) -> None:
        self._opened_at[connection] = now
        self._by_address.setdefault(connection.address, OrderedDict())[connection] = None

    def discard(self, connection: T) -> None:
        if self._opened_at.pop(connection, None) is not None:
            same_address = self._by_address[connection.address]
            del same_address[connection]
            if not same_address:
                del self._by_address[connection.address]

    def find_evictable(self, new_address: str, opened_before: float, max_count: int) -> T | None:
        """Return the connection that a new one from `new_address` replaces, if there is one.

        Up to `max_count` connections are kept until `opened_before` passes their opening time, so that
        they can send their first request.
        """
        if not self._opened_at:
            return None
        oldest, opened_at = next(iter(self._opened_at.items()))
        if len(self._opened_at) <= max_count:
            return oldest if opened_at < opened_before else None
        same_address = self._by_address.get(new_address, ())
        return next(iter(same_address)) if len(same_address) >= MAX_PROTECTED_PER_ADDRESS else oldest
