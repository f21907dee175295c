"""Builds the slot state at the end of a turn, and the next turn's checkpoint from it. No I/O."""

from bridge.backends.hub.records import HubAgent
from bridge.backends.hub.replies.activity import is_finished_activity, is_idle
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.message_types import END_OF_TURN
from bridge.backends.hub.replies.state import MAX_PENDING_REPLIES, HubSlotState, PendingReply, TurnCheckpoint
from bridge.config.snapshot import Replies

# After an untagged reply, the number of consecutive fully tagged turns that ends the cooldown.
COOLDOWN_TURN_COUNT = 50
# The cooldown of an agent that has a turn counter, and has not yet shown that it tags its answers.
INITIAL_COOLDOWN_TURN_COUNT = 10
# Seconds for which a Hub buffers a prompt, to merge it with subsequent prompts.
MERGE_WINDOW = 2
# If the agent is idle this many seconds after a drain timeout, its unfinished turn counts as finished.
UNFINISHED_TURN_TTL = 30 * 60


def is_same_conversation(previous: HubSlotState, caller_id: str, context_id: str) -> bool:
    """Earlier releases stored no `context_id`, and compared only callers."""
    return previous.caller_id == caller_id and previous.context_id in ("", context_id)


def must_hold_prompt(previous: HubSlotState, caller_id: str, context_id: str, user_id: str) -> bool:
    """Whether the prompt waits until the previous turn is seen to end, for at most the trailing window."""
    if is_same_conversation(previous, caller_id, context_id):
        return False
    if previous.end_signal != "tag" or previous.user_id != user_id:
        return previous.end_signal == "sign"
    return previous.has_untagged_message or previous.cooldown_turn_count > 0


def is_idle_conclusive(previous: HubSlotState, activity_name: str, agent: HubAgent) -> bool:
    """Whether the idle activity `activity_name` shows the end of `previous` to the same caller's next turn.

    A harness is also idle while its model generates the next step. No model answers within `MERGE_WINDOW`.
    """
    return (
        previous.end_signal == "sign"
        or is_finished_activity(activity_name, agent)
        or (previous.duration is not None and previous.duration < MERGE_WINDOW)
    )


def can_count_previous_turn(previous: HubSlotState, agent: HubAgent) -> bool:
    return previous.turn_count is not None and agent.counts_turns


def has_previous_turn_ended(previous: HubSlotState, agent: HubAgent) -> bool:
    return previous.turn_count is not None and agent.current_turns >= previous.turn_count


def create_checkpoint(
    tag: str, previous: HubSlotState, agent: HubAgent, late_reply_at: float, settings: Replies, now: float
) -> TurnCheckpoint:
    """`late_reply_at` is when the reply with `previous.unfinished_tag` was received, or 0."""
    checkpoint, age = TurnCheckpoint(tag, agent.id, now), now - previous.closed_at
    answered_at = previous.closed_at if previous.end_signal == "tag" else 0
    if previous.unfinished_tag:
        answered_at = late_reply_at
        is_expired = age > UNFINISHED_TURN_TTL and (is_idle(agent) or not agent.activity)
        if not answered_at and not is_expired:
            checkpoint.unfinished_tag = previous.unfinished_tag
    if now - answered_at < settings.trailing_window:
        checkpoint.previous_reply_age = now - answered_at
    # A known count shows the previous turn's end at the first poll, so it costs nothing to expect it longer.
    timeout = max(settings.trailing_window, 0 if previous.turn_count is None else settings.idle_timeout)
    if previous.unfinished_tag or (previous.end_signal != "end" and age < timeout):
        checkpoint.is_previous_running, checkpoint.base_turn_count = True, previous.turn_count
    else:
        checkpoint.base_turn_count = max(agent.current_turns, previous.turn_count or 0)
    return checkpoint


def build_slot_state(state: MatchState, own_reply: PendingReply, now: float) -> HubSlotState:
    """`own_reply` is recorded if the turn's tagged reply can still arrive."""
    inputs, ending, previous = state.inputs, state.ending, state.inputs.previous
    pending_replies = [entry for entry in previous.pending_replies if entry.expires_at > now]
    signal = ending.signal
    if signal != "tag" or state.interrupt_tag:
        pending_replies.append(own_reply)
    if ending.has_end_of_turn:
        signal = "end"
    elif signal == "tag" and state.interrupt_tag:
        signal = "sign"
    slot_state = HubSlotState(
        inputs.agent.id,
        inputs.caller_id,
        inputs.user_id,
        signal,
        now,
        pending_replies=pending_replies[-MAX_PENDING_REPLIES:],
        sends_end_of_turn=state.sends_end_of_turn,
        cooldown_turn_count=_compute_cooldown_turn_count(state),
        context_id=inputs.context_id,
        has_untagged_message=state.output.has_untagged_message or state.output.has_withheld_message,
        duration=now - inputs.sent_at,
    )
    if not signal or (ending.has_drain_expired and signal != "end" and state.is_end_of_turn_expected):
        # An end-of-turn message has no tag, so only the next turn's tag or an idle agent clears this.
        slot_state.unfinished_tag = END_OF_TURN if signal else state.interrupt_tag or inputs.tag
        earlier_user_ids = previous.unfinished_user_ids if state.attribution.tag else ()
        slot_state.unfinished_user_ids = sorted({inputs.user_id, *earlier_user_ids})
    elif signal != "end" and not state.interrupt_tag and state.counter.base is not None:
        busy_count = state.counter.last_count if state.activity.kind == "BUSY" else None
        slot_state.turn_count = max(state.counter.base, busy_count or 0) + 1
    return slot_state


def _compute_cooldown_turn_count(state: MatchState) -> int:
    previous = state.inputs.previous
    if state.output.has_untagged_answer:
        return COOLDOWN_TURN_COUNT
    # Without a turn counter, each prompt in the initial cooldown would wait for the whole trailing window.
    if not previous.caller_id and state.inputs.agent.counts_turns:
        return INITIAL_COOLDOWN_TURN_COUNT
    return max(previous.cooldown_turn_count - 1, 0)
