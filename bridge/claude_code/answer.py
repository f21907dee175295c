"""Assembles an answer from a turn's model responses. Claude Code itself reports only the last response."""

from typing import NamedTuple

from bridge.protocol.errors import A2AError

# Callers get this in place of the model provider's error text.
MODEL_ERROR_MESSAGE = "Claude's turn ended with an error"
_COMPLETE_STOP_REASONS = ("end_turn", "stop_sequence")


class AnswerTruncated(A2AError):
    pass


class ModelResponse(NamedTuple):
    text: str
    stop_reason: str | None
    has_tool_calls: bool
    # False if the connection was lost, and also for a response to a non-streaming request.
    has_stop_event: bool = True


def assemble_answer(responses: list[ModelResponse], *, is_subagent: bool = False) -> str:
    """Join the text that follows the last tool call. Raises AnswerTruncated."""
    segments: list[str] = []
    previous: ModelResponse | None = None
    for response in responses:
        if response.has_tool_calls:
            segments, previous = [], None
        elif response.text:
            if previous is not None:
                segments = _prepare_continuation(segments, previous, is_subagent)
            segments.append(response.text)
            previous = response
    if previous is not None and previous.stop_reason not in _COMPLETE_STOP_REASONS:
        raise AnswerTruncated(
            f"Claude's answer was truncated (stop reason: {previous.stop_reason or 'none'})"
        )
    return "".join(segments)


def _prepare_continuation(segments: list[str], previous: ModelResponse, is_subagent: bool) -> list[str]:
    """Return the text that precedes the response after `previous`."""
    if previous.stop_reason == "refusal":
        return []
    if previous.stop_reason not in _COMPLETE_STOP_REASONS:
        return segments  # as after max_tokens, the model resumes, possibly in the middle of a word
    if previous.has_stop_event:
        return [*segments, "\n\n"]
    # After a lost connection, Claude Code prompts a subagent to restart, and the main thread to resume.
    return [] if is_subagent else segments
