"""The lock-free metrics export the same text as those of `prometheus_client`."""

import random

from prometheus_client import CollectorRegistry, Counter, Histogram, generate_latest

from bridge.scheduling.metrics import ReactorCounter, ReactorHistogram


def export_samples(counter_type, histogram_type):
    registry, rng, exports = CollectorRegistry(), random.Random(1), []
    counter = counter_type("calls", "Calls", ["route"], registry=registry)
    histogram = histogram_type("seconds", "Seconds", ["route"], buckets=(0.5, 1), registry=registry)
    for _ in range(50):
        counter.labels(rng.choice("ab")).inc()
        histogram.labels(rng.choice("ab")).observe(rng.choice([0, 0.5, 1, 2 * rng.random()]))
        lines = generate_latest(registry).decode().splitlines()
        # The value of a `_created` sample is the current time.
        exports.append([line.split()[0] if "_created{" in line else line for line in lines])
    return exports


def test_exported_text_matches_the_library_metrics():
    assert export_samples(ReactorCounter, ReactorHistogram) == export_samples(Counter, Histogram)
