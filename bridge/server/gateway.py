"""Request processing that all bindings share: authentication, validation and dispatch."""

import re
from collections.abc import Callable, Iterable
from functools import lru_cache
from typing import Any

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime
from txaio.tx import make_logger

from bridge.auth.authenticator import Authenticator
from bridge.auth.passport import resolve_relayed_caller
from bridge.auth.policy import ANONYMOUS
from bridge.auth.token_scope import TokenScopeChecker
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.http.memory_budget import MemoryBudget, Reservation
from bridge.http.tracebacks import release_traceback
from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.caller import SLUG, AgentRef, Caller
from bridge.protocol.dialect import Dialect
from bridge.protocol.dialect_v03_jsonrpc import UnpagedListRequest
from bridge.protocol.errors import A2AError, AgentNotFound, TaskStillRunning
from bridge.protocol.extensions import ANSWER_ONLY, SECURE_PASSPORT, Extension, activate_extensions
from bridge.protocol.model import FINAL_STATES, STATE_NAMES, JsonObject, Task
from bridge.protocol.operations import Operation
from bridge.protocol.paths import build_agent_path
from bridge.protocol.requests import MAX_PAGE_SIZE, ListTasksRequest, SendRequest, TaskRequest
from bridge.server.authorized_streams import AuthorizedStream, AuthorizedStreams
from bridge.server.publisher import CardPublisher, PublishedCard, apply_card_settings
from bridge.server.request_context import NO_AGENT, RequestContext
from bridge.tasks.audit import write_audit_log
from bridge.tasks.service import TaskService

log = make_logger()

MAX_UNPAGED_TASKS = 10_000
_MAX_CACHED_AGENT_NAMES = 1024
_READ_OPERATIONS = (ops.GET, ops.LIST, ops.LIST_WEBHOOKS)
_SLUG = re.compile(SLUG)
_EVENT_ID = re.compile(r"[0-9]{1,18}")


