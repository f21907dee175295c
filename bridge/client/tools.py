"""Implements the tools that the stdio MCP server and the Claude Code plugin expose."""

import os
import secrets
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from msgspec import UNSET

from bridge.client.agent import Agent, user_message
from bridge.client.client import Client
from bridge.client.errors import BadInput, SignInFailed, TimedOut
from bridge.client.files import file_part, save_file
from bridge.client.notices import OnSignIn, SignIn
from bridge.client.options import OPTIONS_BY_FIELD
from bridge.client.stream_merger import restore_streamed_output
from bridge.client.tool_specs import (
    TOOLS,
    CancelArguments,
    CardArguments,
    GetArguments,
    ListAgentsArguments,
    SendArguments,
)
from bridge.protocol.errors import A2AError
from bridge.protocol.model import Event, JsonObject, Message, Part, StatusUpdate, Task, TaskState, TaskStatus
from bridge.scheduling.coroutines import SharedCoroutine, run_with_timeout
from bridge.tools.approvals import build_decision
from bridge.tools.progress import TaskProgress
from bridge.tools.results import ResultFormatter, ToolResult, build_error_result, encode_result, format_agents
from bridge.tools.specs import parse_arguments

MAX_RETRIEVED_SENDS = 100
# Seconds for reading the task after a wait has timed out.
FINAL_READ_TIMEOUT = 3


class _ToolCall:
    """The state of one tool call, from which a partial result is built on timeout."""

    def __init__(self, on_progress: Callable[[str], object], formatter: ResultFormatter) -> None:
        self.on_progress = on_progress
        self.formatter = formatter
        self.sign_in: SignIn | None = None
        self.progress = TaskProgress()
        self.pending_send: SharedCoroutine[Task | Message] | None = None
        # Set while the call waits for an existing task.
        self.watched_agent: Agent | None = None
        self.placeholder_id = ""
        self.assumptions: list[str] = []
        self.artifact_index = self.text_offset = 0
        self.has_returned = False
        # Whether a later call has returned this send's task or result.
        self.is_retrieved = False

    def on_event(self, event: Event) -> None:
        self.progress.apply_event(event)
        if isinstance(event, Task | StatusUpdate) and not self.has_returned:
            self.on_progress(self.progress.format_status_line())

    def format_response(self, response: Task | Message, send_call: _ToolCall | None = None) -> JsonObject:
        """`send_call` is the call that sent the message, if `response` is the result of a send."""
        return self.formatter.format_response(
            response,
            updated_artifact_ids=send_call.progress.updated_artifact_ids if send_call else None,
            artifact_index=self.artifact_index,
            text_offset=self.text_offset,
        )


