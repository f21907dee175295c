"""Drives Claude Code through the Agent SDK."""

import asyncio
import logging
import uuid
from collections.abc import AsyncIterator
from contextlib import suppress

from claude_agent_sdk import (
    ClaudeAgentOptions,
    ClaudeSDKClient,
    PermissionResultAllow,
    PermissionResultDeny,
    ResultMessage,
    ToolPermissionContext,
)

from bridge.backends.local.host import claude_options
from bridge.backends.local.host.child_process import ChildProcess
from bridge.backends.local.host.claude_output import ClaudeOutput
from bridge.backends.local.host.claude_transport import ChildTransport
from bridge.backends.local.host.driver import (
    NO_CREDENTIAL_REASON,
    AgentUnusable,
    PromptListener,
    PromptResult,
)
from bridge.backends.local.messages import HostError
from bridge.backends.local.sandbox import Directories, build_launch
from bridge.claude_code.answer import MODEL_ERROR_MESSAGE
from bridge.config.snapshot import MIB, LocalAgent
from bridge.protocol.model import JsonObject

# The SDK logs each exit of the process as a fatal error. The driver reports those that matter.
logging.getLogger("claude_agent_sdk").setLevel(logging.CRITICAL)

# One line of Claude Code's output can hold a whole image or PDF that it read.
MAX_LINE_BYTES = 64 * MIB
INTERRUPT_REQUEST_TIMEOUT = 2
_UNKNOWN_SESSION_TEXT = "No conversation found"


class ClaudeDriver:
    _client: ClaudeSDKClient

    def __init__(self, agent: LocalAgent, directories: Directories) -> None:
        self._agent = agent
        self._directories = directories
        self._process: ChildProcess | None = None
        self._listener: PromptListener | None = None
        # In USD, as Claude Code last reported it.
        self._session_cost = 0.0

    @property
    def is_running(self) -> bool:
        return self._process is not None and self._process.exit_status is None

    async def open_session(self, session_id: str) -> str:
        if session_id:
            try:
                await self._start_process(session_id, is_resumed=True)
                return session_id
            except AgentUnusable as error:
                if _UNKNOWN_SESSION_TEXT not in error.detail:
                    raise
        await self._start_process(new_id := str(uuid.uuid4()), is_resumed=False)
        return new_id

    async def run_prompt(self, text: str, listener: PromptListener) -> PromptResult:
        assert self._process is not None
        self._listener, output = listener, ClaudeOutput(listener)
        try:
            result = await self._read_response(text, output)
        finally:
            self._listener = None
        if output.has_background_work:
            await self.stop()
        if result.total_cost_usd is not None:
            # Claude Code's total moves back after a kill, so each prompt is reported as a count from 0.
            listener.on_cost(0, "USD")
            listener.on_cost(max(result.total_cost_usd - self._session_cost, 0), "USD")
            self._session_cost = result.total_cost_usd
        detail = self._process.format_diagnostics(result.result or " ".join(result.errors or ()))
        if output.is_authentication_error:
            raise AgentUnusable(NO_CREDENTIAL_REASON, detail)
        return output.build_result(result, detail)

    async def interrupt_prompt(self) -> None:
        if self._listener is not None:
            with suppress(Exception):  # the process is stopped if the prompt does not end
                await asyncio.wait_for(self._client.interrupt(), INTERRUPT_REQUEST_TIMEOUT)

    async def stop(self) -> None:
        if self._process is not None:
            # Its commands have their own process groups, which it ends on SIGTERM.
            await self._process.stop(sends_sigterm=True)
            await self._client.disconnect()

    async def _start_process(self, session_id: str, *, is_resumed: bool) -> None:
        agent, directories = self._agent, self._directories
        session_flag = f"{'--resume' if is_resumed else '--session-id'}={session_id}"
        command = [*agent.command, *claude_options.build_flags(agent, directories), session_flag]
        launch = build_launch(agent, directories, command)
        launch.environment.update(claude_options.build_environment(agent))
        self._process = process = await ChildProcess.spawn(launch, MAX_LINE_BYTES)
        transport = ChildTransport(process)
        # Without `verbatim_prompts`, an @path in a caller's text inserts that file into the prompt.
        options = ClaudeAgentOptions(can_use_tool=self._request_permission, verbatim_prompts=True)
        self._client = ClaudeSDKClient(options, transport)
        try:
            await self._client.connect()
            self._session_cost = await transport.read_session_cost() if is_resumed else 0
        except Exception as error:  # the SDK raises a plain Exception for a control request's failure
            await self.stop()
            raise AgentUnusable("The agent cannot start", process.format_diagnostics(str(error))) from None
        match await self._client.get_server_info():
            case {"account": {"apiProvider": "firstParty", "tokenSource": "none", **other_fields}} if (
                "apiKeySource" not in other_fields
            ):
                raise AgentUnusable(NO_CREDENTIAL_REASON, "set ANTHROPIC_API_KEY in its environment")

    async def _read_response(self, text: str, output: ClaudeOutput) -> ResultMessage:
        assert self._process is not None
        prompt_id, error_text = str(uuid.uuid4()), ""
        try:
            await self._client.query(_iter_prompt_messages(text, prompt_id))
            async for message in self._client.receive_messages():
                if not isinstance(message, ResultMessage):
                    output.handle_message(message)
                elif _is_result_of_prompt(message, prompt_id):
                    return message
                else:
                    output.discard_responses()
        except Exception as error:  # the SDK raises a plain Exception for a transport's failure
            error_text = str(error)
        await self.stop()
        reason = f"{MODEL_ERROR_MESSAGE}: its process exited with status {self._process.exit_status}"
        raise HostError(reason, self._process.format_diagnostics(error_text))

    async def _request_permission(
        self, name: str, arguments: JsonObject, context: ToolPermissionContext
    ) -> PermissionResultAllow | PermissionResultDeny:
        """The context's suggested rules are not applied, since they would also allow later calls."""
        tool_call = claude_options.describe_tool_call(context.tool_use_id or "", name, arguments)
        decision = await self._listener.request_approval(tool_call) if self._listener else "cancel"
        if decision == "allow":
            return PermissionResultAllow()
        return PermissionResultDeny(interrupt=decision == "cancel")


async def _iter_prompt_messages(text: str, prompt_id: str) -> AsyncIterator[JsonObject]:
    message = {"role": "user", "content": text}
    yield {"type": "user", "uuid": prompt_id, "message": message, "parent_tool_use_id": None}


def _is_result_of_prompt(result: ResultMessage, prompt_id: str) -> bool:
    """Claude Code also starts turns itself, such as to report a background task. A prompt can join one."""
    is_requested = result.origin is None or result.origin.get("kind") == "human"
    return is_requested or prompt_id in (result.user_message_uuid, *(result.user_message_uuids or ()))
