"""The backend of the `claude` command: the local backend with the Claude driver, as a server's one agent."""

from functools import partial
from pathlib import Path
from typing import Any

from msgspec.structs import replace
from twisted.internet.threads import deferToThread

from bridge.app.application import Application
from bridge.app.claude_service_agent import HOST_DIRECTORY
from bridge.app.local_agents import open_agent_host
from bridge.backends.claude.job import SERVER_STOPPED_MESSAGE, TurnFailed
from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.server_backend import ClaudeServerBackend
from bridge.backends.claude.settings import AGENT
from bridge.backends.local.backend import LocalBackend
from bridge.backends.local.host.driver import NO_CREDENTIAL_REASON
from bridge.backends.local.host.storage import CONVERSATIONS_NAME, ConversationFiles
from bridge.backends.local.host_client import HostClient
from bridge.backends.local.messages import Ended
from bridge.backends.local.turn_relay import compute_conversation_id
from bridge.claude_code.answer import MODEL_ERROR_MESSAGE
from bridge.claude_code.transcripts import PURGE_INTERVAL, purge_transcripts
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.snapshot import LocalAgent, Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.model import Message
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store.database import Database
from bridge.store.retention import get_forward_step_ms
from bridge.store.rows import Pool
from bridge.tasks.backend import Readiness
from bridge.tasks.turn import Turn

_POOL_PREFIX = f"{AGENT} "


async def create_service_backend(
    reactor: Any, options: ServerOptions, agent: LocalAgent, application: Application
) -> ClaudeServerBackend:
    """Raises ConfigError."""
    # The application's snapshot omits `agent`, whose `env` is the account's, and which asks for no approvals.
    snapshot = replace(application.config.current, local_agents=(agent,))
    host_directory = Path(snapshot.state.database).with_name(HOST_DIRECTORY)
    try:
        host, _ = await application.cleanup.enter_async_context(
            open_agent_host(reactor, snapshot, "", host_directory)
        )
    except ConfigError as error:
        raise ConfigError("--state-dir", error.reason) from None
    return _ServiceBackend(reactor, options, LiveConfig(snapshot), application.db, host, host_directory)


class _ServiceBackend(ClaudeServerBackend):
    def __init__(
        self,
        reactor: Any,
        options: ServerOptions,
        config: LiveConfig,
        db: Database,
        host: HostClient,
        host_directory: Path,
    ) -> None:
        super().__init__(options, reactor)
        (self._agent,) = config.current.local_agents
        self._host_directory = host_directory
        self._local_backend = LocalBackend(reactor, config, db, host)
        self._local_backend.add_outcome_listener(self._on_prompt_ended)
        purge = partial(_purge_transcripts, db, config.current.state.retention)
        self._purge_job = PeriodicJob(reactor, PURGE_INTERVAL, purge, "delete expired transcripts")

    def start(self) -> None:
        self._local_backend.start()
        self._purge_job.start(now=True)

    async def stop(self) -> None:
        self._purge_job.stop()
        await self._local_backend.stop()

    async def get_health(self) -> Readiness:
        health = await self._local_backend.get_health()
        if health.ready:
            return await super().get_health()
        return Readiness(False, {"reason": "; ".join(health.details.values())})

    def get_pool(self, snapshot: Snapshot, pool_key: str) -> Pool | None:
        slot_key = pool_key.removeprefix(_POOL_PREFIX)
        return None if slot_key == pool_key else Pool((slot_key,), parent_key=str(AGENT))

    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str:
        """Each context's slot is in a pool of its own, because only a pool inherits the agent's pause."""
        slot_key = await super().route_message(
            snapshot, caller, agent, message, context_chosen=context_chosen
        )
        return _POOL_PREFIX + slot_key

    async def _execute_turn(self, turn: Turn) -> None:
        # Releases that ran Claude in the bridge's process stored a string in each of these.
        if isinstance(turn.checkpoint, str):
            raise TurnFailed(SERVER_STOPPED_MESSAGE)
        if isinstance(turn.slot_state, str):
            root = self._host_directory / CONVERSATIONS_NAME / compute_conversation_id(turn)
            await deferToThread(ConversationFiles(root).import_session, self._agent, turn.slot_state)
            turn.slot_state = None
        await self._local_backend.run_turn(turn)

    def _on_prompt_ended(self, ended: Ended) -> None:
        if ended.reason.startswith((MODEL_ERROR_MESSAGE, NO_CREDENTIAL_REASON)):
            self._failed_at = self._clock.seconds()
        elif ended.state == "completed":
            self._failed_at = None


async def _purge_transcripts(db: Database, retention: float) -> None:
    """File age uses the wall clock, so add any forward clock step to `retention`."""
    await deferToThread(purge_transcripts, retention + await db.read(get_forward_step_ms) / 1000)
