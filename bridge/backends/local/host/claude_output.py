"""Passes Claude Code's messages for one prompt to its listener, and derives the prompt's result."""

from claude_agent_sdk import (
    AssistantMessage,
    Message,
    ResultMessage,
    StreamEvent,
    TextBlock,
    ToolResultBlock,
    ToolUseBlock,
    UserMessage,
)

from bridge.backends.local.host.claude_options import can_outlive_prompt, describe_tool_call
from bridge.backends.local.host.driver import PromptListener, PromptResult
from bridge.backends.local.messages import HostError
from bridge.claude_code.answer import MODEL_ERROR_MESSAGE, AnswerTruncated, ModelResponse, assemble_answer
from bridge.protocol.model import JsonObject

_TOKEN_COUNT_NAMES = {
    "input_tokens": "inputTokens",
    "output_tokens": "outputTokens",
    "cache_read_input_tokens": "cachedReadTokens",
    "cache_creation_input_tokens": "cachedWriteTokens",
}


class ClaudeOutput:
    def __init__(self, listener: PromptListener) -> None:
        self.is_authentication_error = False
        self.has_background_work = False
        self._listener = listener
        # The main thread's, by message id. Each content block arrives as a message of its own.
        self._responses: dict[str | None, ModelResponse] = {}
        # A streamed response's stop reason follows its blocks, in an event that has no message id.
        self._streamed_id: str | None = None
        self._pending_calls: dict[str, JsonObject] = {}

    def handle_message(self, message: Message) -> None:
        match message:
            case StreamEvent(parent_tool_use_id=None):
                self._handle_stream_event(message.event)
            case AssistantMessage(error=None):
                self._handle_response(message)
            case AssistantMessage(parent_tool_use_id=None):  # its text is the model provider's error
                self.is_authentication_error = message.error == "authentication_failed"
            case UserMessage(content=list(blocks)):
                for block in blocks:
                    if isinstance(block, ToolResultBlock):
                        self._finish_tool_call(block)

    def discard_responses(self) -> None:
        self._responses.clear()

    def build_result(self, result: ResultMessage, error_detail: str) -> PromptResult:
        usage = result.usage or {}
        counts = {name: usage[key] for key, name in _TOKEN_COUNT_NAMES.items() if type(usage.get(key)) is int}
        if result.stop_reason == "refusal":
            return PromptResult("refusal", counts, "")
        if result.subtype == "error_max_turns":
            return PromptResult("max_turn_requests", counts)
        if (result.terminal_reason or "").startswith("aborted"):
            return PromptResult("cancelled", counts)
        if result.is_error:
            return PromptResult("", counts, error=HostError(MODEL_ERROR_MESSAGE, error_detail))
        try:
            return PromptResult("end_turn", counts, assemble_answer(list(self._responses.values())))
        except AnswerTruncated as error:
            return PromptResult("", counts, error=HostError(error.message))

    def _handle_stream_event(self, event: JsonObject) -> None:
        match event:
            case {"type": "content_block_delta", "delta": {"text": str(text)}}:
                self._listener.on_text(text)
            case {"type": "message_start", "message": {"id": message_id}}:
                self._streamed_id = message_id
            case {"type": "message_delta", "delta": {"stop_reason": stop_reason}}:
                if response := self._responses.get(self._streamed_id):
                    self._responses[self._streamed_id] = response._replace(stop_reason=stop_reason)

    def _handle_response(self, message: AssistantMessage) -> None:
        calls = [block for block in message.content if isinstance(block, ToolUseBlock)]
        for call in calls:
            self._start_tool_call(call, is_subagent=message.parent_tool_use_id is not None)
        if message.parent_tool_use_id is None:
            earlier = self._responses.get(message.message_id, ModelResponse("", None, False))
            self._responses[message.message_id] = ModelResponse(
                earlier.text + "".join(each.text for each in message.content if isinstance(each, TextBlock)),
                message.stop_reason or earlier.stop_reason,
                earlier.has_tool_calls or bool(calls),
            )

    def _start_tool_call(self, call: ToolUseBlock, *, is_subagent: bool) -> None:
        tool_call = describe_tool_call(call.id, call.name, call.input)
        self._pending_calls[call.id] = {key: value for key, value in tool_call.items() if key != "rawInput"}
        self._listener.on_tool_call(tool_call)
        self.has_background_work |= can_outlive_prompt(call.name)
        if (
            call.name == "TodoWrite"
            and not is_subagent
            and isinstance(todos := call.input.get("todos"), list)
        ):
            entries = (each for each in todos if isinstance(each, dict))
            self._listener.on_plan(
                [{key: each.get(key) for key in ("content", "status")} for each in entries]
            )

    def _finish_tool_call(self, result: ToolResultBlock) -> None:
        if tool_call := self._pending_calls.pop(result.tool_use_id, None):
            self._listener.on_tool_call(tool_call | {"status": "failed" if result.is_error else "completed"})
