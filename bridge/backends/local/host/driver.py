"""The interface between the host and one kind of agent. A driver owns one process and one session."""

from typing import Literal, NamedTuple, Protocol

from bridge.backends.local.messages import HostError
from bridge.protocol.model import JsonObject

NO_CREDENTIAL_REASON = "The agent has no valid model credential"


class AgentUnusable(HostError):
    """The agent cannot start or authenticate, so the next prompt would fail too."""


class PromptResult(NamedTuple):
    # As ACP names them: end_turn, max_tokens, max_turn_requests, refusal or cancelled.
    stop_reason: str
    # Such as inputTokens and outputTokens. Empty if the agent reports none.
    token_counts: dict[str, int]
    # If None, the answer is the streamed text after the last tool call.
    answer: str | None = None
    # Fails the task with no artifacts, whatever `stop_reason` is. The session remains usable.
    error: HostError | None = None


type Decision = Literal["allow", "deny", "cancel"]


class PromptListener(Protocol):
    """A tool call has ACP's fields, such as `toolCallId`, `title`, `kind`, `status` and `rawInput`."""

    def on_text(self, text: str) -> None: ...

    def on_tool_call(self, tool_call: JsonObject) -> None: ...

    def on_plan(self, entries: list[JsonObject]) -> None: ...

    def on_notice(self, text: str) -> None: ...

    def on_cost(self, session_total: float, currency: str) -> None: ...

    async def request_approval(self, tool_call: JsonObject) -> Decision: ...


class Driver(Protocol):
    """`open_session` and `run_prompt` raise HostError."""

    @property
    def is_running(self) -> bool: ...

    async def open_session(self, session_id: str) -> str:
        """Start the process. Return `session_id` if that session was reopened, or else a new one's id."""

    async def run_prompt(self, text: str, listener: PromptListener) -> PromptResult: ...

    async def interrupt_prompt(self) -> None:
        """Ask the agent to make `run_prompt` return."""

    async def stop(self) -> None:
        """End the process and its children."""
