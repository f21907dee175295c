"""Process-level metrics: reactor lag, plugin link state and build version."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Info

from bridge import __version__

LAG_SAMPLE_INTERVAL = 0.25
_LAG_BUCKETS = (0.005, 0.025, 0.1, 0.25, 1, 5)


class ReactorLag:
    """Samples the delay of a periodic timer, which equals the scheduling delay of a ready request."""

    def __init__(self, clock: Any, registry: CollectorRegistry) -> None:
        self._clock = clock
        self._lag = Histogram(
            "a2a_bridge_reactor_lag_seconds",
            "How late the event loop ran a timer",
            buckets=_LAG_BUCKETS,
            registry=registry,
        )
        self._schedule_sample()

    def stop(self) -> None:
        self._timer.cancel()

    def _schedule_sample(self) -> None:
        self._timer = self._clock.callLater(LAG_SAMPLE_INTERVAL, self._record_sample)

    def _record_sample(self) -> None:
        self._lag.observe(max(self._clock.seconds() - self._timer.getTime(), 0))
        self._schedule_sample()


class LinkMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        self._up = Gauge(
            "a2a_bridge_plugin_link_up", "1 while a Hub is connected to this replica", registry=registry
        )
        self._drops = Counter(
            "a2a_bridge_plugin_link_drops", "Times that the Hub's link went down", registry=registry
        )

    def on_link_change(self, connected: bool) -> None:
        self._up.set(connected)
        if not connected:
            self._drops.inc()


def register_build_info(registry: CollectorRegistry) -> None:
    Info("a2a_bridge_build", "The release that runs", registry=registry).info({"version": __version__})
