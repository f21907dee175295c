"""The targets of the pages' forms. An action that needs confirmation or input first returns a dialog."""

from collections.abc import Awaitable, Callable
from typing import Any
from urllib.parse import parse_qsl

from klein import Klein
from msgspec import Struct, json, structs
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from bridge.admin import web
from bridge.admin.console.formatting import format_count, format_visible_json
from bridge.admin.console.messages import DisplayedMessage, list_messages, parse_event
from bridge.admin.console.rendering import render_template
from bridge.admin.console.snippets import build_agent_url, build_curl_command
from bridge.admin.errors import AdminError, NotFound
from bridge.admin.model import (
    AgentName,
    ApprovalId,
    CancelRequest,
    ContentRequest,
    EnableRequest,
    EraseRequest,
    KeyRequest,
    RawEvent,
    RedeliverRequest,
    RevokeRequest,
)
from bridge.admin.operators import Operator, Role
from bridge.admin.service import AdminService
from bridge.protocol.model import STATE_NAMES, StatusUpdate, Task

MAX_FORM_BYTES = 64 * 1024
MAX_RENDERED_EVENT_BYTES = 64 * 1024


class ActionResult(Struct, omit_defaults=True):
    message: str = ""
    # The page to load before `message` is shown.
    location: str = ""
    # HTML for the modal dialog.
    dialog: str = ""
    # HTML that replaces the form's container.
    fragment: str = ""


class _Form(Struct):
    action: str
    fields: dict[str, Any]
    # Whether the form is the dialog that this action returned.
    is_confirmed: bool

    def parse_fields[T](self, request_type: type[T], **overrides: object) -> T:
        return web.parse_request(self.fields | overrides, request_type)