class Tools:
    def __init__(
        self, client: Client, *, timeout: float | None = None, can_return_files: bool = False
    ) -> None:
        """`timeout` bounds each call: on expiry, the running task is returned with its output so far. If it
        is set, a sign-in prompt is returned immediately and the sign-in continues in the background."""
        self._can_return_files = can_return_files
        self._client = client
        self._timeout = timeout
        self._reported_sign_ins: set[SignIn] = set()
        # Sends that timed out before the agent assigned a task id, keyed by placeholder id.
        self._pending_sends: dict[str, _ToolCall] = {}

    async def call_tool(
        self,
        name: str,
        arguments: Mapping[str, Any],
        *,
        on_progress: Callable[[str], object] = lambda line: None,
        on_sign_in: OnSignIn = lambda notice: None,
    ) -> ToolResult:
        """Run the tool `name`. Cancellation stops waiting but does not cancel the agent's task."""
        call = _ToolCall(
            on_progress, ResultFormatter(self._save_file, can_return_files=self._can_return_files)
        )

        def handle_sign_in(notice: SignIn) -> None:
            call.sign_in = notice
            on_sign_in(notice)
            if self._timeout is not None and notice not in self._reported_sign_ins:
                self._reported_sign_ins.add(notice)
                raise _build_sign_in_error(notice)

        try:
            coroutine = self._run_tool(parse_arguments(TOOLS, name, arguments), call, handle_sign_in)
            try:
                result = await run_with_timeout(self._client.clock, self._timeout, coroutine)
            except TimeoutError:
                await self._read_missed_output(call)
                result = self._build_partial_result(call)
        except A2AError as error:
            return build_error_result(error, call.progress.task_id)
        except UnicodeEncodeError:
            return ToolResult("An argument is not valid Unicode text", is_error=True)
        finally:
            call.has_returned = True
            if call.pending_send and not call.placeholder_id:
                call.pending_send.cancel()
        if call.assumptions:
            result["assumptions"] = call.assumptions
        return encode_result(result, call.formatter.files)

    async def _run_tool(
        self, arguments: ListAgentsArguments | CardArguments, call: _ToolCall, on_sign_in: OnSignIn
    ) -> JsonObject:
        if isinstance(arguments, ListAgentsArguments):
            agents = await self._client.list_agents(
                arguments.url,
                api_key=arguments.api_key,
                token=arguments.token,
                on_sign_in=on_sign_in,
                retry_timeout=self._timeout,
            )
            return format_agents(agents, arguments.offset, include_urls=True)
        agent = await self._client.connect(
            arguments.url,
            transport=arguments.transport or None,
            api_key=arguments.api_key,
            token=arguments.token,
            on_sign_in=on_sign_in,
            on_assumption=call.assumptions.append,
            retry_timeout=self._timeout,
        )
        if isinstance(arguments, SendArguments):
            return await self._send_message(agent, arguments, call)
        if not isinstance(arguments, CancelArguments):
            return (await agent.best_card()).build_report()
        task_id = arguments.task_id
        wait = False
        if isinstance(arguments, GetArguments):
            wait = arguments.wait
            call.artifact_index, call.text_offset = arguments.artifact_index, arguments.text_offset
        if (pending_call := self._pending_sends.get(task_id)) and pending_call.pending_send:
            if not pending_call.progress.task_id:
                call.placeholder_id = task_id
                if not isinstance(arguments, GetArguments) and not pending_call.pending_send.is_done:
                    raise BadInput("The agent has not assigned a task id yet, so the task cannot be canceled")
                if wait or pending_call.pending_send.is_done:
                    response = await pending_call.pending_send.wait()
                    pending_call.is_retrieved = True
                    return call.format_response(response, pending_call)
                return self._build_partial_result(call)
            task_id, pending_call.is_retrieved = pending_call.progress.task_id, True
        if not isinstance(arguments, GetArguments):
            return call.format_response(await agent.cancel(task_id))
        if not wait:
            return call.format_response(await agent.get(task_id))
        call.watched_agent = agent
        return call.format_response(await agent.watch(task_id, call.on_event))

    async def _read_missed_output(self, call: _ToolCall) -> None:
        """No event has the messages between the first read and the subscription, or between two polls."""
        if call.watched_agent and call.progress.task_id:
            with suppress(A2AError, TimeoutError):
                reading = call.watched_agent.get(call.progress.task_id)
                task = await run_with_timeout(self._client.clock, FINAL_READ_TIMEOUT, reading)
                call.progress.apply_event(restore_streamed_output(call.progress.build_task(), task))

    async def _send_message(self, agent: Agent, arguments: SendArguments, call: _ToolCall) -> JsonObject:
        if arguments.approval_id or arguments.user_decision:
            task = await agent.get(arguments.task_id)
            answer = build_decision(task, arguments.approval_id, arguments.user_decision)
            message = user_message("", answer, task_id=task.id)
        else:
            message = user_message(
                arguments.message,
                *([] if arguments.data is UNSET else [Part(data=arguments.data)]),
                *map(self._load_attachment, arguments.files),
                context_id=arguments.context_id,
                task_id=arguments.task_id,
            )
        await agent.acquire_credentials()
        call.sign_in = None
        call.pending_send = SharedCoroutine(agent.send(message, call.on_event))
        return call.format_response(await call.pending_send.wait(), call)

    def _build_partial_result(self, call: _ToolCall) -> JsonObject:
        if not call.progress.task_id and call.pending_send is not None:
            call.placeholder_id = f"pending-{secrets.token_hex(8)}"
            self._pending_sends[call.placeholder_id] = call
            # The entry of a send that has not been retrieved is the only reference to its result.
            retrieved_ids = [key for key, each in self._pending_sends.items() if each.is_retrieved]
            for key in retrieved_ids[:-MAX_RETRIEVED_SENDS]:
                del self._pending_sends[key]
        if call.progress.task_id:
            return call.format_response(call.progress.build_task())
        if call.placeholder_id:
            return call.format_response(Task(call.placeholder_id, TaskStatus(TaskState.SUBMITTED)))
        if call.sign_in is not None:
            raise _build_sign_in_error(call.sign_in)
        raise TimedOut(f"The agent did not answer within {self._timeout:g} s")

    def _save_file(self, part: Part, fallback_name: str) -> str:
        return str(save_file(self._files_directory, part, fallback_name))

    def _load_attachment(self, name: str) -> Part:
        """Load `name` from the files directory only, because prompt injection can request any path."""
        path = (
            Path(os.path.realpath(self._files_directory / name))
            if name.isprintable()
            else self._files_directory
        )
        if not (path.is_relative_to(self._files_directory) and os.path.isfile(path)):
            raise BadInput(
                f"{name!r} is not a file in {self._files_directory}. Files are sent only from that "
                f"directory: copy it there, or set {OPTIONS_BY_FIELD['client_files_dir']}"
            )
        return file_part(path)

    @cached_property
    def _files_directory(self) -> Path:
        directory = self._client.options.client_files_dir or tempfile.mkdtemp(prefix="a2a-files-")
        return Path(os.path.expanduser(directory)).resolve()


def _build_sign_in_error(notice: SignIn) -> SignInFailed:
    return SignInFailed(f"Show this to the user, then repeat the call once they have signed in. {notice}")
