"""A2A's gRPC methods, and their messages to and from a dialect's JSON. Slow to import."""

import warnings
from collections.abc import Mapping
from typing import Any, NamedTuple

from a2a.compat.v0_3 import a2a_v0_3_pb2
from a2a.types import a2a_pb2
from google.protobuf import json_format, message
from google.protobuf.message_factory import GetMessageClass
from google.rpc import error_details_pb2, status_pb2  # noqa: F401  registers the details' types

from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.dialect import Dialect
from bridge.protocol.error_details import build_error_details
from bridge.protocol.errors import A2AError, ParseError, UnsupportedOperation
from bridge.protocol.model import JsonObject
from bridge.protocol.operations import Operation
from bridge.protocol.versions import PROTO_DIALECTS

STATUS_TRAILER = "grpc-status-details-bin"
# The metadata key that selects the agent, as "project/agent", for requests that have no tenant.
AGENT_METADATA = "a2a-agent"
_MAX_EXACT_INTEGER = 2**53
_CONVERSION_ERRORS = (json_format.Error, message.Error, ValueError, OverflowError)

# Protobuf decodes both Base64 alphabets, as ProtoJSON requires, with a call that emits a FutureWarning.
warnings.filterwarnings("ignore", ".* URL-safe Base64", FutureWarning, "google.protobuf.json_format")


class Method(NamedTuple):
    service: str
    name: str
    operation: Operation
    dialect: Dialect
    request: type[message.Message]
    response: type[message.Message]


def _build_methods(version: str, module: Any) -> dict[Operation, Method]:
    service = module.DESCRIPTOR.services_by_name["A2AService"]
    methods = {}
    for operation in ops.OPERATIONS:
        if name := operation.name if version == "1.0" else operation.grpc_v03:
            descriptor = service.methods_by_name[name]
            types = GetMessageClass(descriptor.input_type), GetMessageClass(descriptor.output_type)
            methods[operation] = Method(service.full_name, name, operation, PROTO_DIALECTS[version], *types)
    return methods


# Keyed by A2A version.
METHODS = {"1.0": _build_methods("1.0", a2a_pb2), "0.3": _build_methods("0.3", a2a_v0_3_pb2)}


def from_protobuf(kind: type[message.Message], data: bytes, max_values: int = 0) -> JsonObject:
    try:
        parsed = kind.FromString(data)
        if 0 < max_values < len(data):
            _count_members(parsed, 0, max_values)
        value: JsonObject = _restore_integers(json_format.MessageToDict(parsed))
    except _CONVERSION_ERRORS:
        raise ParseError(f"The message is not a valid {kind.DESCRIPTOR.name}, or has no JSON form") from None
    return value


def to_protobuf(kind: type[message.Message], value: JsonObject) -> bytes:
    if kind is a2a_v0_3_pb2.AgentCard:
        value = value | {"security": value.get("securityRequirements", [])}
    try:
        data = json_format.ParseDict(
            _stringify_large_integers(value), kind(), ignore_unknown_fields=True
        ).SerializeToString()
        kind.FromString(data)  # protobuf serializes deeper nesting than it can parse
    except _CONVERSION_ERRORS:
        raise UnsupportedOperation(
            "This holds JSON that protobuf cannot carry, such as very deep nesting. Use JSON-RPC or REST"
        ) from None
    return data


def encode_status_trailer(error: A2AError, code: int) -> bytes:
    status = {"code": code, "message": error.message, "details": build_error_details(error)}
    return to_protobuf(status_pb2.Status, status)


def _count_members(container: message.Message, count: int, limit: int) -> int:
    """Count list and map members against `limit`. Counting is much cheaper than converting them to JSON."""
    for field, value in container.ListFields():
        members: Any = (value,)
        if field.is_repeated:
            count += len(value)
            if count > limit:
                raise wire.build_value_limit_error(limit)
            members = value.values() if isinstance(value, Mapping) else value
        for member in members:
            if isinstance(member, message.Message):
                count = _count_members(member, count, limit)
    return count


def _restore_integers(value: Any) -> Any:
    """Convert integral floats to int. Protobuf's `Value` stores only doubles, so 1 is decoded as 1.0."""
    if isinstance(value, dict):
        return {name: _restore_integers(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    if isinstance(value, float) and value.is_integer() and abs(value) <= _MAX_EXACT_INTEGER:
        return int(value)
    return value


def _stringify_large_integers(value: Any) -> Any:
    """A double would round an integer beyond 2**53, so it becomes a decimal string, as int64 does in JSON."""
    if isinstance(value, dict):
        return {name: _stringify_large_integers(member) for name, member in value.items()}
    if isinstance(value, list):
        return [_stringify_large_integers(item) for item in value]
    return str(value) if isinstance(value, int) and abs(value) > _MAX_EXACT_INTEGER else value
