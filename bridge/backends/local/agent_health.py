"""Which local agents can start. One that cannot is probed again, with backoff, while tasks wait for it."""

from collections.abc import Callable, Mapping
from functools import partial

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from txaio.tx import make_logger

from bridge.backends.local.host_client import HostClient
from bridge.backends.local.messages import Ended, HostError, ProbeAgent
from bridge.config.snapshot import LocalAgent
from bridge.scheduling.backoff import Backoff
from bridge.scheduling.single_flight import SingleFlight

log = make_logger()

PROBE_BACKOFF = Backoff(2, 60)
_STARTING = "starting"


class AgentHealth:
    def __init__(self, clock: IReactorTime, host: HostClient, agents: Mapping[str, LocalAgent]) -> None:
        self.outcome_listeners: list[Callable[[Ended], None]] = []
        self._clock = clock
        self._host = host
        self._agents = agents
        # By agent name. An agent that is absent is usable.
        self.unready_reasons = dict.fromkeys(agents, _STARTING)
        # The time of the last failure, and the delay until the next probe. A completed task resets them.
        self._failures: dict[str, tuple[float, float]] = {}
        self._probes = SingleFlight[bool]()
        self._is_stopping = False

    def stop(self) -> None:
        self._is_stopping = True

    def get_failure_reason(self, name: str) -> str:
        """Empty if the agent is usable, or if its first probe has not ended."""
        reason = self.unready_reasons.get(name, "")
        return "" if reason == _STARTING else reason

    def has_failed(self, name: str) -> bool:
        """Whether a probe or a prompt has found the agent unusable since it last completed a task."""
        return name in self._failures

    def record_outcome(self, name: str, ended: Ended) -> None:
        for listener in self.outcome_listeners:
            listener(ended)
        if ended.state == "completed":
            self.unready_reasons.pop(name, None)
            self._failures.pop(name, None)
        elif ended.is_agent_unusable and not ended.is_prompt_unsent and name in self._agents:
            self._record_failure(name, ended.reason)

    def probe_agent(self, name: str) -> Deferred[bool]:
        """Fire with whether the agent starts."""
        return self._probes.join_call(name, partial(self._send_probe, name))

    def is_probe_due(self, name: str) -> bool:
        return bool(self.get_failure_reason(name)) and self._clock.seconds() >= sum(self._failures[name])

    async def probe_unready_agents(self) -> None:
        for name in list(self.unready_reasons):
            if not self._is_stopping:
                await self.probe_agent(name)

    async def _send_probe(self, name: str) -> bool:
        try:
            await self._host.connect()
            await self._host.send_request(ProbeAgent(self._agents[name]))
        except HostError as error:
            if self.unready_reasons.get(name) != error.reason and not self._is_stopping:
                log.error("Local agent {agent} is not ready. {problem}", agent=name, problem=str(error))
            self._record_failure(name, error.reason)
            return False
        self.unready_reasons.pop(name, None)
        return True

    def _record_failure(self, name: str, reason: str) -> None:
        _, previous_delay = self._failures.get(name, (0, 0))
        self._failures[name] = self._clock.seconds(), PROBE_BACKOFF.get_next_delay(previous_delay)
        self.unready_reasons[name] = reason
