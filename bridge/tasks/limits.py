"""Concurrency limits and rate limits for tasks."""

from cachetools import FIFOCache
from twisted.internet.interfaces import IReactorTime

from bridge.config.snapshot import Limits
from bridge.protocol.errors import LimitExceeded
from bridge.store.active_tasks import ActiveTaskCounter
from bridge.store.transaction import Transaction

WINDOW_SECONDS = 60
BUSY_RETRY_SECONDS = 5
MAX_TRACKED_CALLERS = 100_000


class TaskLimits:
    def __init__(self, clock: IReactorTime) -> None:
        self._clock = clock
        self.active_tasks = ActiveTaskCounter()
        # By caller: the end of the rate limit window and the number of tasks in it.
        self._windows: FIFOCache[str, tuple[float, int]] = FIFOCache(MAX_TRACKED_CALLERS)

    def consume_rate_limit(self, owner: str, limits: Limits) -> LimitExceeded | None:
        """Count a send in the window of `owner`, or return an error if `tasks_per_minute` is reached."""
        if not limits.tasks_per_minute:
            return None
        now = self._clock.seconds()
        ends_at, task_count = self._windows.get(owner, (now, 0))
        if ends_at <= now:
            ends_at, task_count = now + WINDOW_SECONDS, 0
        if task_count >= limits.tasks_per_minute:
            text = f"Rate limit: a caller may start {limits.tasks_per_minute} tasks a minute"
            return LimitExceeded(text, retry_after=ends_at - now)
        self._windows[owner] = ends_at, task_count + 1
        return None

    def refund_rate_limit(self, owner: str) -> None:
        """Undo `consume_rate_limit` for a send that started no turn."""
        if window := self._windows.get(owner):
            self._windows[owner] = window[0], max(0, window[1] - 1)

    def check_new_task(
        self,
        owner: str,
        limits: Limits,
        rate_error: LimitExceeded | None,
        txn: Transaction,
        queue_length: int,
    ) -> LimitExceeded | None:
        """Runs in the transaction that adds the turn, so that concurrent sends cannot exceed a limit."""
        if self.active_tasks.is_full(txn, None, limits.concurrent_tasks):
            text = f"at most {limits.concurrent_tasks} tasks can run or wait at once"
        elif self.active_tasks.is_full(txn, owner, limits.tasks_per_caller):
            text = f"a caller can have at most {limits.tasks_per_caller} tasks running or waiting"
        elif 0 < limits.queued_per_agent <= queue_length:
            text = f"at most {limits.queued_per_agent} tasks can wait for one agent"
        else:
            return rate_error
        return LimitExceeded(f"Busy: {text}", retry_after=BUSY_RETRY_SECONDS)

    def check_follow_up(
        self,
        owner: str,
        limits: Limits,
        rate_error: LimitExceeded | None,
        txn: Transaction,
        queue_length: int,
    ) -> LimitExceeded | None:
        """A follow-up continues a task that was already admitted, so only `rate_error` can reject it."""
        self.active_tasks.count_turn(owner)
        return rate_error
