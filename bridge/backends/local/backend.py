"""Serves each entry of `local_agents` as a pool with one slot for each process."""

from collections.abc import Callable

import msgspec
from twisted.internet.interfaces import IReactorTime
from txaio.tx import make_logger

from bridge.backends.local import messages
from bridge.backends.local.agent_health import AgentHealth
from bridge.backends.local.cluster import BACKEND_NAME, HostCluster
from bridge.backends.local.host_client import HostClient
from bridge.backends.local.messages import Ended, HostError
from bridge.backends.local.turn_relay import Checkpoint, TurnRelay, close_prompt
from bridge.config.live import LiveConfig
from bridge.config.snapshot import LOCAL_PROJECT, LocalAgent, Snapshot
from bridge.protocol.agent import AgentInfo, Skill
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import AgentNotFound
from bridge.protocol.model import Message
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store.approvals import delete_expired_requests
from bridge.store.conversations import find_erased_conversations
from bridge.store.database import Database
from bridge.store.input_requests import clear_abandoned_state, list_abandoned_slots
from bridge.store.retention import TASKS_ERASED, get_forward_step_ms
from bridge.store.rows import Pool
from bridge.task_files.outbox import OUTPUT_MODES, list_card_limits
from bridge.tasks.backend import Backend, Readiness
from bridge.tasks.turn import Turn

log = make_logger()

PROBE_INTERVAL = 60
PURGE_INTERVAL = 600
SWEEP_INTERVAL = 1
# Longer than one request for events, during which the host sees no other request for the prompt.
MIN_ABANDON_TIMEOUT = 60


class LocalBackend(Backend):
    name = BACKEND_NAME

    def __init__(self, clock: IReactorTime, config: LiveConfig, db: Database, host: HostClient) -> None:
        self._clock = clock
        self._config = config
        self._db = db
        self._host = host
        self._agents = {agent.name: agent for agent in config.current.local_agents}
        self._health = AgentHealth(clock, host, self._agents)
        self._cluster = HostCluster(clock, config, db, host, self._health)
        self._is_erasure_pending = False
        self._jobs = (
            PeriodicJob(clock, PROBE_INTERVAL, self._health.probe_unready_agents, "probe the local agents"),
            PeriodicJob(clock, PURGE_INTERVAL, self._purge_conversations, "delete expired workspaces"),
            PeriodicJob(clock, SWEEP_INTERVAL, self._close_unanswered_prompts, "close unanswered prompts"),
            PeriodicJob(clock, SWEEP_INTERVAL, self._apply_pending_erasure, "delete erased workspaces"),
        )

    async def join_cluster(self) -> None:
        """With PostgreSQL, call before `start`. Raises HostError or StoreUnavailable."""
        await self._cluster.join_cluster()

    def add_outcome_listener(self, listener: Callable[[Ended], None]) -> None:
        self._health.outcome_listeners.append(listener)

    def start(self) -> None:
        self._db.add_listener(TASKS_ERASED, self._on_tasks_erased)
        for job in self._jobs:
            job.start(now=True)

    async def stop(self) -> None:
        self._health.stop()
        self._cluster.stop()
        for job in self._jobs:
            job.stop()

    async def get_health(self) -> Readiness:
        reasons = self._health.unready_reasons
        try:
            await self._host.connect()
        except HostError as error:
            reasons = dict.fromkeys(self._agents, error.reason)
        details = {f"{LOCAL_PROJECT}/{name}": reasons.get(name, "ok") for name in self._agents}
        return Readiness(len(reasons) < len(self._agents), details)

    def has_project(self, project: str) -> bool:
        return project == LOCAL_PROJECT

    def is_exposed(self, snapshot: Snapshot, agent: AgentRef) -> bool:
        return agent.slug in self._agents

    def get_pool(self, snapshot: Snapshot, pool_key: str) -> Pool | None:
        name = AgentRef.parse(pool_key).slug
        return self._cluster.get_pool(name) if name in self._agents else None

    async def describe_agent(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> AgentInfo:
        return _build_agent_info(self._get_agent(caller, agent))

    async def list_agents(self, snapshot: Snapshot, caller: Caller) -> list[AgentInfo]:
        return [] if _is_hub_token(caller) else [_build_agent_info(agent) for agent in self._agents.values()]

    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str:
        self._get_agent(caller, agent)
        return str(agent)

    async def run_turn(self, turn: Turn) -> None:
        if await self._cluster.route_turn(turn):
            agent = self._agents.get(turn.agent.slug)
            relay = TurnRelay(turn, agent, self._host, self._db, self._clock, self._health, self._cluster)
            await relay.run_turn(max(self._config.current.timeouts.task, MIN_ABANDON_TIMEOUT))

    def _get_agent(self, caller: Caller, agent: AgentRef) -> LocalAgent:
        if _is_hub_token(caller):
            raise AgentNotFound.from_name(agent)
        return self._agents[agent.slug]

    async def _close_unanswered_prompts(self) -> None:
        """A prompt in a slot's state has no turn, so nothing else sees that its answer was canceled."""
        for slot_key in await self._db.read(list_abandoned_slots, self._cluster.list_own_slot_keys()):
            if slot_state := await self._db.write(clear_abandoned_state, slot_key):
                await close_prompt(self._host, self._db, msgspec.json.decode(slot_state, type=Checkpoint))

    async def _purge_conversations(self) -> None:
        """A directory's age uses the wall clock, so any forward step of that clock is added."""
        await self._db.write(delete_expired_requests)
        try:
            await self._host.connect()  # also keeps a host that the bridge started from exiting as an orphan
            if retention := self._config.current.state.retention:
                max_age = retention + await self._db.read(get_forward_step_ms) / 1000
                await self._host.send_request(messages.PurgeConversations(max_age))
            await self._delete_erased_conversations()  # covers an erasure during an outage
        except HostError as error:
            log.warn("Could not delete expired workspaces. {problem}", problem=str(error))

    def _on_tasks_erased(self, _payload: object) -> None:
        self._is_erasure_pending = True

    async def _apply_pending_erasure(self) -> None:
        if self._is_erasure_pending:
            self._is_erasure_pending = False
            try:
                await self._host.connect()
                await self._delete_erased_conversations()
            except HostError as error:
                log.warn("Could not delete erased workspaces. {problem}", problem=str(error))

    async def _delete_erased_conversations(self) -> None:
        """Delete the conversations whose tasks were all erased. Raises HostError or StoreUnavailable.

        A task is stored before its prompt starts, so the host is read first. A prompt that starts after that
        changes the conversation's version.
        """
        if versions := await self._host.send_request(messages.ListConversations(), dict[str, int]):
            # An agent may have been removed from the settings, and the `claude` command has its own project.
            patterns = [f"{LOCAL_PROJECT}/%", *(f"%/{name}" for name in self._agents)]
            if erased_ids := await self._db.read(find_erased_conversations, versions, patterns):
                await self._host.send_request(
                    messages.DeleteConversations({key: versions[key] for key in erased_ids})
                )


def _is_hub_token(caller: Caller) -> bool:
    """Every Hub user has such a token, and only the Hub can decide what it may access."""
    return caller.id.startswith("hub:")


def _build_agent_info(agent: LocalAgent) -> AgentInfo:
    description = agent.description or "A coding agent, with a private workspace for each context."
    return AgentInfo(
        AgentRef(LOCAL_PROJECT, agent.name),
        agent.name,
        description,
        (Skill(agent.name, agent.name, description, ("coding",)),),
        output_modes=OUTPUT_MODES,
        limits=list_card_limits(agent),
    )
