"""The A2A errors and their codes on each binding. Messages are sent to the caller and contain no secrets."""

from typing import ClassVar


class A2AError(Exception):
    reason: ClassVar[str] = "INTERNAL_ERROR"
    jsonrpc_code: ClassVar[int] = -32603
    http_status: ClassVar[int] = 500
    grpc_status: ClassVar[str] = "INTERNAL"

    def __init__(
        self, message: str, *, field: str = "", retry_after: float | None = None, task_id: str = ""
    ) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.retry_after = retry_after
        self.task_id = task_id


class _BadRequest(A2AError):
    http_status, grpc_status = 400, "INVALID_ARGUMENT"


class _FailedPrecondition(A2AError):
    http_status, grpc_status = 400, "FAILED_PRECONDITION"


class _NotFound(A2AError):
    http_status, grpc_status = 404, "NOT_FOUND"


class ParseError(_BadRequest):
    reason, jsonrpc_code = "PARSE_ERROR", -32700


class InvalidRequest(_BadRequest):
    reason, jsonrpc_code = "INVALID_REQUEST", -32600


class InvalidParams(_BadRequest):
    reason, jsonrpc_code = "INVALID_PARAMS", -32602


class MethodNotFound(A2AError):
    reason, jsonrpc_code, http_status, grpc_status = "METHOD_NOT_FOUND", -32601, 404, "UNIMPLEMENTED"


class AgentNotFound(_NotFound):
    reason, jsonrpc_code = "AGENT_NOT_FOUND", -32602

    @classmethod
    def from_name(cls, agent: object) -> AgentNotFound:
        """Use one message, so that an unexposed agent is indistinguishable from a missing one."""
        return cls(f"There is no agent {agent}")


class TaskNotFound(_NotFound):
    reason, jsonrpc_code = "TASK_NOT_FOUND", -32001

    @classmethod
    def from_id(cls, task_id: str) -> TaskNotFound:
        """Use one message, so that another caller's task is indistinguishable from a missing one."""
        return cls(f"There is no task {task_id}")


class TaskNotCancelable(_FailedPrecondition):
    reason, jsonrpc_code = "TASK_NOT_CANCELABLE", -32002


class PushNotificationNotSupported(_FailedPrecondition):
    reason, jsonrpc_code = "PUSH_NOTIFICATION_NOT_SUPPORTED", -32003


class UnsupportedOperation(_FailedPrecondition):
    reason, jsonrpc_code = "UNSUPPORTED_OPERATION", -32004


class ContentTypeNotSupported(_BadRequest):
    reason, jsonrpc_code = "CONTENT_TYPE_NOT_SUPPORTED", -32005


class InvalidAgentResponse(A2AError):
    reason, jsonrpc_code = "INVALID_AGENT_RESPONSE", -32006


class ExtendedAgentCardNotConfigured(_FailedPrecondition):
    reason, jsonrpc_code = "EXTENDED_AGENT_CARD_NOT_CONFIGURED", -32007


class ExtensionSupportRequired(_FailedPrecondition):
    reason, jsonrpc_code = "EXTENSION_SUPPORT_REQUIRED", -32008


class VersionNotSupported(_FailedPrecondition):
    reason, jsonrpc_code = "VERSION_NOT_SUPPORTED", -32009


class TaskStillRunning(A2AError):
    """A blocking send stopped waiting. The task `task_id` continues."""

    reason, http_status, grpc_status = "TASK_STILL_RUNNING", 504, "DEADLINE_EXCEEDED"


class HttpStatusError(A2AError):
    """A2A defines no JSON-RPC code for these errors, so JSON-RPC responses also use their `http_status`."""

    jsonrpc_code = -32600


class Unauthenticated(HttpStatusError):
    reason, http_status, grpc_status = "UNAUTHENTICATED", 401, "UNAUTHENTICATED"


class PermissionDenied(HttpStatusError):
    reason, http_status, grpc_status = "PERMISSION_DENIED", 403, "PERMISSION_DENIED"


class TooLarge(HttpStatusError):
    reason, http_status, grpc_status = "REQUEST_TOO_LARGE", 413, "RESOURCE_EXHAUSTED"


class LimitExceeded(HttpStatusError):
    reason, http_status, grpc_status = "LIMIT_EXCEEDED", 429, "RESOURCE_EXHAUSTED"


class Unavailable(HttpStatusError):
    reason, jsonrpc_code, http_status, grpc_status = "UNAVAILABLE", -32603, 503, "UNAVAILABLE"
