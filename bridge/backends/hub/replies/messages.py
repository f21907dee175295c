"""The steps of `transition` that attribute the agent's messages."""

from msgspec.structs import replace

from bridge.backends.hub.artifacts import compute_digest
from bridge.backends.hub.records import HubMessage
from bridge.backends.hub.replies import answer, output
from bridge.backends.hub.replies.attribution import advance_attribution, is_exclusive_at
from bridge.backends.hub.replies.effects import (
    AcceptFiles,
    CountWithheldMessage,
    Effects,
    EmitStatus,
    RejectFiles,
)
from bridge.backends.hub.replies.endings import close_turn, end_untagged_turn, release_slot
from bridge.backends.hub.replies.events import (
    EarlierMessageRead,
    EndOfTurnReceived,
    MessageRead,
    TaggedReplyReceived,
)
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.message_types import APPROVAL_TYPES, END_OF_TURN, QUESTION_TYPES
from bridge.backends.hub.tags import ParsedReply

WITHHELD = "An untagged message was withheld, as it may have been meant for an earlier task"


def on_message_read(state: MatchState, event: MessageRead, now: float, effects: Effects) -> None:
    row, reply, created_at = event.row, event.reply, event.created_at
    is_recipient = row.recipient_id == state.inputs.user_id
    state.activity = replace(state.activity, since=now)
    if state.is_own_tag(reply.tag):
        _mark_correlated(state)
        if not reply.is_piece:
            on_tagged_reply(state, TaggedReplyReceived(row, reply), now, effects)
        elif is_recipient:
            _accept_message(state, row, reply, created_at, now, effects)
    elif reply.tag and not _is_only_quoted(state, reply.tag):
        on_earlier_message(state, EarlierMessageRead(reply, created_at), now, effects)
    elif not is_recipient:
        if row.type == END_OF_TURN:
            on_end_of_turn(state, EndOfTurnReceived(), now, effects)
    else:
        if row.type == END_OF_TURN:
            state.sends_end_of_turn = True
        if not _can_belong_to_earlier_turn(state, row, created_at):
            _mark_correlated(state)
        elif state.attribution.tag or row.type == END_OF_TURN or not state.accepts_trailing_messages:
            _withhold_message(state, row, effects)
            return
        _accept_message(state, row, ParsedReply(row.msg, ""), created_at, now, effects)


def on_tagged_reply(state: MatchState, event: TaggedReplyReceived, now: float, effects: Effects) -> None:
    row, reply = event.row, event.reply
    is_end_of_turn = row.type == END_OF_TURN
    if reply.is_piece or not (is_end_of_turn or row.recipient_id == state.inputs.user_id):
        return
    if reply.tag == state.inputs.tag:
        # A tag with no text refers to the earlier messages.
        is_ambiguous = not reply.text and state.output.has_only_withheld_messages
        is_new = output.record_digest_if_new(state, compute_digest(reply.text))
        if is_ambiguous:
            state.output = replace(state.output, has_untagged_answer=True)
            output.fail_task(state, effects, output.AMBIGUOUS_REPLY)
        elif reply.is_question and not state.is_task_final:
            output.request_input(state, effects, answer.join_answer(state.output.draft, reply.text))
        elif is_new or not state.output.is_answered:
            output.complete_task(state, effects, "tag", reply.text)
    # After an interrupt, the turn ends only when the agent has replied to the cancel notice.
    if reply.tag == (state.interrupt_tag or state.inputs.tag):
        if state.ending.signal != "tag":
            close_turn(state, "tag", now, "tagged")
        if is_end_of_turn:
            state.ending, state.sends_end_of_turn = replace(state.ending, has_end_of_turn=True), True
        if is_end_of_turn or not state.is_end_of_turn_expected:
            release_slot(state, effects)
            return
    state.activity = replace(state.activity, since=now)


