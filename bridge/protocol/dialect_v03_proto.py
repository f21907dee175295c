"""The A2A 0.3 format of REST and gRPC: the ProtoJSON of the 0.3 proto."""

import re
from typing import Any, ClassVar

from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.dialect import STATE_NUMBERS, Rewrite, read_base64, read_role_number, rename_field
from bridge.protocol.dialect_v03 import (
    Dialect03,
    read_file,
    read_webhook_target,
    unwrap_data,
    wrap_data,
    write_file,
    write_webhook_target,
)
from bridge.protocol.model import JsonObject, PushConfig
from bridge.protocol.operations import Operation

_FILE_NAMES = {"raw": "fileWithBytes", "url": "fileWithUri", "filename": "name", "mediaType": "mimeType"}
_RESOURCE_NAME = re.compile(r"tasks/([^/]+)(?:/pushNotificationConfigs(?:/(.*))?)?", re.DOTALL)
_CANCELED, _CANCELLED = "TASK_STATE_CANCELED", "TASK_STATE_CANCELLED"


def _read_part(part: JsonObject) -> None:
    read_file(part, _FILE_NAMES)
    read_base64(part)
    if isinstance(container := part.pop("data", None), dict) and not container.keys() - {"data"}:
        part["data"] = container.get("data", {})
        unwrap_data(part)


def _write_part(part: JsonObject) -> None:
    write_file(part, _FILE_NAMES)
    if "data" in part:
        wrap_data(part)
        part["data"] = {"data": part["data"]}


def _read_message(message: JsonObject) -> None:
    rename_field(message, "content", "parts")
    read_role_number(message)


def _write_message(message: JsonObject) -> None:
    rename_field(message, "parts", "content")
    message.pop("referenceTaskIds", None)


def _format_webhook_name(task_id: str, config_id: str) -> str:
    return f"tasks/{task_id}/pushNotificationConfigs/{config_id}"


def _parse_resource_name(container: JsonObject, field: str) -> tuple[str, str]:
    """Return the task id and the webhook id in a resource name."""
    name = container.get(field)
    match = _RESOURCE_NAME.fullmatch(name) if isinstance(name, str) else None
    if match is None:
        raise wire.build_field_error(field, "Expected a name that starts with tasks/ and the task's id")
    return match[1], match[2] or ""


def _flatten_webhook(container: Any, task_id: Any, config_id: Any) -> JsonObject:
    target = (
        read_webhook_target(container.get("pushNotificationConfig")) if isinstance(container, dict) else None
    )
    if not isinstance(target, dict):
        raise wire.build_field_error("config.pushNotificationConfig", "Expected an object")
    return {"id": config_id} | target | {"taskId": task_id}


class Proto03(Dialect03):
    _reading = Rewrite(_read_part, _read_message, {**STATE_NUMBERS, _CANCELLED: _CANCELED})
    _writing = Rewrite(_write_part, _write_message, {_CANCELED: _CANCELLED})
    _inline_webhook = "pushNotification"
    # The proto does not distinguish false from absent.
    _blocks_by_default = False
    _part_rule = "A part holds exactly one of text, file (with fileWithBytes or fileWithUri) and data.data"
    _field_names: ClassVar = {f"].{name}": f"].file.{name_0_3}" for name, name_0_3 in _FILE_NAMES.items()} | {
        "message.parts": "message.content",
        "taskPushNotificationConfig": "pushNotification",
    }

    def write_request(self, operation: Operation, request: Any) -> JsonObject:
        if operation is ops.CREATE_WEBHOOK:
            config = self._write_webhook(request)
            return {"parent": f"tasks/{request.task_id}", "configId": request.id, "config": config}
        if operation is ops.LIST_WEBHOOKS:
            return {"parent": f"tasks/{request.task_id}"}
        if operation in (ops.GET_WEBHOOK, ops.DELETE_WEBHOOK):
            return {"name": _format_webhook_name(request.task_id, request.id)}
        params = super().write_request(operation, request)
        if "id" in params:
            params["name"] = f"tasks/{params.pop('id')}"
        return params

    def _upgrade_request(self, operation: Operation, params: JsonObject) -> JsonObject:
        # REST takes the ids from its path, under their 1.0 names. gRPC sends a resource name.
        if "{taskId}" in operation.path and "taskId" not in params:
            params["taskId"], params["id"] = _parse_resource_name(
                params, "parent" if "parent" in params else "name"
            )
        elif "{id}" in operation.path and "id" not in params:
            params["id"], _ = _parse_resource_name(params, "name")
        if operation is ops.CREATE_WEBHOOK:
            # The proto puts only `config` in a REST body, but the SDKs send the whole request.
            return _flatten_webhook(
                params.get("config", params), params["taskId"], params.get("configId", "")
            )
        rename_field(params, "request", "message")
        for container in (params, params.get("configuration")):
            if isinstance(container, dict) and container.get("historyLength") in (0, "0"):
                del container["historyLength"]  # 0 means unlimited in this dialect
        return super()._upgrade_request(operation, params)

    def _read_webhook(self, value: Any) -> PushConfig:
        container = wire.convert_value(value, dict)
        return super()._read_webhook(_flatten_webhook(container, *_parse_resource_name(container, "name")))

    def _write_webhook(self, config: PushConfig) -> JsonObject:
        return {
            "name": _format_webhook_name(config.task_id, config.id),
            "pushNotificationConfig": write_webhook_target(config),
        }


V03_PROTO = Proto03()
