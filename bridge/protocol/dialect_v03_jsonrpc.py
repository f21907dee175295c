"""The A2A 0.3 format of JSON-RPC and webhooks, and the variants that the Go bridge's clients send."""

from typing import Any, ClassVar

from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.dialect import Rewrite, read_base64, rename_field, translate_field
from bridge.protocol.dialect_v03 import (
    Dialect03,
    read_file,
    read_webhook_target,
    unwrap_data,
    wrap_data,
    write_file,
    write_webhook_target,
)
from bridge.protocol.model import EVENT_MEMBERS, STATE_NAMES, Event, JsonObject, PushConfig, Role, Task
from bridge.protocol.operations import Operation
from bridge.protocol.requests import ListTasksRequest

_FILE_NAMES = {"raw": "bytes", "url": "uri", "filename": "name", "mediaType": "mimeType"}
_PART_KINDS = {"text": "text", "raw": "file", "url": "file", "data": "data"}
_EVENT_KINDS = {
    "task": "task",
    "message": "message",
    "statusUpdate": "status-update",
    "artifactUpdate": "artifact-update",
}
_ROLE_NAMES = {role.value: role.name.lower() for role in Role}
_ROLES = {word: role for role, word in _ROLE_NAMES.items()}


class UnpagedListRequest(ListTasksRequest):
    """The Go bridge's `tasks/list`. Its result is a list of every task in the context, with no paging."""


def _read_part(part: JsonObject) -> None:
    read_file(part, _FILE_NAMES)
    read_base64(part)
    unwrap_data(part)
    kind = part.get("kind")
    for member, expected_kind in _PART_KINDS.items():
        # If `kind` is absent, as the Go bridge allows, the member that is present determines it.
        if kind not in (None, expected_kind):
            part.pop(member, None)


def _write_part(part: JsonObject) -> None:
    write_file(part, _FILE_NAMES)
    part["kind"] = "file" if "file" in part else "data" if "data" in part else "text"
    if "data" in part:
        wrap_data(part)


def _read_message(message: JsonObject) -> None:
    message.setdefault("role", "user")
    translate_field(message, "role", _ROLES)


def _write_message(message: JsonObject) -> None:
    message["kind"] = "message"
    message.setdefault("messageId", "")
    translate_field(message, "role", _ROLE_NAMES)


def _flatten_webhook(value: JsonObject) -> JsonObject:
    target = read_webhook_target(value.get("pushNotificationConfig"))
    if isinstance(target, dict):
        return target | {"taskId": value.get("taskId", value.get("id", ""))}
    if "url" not in value:
        raise wire.build_field_error("pushNotificationConfig", "Expected an object")
    # The Go bridge's flat form.
    authentication = {"scheme": value.get("authScheme", ""), "credentials": value.get("authCredentials", "")}
    return value | {"authentication": authentication} if any(authentication.values()) else value


class JsonRpc03(Dialect03):
    _reading = Rewrite(_read_part, _read_message, {word: state.value for state, word in STATE_NAMES.items()})
    _writing = Rewrite(_write_part, _write_message, STATE_NAMES)
    _inline_webhook = "pushNotificationConfig"
    _blocks_by_default = True
    _part_rule = "A part holds the one of text, file (with bytes or uri) and data that its kind names"
    _field_names: ClassVar = {f"].{name}": f"].file.{name_0_3}" for name, name_0_3 in _FILE_NAMES.items()} | {
        "taskPushNotificationConfig": "pushNotificationConfig"
    }

    def write_request(self, operation: Operation, request: Any) -> JsonObject:
        if operation is ops.CREATE_WEBHOOK:
            return self._write_webhook(request)
        params = super().write_request(operation, request)
        if "taskId" in params:
            rename_field(params, "id", "pushNotificationConfigId")
            rename_field(params, "taskId", "id")
        return params

    def write_result(self, operation: Operation, result: Any) -> Any:
        if isinstance(result, list):
            write = self._write_unwrapped_event if operation is ops.LIST else self._write_webhook
            return [write(item) for item in result]
        return None if result is None else super().write_result(operation, result)

    def write_event(self, event: Event, *, final: bool = False) -> JsonObject:
        return self._write_unwrapped_event(event, final=final)

    def read_request(self, operation: Operation, params: Any) -> Any:
        request = super().read_request(operation, params)
        if operation is ops.LIST and request.context_id and request == ListTasksRequest(request.context_id):
            return UnpagedListRequest(request.context_id)
        return request

    def _upgrade_request(self, operation: Operation, params: JsonObject) -> JsonObject:
        if operation is ops.CREATE_WEBHOOK:
            return _flatten_webhook(params)
        if operation in (ops.GET_WEBHOOK, ops.LIST_WEBHOOKS, ops.DELETE_WEBHOOK) and "taskId" not in params:
            if "id" not in params:
                raise wire.build_field_error("id", "This field is required")
            rename_field(params, "id", "taskId")
            rename_field(params, "pushNotificationConfigId", "id")
        if isinstance(message := params.get("message"), dict):
            for name in ("contextId", "taskId"):  # the Go bridge accepts these at the top level
                if params.get(name) and not message.get(name):
                    message[name] = params[name]
        return super()._upgrade_request(operation, params)

    def _read_result(self, operation: Operation, value: Any) -> Any:
        if operation is ops.LIST and isinstance(value, list):
            value = {"tasks": value, "pageSize": len(value), "totalSize": len(value)}
        return super()._read_result(operation, value)

    def _read_event(self, value: Any) -> Event:
        event = wire.convert_value(value, dict)
        # The Go bridge's tasks have no kind.
        kind = event.get("kind", "task" if "id" in event else None)
        members = [member for member, member_kind in _EVENT_KINDS.items() if member_kind == kind]
        return super()._read_event({members[0]: event} if members else event)

    def _write_unwrapped_event(self, event: Event, *, final: bool = False) -> JsonObject:
        value = super()._write_unwrapped_event(event, final=final)
        value["kind"] = _EVENT_KINDS[EVENT_MEMBERS[type(event)]]
        if isinstance(event, Task):
            value.setdefault("contextId", "")
        return value

    def _read_webhook(self, value: Any) -> PushConfig:
        return super()._read_webhook(_flatten_webhook(wire.convert_value(value, dict)))

    def _write_webhook(self, config: PushConfig) -> JsonObject:
        return {"taskId": config.task_id, "pushNotificationConfig": write_webhook_target(config)}


class GoBridgeWebhooks(JsonRpc03):
    """The dialect of `tasks/pushNotification/*`, whose callers expect the Go bridge's field names."""

    def write_result(self, operation: Operation, result: Any) -> Any:
        return {"ok": True} if result is None else super().write_result(operation, result)

    def _write_webhook(self, config: PushConfig) -> JsonObject:
        return super()._write_webhook(config) | {"ID": config.id, "TaskID": config.task_id, "URL": config.url}


V03_JSONRPC = JsonRpc03()
GO_BRIDGE_WEBHOOKS = GoBridgeWebhooks()
