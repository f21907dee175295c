"""The net/rpc methods of go-plugin and of a Scion broker, and conversion of value types to Go structs."""

from typing import Any

import msgspec

from plugin_rpc.broker import BrokerError, Conversation, HealthStatus, PluginInfo, StructuredMessage
from plugin_rpc.gob import BOOL, INT, STRING, UINT, Map, Slice, Struct, Type
from plugin_rpc.netrpc import Method

PLUGIN_NAME = "broker"
CALLBACKS_KEY = "_host_callbacks"
CALLBACKS_MUX_ID = 1

_STRINGS = Slice(STRING)
_STRING_MAP = Map(STRING, STRING)


def _to_go_name(name: str) -> str:
    return "".join("ID" if word == "id" else word.capitalize() for word in name.split("_"))


_PYTHON_NAMES = {
    _to_go_name(name): name
    for value_type in (Conversation, HealthStatus, PluginInfo, StructuredMessage)
    for name in value_type.__slots__
}


def _build_go_struct(value_type: Any, **non_string_fields: Type) -> Struct:
    return Struct(**{_to_go_name(name): non_string_fields.get(name, STRING) for name in value_type.__slots__})


_MESSAGE = _build_go_struct(
    StructuredMessage,
    version=INT,
    plain=BOOL,
    raw=BOOL,
    urgent=BOOL,
    broadcasted=BOOL,
    observer_only=BOOL,
    attachments=_STRINGS,
    metadata=_STRING_MAP,
    conversation=_build_go_struct(Conversation),
)
_PATTERN = Struct(Pattern=STRING)

DISPENSE = Method("Dispenser.Dispense", STRING, UINT)
PING = Method("Control.Ping", BOOL)
QUIT = Method("Control.Quit", BOOL)

CONFIGURE = Method("Plugin.Configure", Struct(Config=_STRING_MAP))
PUBLISH = Method("Plugin.Publish", Struct(Topic=STRING, Msg=_MESSAGE))
SUBSCRIBE = Method("Plugin.Subscribe", _PATTERN)
UNSUBSCRIBE = Method("Plugin.Unsubscribe", _PATTERN)
GET_INFO = Method("Plugin.GetInfo", reply=Struct(Info=_build_go_struct(PluginInfo, capabilities=_STRINGS)))
HEALTH_CHECK = Method(
    "Plugin.HealthCheck", reply=Struct(Status=_build_go_struct(HealthStatus, details=_STRING_MAP))
)
CLOSE = Method("Plugin.Close")

REQUEST_SUBSCRIPTION = Method("Plugin.RequestSubscription", _PATTERN)
CANCEL_SUBSCRIPTION = Method("Plugin.CancelSubscription", _PATTERN)


def to_go(value: Any) -> dict[str, Any]:
    fields = {
        go_name: getattr(value, name) for go_name, name in _PYTHON_NAMES.items() if hasattr(value, name)
    }
    if conversation := fields.get("Conversation"):
        fields["Conversation"] = to_go(conversation)
    return fields


def from_go[T](value: Any, value_type: type[T]) -> T:
    """Check a decoded struct's types. Unknown fields, such as those internal to the Hub, are dropped."""
    fields = _convert_field_names(value)
    if "conversation" in fields:
        fields["conversation"] = _convert_field_names(fields["conversation"])
    return convert_value(fields, value_type)


def convert_value[T](value: Any, expected_type: type[T]) -> T:
    try:
        return msgspec.convert(value, expected_type)
    except msgspec.ValidationError as error:
        raise BrokerError(f"malformed value: {error}") from None


def _convert_field_names(value: Any) -> dict[str, Any]:
    return {
        _PYTHON_NAMES[go_name]: field
        for go_name, field in convert_value(value, dict).items()
        if go_name in _PYTHON_NAMES
    }
