"""The base class and helpers of the two A2A 0.3 dialects."""

from typing import Any, ClassVar

from msgspec import to_builtins

from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.dialect import Dialect, Rewrite, rename_field
from bridge.protocol.model import EVENT_MEMBERS, Event, JsonObject, PushConfig, StatusUpdate
from bridge.protocol.operations import Operation

_INLINE_WEBHOOK = "taskPushNotificationConfig"
# 0.3 `data` must be an object. The official SDKs wrap any other value and set this metadata key.
_WRAPPED_DATA = "data_part_compat"


class Dialect03(Dialect):
    version = "0.3"
    _writing: ClassVar[Rewrite]
    _inline_webhook: ClassVar[str]
    # The default of `configuration.blocking`.
    _blocks_by_default: ClassVar[bool]

    def write_request(self, operation: Operation, request: Any) -> JsonObject:
        params = super().write_request(operation, request)
        if operation in (ops.SEND, ops.STREAM):
            self._writing.rewrite_event("message", params["message"])
            configuration = params.setdefault("configuration", {})
            configuration["blocking"] = not configuration.pop("returnImmediately", False)
            if webhook := request.configuration.task_push_notification_config:
                del configuration[_INLINE_WEBHOOK]
                configuration[self._inline_webhook] = write_webhook_target(webhook)
        elif "status" in params:
            params["status"] = self._writing.states.get(params["status"], params["status"])
        return params

    def _upgrade_request(self, operation: Operation, params: JsonObject) -> JsonObject:
        if isinstance(configuration := params.get("configuration"), dict):
            blocking = configuration.get("blocking", self._blocks_by_default)
            if not isinstance(blocking, bool):
                raise wire.build_field_error("configuration.blocking", "Expected true or false")
            configuration["returnImmediately"] = not blocking
            if self._inline_webhook in configuration:
                configuration[_INLINE_WEBHOOK] = read_webhook_target(configuration[self._inline_webhook])
        return super()._upgrade_request(operation, params)

    def _write_unwrapped_event(self, event: Event, *, final: bool = False) -> JsonObject:
        value: JsonObject = self._writing.rewrite_event(EVENT_MEMBERS[type(event)], to_builtins(event))
        if isinstance(event, StatusUpdate):
            value["final"] = final
        return value


def read_webhook_target(target: Any) -> Any:
    """Convert a `pushNotificationConfig` to 1.0 JSON, which supports only one authentication scheme."""
    if isinstance(target, dict) and isinstance(authentication := target.get("authentication"), dict):
        schemes = authentication.get("schemes", [])
        if not isinstance(schemes, list):
            raise wire.build_field_error("authentication.schemes", "Expected an array")
        if schemes:
            authentication["scheme"] = schemes[0]
    return target


def write_webhook_target(config: PushConfig) -> JsonObject:
    target: JsonObject = to_builtins(config)
    target.pop("taskId", None)
    if (authentication := target.get("authentication")) is not None:
        scheme = authentication.pop("scheme", "")
        authentication["schemes"] = [scheme] if scheme else []
    return target


def unwrap_data(part: JsonObject) -> None:
    data, metadata = part.get("data"), part.get("metadata")
    if isinstance(metadata, dict) and metadata.get(_WRAPPED_DATA) and isinstance(data, dict):
        part["data"] = data.get("value")
        part["metadata"] = {name: value for name, value in metadata.items() if name != _WRAPPED_DATA} or None


def wrap_data(part: JsonObject) -> None:
    if not isinstance(part["data"], dict):
        part["data"] = {"value": part["data"]}
        part["metadata"] = part.get("metadata", {}) | {_WRAPPED_DATA: True}


def read_file(part: JsonObject, names: dict[str, str]) -> None:
    """Copy the members of `file` into `part`. `names` maps each 1.0 member to its 0.3 name."""
    if isinstance(file := part.get("file"), dict):
        part.update(
            {
                model_name: file[dialect_name]
                for model_name, dialect_name in names.items()
                if dialect_name in file
            }
        )


def write_file(part: JsonObject, names: dict[str, str]) -> None:
    """Nest the file members under `file`. In 0.3, other parts have no name or media type field."""
    file = {model_name: part.pop(model_name) for model_name in names if model_name in part}
    if "raw" in file or "url" in file:
        for model_name, dialect_name in names.items():
            rename_field(file, model_name, dialect_name)
        part["file"] = file
