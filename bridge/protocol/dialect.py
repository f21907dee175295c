"""A2A 1.0 JSON to and from the model. The 0.3 dialects derive from it by rewriting their JSON to 1.0."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from msgspec import UNSET, Raw, to_builtins

from bridge.protocol import operations as ops
from bridge.protocol import wire
from bridge.protocol.errors import A2AError, InvalidAgentResponse, InvalidParams
from bridge.protocol.model import EVENT_MEMBERS, Event, JsonObject, Message, PushConfig, Task
from bridge.protocol.operations import Operation
from bridge.protocol.requests import SendRequest, TaskPage
from bridge.protocol.response_repair import preserve_unknown_parts, repair_event
from bridge.protocol.wire import filter_objects

_EVENT_TYPES = {member: kind for kind, member in EVENT_MEMBERS.items()}
_SNAKE_CASE_NAME = re.compile(rb'_[a-z]+"\s*:')
_URL_SAFE_BASE64 = str.maketrans("-_", "+/")
_EMPTY_PAGE = {"tasks": [], "nextPageToken": "", "pageSize": 0, "totalSize": 0}


class Rewrite(NamedTuple):
    """Changes JSON in place between 1.0 and another dialect, in one direction.

    A value of the wrong type is left unchanged, for type validation to report.
    """

    rewrite_part: Callable[[JsonObject], None]
    rewrite_message: Callable[[JsonObject], None]
    states: Mapping[Any, str]

    def rewrite_event(self, member: str, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        if member == "message":
            self._rewrite_parts(value)
            self.rewrite_message(value)
            return value
        if isinstance(status := value.get("status"), dict):
            translate_field(status, "state", self.states)
            self.rewrite_event("message", status.get("message"))
        for message in filter_objects(value.get("history")):
            self.rewrite_event("message", message)
        for artifact in (*filter_objects(value.get("artifacts")), *filter_objects([value.get("artifact")])):
            self._rewrite_parts(artifact)
        return value

    def _rewrite_parts(self, container: JsonObject) -> None:
        for part in filter_objects(container.get("parts", container.get("content"))):
            self.rewrite_part(part)


def translate_field(container: JsonObject, name: str, translations: Mapping[Any, str]) -> None:
    if type(value := container.get(name)) in (str, int):
        container[name] = translations.get(value, value)


def rename_field(container: JsonObject, old: str, new: str) -> None:
    if old in container:
        container[new] = container.pop(old)


def read_base64(part: JsonObject) -> None:
    """Normalize `raw`. ProtoJSON also accepts the URL-safe alphabet, with or without padding."""
    if isinstance(raw := part.get("raw"), str):
        part["raw"] = raw.translate(_URL_SAFE_BASE64) + "=" * (-len(raw) % 4)


def read_role_number(message: JsonObject) -> None:
    translate_field(message, "role", {1: "ROLE_USER", 2: "ROLE_AGENT"})


_STATES_BY_NUMBER = (
    "UNSPECIFIED SUBMITTED WORKING COMPLETED FAILED CANCELED INPUT_REQUIRED REJECTED AUTH_REQUIRED"
)
STATE_NUMBERS = {number: f"TASK_STATE_{name}" for number, name in enumerate(_STATES_BY_NUMBER.split())}


@contextmanager
def _translate_response_errors() -> Iterator[None]:
    try:
        yield
    except A2AError as error:
        raise InvalidAgentResponse(f"The agent's answer is not valid A2A: {error.message}") from None
    except RecursionError:
        raise InvalidAgentResponse("The agent's answer is nested too deeply") from None


class Dialect:
    """A server reads requests and writes results and events; a client does the reverse.

    Writers return values for `msgspec.json.encode`.
    `operations` lists each operation's request and result types.
    """

    version: ClassVar[str] = "1.0"
    _reading: ClassVar[Rewrite] = Rewrite(read_base64, read_role_number, STATE_NUMBERS)
    _part_rule: ClassVar[str] = "A part holds exactly one of text, raw, url and data"
    # Maps segments of a 1.0 field path to their names in this dialect, for error messages.
    _field_names: ClassVar[Mapping[str, str]] = {}

    def read_request(self, operation: Operation, params: Raw | JsonObject) -> Any:
        """Raises `InvalidParams` with the path of the invalid field."""
        if operation.request is None:
            return None
        try:
            request = self._decode_request(operation, operation.request, params)
            self._validate_request(operation, request)
        except InvalidParams as error:
            field = error.field
            for model_name, dialect_name in self._field_names.items():
                field = field.replace(model_name, dialect_name)
            raise InvalidParams(error.message.replace(error.field, field, 1), field=field) from None
        return request

    def write_request(self, operation: Operation, request: Any) -> JsonObject:
        params: JsonObject = {} if request is None else to_builtins(request)
        return params

    def read_result(self, operation: Operation, value: Any) -> Any:
        """Raises `InvalidAgentResponse`."""
        if operation is ops.DELETE_WEBHOOK:
            return None
        with _translate_response_errors():
            if operation is ops.EXTENDED_CARD:
                return wire.convert_value(value, dict)
            return self._read_result(operation, wire.normalize_json(value))

    def write_result(self, operation: Operation, result: Any) -> Any:
        if operation is ops.SEND:
            return self.write_event(result)
        if isinstance(result, Task):
            return self._write_unwrapped_event(result)
        if isinstance(result, TaskPage):
            return {
                "tasks": [self._write_unwrapped_event(task) for task in result.tasks],
                "nextPageToken": result.next_page_token,
                "pageSize": result.page_size,
                "totalSize": result.total_size,
            }
        if isinstance(result, PushConfig):
            return self._write_webhook(result)
        if operation is ops.LIST_WEBHOOKS:
            return {"configs": [self._write_webhook(config) for config in result], "nextPageToken": ""}
        return {} if result is None else result

    def read_event(self, value: Any) -> Event:
        """Read a stream item. Raises `InvalidAgentResponse`."""
        with _translate_response_errors():
            return self._read_event(wire.normalize_json(value))

    def write_event(self, event: Event, *, final: bool = False) -> JsonObject:
        """Write a stream item. `final` marks the last status of a stream, in dialects with that field."""
        return {EVENT_MEMBERS[type(event)]: self._write_unwrapped_event(event, final=final)}

    def _decode_request(self, operation: Operation, kind: type[Any], params: Raw | JsonObject) -> Any:
        # Canonical 1.0 JSON matches the model, so it is decoded in one pass.
        if self is V1 and isinstance(params, Raw) and not _SNAKE_CASE_NAME.search(memoryview(params)):
            try:
                return wire.decode_json(params, kind)
            except InvalidParams:
                pass
        fields = wire.decode_json(params, dict) if isinstance(params, Raw) else params
        wire.check_members(fields)
        return wire.convert_value(self._upgrade_request(operation, wire.normalize_json(fields)), kind)

    def _upgrade_request(self, operation: Operation, params: JsonObject) -> JsonObject:
        self._reading.rewrite_event("message", params.get("message"))
        translate_field(params, "status", self._reading.states)
        return params

    def _validate_request(self, operation: Operation, request: Any) -> None:
        """Apply dialect-specific validation. The core validates the rules common to all dialects."""
        if isinstance(request, SendRequest):
            for index, part in enumerate(request.message.parts):
                if (part.text, part.raw, part.url).count(None) + (part.data is UNSET) != 3:
                    raise wire.build_field_error(f"message.parts[{index}]", self._part_rule)
            # The Go bridge's 0.3 clients send no message id.
            if self is V1 and not request.message.message_id:
                raise wire.build_field_error("message.messageId", "This field is required")
        # In 0.3, a get request with no `id` selects the task's first webhook.
        elif self is V1 and operation is ops.GET_WEBHOOK and not request.id:
            raise wire.build_field_error("id", "This field is required")

    def _read_result(self, operation: Operation, value: Any) -> Any:
        if operation is ops.SEND:
            event = self._read_event(value)
            if not isinstance(event, Task | Message):
                raise InvalidParams("Expected a task or a message")
            return event
        if operation in (ops.GET, ops.CANCEL):
            return wire.convert_value(self._upgrade_event("task", value), Task)
        if operation is ops.LIST:
            page = _EMPTY_PAGE | wire.convert_value(value, dict)
            for task in filter_objects(page["tasks"]):
                self._upgrade_event("task", task)
            return wire.convert_value(page, TaskPage)
        if operation is ops.LIST_WEBHOOKS:
            configs = value.get("configs", []) if isinstance(value, dict) else value
            return [self._read_webhook(config) for config in wire.convert_value(configs, list)]
        return self._read_webhook(value)

    def _read_event(self, value: Any) -> Event:
        for member, event in wire.convert_value(value, dict).items():
            if member in _EVENT_TYPES:
                return wire.convert_value(self._upgrade_event(member, event), _EVENT_TYPES[member])
        raise InvalidParams("Expected a task, a message, a status update or an artifact update")

    def _upgrade_event(self, member: str, event: Any) -> Any:
        repair_event(member, event)
        self._reading.rewrite_event(member, event)
        preserve_unknown_parts(member, event)
        return event

    def _write_unwrapped_event(self, event: Event, *, final: bool = False) -> Any:
        return event

    def _read_webhook(self, value: Any) -> PushConfig:
        return wire.convert_value(value, PushConfig)

    def _write_webhook(self, config: PushConfig) -> JsonObject:
        value: JsonObject = to_builtins(config)
        return value


V1 = Dialect()
