"""Exponential backoff."""

from typing import NamedTuple


class Backoff(NamedTuple):
    """Delays in seconds that start at `initial` and grow by `factor` up to `maximum`."""

    initial: float
    maximum: float
    factor: float = 2

    def get_next_delay(self, previous_delay: float) -> float:
        """A `previous_delay` of 0 gives the first delay."""
        return min(previous_delay * self.factor or self.initial, self.maximum)

    def get_retry_delay(self, retry_count: int) -> float:
        """Return the delay after `retry_count` earlier retries."""
        delay = self.get_next_delay(0)
        while retry_count and delay < self.maximum:
            delay, retry_count = self.get_next_delay(delay), retry_count - 1
        return delay
