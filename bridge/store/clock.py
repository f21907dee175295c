"""Store time: the timeline of every stored time from which a duration is derived.

It starts at the Unix time when the database is created, and then advances with the monotonic clock, so a
step of the wall clock does not move it. The row in `bridge_clock` carries it across restarts and replicas.
"""

from collections.abc import Callable, Sequence

from twisted.internet.interfaces import IDelayedCall, IReactorTime
from zope.interface import implementer

from bridge.scheduling.clock import get_uptime, get_wall_time
from bridge.store.transaction import Transaction


@implementer(IReactorTime)
class StoreClock:
    """The reactor's monotonic clock plus an offset. `server_time_sql` is `Engine.server_time_sql`."""

    def __init__(self, reactor: IReactorTime, server_time_sql: str) -> None:
        self._reactor = reactor
        # Replicas' wall clocks can differ, so the database server's is preferred.
        self._wall_time_sql = f"coalesce({server_time_sql}, ?)"
        self._offset_ms = 0

    def seconds(self) -> float:
        return self._reactor.seconds() + self._offset_ms / 1000

    def callLater(
        self, delay: float, callable: Callable[..., object], *args: object, **kwargs: object
    ) -> IDelayedCall:
        return self._reactor.callLater(delay, callable, *args, **kwargs)

    def getDelayedCalls(self) -> Sequence[IDelayedCall]:
        return self._reactor.getDelayedCalls()

    def get_wall_time(self) -> float:
        return get_wall_time(self._reactor)

    def restore_time(self, txn: Transaction) -> None:
        """Set the clock to the stored time plus the time since it was stored. Call once, at start-up.

        That interval is measured by the wall clock only if the time was stored before a reboot or on
        another machine, where nothing else can measure it.
        """
        [(stored_time, boot_id, uptime_ms, wall_interval)] = txn.fetch_all(
            f"SELECT store_time, boot_id, uptime, {self._wall_time_sql} - wall_time FROM bridge_clock",
            txn.wall_time,
        )
        if boot_id is None:
            now = txn.wall_time  # format 1 stored Unix times
        else:
            uptime = get_uptime(self._reactor)
            interval = int(uptime.seconds * 1000) - uptime_ms if uptime.boot_id == boot_id else wall_interval
            now = stored_time + max(interval, 0)
        self._offset_ms += now - self._get_milliseconds()
        self.sync_time(txn)

    def sync_time(self, txn: Transaction) -> None:
        """Store the time. If another replica has stored a later one, advance this clock and `txn` to it."""
        now, uptime = self._get_milliseconds(), get_uptime(self._reactor)
        # If another replica is storing the time, skip the update instead of waiting for it.
        txn.buffer_statement(
            f"""UPDATE bridge_clock SET store_time = CASE WHEN store_time > ? THEN store_time ELSE ? END,
            wall_time = {self._wall_time_sql}, boot_id = ?, uptime = ?
            WHERE id IN (SELECT id FROM bridge_clock {txn.dialect.skip_locked})""",
            now,
            now,
            int(self.get_wall_time() * 1000),
            uptime.boot_id,
            int(uptime.seconds * 1000),
        )
        [(stored_time,)] = txn.fetch_all("SELECT store_time FROM bridge_clock")
        lag_ms = max(stored_time - now, 0)
        self._offset_ms += lag_ms
        txn.now += lag_ms

    def _get_milliseconds(self) -> int:
        return int(self.seconds() * 1000)
