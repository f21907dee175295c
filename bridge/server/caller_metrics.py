"""The metrics that one caller may read."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Metric
from prometheus_client.registry import Collector

from bridge.protocol.caller import Caller

_PROJECT_LABEL = "grove"


class CallerMetrics(Collector):
    """Omits the samples of projects that `caller` may not be able to use, whose names they would reveal."""

    def __init__(self, registry: CollectorRegistry, caller: Caller) -> None:
        self._registry = registry
        # None is every project. A key with `agents: []` is the documented one for monitoring.
        self._visible_projects: set[str] | None = None
        if caller.agents:
            self._visible_projects = {entry.partition("/")[0] for entry in caller.agents}
        elif caller.id.startswith("hub:"):
            self._visible_projects = set()  # only the Hub knows which projects its user can read

    def collect(self) -> Iterator[Metric]:
        for metric in self._registry.collect():
            metric.samples = [sample for sample in metric.samples if self._is_visible(sample.labels)]
            yield metric

    def _is_visible(self, labels: dict[str, str]) -> bool:
        project = labels.get(_PROJECT_LABEL)
        return project is None or self._visible_projects is None or project in self._visible_projects
