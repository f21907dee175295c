"""Prepares a turn's send from cached records, in the transaction that claims the turn."""

from msgspec import Struct

from bridge.backends.hub import prompt
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.provisioning import parse_slot_key
from bridge.backends.hub.records import HubAgent, is_auto_provisioned
from bridge.backends.hub.replies import handover
from bridge.backends.hub.replies.state import HubSlotState, TurnCheckpoint, decode_slot_state
from bridge.backends.hub.services import Services
from bridge.backends.hub.tags import generate_tag
from bridge.config.snapshot import Replies
from bridge.protocol.caller import Caller
from bridge.protocol.errors import A2AError
from bridge.store.dispatch import Claim


class PreparedSend(Struct, gc=False):
    identity: Identity
    agent: HubAgent
    content: prompt.Content
    checkpoint: TurnCheckpoint
    # The record of the slot's previous turn.
    previous: HubSlotState


def create_first_checkpoint(
    services: Services, settings: Replies, previous: HubSlotState, identity: Identity, agent: HubAgent
) -> TurnCheckpoint:
    """If `previous.unfinished_tag` is set, call this only in the reactor's thread."""
    answered_at, now = services.subscriptions.answered_at, services.clock.seconds()
    late_reply_at = answered_at.get(previous.unfinished_tag, 0) if previous.unfinished_tag else 0
    checkpoint = handover.create_checkpoint(generate_tag(), previous, agent, late_reply_at, settings, now)
    checkpoint.uses_caller_token = identity.key is None
    return checkpoint


def prepare_send(services: Services, claim: Claim, caller: Caller) -> PreparedSend | None:
    """Return None if anything must precede the send: a lookup, a launch, a wait, an upload or a status."""
    slot, request = claim.slot, claim.turn_request
    if slot.state is None or slot.outage is not None or request.is_context_lost:
        return None
    if (identity := services.users.get_cached_identity(caller)) is None:
        return None
    agent = services.resolver.get_cached_agent(identity, parse_slot_key(slot.key))
    if agent is None or agent.phase != "running" or is_auto_provisioned(agent):
        return None
    previous = decode_slot_state(slot.state)
    if (
        previous.agent_id != agent.id
        or previous.unfinished_tag
        or handover.must_hold_prompt(previous, caller.id, request.context_id, identity.id)
        or not services.context_loss.is_loss_impossible(request.agent.project, previous.replaced_at)
    ):
        return None
    try:
        content = prompt.build_content(
            claim.message, request.output_modes, identity, agent, services.api.is_older_hub
        )
    except A2AError:
        return None
    if content.files:
        return None
    checkpoint = create_first_checkpoint(services, services.live.current.replies, previous, identity, agent)
    return PreparedSend(identity, agent, content, checkpoint, previous)
