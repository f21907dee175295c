"""Every A2A operation, with its name on each binding."""

from dataclasses import dataclass
from typing import Any

from bridge.protocol.model import PushConfig
from bridge.protocol.requests import ListTasksRequest, PushConfigRequest, SendRequest, TaskRequest


@dataclass(frozen=True, eq=False)
class Operation:
    # The JSON-RPC and gRPC method name in 1.0.
    name: str
    jsonrpc_v03: str
    # Empty if the 0.3 proto has no such method.
    grpc_v03: str
    # The client uses the first method.
    http_methods: tuple[str, ...]
    # Its placeholders are fields of the request. In 0.3 the path starts with /v1.
    path: str
    request: type[Any] | None
    streams: bool = False

    def __repr__(self) -> str:
        return self.name


_WEBHOOKS = "/tasks/{taskId}/pushNotificationConfigs"

# The result is a Task or a Message.
SEND = Operation("SendMessage", "message/send", "SendMessage", ("POST",), "/message:send", SendRequest)
STREAM = Operation(
    "SendStreamingMessage",
    "message/stream",
    "SendStreamingMessage",
    ("POST",),
    "/message:stream",
    SendRequest,
    streams=True,
)
# The specification's text uses POST and its proto uses GET.
SUBSCRIBE = Operation(
    "SubscribeToTask",
    "tasks/resubscribe",
    "TaskSubscription",
    ("POST", "GET"),
    "/tasks/{id}:subscribe",
    TaskRequest,
    streams=True,
)
# The result of these two is a Task.
CANCEL = Operation("CancelTask", "tasks/cancel", "CancelTask", ("POST",), "/tasks/{id}:cancel", TaskRequest)
GET = Operation("GetTask", "tasks/get", "GetTask", ("GET",), "/tasks/{id}", TaskRequest)
# The result is a TaskPage.
LIST = Operation("ListTasks", "tasks/list", "", ("GET",), "/tasks", ListTasksRequest)
# The result of these two is a PushConfig.
CREATE_WEBHOOK = Operation(
    "CreateTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/set",
    "CreateTaskPushNotificationConfig",
    ("POST",),
    _WEBHOOKS,
    PushConfig,
)
GET_WEBHOOK = Operation(
    "GetTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/get",
    "GetTaskPushNotificationConfig",
    ("GET",),
    _WEBHOOKS + "/{id}",
    PushConfigRequest,
)
# The result is a list of PushConfig.
LIST_WEBHOOKS = Operation(
    "ListTaskPushNotificationConfigs",
    "tasks/pushNotificationConfig/list",
    "ListTaskPushNotificationConfig",
    ("GET",),
    _WEBHOOKS,
    PushConfigRequest,
)
# The result is None.
DELETE_WEBHOOK = Operation(
    "DeleteTaskPushNotificationConfig",
    "tasks/pushNotificationConfig/delete",
    "DeleteTaskPushNotificationConfig",
    ("DELETE",),
    _WEBHOOKS + "/{id}",
    PushConfigRequest,
)
# The request is None, and the result is the card's JSON.
EXTENDED_CARD = Operation(
    "GetExtendedAgentCard",
    "agent/getAuthenticatedExtendedCard",
    "GetAgentCard",
    ("GET",),
    "/extendedAgentCard",
    None,
)

OPERATIONS = (
    SEND,
    STREAM,
    SUBSCRIBE,
    CANCEL,
    GET,
    LIST,
    CREATE_WEBHOOK,
    GET_WEBHOOK,
    LIST_WEBHOOKS,
    DELETE_WEBHOOK,
    EXTENDED_CARD,
)
