"""The state of `transition`: three state machines, and the output of the turn so far."""

from typing import Literal

from msgspec import Struct

from bridge.backends.hub.records import HubAgent
from bridge.backends.hub.replies.activity import Activity, is_finished_activity
from bridge.backends.hub.replies.answer import Draft
from bridge.backends.hub.replies.attribution import EXCLUSIVE, Attribution
from bridge.backends.hub.replies.phase import Phase
from bridge.backends.hub.replies.state import EndSignal, HubSlotState
from bridge.backends.hub.replies.turn_counter import TurnCounter
from bridge.config.snapshot import Replies
from bridge.protocol.model import Message

Outcome = Literal["tagged", "untagged", "unanswered"]
Delivery = Literal["normal", "deferred", "failed"]


class TurnInputs(Struct, frozen=True):
    """What does not change during a turn."""

    tag: str
    sent_at: float
    message: Message
    caller_id: str
    context_id: str
    user_id: str
    agent_name: str
    agent: HubAgent
    previous: HubSlotState
    settings: Replies


class Output(Struct, frozen=True):
    """What the task has received."""

    draft: Draft = ()
    # The digest and Hub timestamp of the most recently accepted texts.
    digests: tuple[tuple[str, float], ...] = ()
    # The id of the artifact in which an earlier release stored the first pieces of the answer.
    answer_id: str = ""
    # The task has its answer or question.
    is_answered: bool = False
    is_incomplete: bool = False
    has_withheld_message: bool = False
    # The turn's one withheld message, if it becomes the answer when the turn ends with no other.
    fallback_answer: str = ""
    has_untagged_message: bool = False
    # The answer, or a piece of it, had no tag.
    has_untagged_answer: bool = False

    @property
    def has_only_withheld_messages(self) -> bool:
        return self.has_withheld_message and not self.digests


class Ending(Struct, frozen=True, gc=False):
    """How the turn ended, and how long its slot drains."""

    signal: EndSignal = ""
    closed_at: float = 0
    outcome: Outcome = "unanswered"
    has_end_of_turn: bool = False
    drain_until: float = 0
    has_drain_expired: bool = False


class MatchState(Struct):
    """Every value is immutable, so `transition` can change a shallow copy."""

    inputs: TurnInputs
    phase: Phase = "PREPARING"
    attribution: Attribution = EXCLUSIVE
    activity: Activity = Activity()
    counter: TurnCounter = TurnCounter()
    output: Output = Output()
    ending: Ending = Ending()
    delivery: Delivery = "normal"
    prompt_created_at: float | None = None
    is_task_final: bool = False
    # A message was received that can only belong to this turn.
    is_correlated: bool = False
    # Messages in the trailing window go to this task, because the previous turn had the same conversation.
    accepts_trailing_messages: bool = False
    # The activity `waiting_for_input` was observed. The message that asks the question clears it.
    has_asked: bool = False
    # An end-of-turn message or an activity says that the agent has finished.
    has_agent_finished: bool = False
    # Whether the agent's final text is sent to its owner at the end of each turn. None if unknown.
    sends_end_of_turn: bool | None = None
    # The tag of the notice that interrupted the agent.
    interrupt_tag: str = ""
    # The statuses of the agent's children when they were last observed.
    child_statuses: tuple[tuple[str, ...], ...] = ()
    # The value of `output.digests` when the agent was last observed to be blocked in this turn.
    digests_when_blocked: tuple[tuple[str, float], ...] | None = None

    def is_own_tag(self, tag: str) -> bool:
        return bool(tag) and tag in (self.inputs.tag, self.interrupt_tag)

    @property
    def is_end_of_turn_expected(self) -> bool:
        agent = self.inputs.agent
        sends_end_of_turn = (
            agent.is_on_older_hub if self.sends_end_of_turn is None else self.sends_end_of_turn
        )
        return sends_end_of_turn and agent.owner_id in ("", self.inputs.user_id)

    @property
    def is_blocked(self) -> bool:
        """True from the activity `blocked` until the agent sends a message or reports that it has finished.

        Any prompt clears that activity, including a child's notification on which the agent does not act.
        """
        return self.activity.kind == "BLOCKED" or (
            self.digests_when_blocked == self.output.digests
            and not is_finished_activity(self.activity.name, self.inputs.agent)
        )

    @property
    def is_prompt_deferred(self) -> bool:
        """While this is True, the agent's activity says nothing about this turn."""
        return self.delivery == "deferred" and not self.is_correlated
