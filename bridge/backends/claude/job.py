"""What the backend and the session's runner exchange: a job, and its failures."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from bridge.claude_code.answer import MODEL_ERROR_MESSAGE
from bridge.protocol.errors import A2AError
from bridge.tasks.turn import Turn

# Seconds to wait for an interrupted turn to end before its slot is reused.
DRAIN_TIMEOUT = 10
SERVER_STOPPED_MESSAGE = "The server stopped before Claude answered"


class Job(NamedTuple):
    # Provides the stop reason and `slot_state`, which identifies the conversation.
    turn: Turn
    prompt: str
    inbox: Path
    outbox: Path
    on_text: Callable[[str], None]


class TurnFailed(A2AError):
    """The message is sent to the caller, so it must not include the model provider's error text."""


class ModelFailed(TurnFailed):
    """The next task would likely fail too."""

    def __init__(self) -> None:
        super().__init__(MODEL_ERROR_MESSAGE)
