"""The inputs of `transition`."""

from msgspec import Struct

from bridge.backends.hub.records import HubAgent, HubMessage
from bridge.backends.hub.tags import ParsedReply


class Event(Struct, frozen=True):
    pass


class SendStarted(Event, frozen=True):
    pass


class SendAccepted(Event, frozen=True):
    # The Hub stored the prompt and will deliver it later.
    is_deferred: bool = False


class SendUncertain(Event, frozen=True):
    """The send failed in a way that does not show whether the Hub has the prompt."""


class PromptLocated(Event, frozen=True):
    """Rows after the Hub time `created_at` follow the prompt. `is_stored` is False if it has no row."""

    created_at: float
    is_stored: bool = True


class DeliveryFailed(Event, frozen=True):
    """The prompt was probably not delivered. The slot drains only if the agent shows activity."""

    reason: str


class MessageRead(Event, frozen=True):
    """The agent's next message after the prompt, in stored order."""

    row: HubMessage
    reply: ParsedReply
    created_at: float


class EarlierMessageRead(Event, frozen=True):
    """A message of the agent that is stored before the prompt, or that was read before."""

    reply: ParsedReply
    created_at: float


class TaggedReplyReceived(Event, frozen=True):
    """A message with this turn's tag, regardless of its position in the Hub's message order."""

    row: HubMessage
    reply: ParsedReply


class EndOfTurnReceived(Event, frozen=True):
    """An end-of-turn message to another user, whose text is not for this task."""


class MessagesMissed(Event, frozen=True):
    """Some of the agent's messages or files could not be read."""


class AgentObserved(Event, frozen=True):
    """Precedes the read of the rows, so that they include every message sent before the observation."""

    agent: HubAgent | None


class ChildrenObserved(Event, frozen=True):
    children: tuple[HubAgent, ...]


class PollCompleted(Event, frozen=True):
    """The rows that follow an `AgentObserved` have been processed."""


class PollFailed(Event, frozen=True):
    pass


class InterruptChanged(Event, frozen=True):
    """`tag` is that of the cancel notice, or empty if the Hub rejected it."""

    tag: str


class TaskEnded(Event, frozen=True):
    """The core canceled the task or timed it out."""


class DrainChecked(Event, frozen=True):
    """Starts or enforces the drain timeout of a task that has ended."""


class TurnAborted(Event, frozen=True):
    """The agent can no longer be polled."""

    reason: str
