"""Request counts and durations, under the Go bridge's names and labels."""

from functools import cache

from prometheus_client import CollectorRegistry

from bridge.scheduling.metrics import ReactorCounter, ReactorHistogram

_METHODS = frozenset({"GET", "HEAD", "POST", "DELETE", "OPTIONS"})
# nginx's status code for a client that disconnects before the response.
CLIENT_CLOSED_REQUEST = 499


class HttpMetrics:
    def __init__(self, registry: CollectorRegistry) -> None:
        count = ReactorCounter(
            "a2a_bridge_requests_total", "HTTP requests", ["method", "status"], registry=registry
        )
        duration = ReactorHistogram(
            "a2a_bridge_request_duration_seconds",
            "Time to answer an HTTP request",
            ["method"],
            registry=registry,
        )
        self._get_series = cache(lambda label, status: (count.labels(label, status), duration.labels(label)))

    def record_request(self, method: str, route: str, status: int, seconds: float) -> None:
        label = f"{method if method in _METHODS else 'OTHER'} {route}"
        count, duration = self._get_series(label, status or CLIENT_CLOSED_REQUEST)
        count.inc()
        duration.observe(seconds)
