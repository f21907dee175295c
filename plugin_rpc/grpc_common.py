"""Options and protobuf conversions shared by the gRPC client and server."""

import msgspec
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from plugin_rpc import scion_broker_pb2
from plugin_rpc.limits import MAX_MESSAGE_BYTES
from plugin_rpc.methods import convert_value

BROKER_SERVICE = scion_broker_pb2.DESCRIPTOR.services_by_name["BrokerService"]
MESSAGE_SIZE_OPTION = ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES)


def to_protobuf[M: Message](value: object, message_type: type[M]) -> M:
    return message_type(**msgspec.to_builtins(value))


def from_protobuf[T](message: Message, value_type: type[T]) -> T:
    return convert_value(MessageToDict(message, preserving_proto_field_name=True), value_type)
