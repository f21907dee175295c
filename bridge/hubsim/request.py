"""An authenticated request, with the lookup and pagination helpers for its handlers."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import msgspec

from bridge.hubsim.accounts import Principal
from bridge.hubsim.agent import SimulatedAgent
from bridge.hubsim.hub import Hub
from bridge.hubsim.records import (
    ApiError,
    Json,
    Project,
    Response,
    build_forbidden_error,
    build_not_found_error,
)

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 200
MAX_BODY_BYTES = 2 * 1024 * 1024
_CURSOR_PREFIX = "c1."


def build_response(body: Any = None, status: int = 200) -> Response:
    return Response(status, {}, body)


@dataclass(slots=True)
class ApiCall:
    hub: Hub
    principal: Principal
    query: Mapping[str, str]
    body: bytes | Json | None

    def parse_body[T](self, body_type: type[T]) -> T:
        try:
            if not isinstance(self.body, bytes):
                return msgspec.convert(self.body, body_type)
            if self.hub.profile.checks_content and len(self.body) > MAX_BODY_BYTES:
                raise ApiError(413, "request_too_large", "The request body is too large")
            return msgspec.json.decode(self.body, type=body_type)
        except (msgspec.DecodeError, msgspec.ValidationError, UnicodeDecodeError) as error:
            raise ApiError(400, "invalid_request", f"Invalid request body: {error}") from None

    def get_authorized_agent(self, agent_id: str, scope: str) -> SimulatedAgent:
        agent = self.hub.agents.get(agent_id)
        if agent is None:
            raise build_not_found_error("Agent")
        self.principal.require_scope(scope, agent.project)
        return agent

    def can_manage_agent(self, agent: SimulatedAgent) -> bool:
        user = self.principal.user
        return user.role == "admin" or user.id == agent.owner.id

    def require_control(self, agent: SimulatedAgent) -> None:
        if not (agent.shared or self.can_manage_agent(agent)):
            raise build_forbidden_error("Only the agent's creator can interact with it")

    def find_project(self, reference: str, *, by_slug: bool) -> Project | None:
        projects = self.hub.projects
        if reference in projects or not by_slug:
            return projects.get(reference)
        return next((project for project in projects.values() if project.slug == reference), None)

    def can_list(self, scope: str, project: Project) -> bool:
        """Older Hubs authorize listings by user only, and ignore the token's scopes and project."""
        if self.hub.profile.authorizes_listings:
            return self.principal.has_scope(scope, project)
        return Principal(self.principal.user).can_access_project(project)

    def parse_cursor(self) -> str:
        """Return the position in the `cursor` parameter. Older Hubs return cursors but ignore them."""
        cursor = self.query.get("cursor", "") if self.hub.profile.pages_with_cursors else ""
        if cursor and not cursor.startswith(_CURSOR_PREFIX):
            raise ApiError(400, "invalid_cursor", "The cursor is not valid")
        return cursor.removeprefix(_CURSOR_PREFIX)

    def paginate_items[T](self, items: Iterable[T], get_position: Callable[[T], str]) -> tuple[list[T], Json]:
        """Return one page of `items`, and the `nextCursor` response field if more items exist."""
        requested_limit = self.query.get("limit", "")
        limit = (
            min(int(requested_limit) if requested_limit.isdecimal() else 0, MAX_PAGE_SIZE)
            or DEFAULT_PAGE_SIZE
        )
        page = list(islice(items, limit + 1))
        if len(page) <= limit:
            return page, {}
        del page[limit]
        return page, {"nextCursor": _CURSOR_PREFIX + get_position(page[-1])}
