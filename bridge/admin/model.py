"""The requests and results of `AdminService`, which are also the API's JSON.

A field that ends in `_at` is a Unix time in milliseconds. Only a `Raw` field contains message content.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Raw, Struct, field

MAX_PAGE_SIZE = 200
DEFAULT_PAGE_SIZE = 50
MAX_TIMESTAMP = 2**47

PageSize = Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)]
Timestamp = Annotated[int, Meta(ge=0, le=MAX_TIMESTAMP)]
# PostgreSQL rejects NUL in text.
Text = Annotated[str, Meta(max_length=1024, pattern=r"\A[^\x00]*\Z")]
# `open` is any state that is not terminal.
StateFilter = Literal[
    "",
    "open",
    "submitted",
    "working",
    "input-required",
    "auth-required",
    "completed",
    "failed",
    "canceled",
    "rejected",
]


class AdminRequest(Struct, forbid_unknown_fields=True):
    """A misspelled filter must not widen an action, so unknown fields are rejected."""


class TaskFilter(AdminRequest):
    # A task id or a context id. A search also accepts a message id or a request id.
    id: Text = ""
    # A caller id, such as `key:partner`.
    caller: Text = ""
    # `project/agent`.
    agent: Text = ""
    state: StateFilter = ""
    # Tasks created at or after `since`, and last updated before `until`.
    since: Timestamp | None = None
    until: Timestamp | None = None


class TaskQuery(TaskFilter):
    cursor: Text = ""
    limit: PageSize = DEFAULT_PAGE_SIZE


class TaskId(AdminRequest):
    id: Text


class TaskSummary(Struct):
    id: str
    context_id: str
    caller: str
    agent: str
    state: str
    created_at: int
    updated_at: int


class TaskPage(Struct):
    tasks: list[TaskSummary]
    # Empty on the last page.
    next_cursor: str


class Wait(Struct):
    kind: Literal["queue", "paused", "outage", "access", "agent", "caller", "approval"]
    text: str
    # The task that occupies the slot, if `kind` is `queue`.
    blocking_task_id: str = ""
    queue_position: int | None = None


class TimelineSpan(Struct):
    kind: Literal["queue", "turn", "input"]
    started_at: int
    # None while the span lasts.
    ended_at: int | None


class EventSummary(Struct):
    seq: int
    # `task`, `message`, `statusUpdate` or `artifactUpdate`.
    kind: str
    size: int
    # Only an event with a status has these two.
    state: str
    created_at: int | None


class WebhookSummary(Struct):
    id: str
    host: str
    delivered_seq: int
    # None if every event has been delivered or dropped.
    due_at: int | None


class WebhookAttempt(Struct):
    failed_at: int
    error: str


class WebhookFailure(Struct):
    """The failed attempts to deliver one event."""

    task_id: str
    webhook_id: str
    seq: int
    host: str
    # `deleted` if the caller has deleted the webhook.
    status: Literal["retrying", "dropped", "delivered", "deleted"]
    attempt_count: int
    last_error: str
    first_failed_at: int
    last_failed_at: int
    next_attempt_at: int | None
    # Newest first.
    recent_attempts: list[WebhookAttempt]


class TaskUsage(Struct):
    """A task's `metadata.usage`, which its agent reports."""

    input_tokens: int = 0
    output_tokens: int = 0
    cost: float = 0
    currency: str = ""

    @property
    def tokens_text(self) -> str:
        has_tokens = self.input_tokens or self.output_tokens
        return f"{self.input_tokens:,} in, {self.output_tokens:,} out" if has_tokens else ""

    @property
    def cost_text(self) -> str:
        return f"{self.cost:,.{2 if self.cost >= 0.1 else 4}f} {self.currency}" if self.cost else ""


class TaskDetail(Struct):
    task: TaskSummary
    waiting_for: Wait | None
    # The slot and replica of a turn that is running or draining.
    slot: str
    replica: str
    # The evidence that ended the latest turn, such as `tag` or `idle_timeout`. Empty if none is recorded.
    matched_by: str
    timeline: list[TimelineSpan]
    # The latest events, of `event_count`.
    events: list[EventSummary]
    event_count: int
    webhooks: list[WebhookSummary]
    webhook_failures: list[WebhookFailure]
    usage: TaskUsage = field(default_factory=TaskUsage)


class ContentRequest(TaskId):
    # An event's sequence number.
    after: Annotated[int, Meta(ge=0, le=2**53)] = 0


class RawEvent(Struct):
    seq: int
    kind: str
    # The event's A2A 1.0 JSON. It is not decoded, since it can have megabytes.
    body: Raw


class TaskContent(Struct):
    events: list[RawEvent]
    # The `after` of the next page, or None on the last.
    next_after: int | None


class CancelRequest(TaskFilter):
    dry_run: bool = False
    # A dry run's `max_task_id`, which excludes the tasks created since then.
    max_task_id: Text = ""


class CancelResult(Struct):
    task_count: int
    max_task_id: str = ""


class EraseRequest(AdminRequest):
    # Exactly one of the two.
    task_id: Text = ""
    caller: Text = ""
    dry_run: bool = False


class EraseResult(Struct):
    task_count: int
    # The tasks that are kept because they are queued, running or draining.
    active_task_count: int


