"""The monotonic clock and the wall clock.

- `clock.seconds()` and `clock.callLater()` are monotonic. Use them for every duration in this process.
- `get_wall_time(clock)` can step in either direction. Use it only for times that another program reads or
  writes: JWT claims, HTTP dates and timestamps in responses.
- `Database.clock` and `Transaction.now` are for times that are stored and later compared.
"""

import secrets
import time
from functools import cache
from pathlib import Path
from typing import NamedTuple

from twisted.internet.interfaces import IReactorTime

BOOT_ID_PATH = Path("/proc/sys/kernel/random/boot_id")
# Both include the time that the machine is suspended, so tokens and caches still expire on time.
_CLOCK_ID = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)
# Makes the monotonic time start at the Unix time, so that 0 is always in the distant past.
_EPOCH_OFFSET = time.time() - time.clock_gettime(_CLOCK_ID)


class Uptime(NamedTuple):
    """Processes can subtract two values of `seconds` that have the same `boot_id`."""

    boot_id: str
    seconds: float


class SystemClock:
    """A reactor mixin that replaces Twisted's time source, which is the wall clock."""

    def seconds(self) -> float:
        return time.clock_gettime(_CLOCK_ID) + _EPOCH_OFFSET

    get_wall_time = staticmethod(time.time)

    def get_uptime(self) -> Uptime:
        return Uptime(_read_boot_id(), time.clock_gettime(_CLOCK_ID))


def get_wall_time(clock: IReactorTime) -> float:
    """Return the Unix time. Twisted's own reactors and `Clock` have one time source, which is used."""
    return getattr(clock, "get_wall_time", clock.seconds)()


def get_uptime(clock: IReactorTime) -> Uptime:
    """Return the monotonic time in a form that other processes on this machine can compare."""
    return getattr(clock, "get_uptime", lambda: Uptime("", clock.seconds()))()


@cache
def _read_boot_id() -> str:
    """Where the kernel has no boot id, return a random one, which matches no other process."""
    try:
        return BOOT_ID_PATH.read_text().strip()
    except OSError:
        return secrets.token_hex(16)
