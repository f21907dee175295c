"""The routes of the HTTP+JSON binding."""

import re
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from msgspec import to_builtins

from bridge.protocol import operations as ops
from bridge.protocol.dialect import V1, Dialect
from bridge.protocol.model import JsonObject
from bridge.protocol.operations import OPERATIONS, Operation
from bridge.protocol.versions import PROTO_DIALECTS

A2A_JSON = "application/a2a+json"


class Route(NamedTuple):
    operation: Operation
    dialect: Dialect
    # The request fields that are path parameters.
    ids: dict[str, str]


class RestCall(NamedTuple):
    method: str
    # Relative to the interface URL, and percent-encoded.
    path: str
    query: dict[str, str]
    body: JsonObject | None


def _get_path_template(operation: Operation, dialect: Dialect) -> str:
    if dialect is V1:
        return operation.path
    return "/v1/card" if operation is ops.EXTENDED_CARD else "/v1" + operation.path


def _compile_path_pattern(path: str) -> re.Pattern[str]:
    # An id never matches a custom verb suffix, so a wrong HTTP method on one does not become a task lookup.
    with_ids = re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)(?<!:cancel)(?<!:subscribe)", path)
    return re.compile(with_ids + "/?")


_ROUTES = [
    (_compile_path_pattern(_get_path_template(operation, dialect)), operation, dialect)
    for dialect in PROTO_DIALECTS.values()
    for operation in OPERATIONS
]


def match_routes(path: str) -> dict[str, Route]:
    """Return the routes by HTTP method. `path` is relative to the interface URL and percent-encoded."""
    path = re.sub("%3[Aa](?=(?:send|stream|cancel|subscribe)/?$)", ":", path)
    return {
        method: Route(operation, dialect, {name: unquote(value) for name, value in match.groupdict().items()})
        for pattern, operation, dialect in _ROUTES
        if (match := pattern.fullmatch(path))
        for method in operation.http_methods
    }


def write_call(operation: Operation, dialect: Dialect, request: Any) -> RestCall:
    """Build a client request."""
    fields = {} if request is None or operation in (ops.SEND, ops.STREAM) else to_builtins(request)
    ids = {name: quote(fields.get(name, ""), safe="") for name in ("id", "taskId")}
    method, path = operation.http_methods[0], _get_path_template(operation, dialect).format_map(ids)
    params = dialect.write_request(operation, request)
    if method == "POST":
        return RestCall(method, path, {}, params)
    query = {
        name: str(value).lower() if isinstance(value, bool) else str(value)
        for name, value in params.items()
        if name not in ("id", "taskId", "name", "parent")
    }
    return RestCall(method, path, query, None)
