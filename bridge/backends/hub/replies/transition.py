"""The reply matcher: a pure function over `MatchState`. See docs/replies.md for its state diagram."""

from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from bridge.backends.hub.replies import endings, events, messages, observations, output
from bridge.backends.hub.replies.effects import Effects, EmitStatus
from bridge.backends.hub.replies.handover import MERGE_WINDOW
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.phase import advance_phase

DEFERRED = "The Hub has stored the message, and will deliver it to the agent later"


def transition(state: MatchState, event: events.Event, now: float) -> tuple[MatchState, Effects]:
    """Return the state after `event`, and the effects to apply. `state` is not modified."""
    state = replace(state)
    effects: Effects = []
    _HANDLERS[type(event)](state, event, now, effects)
    return state, effects


def can_interrupt(state: MatchState, now: float) -> bool:
    """An interrupt bypasses buffered prompts and stops any turn, so this turn must have started."""
    attribution, sent_at = state.attribution, state.inputs.sent_at
    if (
        advance_phase(state.phase, "interrupted") == state.phase
        or attribution.kind == "PREVIOUS_UNFINISHED"
        or state.has_agent_finished
        or state.is_prompt_deferred
    ):
        return False
    not_before = sent_at + max(MERGE_WINDOW + 1, attribution.until)
    last_active_at = state.activity.last_active_at
    has_started = last_active_at > 0 if attribution.kind == "EXCLUSIVE" else last_active_at >= not_before
    return state.is_correlated or (has_started and now >= not_before)


def _on_send_started(state: MatchState, event: events.SendStarted, now: float, effects: Effects) -> None:
    state.phase = advance_phase(state.phase, "send_started")


def _on_send_accepted(state: MatchState, event: events.SendAccepted, now: float, effects: Effects) -> None:
    state.phase = advance_phase(state.phase, "delivered")
    if event.is_deferred and not state.ending.signal:
        state.delivery = "deferred"
        if not state.is_task_final:
            effects.append(EmitStatus(DEFERRED))


def _on_send_uncertain(state: MatchState, event: events.SendUncertain, now: float, effects: Effects) -> None:
    state.phase = advance_phase(state.phase, "send_uncertain")


def _on_prompt_located(state: MatchState, event: events.PromptLocated, now: float, effects: Effects) -> None:
    state.prompt_created_at = event.created_at
    if event.is_stored:
        state.phase = advance_phase(state.phase, "delivered")


def _on_delivery_failed(
    state: MatchState, event: events.DeliveryFailed, now: float, effects: Effects
) -> None:
    state.delivery = "failed"
    output.fail_task(state, effects, event.reason)


def _on_messages_missed(
    state: MatchState, event: events.MessagesMissed, now: float, effects: Effects
) -> None:
    output.mark_incomplete(state)


def _on_interrupt_changed(
    state: MatchState, event: events.InterruptChanged, now: float, effects: Effects
) -> None:
    state.is_task_final = True  # only a canceled task is interrupted
    state.interrupt_tag, state.activity = event.tag, replace(state.activity, since=now)
    state.phase = advance_phase(state.phase, "interrupted" if event.tag else "interrupt_rejected")


def _on_task_ended(state: MatchState, event: events.TaskEnded, now: float, effects: Effects) -> None:
    state.is_task_final = True


def _on_turn_aborted(state: MatchState, event: events.TurnAborted, now: float, effects: Effects) -> None:
    output.fail_task(state, effects, event.reason)
    endings.release_slot(state, effects)


_HANDLERS: dict[type[events.Event], Callable[[MatchState, Any, float, Effects], None]] = {
    events.SendStarted: _on_send_started,
    events.SendAccepted: _on_send_accepted,
    events.SendUncertain: _on_send_uncertain,
    events.PromptLocated: _on_prompt_located,
    events.DeliveryFailed: _on_delivery_failed,
    events.MessageRead: messages.on_message_read,
    events.EarlierMessageRead: messages.on_earlier_message,
    events.TaggedReplyReceived: messages.on_tagged_reply,
    events.EndOfTurnReceived: messages.on_end_of_turn,
    events.MessagesMissed: _on_messages_missed,
    events.AgentObserved: observations.on_agent_observed,
    events.ChildrenObserved: observations.on_children_observed,
    events.PollCompleted: observations.on_poll_completed,
    events.PollFailed: observations.on_poll_failed,
    events.InterruptChanged: _on_interrupt_changed,
    events.TaskEnded: _on_task_ended,
    events.DrainChecked: endings.on_drain_checked,
    events.TurnAborted: _on_turn_aborted,
}
