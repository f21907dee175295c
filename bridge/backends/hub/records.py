"""The fields of the Hub's JSON that the bridge reads. Hub versions differ, so fields have defaults."""

from datetime import datetime

from msgspec import Struct, field

LAUNCH_PHASES = frozenset({"created", "provisioning", "cloning", "starting"})
PROVISIONED_LABEL = "a2a-bridge/auto-provisioned"


def parse_timestamp(timestamp: str) -> float:
    """Return `timestamp` as Unix seconds on the Hub's clock, or 0 if it is unset or invalid."""
    try:
        return max(datetime.fromisoformat(timestamp).timestamp(), 0)
    except ValueError:
        return 0


class Record(Struct, rename="camel", gc=False):
    pass


class User(Record):
    id: str = ""
    email: str = ""
    role: str = ""


class Project(Record):
    id: str = ""
    slug: str = ""


class Launch(Record):
    active: bool = False
    step: str = ""
    error: str = ""
    end_reason: str = ""
    remaining_seconds: float = 0


class InlineConfig(Record):
    max_turns: int = field(default=0, name="max_turns")


class AppliedConfig(Record):
    inline_config: InlineConfig | None = None


class HubAgent(Record):
    id: str
    slug: str = ""
    name: str = ""
    project_id: str = ""
    grove_id: str = ""
    owner_id: str = ""
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    phase: str = ""
    activity: str = ""
    last_activity_event: str = ""
    task_summary: str = ""
    message: str = ""
    launch: Launch | None = None
    # The number of turns that the harness has ended since it started. Counted only under a `max_turns`.
    current_turns: int = 0
    applied_config: AppliedConfig | None = None
    # The ids of the user and of the agents that led to this agent's creation.
    ancestry: list[str] | None = None

    @property
    def counts_turns(self) -> bool:
        """An inherited `max_turns` is not in the record, so it shows only after the first turn."""
        inline_config = self.applied_config and self.applied_config.inline_config
        return self.current_turns > 0 or bool(inline_config and inline_config.max_turns > 0)

    @property
    def project(self) -> str:
        return self.project_id or self.grove_id

    @property
    def is_on_older_hub(self) -> bool:
        return not self.project_id

    @property
    def is_on_newer_hub(self) -> bool:
        return not self.grove_id


class File(Record):
    id: str = ""
    name: str = ""
    mime: str = ""
    error: str = ""


class Upload(Record):
    attachments: list[File] | None = None
    failures: list[File] | None = None


class HubMessage(Record):
    """A stored message. `id` is empty if it was received through `Publish`."""

    id: str = ""
    sender_id: str = ""
    recipient: str = ""
    recipient_id: str = ""
    msg: str = ""
    type: str = ""
    created_at: str = ""
    thread_id: str = ""
    conversation_id: str = ""
    dispatch_state: str = ""
    dispatch_failure_reason: str = ""
    # Only in the stream of newer Hubs.
    attachments: list[File] | None = None


class Receipt(Record):
    status: str = ""
    message_id: str | None = field(default=None, name="message_id")


class Peer(Record):
    id: str = ""


class Conversation(Record):
    id: str = ""
    dm_peer: Peer | None = None


class Page(Record):
    """The response of any list route. Go encodes an empty list as null."""

    items: list[HubMessage] | None = None
    agents: list[HubAgent] | None = None
    projects: list[Project] | None = None
    groves: list[Project] | None = None
    users: list[User] | None = None
    conversations: list[Conversation] | None = None
    next_cursor: str | None = None


class ErrorDetail(Record):
    code: str = ""
    message: str = ""


class ErrorBody(Record):
    error: ErrorDetail


def is_auto_provisioned(agent: HubAgent) -> bool:
    return PROVISIONED_LABEL in (agent.labels or ())
