"""Assembles one whole answer from the messages of a turn. No I/O."""

from typing import Literal, NamedTuple

# Some Hubs require an agent to split text over 2,000 characters. Progress messages are much shorter.
MIN_PIECE_CHARACTERS = 1000
# The draft is stored with each write of the checkpoint.
MAX_DRAFT_CHARACTERS = 2_000_000
INCOMPLETE = "Some messages or attachments of this answer may be missing here. They are on the Hub"

# piece: has the piece tag. unmarked: a long untagged message, or any untagged message after one.
# unreported: progress that arrived after the task ended, so that no status has it.
MessageKind = Literal["progress", "unreported", "piece", "unmarked"]


class DraftMessage(NamedTuple):
    """Stored as a JSON array."""

    text: str
    kind: MessageKind


# The messages of a turn that precede its answer, oldest first.
Draft = tuple[DraftMessage, ...]


def classify_message(draft: Draft, text: str, *, is_piece: bool, is_task_final: bool) -> MessageKind:
    if is_piece:
        return "piece"
    if len(text) >= MIN_PIECE_CHARACTERS or any(message.kind == "unmarked" for message in draft):
        return "unmarked"
    return "unreported" if is_task_final else "progress"


def has_capacity(draft: Draft, text: str) -> bool:
    return len(text) + sum(len(message.text) for message in draft) <= MAX_DRAFT_CHARACTERS


def has_undelivered_text(draft: Draft) -> bool:
    return any(message.kind != "progress" for message in draft)


def join_answer(draft: Draft, tagged_text: str) -> str:
    """Return the pieces followed by `tagged_text` or, if that is empty, all of the messages."""
    if not draft:
        return tagged_text
    if not tagged_text:
        return "\n".join(message.text for message in draft)
    pieces = [message.text for message in draft if message.kind in ("piece", "unmarked")]
    # An agent that omitted the tag often sends the same text again with it.
    if draft[-1].kind == "unmarked" and pieces[-1].strip() == tagged_text.strip():
        pieces.pop()
    return "\n".join([*pieces, tagged_text])
