"""Helpers for the admin listener's route handlers."""

import re
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

import msgspec
from twisted.internet.defer import CancelledError
from twisted.python.failure import Failure
from txaio.tx import make_logger
from werkzeug.exceptions import HTTPException

from bridge.admin.errors import AdminError, NotAuthenticated
from bridge.admin.operators import Operator
from bridge.admin.pacing import collect_in_slices
from bridge.store.errors import StoreUnavailable

log = make_logger()

WRITE_CHUNK_BYTES = 64 * 1024

_REASONS = (
    (r"^Expected `int` >= ", "must be at least "),
    (r"^Expected `int` <= ", "must be at most "),
    (r"^Expected `int.*", "must be a whole number"),
    (r"^Expected `bool.*", "must be true or false"),
    (r"^Expected `str` of length <= (\d+)", r"must have at most \1 characters"),
    (r"^Expected `str` matching.*", "has an invalid format or character"),
    (r"^Expected `str.*", "must be a string"),
    (r"^Expected `(array|object).*", r"must be an \1"),
    (r"^Invalid enum value ", "cannot be "),
    (r"^Object contains unknown field `(.*)`", r"there is no field \1"),
    (r"^Object missing required field `(.*)`", r"\1 is required"),
)


def get_operator(request: Any) -> Operator:
    """Return the operator that the site authenticated. Raises `NotAuthenticated`."""
    operator: Operator | None = request.operator
    if operator is None:
        raise NotAuthenticated("Log in with the link that `scion-a2a-bridge admin login` prints")
    return operator


def get_header(request: Any, name: str) -> str:
    value: bytes = request.getHeader(name.encode()) or b""
    return value.decode(errors="replace")


def get_query(request: Any) -> dict[str, str]:
    return {
        name.decode(errors="replace"): values[-1].decode(errors="replace")
        for name, values in request.args.items()
    }


def parse_request[T](fields: Mapping[str, Any], request_type: type[T]) -> T:
    """Convert the strings of a query or form. An empty value is the same as an absent one."""
    try:
        return msgspec.convert(
            {name: value for name, value in fields.items() if value != ""}, request_type, strict=False
        )
    except ValueError as error:
        raise _build_request_error(error) from None


def parse_query[T](request: Any, request_type: type[T]) -> T:
    return parse_request(get_query(request), request_type)


def parse_body[T](request: Any, request_type: type[T]) -> T:
    try:
        return msgspec.json.decode(request.content.read() or b"{}", type=request_type)
    except (ValueError, RecursionError) as error:
        raise _build_request_error(error) from None


def _build_request_error(error: Exception) -> AdminError:
    """Rewrite msgspec's message, which names Python types and JSON paths."""
    reason, _, path = str(error).partition(" - at `$.")
    for pattern, replacement in _REASONS:
        reason = re.sub(pattern, replacement, reason)
    subject = f"{path.removesuffix('`')} " if path else "the body " if reason.startswith("must") else ""
    return AdminError(f"Invalid request: {subject}{reason}")


def render_json(request: Any, value: object) -> bytes:
    request.setHeader("Content-Type", "application/json")
    return msgspec.json.encode(value)


async def write_json(request: Any, value: object) -> bytes:
    """Like `render_json`, but write in slices, since copying and encrypting megabytes blocks the reactor."""
    body = render_json(request, value)
    request.setHeader("Content-Length", str(len(body)))
    chunks = (body[start : start + WRITE_CHUNK_BYTES] for start in range(0, len(body), WRITE_CHUNK_BYTES))
    await collect_in_slices(request.site.reactor, map(request.write, chunks))
    return b""


def describe_failure(failure: Failure) -> tuple[int, str]:
    """Return the HTTP status and the message for a handler's failure. An unexpected one is logged."""
    error = failure.value
    if isinstance(error, AdminError):
        return error.status, error.message
    if isinstance(error, StoreUnavailable):
        return HTTPStatus.SERVICE_UNAVAILABLE, error.message
    if isinstance(error, HTTPException):
        return error.code or HTTPStatus.BAD_REQUEST, error.name
    if not isinstance(error, CancelledError):
        log.failure("An admin request failed unexpectedly", failure=failure)
    return HTTPStatus.INTERNAL_SERVER_ERROR, "The request failed unexpectedly. The bridge's log has the cause"


def render_json_error(request: Any, failure: Failure) -> bytes:
    status, message = describe_failure(failure)
    request.setResponseCode(status)
    if status == HTTPStatus.UNAUTHORIZED:
        request.setHeader("WWW-Authenticate", 'Bearer realm="admin"')
    return render_json(request, {"error": message})
