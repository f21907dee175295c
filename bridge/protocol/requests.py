"""The request type of each A2A operation, with the structure of its 1.0 parameters."""

from datetime import datetime

from msgspec import field

from bridge.protocol.model import JsonObject, Message, Model, PushConfig, Task, TaskState

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 100


class SendConfiguration(Model):
    return_immediately: bool = False
    history_length: int | None = None
    accepted_output_modes: tuple[str, ...] = ()
    task_push_notification_config: PushConfig | None = None


class SendRequest(Model):
    message: Message
    configuration: SendConfiguration = field(default_factory=SendConfiguration)
    metadata: JsonObject | None = None


class TaskRequest(Model):
    """The parameters of GetTask, CancelTask and SubscribeToTask."""

    id: str
    history_length: int | None = None


class ListTasksRequest(Model):
    context_id: str = ""
    status: TaskState = TaskState.UNSPECIFIED
    status_timestamp_after: datetime | None = None
    page_size: int | None = None
    page_token: str = ""
    history_length: int | None = None
    include_artifacts: bool = False


class PushConfigRequest(Model):
    """The parameters to get, delete or (with no `id`) list webhooks."""

    task_id: str
    id: str = ""


class TaskPage(Model):
    tasks: list[Task]
    next_page_token: str
    page_size: int
    total_size: int
