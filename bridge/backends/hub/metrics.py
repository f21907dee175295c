"""Prometheus metrics of the Hub backend."""

from prometheus_client import CollectorRegistry, Counter

from bridge.scheduling.metrics import ReactorCounter, ReactorHistogram

SOURCES = ("publish", "stream", "poll")
OUTCOMES = ("tagged", "untagged", "unanswered")
_DELAY_BUCKETS = (0.005, 0.025, 0.1, 0.5, 1, 2.5, 10, 60)


class HubMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self.errors = Counter(
            "a2a_bridge_hub_errors",
            "Hub calls that failed, by the HTTP status or `unreachable`",
            ["operation", "status"],
            registry=registry,
        )
        self.withheld = Counter(
            "a2a_bridge_replies_withheld",
            "Untagged messages withheld from a task because they may belong to another caller",
            registry=registry,
        )
        delay = ReactorHistogram(
            "a2a_bridge_reply_delay_seconds",
            "Seconds from a reply's Hub timestamp until the bridge processed it",
            ["source"],
            buckets=_DELAY_BUCKETS,
            registry=registry,
        )
        outcomes = ReactorCounter(
            "a2a_bridge_turn_endings", "Turns, by how they ended", ["ending"], registry=registry
        )
        self.delay = {source: delay.labels(source) for source in SOURCES}
        self.outcomes = {outcome: outcomes.labels(outcome) for outcome in OUTCOMES}
