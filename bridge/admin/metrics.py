"""Per-agent metrics. They name agents, so only the admin listener serves them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from bridge.admin.model import AgentSummary, Usage
from bridge.admin.usage import add_usage


class AgentMetrics:
    """A collector. The counters cover this replica, and the gauges the whole installation."""

    def __init__(self) -> None:
        self._totals: defaultdict[str, Usage] = defaultdict(Usage)
        self._agents: list[AgentSummary] = []
        self._now = 0

    def count_usage(self, agent: str, usage: Usage) -> None:
        self._totals[agent] = add_usage(self._totals[agent], usage)

    def set_gauges(self, agents: Iterable[AgentSummary], now: int) -> None:
        self._agents, self._now = list(agents), now

    def collect(self) -> Iterator[Metric]:
        tasks = _create_counter("tasks", "Tasks that were created or ended", "outcome")
        turns = _create_counter("turns", "Turns that started")
        wait = _create_counter("queue_wait_seconds", "Time that those turns were queued")
        answers = _create_counter("answers", "Answers, by whether they had the tag", "tagged")
        for name, usage in self._totals.items():
            for outcome in ("created", "completed", "failed", "canceled"):
                tasks.add_metric([name, outcome], getattr(usage, outcome))
            turns.add_metric([name], usage.started_turns)
            wait.add_metric([name], usage.wait_ms / 1000)
            answers.add_metric([name, "true"], usage.tagged_answers)
            answers.add_metric([name, "false"], usage.matched_answers - usage.tagged_answers)
        yield from (tasks, turns, wait, answers)

        waiting = _create_gauge("waiting_tasks", "Tasks that are queued or suspended")
        running = _create_gauge("running_turns", "Turns that are running")
        oldest_wait = _create_gauge("oldest_wait_seconds", "The wait of the oldest waiting task")
        paused = _create_gauge("paused", "1 while the agent is paused")
        for agent in self._agents:
            waiting.add_metric([agent.name], agent.waiting_count)
            running.add_metric([agent.name], sum(slot.phase == "running" for slot in agent.slots))
            oldest_wait.add_metric([agent.name], (self._now - (agent.oldest_queued_at or self._now)) / 1000)
            paused.add_metric([agent.name], agent.is_paused)
        yield from (waiting, running, oldest_wait, paused)


def _create_counter(name: str, description: str, *labels: str) -> CounterMetricFamily:
    return CounterMetricFamily(f"a2a_bridge_agent_{name}", description, labels=["agent", *labels])


def _create_gauge(name: str, description: str) -> GaugeMetricFamily:
    return GaugeMetricFamily(f"a2a_bridge_agent_{name}", description, labels=["agent"])
