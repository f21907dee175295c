"""Client for the Hub's REST API. Methods raise `HubError`. The only retry is one after a 401, on renewal."""

import re
from collections.abc import Callable
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import quote, urlencode

import msgspec
from twisted.internet.interfaces import IReactorTime

from bridge.backends.hub.errors import NO_ROUTE_TEXT, HubError
from bridge.backends.hub.http import Body, Http
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.metrics import HubMetrics
from bridge.backends.hub.records import (
    ErrorBody,
    File,
    HubAgent,
    HubMessage,
    Page,
    Project,
    Receipt,
    Upload,
    User,
)
from bridge.http.client_request import ClientResponse, TransportError
from bridge.scheduling.clock import get_wall_time

READ_TIMEOUT = 10
# A Hub retries a delivery for 30 s, after waiting up to 30 s for an agent to wake.
SEND_TIMEOUT = 90
LAUNCH_TIMEOUT = 5 * 60
MAX_RETRY_AFTER = 5 * 60
PAGE_SIZE = 200
MAX_PAGES = 50

_decode_row = msgspec.json.Decoder(HubMessage).decode
_BAD_JSON = (msgspec.DecodeError, UnicodeDecodeError)
# Some API gateways use the Hub's error format, but not its snake_case codes.
_ERROR_CODE = re.compile(r"[a-z][a-z0-9_]*")
_RECEIPT_STATUSES = ("delivered", "delivered_not_persisted", "deferred")
# The Hub's JSON for each of these types has at least one of the keys, even if its value is null.
_EXPECTED_KEYS: dict[type, set[str]] = {
    User: {"id"},
    Upload: {"attachments", "failures"},
    Page: {"items", "agents", "projects", "groves", "users", "conversations", "totalCount"},
}


