"""Interprets `currentTurns`, which the harness increments at the end of every turn, whoever started it.

After a tagged answer, the previous turn's increment can follow this turn's prompt. Each rule errs towards
a `base` that is too high, which only leaves the turn to the idle timeout.
"""

from msgspec import Struct

# The harness reports the counter and the activity in separate requests, at most this many seconds apart.
REPORT_SKEW = 1


class TurnCounter(Struct, frozen=True, gc=False):
    # The counter's value while this turn runs, or None if it is unknown.
    base: int | None = None
    # The previous turn's increment may be outstanding.
    is_previous_running: bool = False
    last_count: int | None = None
    incremented_at: float = 0


def record_count(
    counter: TurnCounter, count: int, now: float, *, has_started: bool, is_busy: bool, has_backlog: bool
) -> TurnCounter:
    """`has_started`: this turn ran before `count` was read. `has_backlog`: several turns may precede it."""
    base, is_previous_running, last_count = counter.base, counter.is_previous_running, counter.last_count
    is_incremented = last_count is not None and count > last_count
    incremented_at = now if is_incremented or last_count is None else counter.incremented_at
    if last_count is not None and count < last_count:  # the agent was restarted
        base, is_previous_running = count, False
    elif has_started or not is_previous_running:
        is_still_working = has_started and is_busy and now - incremented_at >= REPORT_SKEW
        base, is_previous_running = count if base is None or is_still_working else min(base, count), False
    elif last_count is not None and is_incremented and not has_backlog:
        base, is_previous_running = last_count + 1, False
    elif base is not None:
        base, is_previous_running = min(base, count + 1), count < base
    return TurnCounter(base, is_previous_running, count, incremented_at)


def skip_ended_turns(counter: TurnCounter) -> TurnCounter:
    """Record that no increment so far was the end of this turn."""
    if counter.is_previous_running or counter.base == counter.last_count:
        return counter
    return TurnCounter(counter.last_count, False, counter.last_count, counter.incremented_at)


def is_above_base(counter: TurnCounter) -> bool:
    return (
        not counter.is_previous_running
        and counter.base is not None
        and (counter.last_count or 0) > counter.base
    )
