"""The steps of `transition` that give the task its progress, answer, question or failure."""

from typing import Literal

from msgspec.structs import replace

from bridge.backends.hub.artifacts import build_answer_artifact, compute_digest
from bridge.backends.hub.replies import answer
from bridge.backends.hub.replies.effects import (
    CompleteTask,
    Effects,
    EmitArtifact,
    EmitStatus,
    FailTask,
    ReleaseFiles,
    RequestInput,
)
from bridge.backends.hub.replies.match_state import MatchState
from bridge.protocol.model import ANSWER_ARTIFACT_NAME, Artifact, Part

# Maximum seconds between the two rows when an older Hub stores a message twice.
DUPLICATE_WINDOW = 0.5
MAX_DIGESTS = 8
AMBIGUOUS_REPLY = "The agent's reply had no tag, and could not be distinguished from an earlier task's"

# The evidence that ended the turn, which is recorded in the answer's metadata.
MatchedBy = Literal["tag", "turn_counter", "activity", "idle_timeout", "unfinished"]


def record_digest_if_new(state: MatchState, digest: str, created_at: float = 0) -> bool:
    """Return False for a duplicate. If `created_at` is set, only an older Hub's second row is one."""
    digests = state.output.digests
    duplicate_window = DUPLICATE_WINDOW if state.inputs.agent.is_on_older_hub else 0
    for known_digest, known_at in digests:
        if known_digest == digest and (not created_at or abs(created_at - known_at) < duplicate_window):
            return False
    state.output = replace(state.output, digests=(*digests[1 - MAX_DIGESTS :], (digest, created_at)))
    return True


def mark_incomplete(state: MatchState) -> None:
    state.output = replace(state.output, is_incomplete=True)


def add_message(
    state: MatchState, effects: Effects, row_id: str, text: str, *, is_piece: bool, is_last: bool
) -> None:
    """Add `text` to the draft, and report it as progress unless the answer follows at once (`is_last`)."""
    output = state.output
    if output.is_answered:
        artifact_id = row_id or f"{state.inputs.tag}-{compute_digest(text)}"
        effects.append(EmitArtifact(Artifact(artifact_id, [Part(text=text)], name="message")))
        return
    kind = answer.classify_message(
        output.draft, text, is_piece=is_piece or bool(output.answer_id), is_task_final=state.is_task_final
    )
    if kind == "progress" and not is_last:
        effects.append(EmitStatus(text))
    has_capacity = answer.has_capacity(output.draft, text)
    state.output = replace(
        output,
        draft=(*output.draft, answer.DraftMessage(text, kind)) if has_capacity else output.draft,
        is_incomplete=output.is_incomplete or not has_capacity,
        has_untagged_message=output.has_untagged_message or not is_piece,
        has_untagged_answer=output.has_untagged_answer or kind == "unmarked",
    )


def complete_task(state: MatchState, effects: Effects, matched_by: MatchedBy, tagged_text: str = "") -> None:
    """If the task has ended already, only add the answer to it."""
    is_open, state.is_task_final = not state.is_task_final, True
    # Frameworks take the text of a `completed` status for the answer, so the warning precedes it.
    if is_open and state.output.is_incomplete:
        effects.append(EmitStatus(answer.INCOMPLETE))
    _emit_answer(state, effects, matched_by, tagged_text)
    if is_open:
        effects.append(CompleteTask())


def request_input(state: MatchState, effects: Effects, question: str, approval_type: str = "") -> None:
    if not state.is_task_final:
        state.output = replace(state.output, draft=(), is_answered=True)
        state.is_task_final = True
        effects += (ReleaseFiles(), RequestInput(question or "The agent needs more input", approval_type))


def fail_task(state: MatchState, effects: Effects, reason: str) -> None:
    if not state.is_task_final:
        emit_undelivered_text(state, effects)
        state.is_task_final = True
        effects.append(FailTask(reason))


def emit_undelivered_text(state: MatchState, effects: Effects) -> None:
    """Give the task the pieces of an answer that will not be finished."""
    if state.output.draft and answer.has_undelivered_text(state.output.draft):
        _emit_answer(state, effects, "unfinished", "")


def _emit_answer(state: MatchState, effects: Effects, matched_by: MatchedBy, tagged_text: str) -> None:
    output = state.output
    text = answer.join_answer(output.draft, tagged_text)
    if text and output.answer_id:
        ending = Artifact(output.answer_id, [Part(text=f"\n{text}")], name=ANSWER_ARTIFACT_NAME)
        effects.append(EmitArtifact(ending, append=True))
    elif text:
        digest = compute_digest(tagged_text or text)
        effects.append(EmitArtifact(build_answer_artifact(state.inputs.tag, text, digest, matched_by)))
    state.output = replace(output, draft=(), answer_id="", is_answered=True)
    for message in output.draft:
        if tagged_text and message.kind == "unreported":
            add_message(state, effects, "", message.text, is_piece=False, is_last=False)
    effects.append(ReleaseFiles())