def on_earlier_message(state: MatchState, event: EarlierMessageRead, now: float, effects: Effects) -> None:
    reply, trailing_window = event.reply, state.inputs.settings.trailing_window
    age = (state.prompt_created_at or event.created_at) - event.created_at
    if not reply.tag and 0 < age < trailing_window:
        effects.append(RejectFiles(compute_digest(reply.text)))
    if reply.tag and reply.tag == state.attribution.tag and not reply.is_piece:
        state.attribution = advance_attribution(state.attribution, "previous_replied", trailing_window - age)


def on_end_of_turn(state: MatchState, event: EndOfTurnReceived, now: float, effects: Effects) -> None:
    if state.is_correlated and not state.interrupt_tag:
        state.has_agent_finished = True


def _mark_correlated(state: MatchState) -> None:
    """An agent processes prompts in order, so no later message can belong to an earlier turn."""
    state.is_correlated, state.attribution = True, advance_attribution(state.attribution, "own_message")


def _can_belong_to_earlier_turn(state: MatchState, row: HubMessage, created_at: float) -> bool:
    previous = state.inputs.previous
    earlier_user_ids = previous.unfinished_user_ids if state.attribution.tag else [previous.user_id]
    return (row.type == END_OF_TURN or state.inputs.user_id in earlier_user_ids) and not is_exclusive_at(
        state.attribution, created_at - (state.prompt_created_at or 0)
    )


def _is_only_quoted(state: MatchState, tag: str) -> bool:
    """True if `tag` is quoted from the caller's text and is not the tag of a pending reply."""
    return all(entry.tag != tag for entry in state.inputs.previous.pending_replies) and any(
        tag in (part.text or "") for part in state.inputs.message.parts
    )


def _accept_message(
    state: MatchState, row: HubMessage, reply: ParsedReply, created_at: float, now: float, effects: Effects
) -> None:
    text, digest = reply.text, compute_digest(reply.text)
    is_end_of_turn, is_question = row.type == END_OF_TURN, row.type in QUESTION_TYPES
    # An end-of-turn message repeats earlier text or, after a tagged reply, only confirms that reply.
    is_confirmation = is_end_of_turn and (state.ending.signal == "tag" or bool(state.interrupt_tag))
    if (
        not is_confirmation
        and text.strip()
        and output.record_digest_if_new(state, digest, 0 if is_end_of_turn else created_at)
    ):
        effects.append(AcceptFiles((row.id or digest, digest)))
        if is_question and not state.is_task_final:
            approval_type = row.type if row.type in APPROVAL_TYPES else ""
            output.request_input(state, effects, answer.join_answer(state.output.draft, text), approval_type)
        else:
            output.add_message(state, effects, row.id, text, is_piece=reply.is_piece, is_last=is_end_of_turn)
    if state.interrupt_tag and state.ending.signal != "tag":
        return
    if is_end_of_turn:
        state.ending = replace(state.ending, has_end_of_turn=True, closed_at=now)
    if not state.ending.signal and (is_end_of_turn or is_question):
        end_untagged_turn(state, effects, "sign", "activity", now)


def _withhold_message(state: MatchState, row: HubMessage, effects: Effects) -> None:
    effects += (CountWithheldMessage(), RejectFiles(compute_digest(row.msg)))
    if row.type == END_OF_TURN:
        return
    if len(row.msg) >= answer.MIN_PIECE_CHARACTERS:
        state.output = replace(state.output, has_untagged_answer=True, is_incomplete=True)
    if not state.output.has_withheld_message:
        fallback_answer = row.msg.strip() if _can_use_fallback_answer(state) else ""
        state.output = replace(state.output, has_withheld_message=True, fallback_answer=fallback_answer)
        if not state.is_task_final:
            effects.append(EmitStatus(WITHHELD))
    elif row.msg.strip() != state.output.fallback_answer:
        state.output = replace(state.output, fallback_answer="")


def _can_use_fallback_answer(state: MatchState) -> bool:
    """Without a turn counter the trailing window cannot close early, so it can cover a caller's answer."""
    inputs = state.inputs
    return (
        state.attribution.kind == "TRAILING_WINDOW"
        and inputs.previous.caller_id == inputs.caller_id
        and not (inputs.agent.counts_turns or state.counter.last_count)
    )
