"""The Hub's REST interface as one function call, with no I/O."""

import re
from collections.abc import Callable, Mapping

from bridge.hubsim import agent_routes, message_routes, settings_routes
from bridge.hubsim.hub import Hub
from bridge.hubsim.records import ApiError, Json, Response
from bridge.hubsim.request import ApiCall
from bridge.hubsim.traffic import RequestRecord

Handler = Callable[..., Response]

# Keyed by the route names that faults and the traffic log use. Ordered by request frequency.
ROUTES: dict[str, tuple[str, str, Handler]] = {
    "send": ("POST", "agents/*/message", message_routes.send_message),
    "messages": ("GET", "agents/*/messages", message_routes.list_messages),
    "agent": ("GET", "agents/*", agent_routes.get_agent),
    "stream": ("GET", "agents/*/messages/stream", message_routes.stream_messages),
    "agent_by_slug": ("GET", "{project}s/*/agents/*", agent_routes.get_agent_by_slug),
    "me": ("GET", "auth/me", agent_routes.get_current_user),
    "users": ("GET", "users", agent_routes.list_users),
    "projects": ("GET", "{project}s", agent_routes.list_projects),
    "agents": ("GET", "agents", agent_routes.list_agents),
    "create": ("POST", "agents", agent_routes.create_agent),
    "start": ("POST", "agents/*/start", agent_routes.start_agent),
    "suspend": ("POST", "agents/*/suspend", agent_routes.suspend_agent),
    "delete": ("DELETE", "agents/*", agent_routes.delete_agent),
    "upload": ("POST", "chat/attachments", message_routes.upload_attachments),
    "download": ("GET", "chat/attachments/*", message_routes.download_attachment),
    "conversations": ("GET", "conversations", message_routes.list_conversations),
    "conversation_messages": ("GET", "conversations/*/messages", message_routes.list_conversation_messages),
    "project_settings": ("GET", "{project}s/*/settings", settings_routes.get_project_settings),
    "server_config": ("GET", "admin/server-config", settings_routes.get_server_config),
    "templates": ("GET", "templates", settings_routes.list_templates),
    "template_file": ("GET", "templates/*/files/*", settings_routes.get_template_file),
}


def _handle_unknown_route(call: ApiCall) -> Response:
    return Response(404, {}, "404 page not found\n")


class Api:
    def __init__(self, hub: Hub) -> None:
        self._hub = hub
        is_supported = {"conversations": hub.profile.has_conversations, "chat": hub.profile.stores_files}
        self._routes = [
            (name, method, self._compile_path(path), handler)
            for name, (method, path, handler) in ROUTES.items()
            if is_supported.get(path.partition("/")[0], True)
        ]

    def handle_request(
        self,
        method: str,
        path: str,
        query: Mapping[str, str] | None = None,
        token: str | None = None,
        body: bytes | Json | None = None,
    ) -> Response:
        """Return the response, or raise `ResponseWithheld` if an injected fault delays or drops it."""
        hub, query = self._hub, query or {}
        route, handler, arguments = self._match_route(method, path)
        fault = hub.faults.consume_fault(route)
        if fault is not None and not fault.handled:
            hub.traffic.record_request(RequestRecord(route, path, query, "", 0))
            return fault.apply_to_response(None)
        user_id = ""
        try:
            if handler is None:
                response = Response(200, {}, {"status": "healthy"})
            else:
                principal = hub.accounts.authenticate(token)
                user_id = principal.user.id
                response = handler(ApiCall(hub, principal, query, body), *arguments)
        except ApiError as error:
            response = error.response
        hub.traffic.record_request(RequestRecord(route, path, query, user_id, response.status))
        return response if fault is None else fault.apply_to_response(response)

    def _compile_path(self, path: str) -> re.Pattern[str]:
        expanded_path = path.format(project=f"(?:{'|'.join(self._hub.profile.project_terms)})")
        return re.compile("/api/v1/" + expanded_path.replace("*", "([^/]+)"))

    def _match_route(self, method: str, path: str) -> tuple[str, Handler | None, tuple[str, ...]]:
        if path == "/healthz":
            return "health", None, ()
        for name, route_method, pattern, handler in self._routes:
            if method == route_method and (match := pattern.fullmatch(path)):
                return name, handler, match.groups()
        return "unknown", _handle_unknown_route, ()