class HubApi:
    def __init__(self, http: Http, clock: IReactorTime, metrics: HubMetrics) -> None:
        self._http = http
        self._clock = clock
        self._metrics = metrics
        # "groves" on older Hubs.
        self.projects_route = "projects"

    @property
    def is_older_hub(self) -> bool:
        """Valid only after `list_projects` has succeeded."""
        return self.projects_route == "groves"

    async def check_health(self) -> None:
        await self._send_request("health", None, "GET", "/healthz")

    async def get_current_user(self, identity: Identity) -> User:
        return await self._get_record("me", identity, "auth/me", User)

    async def find_user(self, identity: Identity, email: str) -> User | None:
        page = await self._get_record("users", identity, "users", Page, search=email, limit=PAGE_SIZE)
        return next((user for user in page.users or () if user.email.lower() == email.lower()), None)

    async def list_projects(self, identity: Identity, slug: str) -> list[Project]:
        """Also detect whether the route is `projects` or `groves`, which a Hub upgrade can change."""
        route = self.projects_route
        try:
            page = await self._get_record("project", identity, route, Page, slug=slug)
        except HubError as error:
            if error.status not in (200, 404):
                raise
            route = "groves" if route == "projects" else "projects"
            page = await self._get_record("project", identity, route, Page, slug=slug)
            if error.is_from_proxy:
                # A Hub can have both routes, so the first may have failed only during a brief outage.
                with suppress(HubError):
                    page = await self._get_record("project", identity, self.projects_route, Page, slug=slug)
                    route = self.projects_route
        self.projects_route = route
        return page.projects or page.groves or []

    async def list_agents(self, identity: Identity, **filters: str) -> list[HubAgent]:
        agents_by_id: dict[str, HubAgent] = {}
        cursors = [""]
        while len(cursors) <= MAX_PAGES:
            page = await self._get_record(
                "agents", identity, "agents", Page, **filters, limit=PAGE_SIZE, cursor=cursors[-1]
            )
            agents_by_id.update((agent.id, agent) for agent in page.agents or ())
            # Older Hubs return a cursor but ignore it in requests.
            if not page.next_cursor or page.next_cursor in cursors:
                break
            cursors.append(page.next_cursor)
        return list(agents_by_id.values())

    async def get_agent(self, identity: Identity, agent_id: str) -> HubAgent | None:
        return await self._find_agent(identity, f"agents/{agent_id}")

    async def get_agent_by_slug(self, identity: Identity, project_id: str, slug: str) -> HubAgent | None:
        """Some Hubs serve this route to any user, so a result does not prove access."""
        agent = await self._find_agent(
            identity, f"{self.projects_route}/{project_id}/agents/{quote(slug, safe='')}"
        )
        # The route also accepts an id, which would bypass `exposed_agents`.
        return agent if agent and agent.slug == slug and agent.project == project_id else None

    async def find_settings[T](
        self, identity: Identity, path: str, record_type: type[T], **query: str
    ) -> T | None:
        """Return None if the Hub lacks `path`, or if the Hub or a proxy denies `identity` access to it."""
        try:
            return await self._get_record("settings", identity, path, record_type, **query)
        except HubError as error:
            if error.status in (0, 408, 429) or error.status >= 500:
                raise
            return None

    async def create_agent(
        self,
        identity: Identity,
        project_id: str,
        slug: str,
        template: str,
        labels: dict[str, str],
        max_turns: int,
        detach: bool,
    ) -> None:
        """With a `max_turns` of 0, the agent inherits the Hub's defaults."""
        body: dict[str, object] = {
            "name": slug,
            "projectId": project_id,
            "groveId": project_id,
            "template": template,
            "labels": labels,
            "acceptAsyncLaunch": detach,
        }
        if max_turns:
            body["config"] = {"max_turns": max_turns}
        await self._call_action("create", identity, "POST", "/api/v1/agents", body, LAUNCH_TIMEOUT, "agent")

    async def start_agent(self, identity: Identity, agent: HubAgent) -> None:
        await self._call_action(
            "start", identity, "POST", f"/api/v1/agents/{agent.id}/start", {}, LAUNCH_TIMEOUT, "id"
        )

    async def suspend_agent(self, identity: Identity, agent: HubAgent) -> None:
        await self._call_action(
            "suspend", identity, "POST", f"/api/v1/agents/{agent.id}/suspend", {}, SEND_TIMEOUT
        )

    async def delete_agent(self, identity: Identity, agent: HubAgent) -> None:
        await self._call_action(
            "delete", identity, "DELETE", f"/api/v1/agents/{agent.id}", None, SEND_TIMEOUT
        )

    async def send_message(
        self, identity: Identity, agent: HubAgent, body: dict[str, Any], trace: str
    ) -> bool:
        """Return True if the Hub stored the message but deferred its delivery."""
        path = f"/api/v1/agents/{agent.id}/message"
        response = await self._send_request("send", identity, "POST", path, body, SEND_TIMEOUT, trace)
        if response.status == 200 and not response.body and not agent.is_on_newer_hub:
            return False
        receipt = self._decode_response("send", identity, response, Receipt)
        if receipt.status == "dropped":
            raise HubError("send", identity, response.status, "it dropped the message", "dropped")
        if receipt.message_id is None and receipt.status not in _RECEIPT_STATUSES:
            raise self._build_response_error("send", identity, response)
        return receipt.status == "deferred"

    async def upload_files(self, identity: Identity, form: bytes, media_type: str) -> Upload:
        """A 400 response is also decoded, because it lists the rejected files."""
        path = "/api/v1/chat/attachments"
        response = await self._send_request(
            "upload", identity, "POST", path, Body(form, media_type), SEND_TIMEOUT, extra_accepted_status=400
        )
        return self._decode_response("upload", identity, response, Upload)

    async def download_file(self, identity: Identity, file: File) -> bytes:
        path = f"/api/v1/chat/attachments/{quote(file.id, safe='')}"
        response = await self._send_request("download", identity, "GET", path, None, SEND_TIMEOUT)
        # The Hub serves a file with its stored media type, so any other HTML is a proxy's page.
        is_html = response.headers.get("content-type", "").lower().startswith("text/html")
        if is_html and not file.mime.lower().startswith("text/html"):
            raise self._build_response_error("download", identity, response)
        return response.body

    async def list_messages(self, identity: Identity, agent_id: str, limit: int, cursor: str = "") -> Page:
        """Return a page of messages, newest first."""
        try:
            path = f"agents/{agent_id}/messages"
            return await self._get_record("messages", identity, path, Page, limit=limit, cursor=cursor)
        except HubError as error:
            if not error.is_forbidden or self.is_older_hub:
                raise
        listing = await self._get_record("conversations", identity, "conversations", Page, kind="direct")
        for conversation in listing.conversations or ():
            if conversation.dm_peer and conversation.dm_peer.id == agent_id:
                path = f"conversations/{conversation.id}/messages"
                return await self._get_record(
                    "conversations", identity, path, Page, limit=limit, cursor=cursor
                )
        return Page()

    async def stream_messages(
        self,
        identity: Identity,
        agent_id: str,
        on_open: Callable[[], None],
        on_row: Callable[[HubMessage], None],
    ) -> None:
        """Call `on_row` for each of the agent's messages as it is stored, until the Hub closes the stream."""

        def on_data(data: bytes) -> None:
            try:
                row = _decode_row(data)
            except _BAD_JSON:
                return
            on_row(row)

        path = f"/api/v1/agents/{agent_id}/messages/stream"
        try:
            response = await self._http.stream_events(
                path, identity.get_bearer_token(get_wall_time(self._clock)), on_open, on_data
            )
        except TransportError as error:
            raise self._build_transport_error("stream", identity, error) from None
        if response.status != 200:
            raise self._build_response_error("stream", identity, response)

    async def _find_agent(self, identity: Identity, path: str) -> HubAgent | None:
        try:
            return await self._get_record("agent", identity, path, HubAgent)
        except HubError as error:
            if error.is_not_found:
                return None
            raise

    async def _get_record[T](
        self, operation: str, identity: Identity, path: str, record_type: type[T], **query: object
    ) -> T:
        query_string = urlencode({name: value for name, value in query.items() if value})
        response = await self._send_request(
            operation, identity, "GET", f"/api/v1/{path}" + (query_string and "?" + query_string)
        )
        return self._decode_response(operation, identity, response, record_type)

    def _decode_response[T](
        self, operation: str, identity: Identity, response: ClientResponse, record_type: type[T]
    ) -> T:
        try:
            record = msgspec.json.decode(response.body, type=record_type)
        except _BAD_JSON:
            raise self._build_response_error(operation, identity, response) from None
        # All fields have defaults, so a proxy's JSON object decodes as an empty record.
        keys = _EXPECTED_KEYS.get(record_type)
        if keys and record == record_type() and keys.isdisjoint(msgspec.json.decode(response.body)):
            raise self._build_response_error(operation, identity, response)
        return record

    async def _call_action(
        self,
        operation: str,
        identity: Identity,
        method: str,
        path: str,
        body: object,
        timeout: float,
        expected_key: str = "",
    ) -> None:
        """Call a route whose result is unused. It must be empty or a JSON object, with any `expected_key`."""
        response = await self._send_request(operation, identity, method, path, body, timeout)
        result = self._decode_response(operation, identity, response, dict) if response.body else {}
        if expected_key and expected_key not in result:
            raise self._build_response_error(operation, identity, response)

    async def _send_request(
        self,
        operation: str,
        identity: Identity | None,
        method: str,
        path: str,
        body: object = None,
        timeout: float = READ_TIMEOUT,
        trace: str = "",
        extra_accepted_status: int = 0,
    ) -> ClientResponse:
        data = body if body is None or isinstance(body, Body) else Body(msgspec.json.encode(body))
        has_renewed_token = False
        while True:
            token = identity.get_bearer_token(get_wall_time(self._clock)) if identity else ""
            try:
                response = await self._http.send_request(method, path, token, data, timeout, trace)
            except TransportError as error:
                raise self._build_transport_error(operation, identity, error) from None
            if 200 <= response.status < 300 or response.status == extra_accepted_status:
                return response
            if response.status != 401 or has_renewed_token or identity is None or identity.key is None:
                raise self._build_response_error(operation, identity, response)
            has_renewed_token, identity.renew_at = True, 0

    def _build_transport_error(
        self, operation: str, identity: Identity | None, error: TransportError
    ) -> HubError:
        self._metrics.errors.labels(operation, "unreachable").inc()
        return HubError(operation, identity, 0, str(error), sent=error.sent)

    def _build_response_error(
        self, operation: str, identity: Identity | None, response: ClientResponse
    ) -> HubError:
        error = HubError(operation, identity, response.status, retry_after=self._parse_retry_after(response))
        try:
            error_detail = msgspec.json.decode(response.body, type=ErrorBody).error
            if _ERROR_CODE.fullmatch(error_detail.code):
                error.code, error.detail = error_detail.code, error_detail.message
        except _BAD_JSON:
            if response.body.strip() == NO_ROUTE_TEXT.encode():
                error.detail = NO_ROUTE_TEXT
        # Not counted as errors: 404 is a negative lookup result, and 501 means streaming is unsupported.
        if response.status not in (404, 501):
            self._metrics.errors.labels(operation, str(response.status)).inc()
        return error

    def _parse_retry_after(self, response: ClientResponse) -> float:
        value = response.headers.get("retry-after", "")
        try:
            if value.isdecimal():
                seconds = float(value)
            else:
                seconds = parsedate_to_datetime(value).timestamp() - get_wall_time(self._clock)
        except ValueError:
            return 0
        return min(max(seconds, 0), MAX_RETRY_AFTER)
