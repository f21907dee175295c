"""Handlers for the sources of an agent's default `max_turns`: its project, its template and the Hub."""

from bridge.hubsim.records import Response, build_forbidden_error, build_not_found_error
from bridge.hubsim.request import ApiCall, build_response

TEMPLATE_CONFIG_FILE = "scion-agent.yaml"


def get_project_settings(call: ApiCall, project_id: str) -> Response:
    project = call.find_project(project_id, by_slug=False)
    if project is None:
        raise build_not_found_error("Project")
    call.principal.require_scope("project:read", project)
    return build_response({"defaultMaxTurns": project.max_turns} if project.max_turns else {})


def get_server_config(call: ApiCall) -> Response:
    if call.principal.user.role != "admin":
        raise build_forbidden_error("Insufficient permissions")
    max_turns = call.hub.default_max_turns
    return build_response({"default_max_turns": max_turns} if max_turns else {})


def list_templates(call: ApiCall) -> Response:
    """Every template is global, and its id is its name."""
    records = [
        {"id": name, "name": name, "slug": name, "scope": "global", "files": [{"path": TEMPLATE_CONFIG_FILE}]}
        for name in call.hub.templates
        if call.query.get("name") in (None, name) and call.query.get("scope") in (None, "global")
    ]
    return build_response({"templates": records, "totalCount": len(records)})


def get_template_file(call: ApiCall, template_id: str, path: str) -> Response:
    template = call.hub.templates.get(template_id)
    if template is None or path != TEMPLATE_CONFIG_FILE:
        raise build_not_found_error("Template file")
    content = 'schema_version: "1"\n' + (f"max_turns: {template.max_turns}\n" if template.max_turns else "")
    return build_response({"path": path, "content": content, "encoding": "utf-8"})
