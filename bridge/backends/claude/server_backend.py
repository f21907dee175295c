"""The one agent of a Claude server: its card, slots, readiness and shutdown. A subclass runs the turns."""

from abc import abstractmethod

from twisted.internet.interfaces import IReactorTime

from bridge.backends.claude.job import SERVER_STOPPED_MESSAGE, TurnFailed
from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.settings import AGENT
from bridge.claude_code.answer import MODEL_ERROR_MESSAGE
from bridge.config.snapshot import Snapshot
from bridge.protocol.agent import AgentInfo, Skill
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.model import Message
from bridge.task_files import outbox
from bridge.tasks.backend import Backend, Readiness
from bridge.tasks.turn import Turn

UNREADY_TTL = 60


class ClaudeServerBackend(Backend):
    name = "claude"

    def __init__(self, options: ServerOptions, clock: IReactorTime) -> None:
        self._clock = clock
        # When the last turn ended with a model error, or None if it had an answer.
        self._failed_at: float | None = None
        self._info = _build_agent_info(options)
        self._turns: set[Turn] = set()
        self._is_stopping = False

    @property
    def unready_reason(self) -> str:
        """Why the agent is not ready, or "". Tasks still run, since a success clears the failure state."""
        has_failed = self._failed_at is not None and self._clock.seconds() < self._failed_at + UNREADY_TTL
        return MODEL_ERROR_MESSAGE if has_failed else ""

    async def get_health(self) -> Readiness:
        reason = self.unready_reason
        return Readiness(not reason, {"reason": reason} if reason else {})

    def has_project(self, project: str) -> bool:
        return project == AGENT.project

    def is_exposed(self, snapshot: Snapshot, agent: AgentRef) -> bool:
        return agent == AGENT

    def get_input_modes(self, snapshot: Snapshot, agent: AgentRef) -> tuple[str, ...]:
        return self._info.input_modes

    async def describe_agent(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> AgentInfo:
        return self._info

    async def list_agents(self, snapshot: Snapshot, caller: Caller) -> list[AgentInfo]:
        return [self._info]

    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str:
        # A slot stores a conversation's state, so its key includes `caller.id` to isolate equal context IDs.
        return repr((caller.id, message.context_id))

    def fail_turns(self) -> None:
        """Fail all running and future turns, since Claude stops with the server."""
        self._is_stopping = True
        for turn in list(self._turns):
            turn.time_out(SERVER_STOPPED_MESSAGE)

    async def run_turn(self, turn: Turn) -> None:
        if self._is_stopping:
            raise TurnFailed(SERVER_STOPPED_MESSAGE)
        self._turns.add(turn)
        try:
            await self._execute_turn(turn)
        finally:
            self._turns.remove(turn)

    @abstractmethod
    async def _execute_turn(self, turn: Turn) -> None: ...


def _build_agent_info(options: ServerOptions) -> AgentInfo:
    skill = Skill(
        "assist",
        "General assistance",
        "Answers questions and does work on text, data and files.",
        ("claude",),
    )
    return AgentInfo(
        AGENT,
        options.name,
        "Claude Code. It answers with text, and with files when a task calls for them.",
        (skill,),
        input_modes=options.accepted_types,
        output_modes=outbox.OUTPUT_MODES,
        limits=outbox.list_card_limits(options),
    )
