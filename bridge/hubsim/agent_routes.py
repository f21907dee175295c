"""Handlers for users, projects and the agent lifecycle."""

import re
from operator import attrgetter

import msgspec

from bridge.hubsim.agent import SimulatedAgent
from bridge.hubsim.records import (
    ApiError,
    Project,
    Response,
    build_not_found_error,
    build_validation_error,
    format_timestamp,
)
from bridge.hubsim.request import ApiCall, build_response


class AgentConfig(msgspec.Struct):
    max_turns: int = 0


class CreateAgentRequest(msgspec.Struct, rename="camel"):
    name: str = ""
    project_id: str = ""
    grove_id: str = ""
    template: str = ""
    labels: dict[str, str] | None = None
    config: AgentConfig = msgspec.field(default_factory=AgentConfig)
    accept_async_launch: bool = False


def get_current_user(call: ApiCall) -> Response:
    return build_response(call.principal.user.to_json())


def list_users(call: ApiCall) -> Response:
    search_text = call.query.get("search", "").lower()
    visible_users = call.hub.accounts.users.values() if call.principal.user.role == "admin" else ()
    records = [
        user.to_json()
        for user in visible_users
        if search_text in user.email.lower() or search_text in user.name.lower()
    ]
    return build_response({"users": records, "totalCount": len(records)})


def list_projects(call: ApiCall) -> Response:
    slug = call.query.get("slug")
    records = [
        project.to_json()
        for project in call.hub.projects.values()
        if slug in (None, project.slug) and call.can_list("project:read", project)
    ]
    return build_response(
        {f"{term}s": records for term in call.hub.profile.project_terms} | {"totalCount": len(records)}
    )


def list_agents(call: ApiCall) -> Response:
    hub = call.hub
    reference, phase = call.query.get(hub.project_key), call.query.get("phase")
    project = call.find_project(reference or "", by_slug=hub.profile.project_term == "project")
    matching = [
        agent
        for agent in reversed(hub.agents.values())
        if (not reference or agent.project is project) and phase in (None, agent.phase)
    ]
    ids, cursor = [agent.id for agent in matching], call.parse_cursor()
    start = ids.index(cursor) + 1 if cursor in ids else 0
    page, cursor_fields = call.paginate_items(matching[start:], attrgetter("id"))
    # Older Hubs filter after pagination, so a page shorter than `limit` can have a successor.
    visible = [agent.to_json() for agent in page if call.can_list("agent:list", agent.project)]
    now = format_timestamp(hub.clock.seconds())
    return build_response({"agents": visible, "totalCount": len(matching), "serverTime": now} | cursor_fields)


def get_agent(call: ApiCall, agent_id: str) -> Response:
    return build_response(call.get_authorized_agent(agent_id, "agent:read").to_json())


def get_agent_by_slug(call: ApiCall, project_id: str, slug: str) -> Response:
    project = _get_project(call, project_id, by_slug=False)
    agent = call.hub.find_agent(project, slug) or call.hub.agents.get(slug)
    if agent is None or agent.project is not project:
        raise build_not_found_error("Agent")
    # Older Hubs return this record to any authenticated user, so a 200 does not prove authorization.
    return (
        get_agent(call, agent.id) if call.hub.profile.authorizes_listings else build_response(agent.to_json())
    )


def create_agent(call: ApiCall) -> Response:
    hub, request = call.hub, call.parse_body(CreateAgentRequest)
    reference = request.grove_id if hub.profile.project_term == "grove" else request.project_id
    slug = re.sub(r"[^a-z0-9]+", "-", request.name.lower()).strip("-")
    if not (slug and reference):
        raise build_validation_error(f"name and {hub.project_key} are required")
    project = _get_project(call, reference, by_slug=hub.profile.creates_by_project_slug)
    call.principal.require_scope("agent:create", project)
    template_name = request.template or "default"
    template = hub.templates.get(template_name)
    if template is None:
        if hub.profile.checks_templates:
            raise build_not_found_error("Template")
        raise ApiError(502, "runtime_error", f"The runtime broker has no template {template_name}")
    if conflicting_agent := hub.find_agent(project, slug):
        if hub.profile.launches_async and conflicting_agent.phase in ("suspended", "stopped", "halted"):
            raise ApiError(409, "agent_exists_resumable", f"The agent {slug} is {conflicting_agent.phase}")
        if not hub.profile.replaces_on_name_conflict:
            raise ApiError(409, "conflict", f"An agent named {slug} already exists")
        hub.delete_agent(conflicting_agent)
    if hub.agent_quota is not None and len(hub.agents) >= hub.agent_quota:
        raise ApiError(429, "quota_exceeded", "The agent quota is exceeded")
    launches_async = request.accept_async_launch and hub.profile.launches_async
    if template.launch_error and not launches_async:
        raise ApiError(502, "runtime_error", template.launch_error)
    owner, labels = call.principal.user, request.labels or {}
    agent = hub.add_agent(project, slug, template.script, owner=owner, template=template_name, labels=labels)
    agent.inline_max_turns = request.config.max_turns or project.max_turns
    agent.inherited_max_turns = (
        template.max_turns or hub.templates["default"].max_turns or hub.default_max_turns
    )
    if launches_async:
        agent.advance_launch(template)
    return build_response({"agent": agent.to_json()}, 201)


def start_agent(call: ApiCall, agent_id: str) -> Response:
    agent = _get_controllable_agent(call, agent_id, call.hub.profile.lifecycle_scope)
    if agent.phase != "running":
        agent.start()
    return build_response(agent.to_json())


def suspend_agent(call: ApiCall, agent_id: str) -> Response:
    agent = _get_controllable_agent(call, agent_id, call.hub.profile.lifecycle_scope)
    if not call.hub.profile.suspends:
        raise build_not_found_error("Action")
    if agent.phase != "running":
        raise build_validation_error(f"Only a running agent can be suspended; this one is {agent.phase}")
    agent.stop("suspended")
    return build_response(agent.to_json())


def delete_agent(call: ApiCall, agent_id: str) -> Response:
    call.hub.delete_agent(_get_controllable_agent(call, agent_id, "agent:delete"))
    return build_response(status=204)


def _get_controllable_agent(call: ApiCall, agent_id: str, scope: str) -> SimulatedAgent:
    agent = call.get_authorized_agent(agent_id, scope)
    call.require_control(agent)
    return agent


def _get_project(call: ApiCall, reference: str, *, by_slug: bool) -> Project:
    project = call.find_project(reference, by_slug=by_slug)
    if project is None:
        raise build_not_found_error(call.hub.profile.project_term.title())
    return project
