"""Parses the JSON-RPC message of a `/mcp` request, within the request limits."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from bridge.config.snapshot import Limits
from bridge.protocol import wire
from bridge.protocol.errors import InvalidParams, InvalidRequest
from bridge.protocol.jsonrpc import MAX_ID_CHARACTERS


class JsonRpcRequest(Struct):
    jsonrpc: Literal["2.0"]
    method: Annotated[str, Meta(max_length=wire.MAX_QUOTED_CHARACTERS)]
    # UNSET in a notification.
    id: int | Annotated[str, Meta(max_length=MAX_ID_CHARACTERS)] | UnsetType = UNSET
    params: dict[str, Any] | None = None


def parse_request(body: bytes, limits: Limits) -> JsonRpcRequest:
    try:
        request: JsonRpcRequest = wire.decode_json(
            body, JsonRpcRequest, max_depth=limits.json_depth, max_values=limits.json_values
        )
    except InvalidParams as error:
        raise InvalidRequest(
            f"This is not one JSON-RPC request. {error.message}", field=error.field
        ) from None
    return request