class ActionRoutes:
    app = Klein()

    def __init__(self, clock: IReactorTime, service: AdminService, bridge_url: str) -> None:
        self._clock = clock
        self._service = service
        self._bridge_url = bridge_url
        self._handlers: dict[str, Callable[[Operator, _Form], Awaitable[ActionResult]]] = {
            "cancel": self._cancel_tasks,
            "create-key": self._create_key,
            "drain": self._drain_agent,
            "enable-key": self._enable_key,
            "deny-approval": self._deny_approval,
            "erase": self._erase_tasks,
            "pause": self._pause_agent,
            "redeliver": self._redeliver_webhooks,
            "resume": self._resume_agent,
            "reveal": self._reveal_content,
            "review-approval": self._review_approval,
            "revoke-key": self._revoke_key,
        }

    @app.route("/<action>", methods=["POST"])
    async def run_action(self, request: Any, action: str) -> bytes:
        operator = web.get_operator(request)
        if action not in self._handlers:
            raise NotFound("There is no such action")
        body = request.content.read()
        if len(body) > MAX_FORM_BYTES:
            raise AdminError(f"The form is larger than {MAX_FORM_BYTES} bytes")
        fields = {name: value.strip() for name, value in parse_qsl(body.decode(errors="replace"))}
        is_confirmed = fields.pop("confirmed", "") == "true"
        result = await self._handlers[action](operator, _Form(action, fields, is_confirmed))
        return web.render_json(request, result)

    @app.handle_errors(Exception)
    def render_error(self, request: Any, failure: Failure) -> bytes:
        return web.render_json_error(request, failure)

    async def _render_dialog(self, form: _Form, name: str, /, **variables: object) -> ActionResult:
        html = await render_template(self._clock, f"dialogs/{name}.html", action=form.action, **variables)
        return ActionResult(dialog=html)

    async def _cancel_tasks(self, operator: Operator, form: _Form) -> ActionResult:
        cancel_request = form.parse_fields(CancelRequest, dry_run=not form.is_confirmed)
        result = await self._service.cancel_tasks(operator, cancel_request)
        if form.is_confirmed:
            return ActionResult(f"Canceled {format_count(result.task_count, 'task')}")
        if not result.task_count:
            return ActionResult("No open task matches")
        filters = {name: getattr(cancel_request, name) for name in form.fields}
        return await self._render_dialog(form, "cancel_tasks", filters=filters, **structs.asdict(result))

    async def _erase_tasks(self, operator: Operator, form: _Form) -> ActionResult:
        erase_request = form.parse_fields(EraseRequest, dry_run=not form.is_confirmed)
        result = await self._service.erase_tasks(operator, erase_request)
        if not form.is_confirmed:
            return await self._render_dialog(form, "erase", erase_request=erase_request, result=result)
        location = "/tasks" if erase_request.task_id and result.task_count else ""
        return ActionResult(f"Erased {format_count(result.task_count, 'task')}", location)

    async def _reveal_content(self, operator: Operator, form: _Form) -> ActionResult:
        reveal_request = form.parse_fields(ContentRequest)
        content = await self._service.get_task_content(operator, reveal_request.id, reveal_request.after)
        return ActionResult(
            fragment=await render_template(
                self._clock,
                "task_content.html",
                task_id=reveal_request.id,
                events=map(_describe_event, content.events),
                next_after=content.next_after,
            )
        )

    async def _pause_agent(self, operator: Operator, form: _Form) -> ActionResult:
        agent = await self._service.pause_agent(operator, form.parse_fields(AgentName).name)
        return ActionResult(f"Paused {agent.name}")

    async def _drain_agent(self, operator: Operator, form: _Form) -> ActionResult:
        """The dialog submits itself again until the agent is drained."""
        get_agent = self._service.get_agent if form.is_confirmed else self._service.pause_agent
        agent = await get_agent(operator, form.parse_fields(AgentName).name)
        return await self._render_dialog(form, "drain", agent=agent)

    async def _resume_agent(self, operator: Operator, form: _Form) -> ActionResult:
        agent = await self._service.resume_agent(operator, form.parse_fields(AgentName).name)
        return ActionResult(f"Resumed {agent.name}")

    async def _review_approval(self, operator: Operator, form: _Form) -> ActionResult:
        approval_id = form.parse_fields(ApprovalId).id
        if form.is_confirmed:
            await self._service.decide_approval(operator, approval_id, is_allowed=True)
            return ActionResult("Allowed the tool call")
        content = await self._service.get_approval_content(operator, approval_id)
        return await self._render_dialog(
            form,
            "review_approval",
            approval=content.approval,
            tool_call=format_visible_json(content.tool_call),
            can_allow=operator.has_role(Role.OPERATOR),
        )

    async def _deny_approval(self, operator: Operator, form: _Form) -> ActionResult:
        await self._service.decide_approval(operator, form.parse_fields(ApprovalId).id, is_allowed=False)
        return ActionResult("Denied the tool call")

    async def _redeliver_webhooks(self, operator: Operator, form: _Form) -> ActionResult:
        redeliver_request = form.parse_fields(RedeliverRequest)
        if not (form.is_confirmed or redeliver_request.task_id):
            return await self._render_dialog(form, "redeliver", since=redeliver_request.since)
        result = await self._service.redeliver_webhooks(operator, redeliver_request)
        return ActionResult(f"Replaying {format_count(result.webhook_count, 'webhook')}")

    async def _create_key(self, operator: Operator, form: _Form) -> ActionResult:
        if not form.is_confirmed:
            return await self._render_dialog(form, "create_key")
        scope = form.fields["agents"].replace(",", " ").split() if "agents" in form.fields else None
        created = await self._service.create_key(operator, form.parse_fields(KeyRequest, agents=scope))
        candidates = [*(scope or ()), *(agent.name for agent in await self._service.list_agents(operator))]
        example_agent = next(
            (name for name in candidates if _is_agent_in_scope(name, scope)), "PROJECT/AGENT"
        )
        base_url = self._service.config.current.bridge.external_url or self._bridge_url
        agent_url = build_agent_url(base_url, example_agent, self._service.is_single_agent)
        command = build_curl_command(agent_url, "SendMessage", key=created)
        return await self._render_dialog(form, "created_key", created=created, curl_command=command)

    async def _enable_key(self, operator: Operator, form: _Form) -> ActionResult:
        keys = await self._service.enable_keys(operator, form.parse_fields(EnableRequest))
        return ActionResult(f"Enabled {format_count(len(keys), 'key')}")

    async def _revoke_key(self, operator: Operator, form: _Form) -> ActionResult:
        name = form.fields.pop("name", "")
        revoke_request = form.parse_fields(RevokeRequest)
        if not form.is_confirmed:
            return await self._render_dialog(form, "revoke_key", key=revoke_request.key, name=name)
        result = await self._service.revoke_key(operator, revoke_request)
        canceled = f" and canceled {format_count(result.canceled_task_count, 'task')}"
        return ActionResult(f"Revoked the key{canceled if revoke_request.cancel_tasks else ''}")


def _describe_event(raw_event: RawEvent) -> tuple[RawEvent, str, list[DisplayedMessage] | None]:
    """Return `raw_event`, its state and its messages. A large event is not decoded, and has neither."""
    if len(raw_event.body) > MAX_RENDERED_EVENT_BYTES:
        return raw_event, "", None
    event = parse_event(raw_event.kind, json.decode(raw_event.body))
    state = STATE_NAMES[event.status.state] if isinstance(event, Task | StatusUpdate) else ""
    return raw_event, state, list_messages(event)


def _is_agent_in_scope(name: str, scope: list[str] | None) -> bool:
    return "/" in name and (scope is None or name in scope or name.partition("/")[0] in scope)