class Gateway:
    """The entry point of the bindings, which pass a `RequestContext` to each step.

    The steps are `authenticate_caller`, `validate_request`, and `build_response` or `open_stream`.
    A binding passes any exception from them to `record_error`.
    """

    def __init__(
        self,
        config: LiveConfig,
        authenticator: Authenticator,
        tasks: TaskService,
        cards: CardPublisher,
        clock: IReactorTime,
    ) -> None:
        self.config = config
        self.authenticator = authenticator
        self.cards = cards
        self.clock = clock
        self.response_budget = MemoryBudget(clock, lambda: config.current.limits.response_buffer_bytes)
        self._tasks = tasks
        self._scope_checker = TokenScopeChecker(tasks.backends.describe_agent)
        self._streams = AuthorizedStreams(config, authenticator, tasks.backends.can_use_agent, clock)
        # A snapshot, the extensions that it declares, and whether any of them is required.
        self._extension_cache: tuple[Snapshot | None, list[Extension], bool] = None, [], False

    async def authenticate_caller(self, context: RequestContext) -> None:
        """Set `context.caller`, and count the request against the rate limit."""
        context.caller = await self.authenticator.authenticate(context.snapshot, context.credentials)
        if context.connection:
            context.connection.on_authenticated()

    def validate_request(
        self, context: RequestContext, operation: Operation, extensions: Iterable[str], tenant: object = ""
    ) -> None:
        """Validate `context.agent` and `tenant`, and activate the header values in `extensions`."""
        context.action = operation.name
        _validate_agent_name(context.agent)
        if tenant and AgentRef.parse(str(tenant)) != context.agent:
            raise wire.build_field_error(
                "tenant", f"Expected {context.agent.tenant}, the tenant of the addressed agent"
            )
        # Card requests are exempt, because the card lists the required extensions.
        if operation is not ops.EXTENDED_CARD:
            if self._extension_cache[0] is not context.snapshot:
                declared = self.cards.list_extensions(context.snapshot)
                self._extension_cache = context.snapshot, declared, any(each.required for each in declared)
            _, declared, has_required = self._extension_cache
            if extensions or has_required:
                context.extensions = [
                    uri for uri in activate_extensions(declared, extensions) if uri != SECURE_PASSPORT
                ]

    async def build_response(
        self,
        context: RequestContext,
        operation: Operation,
        dialect: Dialect,
        request: Any,
        encode: Callable[[Any], bytes],
        reservation: Reservation,
        copy_count: int = 1,
    ) -> bytes:
        """Run an operation that does not stream, and return its encoded result, counted by `reservation`.

        If the response budget is full, discard a large result, wait for capacity, and read it again.
        `copy_count` is the number of copies of the result that the binding holds while sending it.
        """
        result = await self.invoke_operation(context, operation, dialect, request)
        body = encode(dialect.write_result(operation, result))
        if reservation.try_acquire(size := copy_count * len(body)):
            return body
        read_operation = operation
        if operation in (ops.SEND, ops.CANCEL) and isinstance(result, Task):
            read_operation, request = ops.GET, TaskRequest(result.id, history_length=len(result.history))
        if read_operation in _READ_OPERATIONS:
            del result, body
            await reservation.acquire(size)
            result = await self.invoke_operation(context, read_operation, dialect, request)
            body = encode(dialect.write_result(operation, result))
        reservation.resize(copy_count * len(body))
        return body

    async def invoke_operation(
        self, context: RequestContext, operation: Operation, dialect: Dialect, request: Any
    ) -> Any:
        """Run an operation that does not stream. The result is for `dialect.write_result`."""
        tasks, snapshot, caller, agent = self._tasks, context.snapshot, context.caller, context.agent
        await self._scope_checker.check_scope(snapshot, caller, agent)
        match operation:
            case ops.SEND:
                sender, stream = (
                    _resolve_sender(context, request),
                    self._streams.register_blocking_send(context),
                )
                try:
                    result = await tasks.send_message(
                        snapshot,
                        sender,
                        agent,
                        request,
                        dialect.version,
                        context.trace,
                        context.request_id,
                        stream.attach_subscription,
                    )
                finally:
                    stream.close()
                if isinstance(result, Task) and not request.configuration.return_immediately:
                    _require_final_state(result)
                return result
            case ops.GET:
                return await tasks.get_task(snapshot, caller, agent, request)
            case ops.CANCEL:
                return await tasks.cancel_task(snapshot, caller, agent, request)
            case ops.LIST if isinstance(request, UnpagedListRequest):
                return await self._list_context_tasks(context, request.context_id)
            case ops.LIST:
                return await tasks.list_tasks(snapshot, caller, agent, request)
            case ops.CREATE_WEBHOOK:
                return await tasks.webhooks.create_config(
                    snapshot, caller, agent, request, dialect.version, context.trace
                )
            case ops.GET_WEBHOOK:
                return await tasks.webhooks.get_config(snapshot, caller, agent, request)
            case ops.LIST_WEBHOOKS:
                return await tasks.webhooks.list_configs(snapshot, caller, agent, request)
            case ops.DELETE_WEBHOOK:
                return await tasks.webhooks.delete_config(snapshot, caller, agent, request)
        return (await self.get_card(context, extended_for=dialect.version)).document

    async def open_stream(
        self,
        context: RequestContext,
        operation: Operation,
        dialect: Dialect,
        request: Any,
        last_event_id: str = "",
    ) -> AuthorizedStream:
        await self._scope_checker.check_scope(context.snapshot, context.caller, context.agent)
        stream = self._streams.reserve_stream(context)
        try:
            if operation is ops.STREAM:
                sender = _resolve_sender(context, request)
                subscription = await self._tasks.send_streaming_message(
                    context.snapshot,
                    sender,
                    context.agent,
                    request,
                    dialect.version,
                    context.trace,
                    context.request_id,
                )
            else:
                subscription = await self._tasks.subscribe_to_task(
                    context.snapshot,
                    context.caller,
                    context.agent,
                    request.id,
                    _parse_last_event_id(last_event_id),
                )
        except BaseException:
            stream.close()
            raise
        if context.caller.is_answer_only or ANSWER_ONLY in context.extensions:
            subscription = self._tasks.convert_to_answer_only(subscription)
        stream.attach_subscription(subscription)
        return stream

    def is_agent_exposed(self, context: RequestContext) -> bool:
        return self._tasks.backends.is_exposed(context.snapshot, context.agent)

    async def get_card(self, context: RequestContext, *, extended_for: str = "") -> PublishedCard:
        _validate_agent_name(context.agent)
        return self.cards.get_agent_card(
            context.snapshot,
            await self._tasks.backends.describe_agent(context.snapshot, context.caller, context.agent),
            extended_for=extended_for,
        )

    async def list_agents(self, context: RequestContext) -> list[JsonObject]:
        """Return a directory entry for each agent that `context.caller` can use."""
        snapshot = context.snapshot
        base = snapshot.bridge.external_url.rstrip("/")
        agents = await self._tasks.backends.list_agents(snapshot, context.caller)
        return [
            {
                "project": agent.ref.project,
                "agent": agent.ref.slug,
                "name": agent.name,
                "description": agent.description,
                "skills": agent.skills,
                "url": f"{base}{build_agent_path(agent.ref)}/",
            }
            for agent in (apply_card_settings(snapshot, each) for each in agents)
        ]

    def record_error(self, context: RequestContext, error: Exception) -> A2AError:
        """Log and audit `error`, and return the error for the response. Call it in the `except` block."""
        if isinstance(error, A2AError):
            release_traceback(error)
        else:
            log.failure("Request {request_id} failed", request_id=context.request_id)
            release_traceback(error)
            error = A2AError(f"Internal error. See the server log for request id {context.request_id}")
        address = self.authenticator.get_client_address(context.snapshot, context.credentials)
        write_audit_log(
            address if context.caller is ANONYMOUS else context.caller.id,
            context.action,
            error.reason,
            agent="" if context.agent is NO_AGENT else wire.truncate_text(str(context.agent)),
            address=address,
            request_id=context.request_id,
            **({"task_id": error.task_id} if error.task_id else {}),
        )
        return error

    def end_streams(self) -> None:
        """For shutdown: abort streams with `Unavailable`, and end blocking sends."""
        self._tasks.drain()
        self._streams.abort_all()

    async def _list_context_tasks(self, context: RequestContext, context_id: str) -> list[Task]:
        request = ListTasksRequest(context_id, page_size=MAX_PAGE_SIZE, history_length=0)
        tasks: list[Task] = []
        while True:
            page = await self._tasks.list_tasks(context.snapshot, context.caller, context.agent, request)
            if page.total_size > MAX_UNPAGED_TASKS:
                raise wire.build_field_error(
                    "pageSize", f"This is required for more than {MAX_UNPAGED_TASKS} tasks"
                )
            tasks += page.tasks
            if not page.next_page_token:
                return tasks
            request = replace(request, page_token=page.next_page_token)


@lru_cache(_MAX_CACHED_AGENT_NAMES)
def _validate_agent_name(agent: AgentRef) -> None:
    if not (_SLUG.fullmatch(agent.project) and _SLUG.fullmatch(agent.slug)):
        raise AgentNotFound.from_name(wire.truncate_text(str(agent)))


def _require_final_state(task: Task) -> None:
    """Clients treat a `working` task from a blocking send as an empty answer, so report it as an error."""
    if task.status.state not in FINAL_STATES:
        raise TaskStillRunning(
            f"The send stopped waiting. Task {task.id} is still {STATE_NAMES[task.status.state]} and "
            "continues: get it or subscribe to it for the answer",
            task_id=task.id,
        )


def _resolve_sender(context: RequestContext, request: SendRequest) -> Caller:
    relayed = resolve_relayed_caller(context.caller, request.message) if request.message.metadata else None
    if relayed is None:
        return context.caller
    context.extensions.append(SECURE_PASSPORT)
    return relayed


def _parse_last_event_id(last_event_id: str) -> int | None:
    if last_event_id and not _EVENT_ID.fullmatch(last_event_id):
        raise wire.build_field_error("Last-Event-ID", "Expected the id of an event of this task")
    return int(last_event_id) if last_event_id else None
