"""The pages, which change no state."""

from collections import defaultdict
from http import HTTPStatus
from typing import Annotated, Any

from klein import Klein
from msgspec import Meta, Struct, structs
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from bridge.admin import web
from bridge.admin.console.actions import ActionRoutes
from bridge.admin.console.charts import build_charts
from bridge.admin.console.playground import PlaygroundRoutes
from bridge.admin.console.rendering import STATIC_MEDIA_TYPES, read_static_file, render_template
from bridge.admin.errors import NotFound
from bridge.admin.model import AdminRequest, AgentSummary, Setting, TaskQuery, Text, WebhookQuery
from bridge.admin.operators import Role
from bridge.admin.service import AdminService
from bridge.admin.sessions import SESSION_KEY_HEADER
from bridge.scheduling.clock import get_wall_time


class _OverviewQuery(AdminRequest):
    minutes: Annotated[int, Meta(ge=60, le=1440)] = 60


class _SettingsQuery(AdminRequest):
    name: Text = ""
    changed_only: bool = False


class _PlaygroundQuery(AdminRequest):
    agent: Text = ""


class Console:
    app = Klein()

    def __init__(self, reactor: Any, service: AdminService, bridge_url: str) -> None:
        """`bridge_url` is the local address of the callers' listener."""
        self._clock: IReactorTime = reactor
        self._service = service
        self._actions = ActionRoutes(reactor, service, bridge_url).app.resource()
        self._playground = PlaygroundRoutes(reactor, service, bridge_url).app.resource()

    @app.route("/", methods=["GET"])
    async def show_overview(self, request: Any) -> str:
        operator, query = web.get_operator(request), web.parse_query(request, _OverviewQuery)
        status = await self._service.get_status(operator, query.minutes)
        charts = build_charts(status.series)
        return await self._render_page(
            request, "overview", status=status, charts=charts, minutes=query.minutes
        )

    @app.route("/tasks", methods=["GET"])
    async def show_tasks(self, request: Any) -> str:
        operator, query = web.get_operator(request), web.parse_query(request, TaskQuery)
        page = await self._service.list_tasks(operator, query)
        return await self._render_page(request, "tasks", page=page, query=query, filters=_get_filters(query))

    @app.route("/tasks/<task_id>", methods=["GET"])
    async def show_task(self, request: Any, task_id: str) -> str:
        detail = await self._service.get_task(web.get_operator(request), task_id)
        return await self._render_page(request, "task", section="tasks", detail=detail)

    @app.route("/agents", methods=["GET"])
    async def show_agents(self, request: Any) -> str:
        agents = _omit_pool_members(await self._service.list_agents(web.get_operator(request)))
        return await self._render_page(request, "agents", agents=agents)

    @app.route("/approvals", methods=["GET"])
    async def show_approvals(self, request: Any) -> str:
        approvals = await self._service.list_approvals(web.get_operator(request))
        return await self._render_page(request, "approvals", approvals=approvals)

    @app.route("/webhooks", methods=["GET"])
    async def show_webhooks(self, request: Any) -> str:
        operator, query = web.get_operator(request), web.parse_query(request, WebhookQuery)
        page = await self._service.list_webhook_failures(operator, query)
        return await self._render_page(
            request, "webhooks", page=page, query=query, filters=_get_filters(query)
        )

    @app.route("/keys", methods=["GET"])
    async def show_keys(self, request: Any) -> str:
        key_list = await self._service.list_keys(web.get_operator(request))
        return await self._render_page(request, "keys", key_list=key_list)

    @app.route("/settings", methods=["GET"])
    async def show_settings(self, request: Any) -> str:
        operator, query = web.get_operator(request), web.parse_query(request, _SettingsQuery)
        sections: dict[str, list[Setting]] = defaultdict(list)
        for setting in await self._service.list_settings(operator):
            is_hidden = query.changed_only and setting.source == "default"
            if query.name.lower() in setting.name and not is_hidden:
                sections[setting.name.replace("[", ".").partition(".")[0]].append(setting)
        return await self._render_page(request, "settings", sections=sections, query=query)

    @app.route("/playground", methods=["GET"])
    async def show_playground(self, request: Any) -> str:
        operator, query = web.get_operator(request), web.parse_query(request, _PlaygroundQuery)
        operator.require_role(Role.OPERATOR, "playground")
        agents = [] if query.agent else _omit_pool_members(await self._service.list_agents(operator))
        return await self._render_page(request, "playground", agent=query.agent, agents=agents)

    @app.route("/static/<name>", methods=["GET"])
    def serve_static_file(self, request: Any, name: str) -> bytes:
        if name not in STATIC_MEDIA_TYPES:
            raise NotFound("There is no such file")
        request.setHeader("Content-Type", STATIC_MEDIA_TYPES[name])
        request.setHeader("Cache-Control", "max-age=31536000, immutable")
        return read_static_file(name)

    @app.route("/actions/", branch=True)
    def route_action(self, request: Any) -> Any:
        return self._actions

    @app.route("/playground/calls/", branch=True)
    def route_playground_call(self, request: Any) -> Any:
        return self._playground

    @app.handle_errors(Exception)
    async def show_error(self, request: Any, failure: Failure) -> str:
        status, message = web.describe_failure(failure)
        request.setResponseCode(status)
        if status == HTTPStatus.UNAUTHORIZED:
            if request.getHeader("Cookie") and not request.getHeader(SESSION_KEY_HEADER):
                request.setResponseCode(HTTPStatus.OK)
                return await self._render_page(request, "loader")
            has_oidc = bool(self._service.config.current.admin.oidc.issuer)
            return await self._render_page(request, "login", has_oidc=has_oidc)
        return await self._render_page(request, "error", status=HTTPStatus(status), message=message)

    async def _render_page(self, request: Any, name: str, /, section: str = "", **variables: object) -> str:
        """`section` is the navigation entry to mark, and defaults to `name`."""
        request.setHeader("Content-Type", "text/html; charset=utf-8")
        return await render_template(
            self._clock,
            f"{name}.html",
            operator=request.operator,
            section=section or name,
            now=int(get_wall_time(self._clock) * 1000),
            **variables,
        )


def _omit_pool_members(agents: list[AgentSummary]) -> list[AgentSummary]:
    """A member is shown under its pool. It keeps its own entry only if it also receives tasks directly."""
    member_names = {slot.name for agent in agents if agent.is_pool for slot in agent.slots}
    return [
        each for each in agents if each.name not in member_names or each.usage.created or each.waiting_count
    ]


def _get_filters(query: Struct) -> dict[str, object]:
    """Return the fields of `query` that are set, except those for pagination."""
    fields = structs.asdict(query)
    return {name: value for name, value in fields.items() if value and name not in ("cursor", "limit")}
