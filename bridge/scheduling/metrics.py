"""Prometheus counters and histograms for hot paths. They take no lock, so update them on the reactor only."""

from bisect import bisect_left
from collections.abc import Iterable

from prometheus_client import Counter, Histogram
from prometheus_client.samples import Sample


class ReactorCounter(Counter):
    def _metric_init(self) -> None:
        super()._metric_init()
        self._count = 0

    def inc(self) -> None:  # type: ignore[override]
        self._count += 1

    def _child_samples(self) -> Iterable[Sample]:
        self._value.set(float(self._count))
        return super()._child_samples()


class ReactorHistogram(Histogram):
    def _metric_init(self) -> None:
        super()._metric_init()
        self._total = 0.0
        self._counts = [0.0] * len(self._upper_bounds)

    def observe(self, amount: float) -> None:  # type: ignore[override]
        self._total += amount
        self._counts[bisect_left(self._upper_bounds, amount)] += 1

    def _child_samples(self) -> Iterable[Sample]:
        self._sum.set(self._total)
        for bucket, count in zip(self._buckets, self._counts, strict=True):
            bucket.set(count)
        return super()._child_samples()
