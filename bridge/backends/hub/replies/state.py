"""Persistent state: a turn's checkpoint, and a slot's record of its previous turn."""

from typing import Literal, NamedTuple

from msgspec import Struct, field, json

from bridge.backends.hub.replies.answer import Draft
from bridge.protocol.caller import HubUser

# tag: a tagged reply. sign: inferred, so more messages can follow. end: confirmed, so none can follow.
EndSignal = Literal["", "tag", "sign", "end"]

# The prefix of the slot keys under which this state is stored.
BACKEND_NAME = "hub"
LATE_REPLY_TIMEOUT = 60 * 60
MAX_PENDING_REPLIES = 16


class PendingReply(NamedTuple):
    """A task whose tagged reply can still arrive. Stored as a JSON array."""

    tag: str
    task_id: str
    user_id: str
    expires_at: float
    # The user to poll as after a restart. A caller's own token is not stored.
    hub_user: HubUser | None = None
    uses_caller_token: bool = False


class HubSlotState(Struct, omit_defaults=True):
    agent_id: str = ""
    caller_id: str = ""
    user_id: str = ""
    end_signal: EndSignal = field(default="end", name="closure")
    closed_at: float = 0
    # The tag of a turn that the agent was still processing when its drain timeout expired.
    unfinished_tag: str = field(default="", name="owed")
    # The Hub user ids of that turn, and of any earlier unfinished turns.
    unfinished_user_ids: list[str] = field(default_factory=list, name="owed_to")
    pending_replies: list[PendingReply] = field(default_factory=list, name="awaited")
    # Whether the agent's final text is sent to its owner at the end of each turn. None if unknown.
    sends_end_of_turn: bool | None = field(default=None, name="copies")
    # The number of remaining turns in which the agent is expected to send untagged replies.
    cooldown_turn_count: int = field(default=0, name="wary")
    context_id: str = ""
    has_untagged_message: bool = False
    # The value of the agent's turn counter once that turn has ended. None if unknown.
    turn_count: int | None = None
    # Seconds from that turn's prompt to its end. None if unknown.
    duration: float | None = None
    # When the slot's agent was last found to be recreated, in store time. 0 if it never was.
    replaced_at: float = 0


decode_slot_state = json.Decoder(HubSlotState).decode


class TurnCheckpoint(Struct, omit_defaults=True):
    """Stored before the prompt is sent, so its presence means that the agent may have the prompt."""

    tag: str
    agent_id: str
    sent_at: float
    # Replies are read with the caller's own token, which is erased when the task reaches a final state.
    uses_caller_token: bool = field(default=False, name="lent_token")
    # Seconds from the previous turn's tagged reply to the send, if within the trailing window.
    previous_reply_age: float | None = field(default=None, name="gap")
    unfinished_tag: str = field(default="", name="owed")
    # The Hub's timestamp of the prompt, and the id and timestamp of the newest processed row.
    prompt_created_at: float | None = field(default=None, name="anchor")
    cursor: tuple[str, float] = ("", 0)
    # Rows from before a backward step of the Hub's clock, which sort after the prompt but predate it.
    stale_row_ids: list[str] = []
    # The digest and Hub timestamp of the most recent texts emitted to the task.
    emitted_digests: tuple[tuple[str, float], ...] = field(default=(), name="given")
    # A message was withheld from the task, because it may belong to the previous turn.
    withheld: bool = False
    draft: Draft = ()
    # The task has its answer or question.
    is_answered: bool = False
    # Files wait in memory for the answer, so a crash loses them.
    has_held_files: bool = False
    # The id of the artifact in which an earlier release stored the first pieces of the answer.
    answer_id: str = ""
    # A reply, or one of its chunks, had no tag.
    untagged: bool = False
    # Chunks of the reply may be missing from the task.
    incomplete: bool = False
    # A message was received that can only belong to this turn.
    is_correlated: bool = field(default=False, name="sure")
    # The tag of the notice that interrupted the agent.
    interrupt_tag: str = ""
    end_signal: EndSignal = field(default="", name="closure")
    closed_at: float = 0
    end_of_turn_received: bool = field(default=False, name="copied")
    drain_until: float = 0
    # These have the meaning of their counterparts in `MatchState` and `TurnCounter`.
    base_turn_count: int | None = None
    is_previous_running: bool = False
    accepts_trailing_messages: bool = False
    has_untagged_message: bool = False
    fallback_answer: str = ""
    has_asked: bool = False
    is_deferred: bool = False
