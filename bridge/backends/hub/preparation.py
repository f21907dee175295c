"""Resolves a turn's Hub identity and agent, and launches the agent if it is not running."""

from bridge.backends.hub.context_loss import CONTEXT_LOST
from bridge.backends.hub.errors import TemporarilyUnavailable
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.pools import format_agent_name
from bridge.backends.hub.provisioning import is_private, parse_slot_key
from bridge.backends.hub.records import HubAgent, is_auto_provisioned
from bridge.backends.hub.replies.activity import get_activity_failure
from bridge.backends.hub.replies.state import HubSlotState
from bridge.backends.hub.services import Services
from bridge.protocol.errors import Unavailable
from bridge.store.errors import StoreUnavailable
from bridge.tasks.turn import Turn

# The delay before the next turn's attempt, after 1, 2, 3 and more turns in a row have failed undelivered.
FAILED_TURN_DELAYS = (3, 15, 60, 240)


class AgentPreparer:
    def __init__(self, services: Services, turn: Turn, slot_state: HubSlotState) -> None:
        self._services = services
        self._turn = turn
        self._ref = parse_slot_key(turn.slot_key)
        # The record of the slot's previous turn. It is reset if the agent has been recreated.
        self.slot_state = slot_state
        self.is_provisioned = False
        # The task's status says that the agent is being launched.
        self.has_launch_status = False
        self._is_context_checked = False

    def invalidate_agent(self, identity: Identity) -> None:
        self._services.resolver.invalidate_agent(identity, self._ref)

    def set_agent_id(self, agent_id: str) -> None:
        if (previous_id := self.slot_state.agent_id) != agent_id:
            self.slot_state = HubSlotState(
                agent_id, replaced_at=self._services.clock.seconds() if previous_id else 0
            )
            self._is_context_checked = False

    async def prepare_agent(self) -> tuple[Identity, HubAgent]:
        """Resolve the agent, and report if it has no memory of the context's earlier turns."""
        identity, agent = await self._resolve_identity_and_agent()
        self.set_agent_id(agent.id)
        if not self._is_context_checked:
            if await self._services.context_loss.is_context_lost(self._turn, self.slot_state.replaced_at):
                self._turn.emit_status(CONTEXT_LOST)
            self._is_context_checked = True
        return identity, agent

    async def _resolve_identity_and_agent(self) -> tuple[Identity, HubAgent]:
        services, outage = self._services, self._turn.outage.get_active_outage()
        if outage and outage.failed_turn_count:
            delay = FAILED_TURN_DELAYS[: outage.failed_turn_count][-1]
            if self._services.clock.seconds() < outage.failed_at + delay:
                raise TemporarilyUnavailable(outage.reason)
        identity = await services.users.get_caller_identity(self._turn.caller)
        # During an outage, read first: unlike a send, a read needs no checkpoint and cannot lose a prompt.
        agent = None if outage else services.resolver.get_cached_agent(identity, self._ref)
        if agent is None or agent.phase != "running":
            agent = await services.resolver.fetch_agent(identity, self._ref)
        # These activities are sticky and a prompt can clear them, so they delay a send only in an outage.
        if (
            outage
            and agent
            and agent.phase == "running"
            and (reason := get_activity_failure(format_agent_name(self._turn), agent))
        ):
            raise TemporarilyUnavailable(reason)
        if agent is None or agent.phase != "running" or is_auto_provisioned(agent):
            self.is_provisioned = agent is None or is_auto_provisioned(agent)
            agent = await self._launch_agent(identity, agent)
        return identity, agent

    async def _launch_agent(self, identity: Identity, agent: HubAgent | None) -> HubAgent:
        turn = self._turn
        if agent is None or agent.phase != "running":
            self.has_launch_status = True
        try:
            return await self._services.provisioner.ensure_agent_ready(turn, identity, agent)
        except TemporarilyUnavailable, StoreUnavailable:
            raise
        except Unavailable:
            turn.outage.report_failure(
                f"the agent {format_agent_name(turn)} failed to start", has_failed_turn=True
            )
            await turn.move_to_another_slot(is_template_failure=is_private(self._ref.slug))
            raise
