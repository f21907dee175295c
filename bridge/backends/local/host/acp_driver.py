"""Drives an agent that speaks version 1 of the Agent Client Protocol on its standard input and output."""

import asyncio
import json
from contextlib import suppress
from typing import Any

import msgspec
from acp import RequestError
from acp.connection import Connection
from cachetools import LRUCache

from bridge import __version__
from bridge.backends.local.host.child_process import MAX_LINE_BYTES, ChildProcess
from bridge.backends.local.host.driver import (
    NO_CREDENTIAL_REASON,
    AgentUnusable,
    PromptListener,
    PromptResult,
)
from bridge.backends.local.messages import HostError
from bridge.backends.local.sandbox import Launch
from bridge.protocol.model import JsonObject

PROTOCOL_VERSION = 1
START_TIMEOUT = 120
# All conversations share the host's memory. Each of these has this limit: the remembered tool calls, the
# pending permission requests, and the input that the agent has not read.
MAX_RETAINED_BYTES = MAX_LINE_BYTES
# An estimate for the objects and tasks of one tool call or request.
_ENTRY_OVERHEAD_BYTES = 4096
_AUTHENTICATION_REQUIRED = -32000
_TOOL_CALL_FIELDS = ("toolCallId", "title", "kind", "status", "locations", "rawInput", "content")
# `allow_always` is never selected, since it would also approve calls that nobody was shown.
_OPTION_KINDS = {"allow": "allow_once", "deny": "reject_once"}


class _LineTransport:
    """Unlike the SDK's transport, it limits a line's length and replaces unpaired surrogates."""

    def __init__(self, process: ChildProcess) -> None:
        self._process = process

    async def send(self, message: JsonObject) -> None:
        if not self._process.stdin.is_closing():
            self._process.stdin.write(json.dumps(message).encode() + b"\n")
        elif "method" in message:  # nothing waits for the delivery of a response
            raise ConnectionError("the agent's standard input is closed")

    async def receive(self) -> JsonObject | None:
        if self._process.stdin.transport.get_write_buffer_size() > MAX_RETAINED_BYTES:
            raise ConnectionError(f"the agent has over {MAX_RETAINED_BYTES} bytes of unread input")
        return await self._process.read_message()

    async def close(self) -> None:
        pass


