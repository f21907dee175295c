"""The JSON-RPC 2.0 envelope and the mapping from method names to operations."""

from typing import Any

from msgspec import Raw, Struct, json

from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.dialect import V1, Dialect
from bridge.protocol.dialect_v03_jsonrpc import GO_BRIDGE_WEBHOOKS, V03_JSONRPC
from bridge.protocol.error_details import read_error, write_jsonrpc_error
from bridge.protocol.errors import (
    A2AError,
    InvalidAgentResponse,
    InvalidParams,
    InvalidRequest,
    MethodNotFound,
)
from bridge.protocol.operations import OPERATIONS, Operation

# Every event of a stream repeats the id.
MAX_ID_CHARACTERS = 1024
_NO_PARAMS = Raw(b"{}")
_NULL = Raw(b"null")

_METHODS: dict[str, tuple[Operation, Dialect]] = {
    **{operation.name: (operation, V1) for operation in OPERATIONS},
    **{operation.jsonrpc_v03: (operation, V03_JSONRPC) for operation in OPERATIONS},
    "tasks/pushNotification/set": (ops.CREATE_WEBHOOK, GO_BRIDGE_WEBHOOKS),
    "tasks/pushNotification/get": (ops.LIST_WEBHOOKS, GO_BRIDGE_WEBHOOKS),
    "tasks/pushNotification/delete": (ops.DELETE_WEBHOOK, GO_BRIDGE_WEBHOOKS),
}


class Envelope(Struct, gc=False):
    """A request whose parameters are not parsed yet."""

    id: int | float | str | None = None
    jsonrpc: Any = None
    method: Any = None
    params: Raw = _NO_PARAMS

    def resolve_method(self) -> tuple[Operation, Dialect]:
        if self.jsonrpc != "2.0":
            raise InvalidRequest('jsonrpc: Expected "2.0"', field="jsonrpc")
        if not isinstance(self.method, str) or not self.method:
            raise InvalidRequest("method: Expected the name of a method", field="method")
        if self.method not in _METHODS:
            raise MethodNotFound(f"There is no method {wire.truncate_text(self.method)}")
        return _METHODS[self.method]


def read_envelope(body: bytes, max_depth: int, max_values: int) -> Envelope:
    try:
        envelope: Envelope = wire.decode_json(body, Envelope, max_depth=max_depth, max_values=max_values)
    except InvalidParams as error:
        wire.decode_json(body, Raw)  # a syntax error later in `body` takes precedence
        raise InvalidRequest(
            f"This is not one JSON-RPC request. {error.message}", field=error.field
        ) from None
    if isinstance(envelope.id, str) and len(envelope.id) > MAX_ID_CHARACTERS:
        raise InvalidRequest(f"id: The limit is {MAX_ID_CHARACTERS} characters", field="id")
    if envelope.params == _NULL:
        envelope.params = _NO_PARAMS
    return envelope


def encode_result_prefix(request_id: object) -> bytes:
    """A response is this prefix, the result's JSON and `}`, so that streams can share one encoded result."""
    return b'{"jsonrpc":"2.0","id":%b,"result":' % json.encode(request_id)


def write_result(request_id: object, result: Any) -> bytes:
    return json.encode({"jsonrpc": "2.0", "id": request_id, "result": result})


def write_error(request_id: object, error: A2AError) -> bytes:
    return json.encode({"jsonrpc": "2.0", "id": request_id, "error": write_jsonrpc_error(error)})


def write_call(request_id: object, operation: Operation, dialect: Dialect, params: Any) -> bytes:
    """Encode a client request. `params` comes from `dialect.write_request`."""
    method = operation.name if dialect is V1 else operation.jsonrpc_v03
    return json.encode({"jsonrpc": "2.0", "id": request_id, "method": method, "params": params})


def read_response(response: Any) -> Any:
    """Return a parsed response's result, for `dialect.read_result` or `read_event`, or raise its error."""
    if isinstance(response, dict) and response.get("error") is not None:
        raise read_error(response)
    if not isinstance(response, dict) or not response.keys() & {"result", "jsonrpc"}:
        raise InvalidAgentResponse("The agent's answer is not a JSON-RPC response")
    return response.get("result")
