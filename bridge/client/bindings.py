"""Client side of the JSON-RPC and REST bindings."""

import re
from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, Protocol
from urllib.parse import quote, urljoin, urlsplit

import msgspec

from bridge.client.credentials import RequestCredentials
from bridge.client.endpoints import Endpoint
from bridge.client.errors import NoResponse, UnknownRoute
from bridge.client.http import CALL_TIMEOUT, HttpClient, Request, Response, decode_json
from bridge.client.rate_limits import parse_retry_after
from bridge.protocol import jsonrpc, rest
from bridge.protocol.dialect import V1, Dialect
from bridge.protocol.error_details import read_error
from bridge.protocol.errors import A2AError, InvalidAgentResponse, TaskNotFound
from bridge.protocol.model import Event
from bridge.protocol.operations import SEND, Operation
from bridge.protocol.versions import EXTENSION_HEADERS, JSONRPC_DIALECTS, PROTO_DIALECTS, VERSION_HEADER

# Takes an event's id and the event, and returns whether to stop reading.
OnItem = Callable[[str, Event], bool]
LAST_EVENT_ID = "last-event-id"
_GATEWAY_FAILURES = frozenset({502, 504})
# Matches an escaped backslash, a surrogate pair or, in group 1, a lone surrogate.
_SURROGATE_ESCAPE = re.compile(
    rb"(?i)\\(?:\\|ud[89ab][0-9a-f]{2}\\ud[c-f][0-9a-f]{2}|(ud[89a-f][0-9a-f]{2}))"
)


class Binding(Protocol):
    async def call_operation(
        self, operation: Operation, request: Any, credentials: RequestCredentials
    ) -> Any: ...

    async def stream_operation(
        self, operation: Operation, request: Any, credentials: RequestCredentials, on_item: OnItem
    ) -> None: ...


def build_a2a_headers(endpoint: Endpoint, extensions: Sequence[str]) -> dict[str, str]:
    headers = {VERSION_HEADER.lower(): endpoint.version}
    if extensions:
        headers[EXTENSION_HEADERS[endpoint.version].lower()] = ",".join(extensions)
    return headers


def build_tenant_field(endpoint: Endpoint) -> dict[str, str]:
    return {"tenant": endpoint.tenant} if endpoint.tenant and endpoint.version == V1.version else {}


def get_call_timeout(operation: Operation, request: Any) -> float | None:
    """A blocking send has no timeout: its response may be the only way to get the answer."""
    return None if operation is SEND and not request.configuration.return_immediately else CALL_TIMEOUT


def decode_agent_json[T](body: bytes, value_type: type[T], description: str) -> T:
    """Replace each lone surrogate with U+FFFD. JavaScript emits one when a slice splits a character."""
    if b"\\ud" in body or b"\\uD" in body:
        body = _SURROGATE_ESCAPE.sub(lambda match: rb"\ufffd" if match[1] else match[0], body)
    return decode_json(body, value_type, description)


def parse_error_response(response: Response, *, is_rest_call: bool = False) -> A2AError:
    try:
        body = decode_agent_json(response.body, object, "The error")
    except InvalidAgentResponse:
        body = None
    if response.code in _GATEWAY_FAILURES and not isinstance(body, dict):
        return NoResponse(f"A gateway in front of {response.url} answered HTTP {response.code}")
    error = read_error(body, response.code)
    if is_rest_call and isinstance(error, TaskNotFound) and not isinstance(read_error(body), TaskNotFound):
        return UnknownRoute(error.message)
    if (retry_after := parse_retry_after(response)) is not None:
        error.retry_after = retry_after
    return error


def _find_slash_redirect(response: Response) -> str | None:
    """Return the request's URL with its final slash added or removed, if a 307 or 308 asks for only that.

    The result always has the request's origin and query, so credentials go nowhere new. The scheme of
    `Location` is ignored, because a server behind a TLS terminator writes that of its own listener.
    """
    if response.code not in (307, 308):
        return None
    source = urlsplit(response.url)
    path = source.path.removesuffix("/") if source.path.endswith("/") else f"{source.path}/"
    try:
        target = urlsplit(urljoin(response.url, response.redirect_url))
    except ValueError:
        return None
    is_slash_redirect = (target.netloc.lower(), target.path) == (source.netloc.lower(), path)
    return source._replace(path=path).geturl() if is_slash_redirect else None


