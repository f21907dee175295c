"""The steps of `transition` that end a turn without a tag, and that drain its slot."""

from msgspec.structs import replace

from bridge.backends.hub.artifacts import compute_digest
from bridge.backends.hub.replies import answer, output
from bridge.backends.hub.replies.activity import has_lasted, is_finished_activity
from bridge.backends.hub.replies.effects import Effects
from bridge.backends.hub.replies.events import DrainChecked
from bridge.backends.hub.replies.match_state import MatchState, Outcome
from bridge.backends.hub.replies.phase import advance_phase
from bridge.backends.hub.replies.state import EndSignal
from bridge.backends.hub.replies.turn_counter import is_above_base

# Seconds to wait for a final message after a turn ends without a tag.
FINAL_MESSAGE_TIMEOUT = 2
WAITING_FOR_INPUT = "waiting_for_input"


def close_turn(state: MatchState, signal: EndSignal, now: float, outcome: Outcome | None = None) -> None:
    state.ending = replace(
        state.ending, signal=signal, closed_at=now, outcome=outcome or state.ending.outcome
    )
    state.phase = advance_phase(state.phase, "replied")


def release_slot(state: MatchState, effects: Effects) -> None:
    output.emit_undelivered_text(state, effects)
    state.phase = advance_phase(state.phase, "released")


def has_message(state: MatchState) -> bool:
    return bool(state.is_correlated or state.output.digests or state.output.has_withheld_message)


def evaluate_open_turn(state: MatchState, now: float, effects: Effects) -> None:
    """Apply the first rule that matches. The strongest evidence comes first."""
    activity, settings = state.activity, state.inputs.settings
    if state.is_prompt_deferred:
        return
    is_previous_unfinished = state.attribution.kind == "PREVIOUS_UNFINISHED"
    has_activity = has_message(state) or activity.last_active_at > 0
    is_idle_past_window = (
        has_lasted(activity, "IDLE", settings.trailing_window, now) and not is_previous_unfinished
    )
    has_timed_out = (
        activity.kind in ("IDLE", "BLOCKED")
        and now - activity.since >= settings.idle_timeout
        and (has_activity or is_previous_unfinished or state.is_task_final)
    )
    if _has_counter_ended_turn(state):
        end_untagged_turn(state, effects, "end", "turn_counter", now)
    elif state.has_agent_finished:
        end_untagged_turn(state, effects, "sign", "activity", now)
    elif (
        is_idle_past_window
        and is_finished_activity(activity.name, state.inputs.agent)
        and (state.output.digests or (has_activity and state.attribution.kind == "EXCLUSIVE"))
    ):
        end_untagged_turn(state, effects, "sign", "activity", now, can_use_summary=True)
    elif is_idle_past_window and activity.name == WAITING_FOR_INPUT and has_activity:
        _ask_question(state, effects, "sign", now)
    elif has_timed_out:
        end_untagged_turn(state, effects, "end", "idle_timeout", now)
    elif state.delivery == "failed" and not has_activity and not is_previous_unfinished:
        close_turn(state, "end", now)


def evaluate_interrupted_turn(state: MatchState, now: float, effects: Effects) -> None:
    trailing_window = state.inputs.settings.trailing_window
    timeout = trailing_window if state.is_end_of_turn_expected else FINAL_MESSAGE_TIMEOUT
    if has_lasted(state.activity, "IDLE", timeout, now):
        close_turn(state, "sign", now)


