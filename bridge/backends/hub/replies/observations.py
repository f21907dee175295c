"""The steps of `transition` that process a poll of the agent's record."""

from collections.abc import Callable

from msgspec.structs import replace

from bridge.backends.hub.records import LAUNCH_PHASES
from bridge.backends.hub.replies import endings, handover, output
from bridge.backends.hub.replies.activity import (
    BUSY_ACTIVITIES,
    advance_activity,
    get_status,
    is_finished_activity,
    record_poll_failure,
)
from bridge.backends.hub.replies.attribution import advance_attribution, is_exclusive_at
from bridge.backends.hub.replies.effects import Effects
from bridge.backends.hub.replies.events import AgentObserved, ChildrenObserved, PollCompleted, PollFailed
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.phase import Phase
from bridge.backends.hub.replies.turn_counter import record_count, skip_ended_turns

_OPEN_PHASE_RULES: dict[Phase, Callable[[MatchState, float, Effects], None]] = {
    "SENDING": endings.evaluate_open_turn,
    "DELIVERY_UNKNOWN": endings.evaluate_open_turn,
    "AWAITING_REPLY": endings.evaluate_open_turn,
    "INTERRUPTING": endings.evaluate_interrupted_turn,
}


def on_agent_observed(state: MatchState, event: AgentObserved, now: float, effects: Effects) -> None:
    inputs, agent, is_first = state.inputs, event.agent, state.activity.status is None
    is_exclusive = is_exclusive_at(state.attribution, now - inputs.sent_at) and not state.is_prompt_deferred
    activity = state.activity = advance_activity(
        state.activity, inputs.agent_name, agent, state.prompt_created_at, now, is_exclusive=is_exclusive
    )
    if agent is not None:
        state.counter = record_count(
            state.counter,
            agent.current_turns,
            now,
            has_started=state.is_correlated,
            is_busy=activity.kind == "BUSY",
            has_backlog=bool(inputs.previous.unfinished_tag),
        )
    if (
        is_first
        and state.attribution.kind == "TRAILING_WINDOW"
        and now - inputs.sent_at < handover.MERGE_WINDOW
    ):
        _accept_trailing_messages_if_idle(state)  # a reply can precede the first poll
    if activity.name == endings.WAITING_FOR_INPUT and activity.is_new:
        state.has_asked = True
    if is_finished_activity(activity.name, inputs.agent) and activity.is_fresh and state.is_correlated:
        state.has_agent_finished = True


def on_children_observed(state: MatchState, event: ChildrenObserved, now: float, effects: Effects) -> None:
    """A child that works, or whose status has changed, restarts the idle timer of its blocked parent."""
    statuses = tuple((child.id, child.phase, *get_status(child)) for child in event.children)
    if statuses != state.child_statuses or any(
        child.phase in LAUNCH_PHASES or (child.phase == "running" and child.activity in BUSY_ACTIVITIES)
        for child in event.children
    ):
        state.child_statuses, state.activity = statuses, replace(state.activity, since=now)


def on_poll_failed(state: MatchState, event: PollFailed, now: float, effects: Effects) -> None:
    state.activity = record_poll_failure(state.activity, now)


def on_poll_completed(state: MatchState, event: PollCompleted, now: float, effects: Effects) -> None:
    if state.activity.kind == "BLOCKED" and (state.activity.is_new or state.output.digests):
        state.digests_when_blocked = state.output.digests
    if state.attribution.kind == "TRAILING_WINDOW":
        _evaluate_trailing_window(state)
    if rule := _OPEN_PHASE_RULES.get(state.phase):
        rule(state, now, effects)
    if state.activity.kind == "FAILED":
        output.fail_task(state, effects, state.activity.detail)
        endings.close_turn(state, "end", now)
    if state.phase == "DRAINING":
        endings.evaluate_draining_turn(state, now, effects)
    elif state.is_blocked or not (endings.has_message(state) or state.has_asked):
        state.counter = skip_ended_turns(state.counter)


def _evaluate_trailing_window(state: MatchState) -> None:
    """The poll's rows have been processed, so later messages were sent after its observation."""
    inputs, counter = state.inputs, state.counter
    if counter.last_count and not counter.is_previous_running and not inputs.previous.unfinished_tag:
        state.attribution = advance_attribution(state.attribution, "previous_ended")
    else:
        _accept_trailing_messages_if_idle(state)


def _accept_trailing_messages_if_idle(state: MatchState) -> None:
    inputs, counter, activity = state.inputs, state.counter, state.activity
    has_counter = counter.base is not None and (counter.last_count or inputs.agent.counts_turns)
    if (
        inputs.previous.caller_id == inputs.caller_id
        and activity.kind == "IDLE"
        and not has_counter
        and handover.is_idle_conclusive(inputs.previous, activity.name, inputs.agent)
    ):
        state.accepts_trailing_messages = True