async def _send_call(request: Request, send_request: Callable[[Request], Awaitable[Response]]) -> Response:
    """Follow at most one final-slash redirect, which routers such as Starlette's send before any handler."""
    response = await send_request(request)
    if url := _find_slash_redirect(response):
        return await send_request(request._replace(url=url))
    return response


class _HttpBinding(ABC):
    def __init__(self, http: HttpClient, endpoint: Endpoint, extensions: Sequence[str]) -> None:
        self._http, self._endpoint = http, endpoint
        self._headers = build_a2a_headers(endpoint, extensions)
        dialects = JSONRPC_DIALECTS if endpoint.transport == "jsonrpc" else PROTO_DIALECTS
        self._dialect: Dialect = dialects[endpoint.version]

    async def call_operation(
        self, operation: Operation, request: Any, credentials: RequestCredentials
    ) -> Any:
        response = await _send_call(
            self._build_authenticated_request(operation, request, credentials),
            partial(self._http.send_request, timeout=get_call_timeout(operation, request)),
        )
        return self._dialect.read_result(operation, self._parse_result(response))

    async def stream_operation(
        self, operation: Operation, request: Any, credentials: RequestCredentials, on_item: OnItem
    ) -> None:
        def on_event(event_id: str, data: bytes) -> bool:
            item = self._unwrap_event(decode_agent_json(data, object, "An event from the agent"))
            return on_item(event_id, self._dialect.read_event(item))

        response = await _send_call(
            self._build_authenticated_request(operation, request, credentials),
            partial(self._http.stream_events, on_event=on_event),
        )
        if not response.is_stream:
            on_item("", self._dialect.read_event(self._parse_result(response)))

    def _build_authenticated_request(
        self, operation: Operation, request: Any, credentials: RequestCredentials
    ) -> Request:
        base_request = self._build_request(operation, request)
        headers = {
            **self._headers,
            "accept": "text/event-stream" if operation.streams else "application/json",
        }
        if base_request.body is not None:
            headers["content-type"] = "application/json"
        return base_request._replace(
            headers=headers | credentials.headers, query={**base_request.query, **credentials.query}
        )

    def _parse_result(self, response: Response) -> Any:
        if response.redirect_url:
            target = response.redirect_url.partition("?")[0]
            raise InvalidAgentResponse(
                f"{response.url} redirects to {target}. A call follows a redirect only for a final slash"
            )
        if response.code >= 400:
            raise parse_error_response(response, is_rest_call=self._endpoint.transport == "rest")
        return self._unwrap_result(decode_agent_json(response.body, object, "The agent's reply"))

    @abstractmethod
    def _build_request(self, operation: Operation, request: Any) -> Request: ...

    @abstractmethod
    def _unwrap_result(self, value: Any) -> Any:
        """Return the result in the response or event `value`, or raise the error that it contains."""

    def _unwrap_event(self, value: Any) -> Any:
        return self._unwrap_result(value)


class JsonRpcBinding(_HttpBinding):
    def _build_request(self, operation: Operation, request: Any) -> Request:
        params = self._dialect.write_request(operation, request) | build_tenant_field(self._endpoint)
        return Request(
            "POST", self._endpoint.url, body=jsonrpc.write_call(1, operation, self._dialect, params)
        )

    def _unwrap_result(self, value: Any) -> Any:
        return jsonrpc.read_response(value)

    def _unwrap_event(self, value: Any) -> Any:
        """Accept an event with no JSON-RPC envelope, as early Go bridges send."""
        is_bare = isinstance(value, dict) and not value.keys() & {"jsonrpc", "result", "error"}
        return value if is_bare else self._unwrap_result(value)


class RestBinding(_HttpBinding):
    def _build_request(self, operation: Operation, request: Any) -> Request:
        call = rest.write_call(operation, self._dialect, request)
        base = urlsplit(self._endpoint.url)
        tenant = "".join(f"/{quote(name, safe='')}" for name in build_tenant_field(self._endpoint).values())
        url = base._replace(path=base.path.rstrip("/") + tenant + call.path).geturl()
        body = None if call.body is None else msgspec.json.encode(call.body)
        return Request(call.method, url, query=call.query, body=body)

    def _unwrap_result(self, value: Any) -> Any:
        if isinstance(value, dict) and value.keys() & {"error", "code"}:
            raise read_error(value)
        return value
