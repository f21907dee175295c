"""Converts between `MatchState` and the stored `TurnCheckpoint` of this and every earlier release."""

from bridge.backends.hub.replies.attribution import EXCLUSIVE, Attribution
from bridge.backends.hub.replies.handover import is_same_conversation
from bridge.backends.hub.replies.match_state import Ending, MatchState, Output, TurnInputs
from bridge.backends.hub.replies.phase import Phase
from bridge.backends.hub.replies.state import TurnCheckpoint
from bridge.backends.hub.replies.turn_counter import TurnCounter


def create_state(checkpoint: TurnCheckpoint, inputs: TurnInputs) -> MatchState:
    """Return the state of a turn whose prompt is about to be sent."""
    attribution = _read_attribution(checkpoint, inputs)
    is_previous_running = checkpoint.is_previous_running or attribution is not EXCLUSIVE
    return MatchState(
        inputs,
        attribution=attribution,
        counter=TurnCounter(checkpoint.base_turn_count, is_previous_running),
        accepts_trailing_messages=checkpoint.accepts_trailing_messages
        or is_same_conversation(inputs.previous, inputs.caller_id, inputs.context_id),
        sends_end_of_turn=inputs.previous.sends_end_of_turn,
    )


def restore_state(checkpoint: TurnCheckpoint, inputs: TurnInputs) -> MatchState:
    """Return the state of a resumed turn. The agent's activity is not stored, and starts as UNKNOWN."""
    state = create_state(checkpoint, inputs)
    state.phase = _read_phase(checkpoint)
    state.output = Output(
        checkpoint.draft,
        checkpoint.emitted_digests,
        checkpoint.answer_id,
        # Earlier releases did not store `is_answered`.
        is_answered=checkpoint.is_answered or bool(checkpoint.end_signal and checkpoint.emitted_digests),
        is_incomplete=checkpoint.incomplete or checkpoint.has_held_files,
        has_withheld_message=checkpoint.withheld,
        fallback_answer=checkpoint.fallback_answer,
        has_untagged_message=checkpoint.has_untagged_message,
        has_untagged_answer=checkpoint.untagged,
    )
    state.ending = Ending(
        checkpoint.end_signal,
        checkpoint.closed_at,
        "tagged" if checkpoint.end_signal == "tag" else "untagged" if checkpoint.untagged else "unanswered",
        checkpoint.end_of_turn_received,
        checkpoint.drain_until,
    )
    state.delivery = "deferred" if checkpoint.is_deferred else "normal"
    state.prompt_created_at, state.interrupt_tag = checkpoint.prompt_created_at, checkpoint.interrupt_tag
    state.is_correlated, state.has_asked = checkpoint.is_correlated, checkpoint.has_asked
    return state


def write_state(state: MatchState, checkpoint: TurnCheckpoint) -> None:
    attribution, output, ending = state.attribution, state.output, state.ending
    checkpoint.unfinished_tag = attribution.tag
    checkpoint.previous_reply_age = (
        state.inputs.settings.trailing_window - attribution.until
        if attribution.kind == "TRAILING_WINDOW"
        else None
    )
    checkpoint.accepts_trailing_messages = state.accepts_trailing_messages
    checkpoint.base_turn_count = state.counter.base
    checkpoint.is_previous_running = state.counter.is_previous_running
    checkpoint.draft, checkpoint.emitted_digests = output.draft, output.digests
    checkpoint.answer_id, checkpoint.is_answered = output.answer_id, output.is_answered
    checkpoint.incomplete, checkpoint.withheld = output.is_incomplete, output.has_withheld_message
    checkpoint.has_untagged_message = output.has_untagged_message
    checkpoint.fallback_answer = output.fallback_answer
    checkpoint.untagged = output.has_untagged_answer
    checkpoint.end_signal, checkpoint.closed_at = ending.signal, ending.closed_at
    checkpoint.end_of_turn_received, checkpoint.drain_until = ending.has_end_of_turn, ending.drain_until
    checkpoint.is_deferred = state.delivery == "deferred"
    checkpoint.prompt_created_at, checkpoint.interrupt_tag = state.prompt_created_at, state.interrupt_tag
    checkpoint.is_correlated, checkpoint.has_asked = state.is_correlated, state.has_asked


def _read_phase(checkpoint: TurnCheckpoint) -> Phase:
    if checkpoint.end_signal:
        return "DRAINING"
    if checkpoint.interrupt_tag:
        return "INTERRUPTING"
    return "DELIVERY_UNKNOWN" if checkpoint.prompt_created_at is None else "AWAITING_REPLY"


def _read_attribution(checkpoint: TurnCheckpoint, inputs: TurnInputs) -> Attribution:
    if checkpoint.unfinished_tag:
        return Attribution("PREVIOUS_UNFINISHED", checkpoint.unfinished_tag)
    if checkpoint.is_correlated or checkpoint.previous_reply_age is None:
        return EXCLUSIVE
    return Attribution(
        "TRAILING_WINDOW", until=inputs.settings.trailing_window - checkpoint.previous_reply_age
    )
