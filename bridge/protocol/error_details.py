"""Encodes and decodes errors for each binding."""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from bridge.protocol import errors
from bridge.protocol.errors import A2AError
from bridge.protocol.model import JsonObject
from bridge.protocol.wire import filter_objects

_TYPE_PREFIX = "type.googleapis.com/google.rpc."


def _iter_error_classes(parent: type[A2AError]) -> Iterator[type[A2AError]]:
    if "reason" in vars(parent) and parent.__module__ == errors.__name__:
        yield parent
    for child in parent.__subclasses__():
        yield from _iter_error_classes(child)


_BY_REASON = {kind.reason: kind for kind in _iter_error_classes(A2AError)}
_BY_JSONRPC_CODE = {
    kind.jsonrpc_code: kind
    for kind in _BY_REASON.values()
    if not issubclass(kind, errors.HttpStatusError | errors.AgentNotFound | errors.TaskStillRunning)
}
_BY_SDK_NAME = {f"{kind.__name__}Error": kind for kind in _BY_JSONRPC_CODE.values()}
# The fallback class for each status, used when an error has no `reason`.
_FALLBACK_CLASSES: list[type[A2AError]] = [
    errors.InvalidParams,
    errors.TaskNotFound,
    *_iter_error_classes(errors.HttpStatusError),
]
_BY_STATUS: dict[object, type[A2AError]] = {
    **{status: kind for kind in _FALLBACK_CLASSES for status in (kind.http_status, kind.grpc_status)},
    "UNIMPLEMENTED": errors.UnsupportedOperation,
    405: errors.MethodNotFound,
}


def build_error_details(error: A2AError) -> list[JsonObject]:
    """The `google.rpc` details, as the ProtoJSON of `Any` values."""
    details: list[JsonObject] = [
        {"@type": _TYPE_PREFIX + "ErrorInfo", "reason": error.reason, "domain": "a2a-protocol.org"}
    ]
    if error.task_id:
        details[0]["metadata"] = {"taskId": error.task_id}
    if error.field:
        violation = {"field": error.field, "description": error.message}
        details.append({"@type": _TYPE_PREFIX + "BadRequest", "fieldViolations": [violation]})
    if error.retry_after is not None:
        details.append({"@type": _TYPE_PREFIX + "RetryInfo", "retryDelay": f"{get_retry_seconds(error)}s"})
    return details


def get_retry_seconds(error: A2AError) -> int:
    return max(1, math.ceil(error.retry_after or 0))


def write_jsonrpc_error(error: A2AError) -> JsonObject:
    """The `error` member of a response."""
    return {"code": error.jsonrpc_code, "message": error.message, "data": build_error_details(error)}


def write_rest_error(error: A2AError, version: str = "1.0", *, status: int = 0) -> JsonObject:
    """Return the response body. A nonzero `status` overrides `error.http_status`."""
    if version == "0.3":
        # 0.3 defines no body. Its JavaScript client reads `code`, and its Python client `type`.
        return write_jsonrpc_error(error) | {"type": f"{type(error).__name__}Error"}
    return {
        "error": {
            "code": status or error.http_status,
            "status": error.grpc_status,
            "message": error.message,
            "details": build_error_details(error),
        }
    }


def read_error(body: Any, status: int | str = 0) -> A2AError:
    """Rebuild the error in a JSON-RPC response, a REST body or a `google.rpc.Status`, all as parsed JSON.

    `status` is the HTTP status or the gRPC status name. Any other `body` is used as the message.
    """
    error = body.get("error", body) if isinstance(body, dict) else body
    if not isinstance(error, dict):
        error = {"message": error}
    details = filter_objects(error.get("details", error.get("data")))
    code = error.get("code")
    kind = (
        _BY_REASON.get(_find_string_field(details, "reason"))
        or _BY_SDK_NAME.get(_find_string_field([error], "type"))
        or (_BY_STATUS.get(status) if status in (401, 403, 413, 429, 503) else None)
        or (_BY_JSONRPC_CODE.get(code) if isinstance(code, int) else None)
        or _BY_STATUS.get(status, A2AError)
    )
    violations = [
        violation for detail in details for violation in filter_objects(detail.get("fieldViolations"))
    ]
    retry_after = None
    with suppress(ValueError):
        retry_after = float(_find_string_field(details, "retryDelay").removesuffix("s"))
    message = _find_string_field([error], "message") or f"The agent answered with error {status or code}"
    task_id = _find_string_field(filter_objects([detail.get("metadata") for detail in details]), "taskId")
    return kind(
        message, field=_find_string_field(violations, "field"), retry_after=retry_after, task_id=task_id
    )


def _find_string_field(containers: list[JsonObject], name: str) -> str:
    return next((container[name] for container in containers if isinstance(container.get(name), str)), "")