class AcpDriver:
    """Reads messages as JSON, because the SDK's models drop `usage` and reject newer kinds of update."""

    _connection: Connection

    def __init__(self, launch: Launch) -> None:
        self._launch = launch
        self._process: ChildProcess | None = None
        self._session_id = ""
        self._listener: PromptListener | None = None
        self._tool_calls = LRUCache[str, JsonObject](MAX_RETAINED_BYTES, _estimate_size)
        self._pending_request_bytes = 0
        self._message_id: object = None

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.exit_status is None

    async def open_session(self, session_id: str) -> str:
        self._process = process = await ChildProcess.spawn(self._launch)
        self._connection = Connection(self._handle_message, _LineTransport(process))
        try:
            async with asyncio.timeout(START_TIMEOUT):
                self._session_id = await self._open_session(session_id)
        except TimeoutError:
            reason = f"The agent did not start within {START_TIMEOUT} s"
            raise AgentUnusable(reason, process.format_diagnostics()) from None
        except (RequestError, ConnectionError) as error:
            raise await self._convert_error(error, AgentUnusable, "The agent cannot start") from None
        return self._session_id

    async def run_prompt(self, text: str, listener: PromptListener) -> PromptResult:
        self._listener, self._message_id = listener, None
        prompt = [{"type": "text", "text": text}]
        try:
            result = await self._call_method("session/prompt", sessionId=self._session_id, prompt=prompt)
        except (RequestError, ConnectionError) as error:
            raise await self._convert_error(
                error, HostError, "The agent's turn ended with an error"
            ) from None
        finally:
            self._listener = None
            self._tool_calls.clear()
        usage = _get_object(result, "usage")
        token_counts = {name: n for name, n in usage.items() if name.endswith("Tokens") and type(n) is int}
        return PromptResult(str(result.get("stopReason")), token_counts)

    async def interrupt_prompt(self) -> None:
        if self._listener is not None:
            with suppress(ConnectionError):
                await self._connection.send_notification("session/cancel", {"sessionId": self._session_id})

    async def stop(self) -> None:
        if self._process is not None:
            await self._process.stop()
            await self._connection.close()

    async def _open_session(self, session_id: str) -> str:
        # With no `fs` or `terminal` capability, the agent uses its own tools, which are inside the sandbox.
        result = await self._call_method(
            "initialize",
            protocolVersion=PROTOCOL_VERSION,
            clientCapabilities={"session": {"notices": {}}},  # or Codex puts its warnings in the answer
            clientInfo={"name": "scion-a2a-bridge", "version": __version__},
        )
        if (version := result.get("protocolVersion")) != PROTOCOL_VERSION:
            raise AgentUnusable("The agent cannot start", f"it needs ACP version {version!r}, not 1")
        capabilities = _get_object(result, "agentCapabilities")
        params: JsonObject = {"cwd": str(self._launch.workspace), "mcpServers": []}
        can_resume = _get_object(capabilities, "sessionCapabilities").get("resume") is not None
        if session_id and (can_resume or capabilities.get("loadSession")):
            method = "session/resume" if can_resume else "session/load"
            try:
                await self._call_method(method, sessionId=session_id, **params)
                return session_id
            except RequestError as error:
                if error.code == _AUTHENTICATION_REQUIRED:
                    raise
        new_id = (await self._call_method("session/new", **params)).get("sessionId")
        if not (new_id and isinstance(new_id, str)):
            raise AgentUnusable("The agent cannot start", "its response to session/new has no sessionId")
        return new_id

    async def _call_method(self, method: str, **params: object) -> JsonObject:
        result = await self._connection.send_request(method, params)
        return result if isinstance(result, dict) else {}

    async def _convert_error(self, error: Exception, error_class: type[HostError], reason: str) -> HostError:
        """The agent's own message can quote the model provider, so it goes in the detail."""
        assert self._process is not None
        if not isinstance(error, RequestError):
            await self._process.stop()
            reason = f"{reason}: its process exited with status {self._process.exit_status}"
            return error_class(reason, self._process.format_diagnostics())
        detail = self._process.format_diagnostics(f"{error} {error.data or ''}")
        if error.code == _AUTHENTICATION_REQUIRED:
            return AgentUnusable(NO_CREDENTIAL_REASON, detail)
        return error_class(f"{reason} (ACP error {error.code})", detail)

    async def _handle_message(self, method: str, params: Any, is_notification: bool) -> JsonObject | None:
        if method == "session/request_permission":
            return {"outcome": await self._request_permission(params)}
        if not is_notification:
            raise RequestError.method_not_found(method)
        # With no listener, the update replays the history of a session that is being loaded.
        if method == "session/update" and self._listener and params.get("sessionId") == self._session_id:
            self._handle_update(_get_object(params, "update"), self._listener)
        return None

    def _handle_update(self, update: JsonObject, listener: PromptListener) -> None:
        match update:
            case {"sessionUpdate": "agent_message_chunk", "content": {"type": "text", "text": str(text)}}:
                previous_id, self._message_id = self._message_id, update.get("messageId")
                is_next_message = previous_id and self._message_id not in (None, previous_id)
                listener.on_text(f"\n\n{text}" if is_next_message else text)
            case {"sessionUpdate": "tool_call" | "tool_call_update", "toolCallId": str(call_id)}:
                previous = self._tool_calls.get(call_id)
                tool_call = self._merge_tool_call(update)
                if previous is None:
                    self._message_id = None
                if previous is None or any(
                    previous.get(key) != tool_call.get(key) for key in ("status", "title")
                ):
                    listener.on_tool_call(tool_call)
            case {"sessionUpdate": "notice", "title": str(title)}:
                listener.on_notice(title)
            case {"sessionUpdate": "plan", "entries": list(entries)}:
                listener.on_plan(entries)
            case {
                "sessionUpdate": "usage_update",
                "cost": {"amount": int(amount) | float(amount), "currency": str(currency)},
            }:
                listener.on_cost(amount, currency)

    def _merge_tool_call(self, update: JsonObject) -> JsonObject:
        call_id = str(update.get("toolCallId"))
        changes = {key: update[key] for key in _TOOL_CALL_FIELDS if update.get(key) is not None}
        tool_call = self._tool_calls.pop(call_id, {}) | changes
        with suppress(ValueError):  # larger than the cache
            self._tool_calls[call_id] = tool_call
        return tool_call

    async def _request_permission(self, params: JsonObject) -> JsonObject:
        if self._listener is not None and self._pending_request_bytes < MAX_RETAINED_BYTES:
            tool_call = self._merge_tool_call(_get_object(params, "toolCall"))
            size_bytes = _estimate_size([params, tool_call])
            self._pending_request_bytes += size_bytes
            try:
                decision = await self._listener.request_approval(tool_call)
            finally:
                self._pending_request_bytes -= size_bytes
            for option in params["options"]:
                if option["kind"] == _OPTION_KINDS.get(decision):
                    return {"outcome": "selected", "optionId": option["optionId"]}
        return {"outcome": "cancelled"}


def _estimate_size(value: object) -> int:
    return len(msgspec.json.encode(value)) + _ENTRY_OVERHEAD_BYTES


def _get_object(parent: JsonObject, key: str) -> JsonObject:
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
