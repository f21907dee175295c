"""The interface between the core and the agents. A backend is independent of binding, dialect and queue."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import NamedTuple

from bridge.config.snapshot import Snapshot
from bridge.protocol.agent import AgentInfo
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.media_types import ALL_MEDIA_TYPES
from bridge.protocol.model import Message
from bridge.store.dispatch import Claim, PreparedTurn
from bridge.store.rows import Pool
from bridge.tasks.turn import Turn


class Readiness(NamedTuple):
    ready: bool
    # Served without authentication, so the values must not contain raw error text.
    details: Mapping[str, str]


class Backend(ABC):
    """The core has checked exposure and the caller's allow-list before it passes an agent in.

    `snapshot` is the configuration that the request read when it started.
    """

    # The prefix of this backend's stored slot keys, so it must never change. It contains no colon.
    name: str

    def start(self) -> None:  # noqa: B027
        """Start background work. Called before any turn runs."""

    async def stop(self) -> None:  # noqa: B027
        """Stop background work. Called after the core has preempted its turns."""

    async def get_health(self) -> Readiness:
        return Readiness(True, {})

    def has_project(self, project: str) -> bool:
        """A project belongs to the first registered backend that returns True. The result is cached."""
        return True

    def is_exposed(self, snapshot: Snapshot, agent: AgentRef) -> bool:
        return snapshot.is_exposed(agent)

    def get_pool(self, snapshot: Snapshot, pool_key: str) -> Pool | None:
        """Return the members for a key from `route_message`, or None if that key names a single slot.

        Called on each send and after a reload. A pool has at least one slot, and no slot has a pool's key.
        """
        return None

    def get_pool_key(self, snapshot: Snapshot, agent: AgentRef) -> str:
        """Return the key that operators pause `agent` by: that of a slot, a pool or a `Pool.parent_key`."""
        return str(agent)

    async def list_inactive_agents(self, snapshot: Snapshot) -> dict[str, str]:
        """Return the state, such as `crashed`, of each agent that is not running, by slot key."""
        return {}

    def get_input_modes(self, snapshot: Snapshot, agent: AgentRef) -> tuple[str, ...]:
        """Return the media types for the card, in lower case. The core rejects parts of other types."""
        return ALL_MEDIA_TYPES

    @abstractmethod
    async def describe_agent(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> AgentInfo:
        """Raises `AgentNotFound`."""

    @abstractmethod
    async def list_agents(self, snapshot: Snapshot, caller: Caller) -> list[AgentInfo]:
        """Return all agents. The core filters out those that `caller` cannot use."""

    @abstractmethod
    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str | Message:
        """Return the key of a slot or pool, or a direct reply with no task. Raise `A2AError` to reject.

        Nothing is stored yet and the send can still be rejected, so start no work here. A slot runs one turn
        at a time. A follow-up (`message.task_id` is set) uses its task's key, whatever key is returned.
        `context_chosen` is True if the caller, not the core, supplied `message.context_id`.
        """

    def prepare_turn(self, claim: Claim, caller: Caller) -> PreparedTurn | None:
        """Return a value only if `run_turn` can send the message without any wait.

        Its checkpoint is committed with the claim, and `run_turn` receives it as `turn.prepared`. This method
        runs in the SQL writer's thread, in a transaction that can be rolled back, so it may only read.
        """
        return None

    @abstractmethod
    async def run_turn(self, turn: Turn) -> None:
        """Start `turn`, or continue it if `turn.is_resumed`. The slot is occupied until this returns.

        End the task with `turn.complete`, `request_input` or `fail`, and return once the slot has drained.
        An `A2AError` raised here fails the task with the error's message.

        A backend that waits before it sends calls `turn.require_access` before each attempt. It reports to
        `turn.outage` while the agent is unavailable to all callers.
        """
