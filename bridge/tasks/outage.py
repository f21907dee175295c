"""The period during which a slot's agent cannot receive messages, as reported by its backend."""

from collections.abc import Callable

import msgspec
from msgspec import Struct
from twisted.internet.interfaces import IReactorTime

# A shorter outage changes no queued task's status.
REPORT_DELAY = 1
# After that delay, each change of the reason rewrites the status of every queued task.
MIN_REASON_INTERVAL = 10


class Outage(Struct, omit_defaults=True):
    """Stored with the slot and inherited by the next turn. Times are seconds of store time."""

    # A clause such as "the agent x is stopped". Every caller in the queue sees it.
    reason: str
    reason_changed_at: float
    started_at: float
    ended_at: float | None = None
    # The number of turns that this outage has failed, and the time of the last failure.
    failed_turn_count: int = 0
    failed_at: float = 0


class OutageTracker:
    """A backend calls `report_failure` after each failed attempt, and `report_recovery` after a success."""

    __slots__ = ("_clock", "_on_report", "reported_at", "state")

    def __init__(self, stored: bytes | None, clock: IReactorTime, on_report: Callable[[], None]) -> None:
        self._clock = clock
        self._on_report: Callable[[], None] | None = on_report
        # An outage that has ended is kept until the queued tasks' statuses are cleared.
        self.state = None if stored is None else msgspec.json.decode(stored, type=Outage)
        # When this turn last confirmed the outage. Tasks time out only up to this time, so an error that
        # was specific to an earlier turn does not fail the queue.
        self.reported_at = 0.0

    def get_active_outage(self) -> Outage | None:
        return self.state if self.state is not None and self.state.ended_at is None else None

    def report_failure(self, reason: str, *, has_failed_turn: bool = False) -> str:
        """Return `Outage.reason`, which keeps its previous value if that changed too recently."""
        now = self.reported_at = self._clock.seconds()
        outage = self.state or Outage(reason, now, now)
        if outage.ended_at is not None:
            outage = Outage(outage.reason, outage.reason_changed_at, now)
        # The interval doubles with each change, so alternating errors cause a logarithmic number of writes.
        interval = max(MIN_REASON_INTERVAL, outage.reason_changed_at - outage.started_at)
        can_change = now < outage.started_at + REPORT_DELAY or now >= outage.reason_changed_at + interval
        if reason != outage.reason and can_change:
            outage.reason, outage.reason_changed_at = reason, now
        if has_failed_turn:
            outage.failed_turn_count += 1
            outage.failed_at = now
        self.state = outage
        if self._on_report is not None:
            self._on_report()
        return outage.reason

    def close(self) -> None:
        """Release `on_report`, whose reference to the turn is a cycle that only the collector would free."""
        self._on_report = None

    def reset_start_time(self) -> None:
        """Count an active outage from now, since nothing confirmed it while the turn was not running."""
        if outage := self.get_active_outage():
            outage.started_at = self._clock.seconds()

    def report_recovery(self) -> None:
        if outage := self.get_active_outage():
            outage.ended_at = self._clock.seconds()
