"""The JSON API. A GET takes its request from the query, and a POST from a JSON body."""

from collections.abc import Awaitable, Callable
from typing import Any

from klein import Klein
from prometheus_client import CONTENT_TYPE_LATEST
from twisted.python.failure import Failure

from bridge.admin import web
from bridge.admin.errors import NotFound
from bridge.admin.model import (
    AdminRequest,
    AgentName,
    ApprovalId,
    CancelRequest,
    ContentRequest,
    EnableRequest,
    EraseRequest,
    KeyRequest,
    RedeliverRequest,
    RevokeRequest,
    TaskId,
    TaskQuery,
    WebhookQuery,
)
from bridge.admin.operators import Operator, Role
from bridge.admin.service import AdminService


class StatusQuery(AdminRequest):
    window_minutes: int = 60


# By method and path below `/api/`: the request's type, and the function that answers it.
ROUTES: dict[
    tuple[str, str], tuple[type[Any], Callable[[AdminService, Operator, Any], Awaitable[object]]]
] = {
    ("GET", "status"): (
        StatusQuery,
        lambda service, operator, query: service.get_status(operator, query.window_minutes),
    ),
    ("GET", "tasks"): (TaskQuery, AdminService.list_tasks),
    ("GET", "task"): (TaskId, lambda service, operator, task: service.get_task(operator, task.id)),
    ("POST", "task/content"): (
        ContentRequest,
        lambda service, operator, task: service.get_task_content(operator, task.id, task.after),
    ),
    ("POST", "task/cancel"): (TaskId, lambda service, operator, task: service.cancel_task(operator, task.id)),
    ("POST", "tasks/cancel"): (CancelRequest, AdminService.cancel_tasks),
    ("POST", "tasks/erase"): (EraseRequest, AdminService.erase_tasks),
    ("GET", "agents"): (AdminRequest, lambda service, operator, _: service.list_agents(operator)),
    ("GET", "agent"): (AgentName, lambda service, operator, agent: service.get_agent(operator, agent.name)),
    ("POST", "agent/pause"): (
        AgentName,
        lambda service, operator, agent: service.pause_agent(operator, agent.name),
    ),
    ("POST", "agent/resume"): (
        AgentName,
        lambda service, operator, agent: service.resume_agent(operator, agent.name),
    ),
    ("GET", "approvals"): (AdminRequest, lambda service, operator, _: service.list_approvals(operator)),
    ("POST", "approval/content"): (
        ApprovalId,
        lambda service, operator, request: service.get_approval_content(operator, request.id),
    ),
    ("POST", "approval/allow"): (
        ApprovalId,
        lambda service, operator, request: service.decide_approval(operator, request.id, is_allowed=True),
    ),
    ("POST", "approval/deny"): (
        ApprovalId,
        lambda service, operator, request: service.decide_approval(operator, request.id, is_allowed=False),
    ),
    ("GET", "webhooks"): (WebhookQuery, AdminService.list_webhook_failures),
    ("POST", "webhooks/redeliver"): (RedeliverRequest, AdminService.redeliver_webhooks),
    ("GET", "keys"): (AdminRequest, lambda service, operator, _: service.list_keys(operator)),
    ("POST", "keys/create"): (KeyRequest, AdminService.create_key),
    ("POST", "keys/enable"): (EnableRequest, AdminService.enable_keys),
    ("POST", "keys/revoke"): (RevokeRequest, AdminService.revoke_key),
    ("GET", "config"): (AdminRequest, lambda service, operator, _: service.list_settings(operator)),
}


class ApiRoutes:
    app = Klein()

    def __init__(self, service: AdminService) -> None:
        self._service = service

    @app.route("/api/<path:path>", methods=["GET", "POST"])
    async def call_service(self, request: Any, path: str) -> bytes:
        operator, method = web.get_operator(request), request.method.decode()
        if (method, path) not in ROUTES:
            raise NotFound(f"The API has no {method} /api/{path}")
        request_type, function = ROUTES[method, path]
        if method == "GET":
            argument = web.parse_query(request, request_type)
            # A command sees exact counts. The console's pages do not flush, since they are polled.
            await self._service.usage.flush_counts()
        else:
            argument = web.parse_body(request, request_type)
        return await web.write_json(request, await function(self._service, operator, argument))

    @app.route("/metrics", methods=["GET"])
    async def serve_metrics(self, request: Any) -> bytes:
        if not request.has_metrics_token:
            web.get_operator(request).require_role(Role.VIEWER, "get_metrics")
        request.setHeader("Content-Type", CONTENT_TYPE_LATEST)
        return await self._service.render_metrics()

    @app.handle_errors(Exception)
    def render_error(self, request: Any, failure: Failure) -> bytes:
        return web.render_json_error(request, failure)
