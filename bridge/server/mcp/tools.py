"""Runs one call of a `/mcp` tool on the gateway, as the request's caller."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from msgspec import UNSET
from msgspec.structs import replace
from twisted.internet.defer import CancelledError

from bridge.http.memory_budget import Reservation
from bridge.protocol import operations as ops
from bridge.protocol.caller import AgentRef
from bridge.protocol.dialect import V1
from bridge.protocol.errors import AgentNotFound, InvalidParams, Unavailable, UnsupportedOperation
from bridge.protocol.model import STATE_NAMES, JsonObject, Message, Part, Role, Task, TaskState
from bridge.protocol.operations import Operation
from bridge.protocol.requests import ListTasksRequest, SendRequest, TaskPage, TaskRequest
from bridge.protocol.text import format_single_line, get_message_text
from bridge.protocol.wire import truncate_text
from bridge.server.authorized_streams import AuthorizedStream
from bridge.server.gateway import Gateway
from bridge.server.mcp.elicitation import (
    MAX_ROUNDS,
    Elicitation,
    Elicitor,
    UserResponse,
    build_answer,
    compute_call_digest,
)
from bridge.server.mcp.tool_specs import (
    TOOLS,
    AgentArguments,
    CancelArguments,
    GetArguments,
    ListAgentsArguments,
    ListTasksArguments,
    SendArguments,
)
from bridge.server.request_context import RequestContext
from bridge.tasks.task_views import sort_artifacts
from bridge.tools.approvals import build_decision, redact_status
from bridge.tools.progress import TaskProgress
from bridge.tools.results import ResultFormatter, ToolResult, build_error_result, encode_result, format_agents
from bridge.tools.specs import DEFAULT_CALL_TIMEOUT, parse_arguments

_STATES_BY_NAME: dict[object, TaskState] = {name: state for state, name in STATE_NAMES.items()}
# The A2A operation that a tool's errors are audited as.
_OPERATIONS: dict[type[AgentArguments], Operation] = {
    SendArguments: ops.STREAM,
    GetArguments: ops.GET,
    ListTasksArguments: ops.LIST,
    CancelArguments: ops.CANCEL,
}
_ELICIT_HINT = "Only the user may decide this request. To ask them, call get_task with wait: true."
_UNDELIVERED_WARNING = "The user's response to the form was not delivered: its request was no longer open."


class ToolRequest(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    # Whether the host can show the user a form.
    can_elicit: bool
    # These two are set when the host repeats a call that returned an `Elicitation`.
    request_state: str
    user_response: UserResponse | None
    on_progress: Callable[[str], object] | None


class ToolCall:
    def __init__(
        self,
        gateway: Gateway,
        elicitor: Elicitor,
        context: RequestContext,
        extension_headers: list[str],
        reservation: Reservation,
        request: ToolRequest,
    ) -> None:
        self._gateway = gateway
        self._elicitor = elicitor
        self._context = context
        self._extension_headers = extension_headers
        self._reservation = reservation
        self._request = request
        self._progress = TaskProgress()
        # The task that `requestState` names. The model has not seen its id, so an error must report it.
        self._resumed_task_id = ""
        self._is_response_undelivered = False

    async def run_tool(self) -> ToolResult | Elicitation:
        """Cancellation stops waiting, but does not cancel the task."""
        try:
            arguments = parse_arguments(TOOLS, self._request.name, self._request.arguments)
            if isinstance(arguments, ListAgentsArguments):
                agents = await self._gateway.list_agents(self._context)
                return encode_result(format_agents(agents, arguments.offset, include_urls=False))
            self._select_agent(arguments)
            match arguments:
                case ListTasksArguments():
                    return encode_result(await self._list_tasks(arguments))
                case CancelArguments():
                    return self._build_result(
                        await self._invoke_operation(ops.CANCEL, TaskRequest(arguments.task_id)), arguments
                    )
                case GetArguments(wait=False):
                    return self._build_result(await self._get_task(arguments.task_id), arguments)
            assert isinstance(arguments, SendArguments | GetArguments)
            return await self._run_round(arguments)
        except CancelledError:
            raise
        except Exception as cause:
            return build_error_result(
                self._gateway.record_error(self._context, cause),
                self._progress.task_id or self._resumed_task_id,
            )

    def _select_agent(self, arguments: AgentArguments) -> None:
        context = self._context
        context.agent = AgentRef.parse(arguments.agent.strip())
        if not context.agent.slug:
            raise AgentNotFound(
                f"agent must be project/name from list_agents, not {truncate_text(arguments.agent)}"
            )
        self._gateway.validate_request(context, _OPERATIONS[type(arguments)], self._extension_headers)
        # An answer-only stream omits the output so far.
        context.caller, context.extensions = replace(context.caller, is_answer_only=False), []

    async def _run_round(self, arguments: SendArguments | GetArguments) -> ToolResult | Elicitation:
        """Send the message or the user's answer, if any, and wait for the task to end or to ask."""
        request, round_count = self._request, 0
        if request.request_state:
            state = self._elicitor.decrypt_state(request.request_state, self._compute_call_digest())
            self._resumed_task_id, round_count = state.task_id, state.round_count
            task = await self._get_task(state.task_id)
            if not self._elicitor.is_current(state, task):
                self._is_response_undelivered = (
                    request.user_response is not None
                    and request.user_response.action == "accept"
                    and all(message.message_id != state.question_id for message in task.history)
                )
                response: Task | Message = await self._wait_for_task(task.id)
            elif request.user_response and (answer := build_answer(task, request.user_response)):
                # The message id makes concurrent repeats of this call one send.
                response = await self._send_message(
                    Message(Role.USER, [answer], state.question_id, task_id=task.id)
                )
            else:
                return self._build_result(task, arguments)
        elif request.user_response:
            raise InvalidParams(
                "inputResponses requires the requestState of the form. Call list_tasks to find the task, "
                "and do not send the message again"
            )
        elif isinstance(arguments, GetArguments):
            response = await self._wait_for_task(arguments.task_id)
        elif arguments.approval_id or arguments.user_decision:
            response = await self._send_decision(arguments)
        else:
            response = await self._send_message(_build_message(arguments))
        if (
            request.can_elicit
            and isinstance(response, Task)
            and response.status.state is TaskState.INPUT_REQUIRED
            and round_count < MAX_ROUNDS
        ):
            return self._elicitor.build_elicitation(
                response, str(self._context.agent), round_count + 1, self._compute_call_digest()
            )
        return self._build_result(response, arguments)

    async def _send_decision(self, arguments: SendArguments) -> Task | Message:
        task = await self._get_task(arguments.task_id)
        if self._request.can_elicit:
            return task  # the user is asked, whatever the model reports
        answer = build_decision(task, arguments.approval_id, arguments.user_decision)
        return await self._send_message(Message(Role.USER, [answer], task_id=task.id))

    async def _send_message(self, message: Message) -> Task | Message:
        return await self._read_stream(
            await self._gateway.open_stream(self._context, ops.STREAM, V1, SendRequest(message))
        )

    async def _wait_for_task(self, task_id: str) -> Task | Message:
        try:
            stream = await self._gateway.open_stream(self._context, ops.SUBSCRIBE, V1, TaskRequest(task_id))
        except UnsupportedOperation:  # the task has ended
            return await self._get_task(task_id)
        return await self._read_stream(stream)

    async def _read_stream(self, stream: AuthorizedStream) -> Task | Message:
        """Return the task once it is final, or as it is at the timeout or at shutdown."""
        timeout = min(DEFAULT_CALL_TIMEOUT, self._context.snapshot.timeouts.send_message)
        timer = self._gateway.clock.callLater(
            timeout,
            lambda: stream.abort(Unavailable(f"The task was not read within {timeout:g} s. Call list_tasks")),
        )
        progress, on_progress, last_line = self._progress, self._request.on_progress, ""
        try:
            while entries := await stream.read_batch(self._reservation):
                if not progress.task_id and isinstance(entries[0].event, Message):
                    return entries[0].event
                for entry in entries:
                    progress.apply_event(entry.event)
                if progress.is_final:
                    break
                if on_progress and (line := progress.format_status_line()) != last_line:
                    on_progress(last_line := line)
        except Unavailable:
            if not progress.task_id:
                raise
        finally:
            stream.close()
            if timer.active():
                timer.cancel()
        if progress.initial_task and not progress.initial_task.history and not progress.is_final:
            # A stream omits a large history, which can hold the output so far.
            return await self._get_task(progress.task_id)
        task = progress.build_task()
        sort_artifacts(task)  # an `artifactIndex` must select the same artifact in `get_task`
        return task

    async def _get_task(self, task_id: str) -> Task:
        task: Task = await self._invoke_operation(ops.GET, TaskRequest(task_id))
        return task

    async def _list_tasks(self, arguments: ListTasksArguments) -> JsonObject:
        request = ListTasksRequest(
            arguments.context_id,
            _STATES_BY_NAME.get(arguments.state, TaskState.UNSPECIFIED),
            page_size=arguments.page_size,
            page_token=arguments.page_token,
            history_length=0,
        )
        page: TaskPage = await self._invoke_operation(ops.LIST, request)
        result = {"tasks": list(map(_summarize_task, page.tasks)), "totalSize": page.total_size}
        return result | ({"nextPageToken": page.next_page_token} if page.next_page_token else {})

    async def _invoke_operation(self, operation: Operation, request: object) -> Any:
        return await self._gateway.invoke_operation(self._context, operation, V1, request)

    def _build_result(self, response: Task | Message, arguments: AgentArguments) -> ToolResult:
        formatter = ResultFormatter()
        if isinstance(arguments, GetArguments):
            result = formatter.format_response(
                response, artifact_index=arguments.artifact_index, text_offset=arguments.text_offset
            )
        else:
            updated_ids = (
                self._find_turn_artifact_ids(response) if isinstance(arguments, SendArguments) else None
            )
            result = formatter.format_response(response, updated_artifact_ids=updated_ids)
        if self._request.can_elicit and result.pop("approvalId", None):
            result["next"] = _ELICIT_HINT
        if self._is_response_undelivered:
            result["warning"] = _UNDELIVERED_WARNING
        return encode_result(result, formatter.files)

    def _find_turn_artifact_ids(self, response: Task | Message) -> set[str]:
        """A repeated call joins its turn after the start, so it counts every artifact as that turn's."""
        artifact_ids = (
            {each.artifact_id for each in response.artifacts} if isinstance(response, Task) else set()
        )
        initial_task = self._progress.initial_task
        if initial_task and initial_task.status.state is TaskState.SUBMITTED:
            artifact_ids -= {each.artifact_id for each in initial_task.artifacts}
        return artifact_ids | self._progress.updated_artifact_ids

    def _compute_call_digest(self) -> str:
        return compute_call_digest(self._context.caller.id, self._request.name, self._request.arguments)


def _build_message(arguments: SendArguments) -> Message:
    parts = [Part(arguments.message)] if arguments.message else []
    parts += [] if arguments.data is UNSET else [Part(data=arguments.data)]
    if not parts:
        raise InvalidParams("The message is empty")
    return Message(Role.USER, parts, arguments.idempotency_key, arguments.context_id, arguments.task_id)


def _summarize_task(task: Task) -> JsonObject:
    return {
        "taskId": task.id,
        "contextId": task.context_id,
        "state": STATE_NAMES[task.status.state],
        "updatedAt": task.status.timestamp,
        "status": format_single_line(get_message_text(redact_status(task.status).message)),
    }