class Usage(Struct, gc=False):
    created: int = 0
    completed: int = 0
    # Includes rejected tasks.
    failed: int = 0
    canceled: int = 0
    started_turns: int = 0
    # The total queue wait of `started_turns`.
    wait_ms: int = 0
    # The answers with a recorded match, and those of them that had the tag.
    matched_answers: int = 0
    tagged_answers: int = 0
    # Totals of `TaskUsage`. A cost in another currency is not counted.
    input_tokens: int = 0
    output_tokens: int = 0
    cost_micro_usd: int = 0

    @property
    def has_reported(self) -> bool:
        return bool(self.input_tokens or self.output_tokens or self.cost_micro_usd)

    @property
    def reported(self) -> TaskUsage:
        return TaskUsage(self.input_tokens, self.output_tokens, self.cost_micro_usd / 1e6, "USD")

    @property
    def mean_wait_ms(self) -> float:
        return self.wait_ms / self.started_turns if self.started_turns else 0


class SeriesPoint(Struct):
    started_at: int
    usage: Usage


class AgentName(AdminRequest):
    name: Text


type SlotPhase = Literal["free", "running", "awaiting-approval", "draining", "reserved"]


class SlotSummary(Struct):
    name: str
    phase: SlotPhase
    is_paused: bool
    task_id: str = ""
    started_at: int | None = None
    replica: str = ""
    outage: str = ""
    # The state that the backend reports for an agent that is not running, such as `crashed` or `stopped`.
    inactive_state: str = ""

    @property
    def is_drained(self) -> bool:
        return self.phase in ("free", "reserved")


class AgentSummary(Struct):
    name: str
    is_pool: bool = False
    is_paused: bool = False
    # One entry, unless `is_pool`.
    slots: list[SlotSummary] = []
    # Queued and suspended tasks.
    waiting_count: int = 0
    oldest_queued_at: int | None = None
    # Over the last 24 hours.
    usage: Usage = field(default_factory=Usage)

    @property
    def is_drained(self) -> bool:
        return all(slot.is_drained for slot in self.slots)


class Alert(Struct):
    severity: Literal["error", "warning"]
    kind: Literal[
        "database",
        "hub",
        "config",
        "outage",
        "paused",
        "queue",
        "access",
        "failures",
        "webhooks",
        "approvals",
        "keys",
    ]
    text: str
    agent: str = ""


class Replica(Struct):
    id: str
    is_alive: bool
    # Whether it answered this request.
    is_current: bool
    running_count: int


class Status(Struct):
    checked_at: int
    version: str = ""
    is_ready: bool = False
    # The details of `/readyz`: `database`, `broker` and `hub`.
    health: dict[str, str] = {}
    engine: Literal["sqlite", "postgresql"] = "sqlite"
    # Errors first.
    alerts: list[Alert] = []
    replicas: list[Replica] = []
    running_count: int = 0
    # Queued and suspended tasks.
    waiting_count: int = 0
    input_required_count: int = 0
    webhook_backlog: int = 0
    # Oldest first, with no gaps.
    series: list[SeriesPoint] = []
    step_ms: int = 0


class ApprovalId(AdminRequest):
    id: Text


class Approval(Struct):
    """A local agent's tool call that waits for an operator."""

    id: str
    task_id: str
    caller: str
    agent: str
    # The setting in `approvals` that applies, such as `execute`.
    tool_kind: str
    requested_at: int
    # When it is denied.
    expires_at: int


class ApprovalContent(Struct):
    approval: Approval
    # With ACP's fields, such as `title` and `rawInput`.
    tool_call: Raw


class WebhookQuery(AdminRequest):
    task_id: Text = ""
    dropped_only: bool = False
    since: Timestamp | None = None
    cursor: Text = ""
    limit: PageSize = DEFAULT_PAGE_SIZE


class WebhookPage(Struct):
    failures: list[WebhookFailure]
    next_cursor: str


class RedeliverRequest(AdminRequest):
    """Selects events that are dropped or being retried. `task_id` or `since` is required."""

    task_id: Text = ""
    webhook_id: Text = ""
    since: Timestamp | None = None


class RedeliverResult(Struct):
    webhook_count: int


class KeyRequest(AdminRequest):
    name: Text
    # `project` or `project/agent` entries. None allows every exposed agent.
    agents: tuple[Text, ...] | None = None
    answer_only: bool = False
    # Whether the key is for the existing caller of this name, whose tasks it can then read.
    rotate: bool = False


class KeySummary(Struct):
    # The fingerprint of the key.
    id: str
    name: str
    caller: str
    # Only an `admin` key can be revoked here.
    source: Literal["yaml", "hub", "admin"]
    agents: tuple[str, ...] | None = None
    created_at: int | None = None
    created_by: str = ""
    # A restore disables the stored keys, until an operator enables them.
    is_disabled: bool = False


class CreatedKey(Struct):
    key: KeySummary
    # Not stored, so it cannot be shown again.
    secret: str
    # The header that carries it, such as `X-API-Key: <secret>`.
    header: str


class CallerUsage(Struct):
    caller: str
    usage: Usage


class KeyList(Struct):
    keys: list[KeySummary]
    # Callers of every scheme over the last 30 days, most tasks first.
    callers: list[CallerUsage]


class EnableRequest(AdminRequest):
    # A key's id, or a name for all of its keys. Exactly one of the two fields is required.
    key: Text = ""
    all: bool = False


class RevokeRequest(AdminRequest):
    # A key's id or secret, or a name for all of its keys.
    key: Text
    cancel_tasks: bool = False


class RevokeResult(Struct):
    keys: list[KeySummary]
    canceled_task_count: int


class Setting(Struct):
    name: str
    value: Any
    source: Literal["default", "yaml", "hub", "admin"]


class LoginLink(Struct):
    url: str
    expires_at: int