def evaluate_draining_turn(state: MatchState, now: float, effects: Effects) -> None:
    ending, settings = state.ending, state.inputs.settings
    if ending.signal == "sign" and not state.interrupt_tag and _has_counter_ended_turn(state):
        close_turn(state, "end", now)
    if state.ending.signal == "end":
        is_drained = True
    elif ending.has_end_of_turn:
        is_drained = now >= ending.closed_at + output.DUPLICATE_WINDOW
    elif not state.is_end_of_turn_expected:
        is_drained = now >= ending.closed_at + FINAL_MESSAGE_TIMEOUT
    else:
        is_tagged = ending.signal == "tag" and not state.interrupt_tag
        timeout = settings.idle_timeout if is_tagged and state.sends_end_of_turn else settings.trailing_window
        is_drained = has_lasted(state.activity, "IDLE", timeout, now) or (
            not state.activity.name and now >= ending.closed_at + timeout
        )
        if is_drained and is_tagged:
            state.sends_end_of_turn = False
    if is_drained:
        release_slot(state, effects)


def on_drain_checked(state: MatchState, event: DrainChecked, now: float, effects: Effects) -> None:
    """If the agent is idle at `drain_until`, extend the drain by `replies.quiet` to confirm its end."""
    ending, settings = state.ending, state.inputs.settings
    if not ending.drain_until:
        if state.is_task_final:
            state.ending = replace(ending, drain_until=now + settings.drain_timeout)
        return
    may_be_idle = state.activity.kind == "IDLE" or state.activity.status is None
    extension = settings.idle_timeout + FINAL_MESSAGE_TIMEOUT if may_be_idle else 0
    if state.phase != "DONE" and now >= ending.drain_until + extension:
        state.ending = replace(ending, has_drain_expired=True)
        release_slot(state, effects)


def end_untagged_turn(
    state: MatchState,
    effects: Effects,
    signal: EndSignal,
    matched_by: output.MatchedBy,
    now: float,
    *,
    can_use_summary: bool = False,
) -> None:
    activity = state.activity
    if state.output.has_only_withheld_messages and not state.is_task_final:
        _add_only_message(state, effects, state.output.fallback_answer)
    is_ambiguous = state.output.has_only_withheld_messages
    is_question = state.is_blocked or (state.has_asked and activity.name != "completed")
    if is_question and not (state.is_task_final or is_ambiguous or state.attribution.tag):
        _ask_question(state, effects, signal, now)
        return
    if can_use_summary and activity.name == "completed":
        _add_only_message(state, effects, _get_own_detail(state))
    has_text = bool(state.output.digests)
    state.output = replace(state.output, has_untagged_answer=has_text or is_ambiguous)
    if has_text:
        output.complete_task(state, effects, matched_by)
    elif is_ambiguous:
        output.fail_task(state, effects, output.AMBIGUOUS_REPLY)
    else:
        output.fail_task(state, effects, "The agent became idle without sending a reply")
    close_turn(state, signal, now, "untagged" if has_text else None)


def _add_only_message(state: MatchState, effects: Effects, text: str) -> None:
    """Add `text` to the draft, unless it is empty or the turn has a message."""
    if text and not state.output.digests:
        output.record_digest_if_new(state, compute_digest(text))
        output.add_message(state, effects, "", text, is_piece=False, is_last=True)


def _has_counter_ended_turn(state: MatchState) -> bool:
    """An agent that waits for a child also ends a turn, so `is_blocked` counts only after a question."""
    return (
        is_above_base(state.counter)
        and (has_message(state) or state.has_asked)
        and state.activity.kind in ("IDLE", "BLOCKED")
        and (state.has_asked or not state.is_blocked)
        and not state.is_end_of_turn_expected
    )


def _get_own_detail(state: MatchState) -> str:
    """The previous turn may have left the agent with any detail."""
    return state.activity.detail if state.attribution.kind == "EXCLUSIVE" else ""


def _ask_question(state: MatchState, effects: Effects, signal: EndSignal, now: float) -> None:
    question = answer.join_answer(state.output.draft, "")
    name, detail = state.activity.name, _get_own_detail(state)
    if (name == WAITING_FOR_INPUT or (name == "blocked" and not question)) and detail not in question:
        question = f"{question}\n{detail}" if question else detail
    output.request_input(state, effects, question or "The agent is waiting for input")
    close_turn(state, signal, now, "untagged")
