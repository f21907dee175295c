"""What the bridge and the agent host exchange: one JSON line in each direction on each connection.

A host can be older than the bridge, so add only fields that have defaults. It rejects a request with a field
that it does not know, because that field could be a restriction.
"""

from typing import Literal

from msgspec import Struct

from bridge.config.snapshot import MIB, LocalAgent
from bridge.protocol.model import JsonObject, Part

MAX_LINE_BYTES = 1024 * MIB
SOCKET_NAME = "host.sock"
PROMPT_LOST_REASON = "The agent host stopped before the agent answered. The prompt was not repeated"


class _Request(Struct, tag=True, omit_defaults=True, forbid_unknown_fields=True):
    pass


class GetUid(_Request):
    """The result is the OS user of the host and its agents."""


class GetHostId(_Request):
    """The result identifies the host's directory, and so its workspaces, across restarts."""


class GetDailyCost(_Request):
    """The result is what the caller has spent on this host during the current UTC day."""

    agent_name: str
    caller_id: str


class CheckSandbox(_Request):
    agent: LocalAgent


class ProbeAgent(_Request):
    """Start the agent and open a session, in a temporary workspace. No prompt is sent."""

    agent: LocalAgent


class StartPrompt(_Request):
    """Closes any earlier prompt of the same slot or conversation."""

    prompt_id: str
    slot_key: str
    conversation_id: str
    caller_id: str
    agent: LocalAgent
    parts: list[Part]
    # The host closes the prompt if no request names it for this many seconds.
    abandon_timeout: float
    # With replicas: the caller's cost today on other hosts, and whether the context has left its slot.
    remote_daily_cost: float = 0
    is_context_lost: bool = False
    task_id: str = ""
    caller_name: str = ""
    output_modes: tuple[str, ...] = ()


class ReadEvents(_Request):
    """The result lists the events from index `cursor`. It is empty if none occurs for a while."""

    prompt_id: str
    cursor: int


class ReadFile(_Request):
    """The result is a piece of `Ended.files[index]` that starts at `offset`."""

    prompt_id: str
    index: int
    offset: int


class WaitForDecision(_Request):
    """The result is False if the approval is still pending after `timeout` seconds."""

    prompt_id: str
    approval_id: str
    timeout: float


class DecideApproval(_Request):
    """Has no effect unless `approval_id` is pending."""

    prompt_id: str
    approval_id: str
    is_allowed: bool


class ClosePrompt(_Request):
    """Interrupt the prompt if it is running, wait for it to end, and discard its events.

    The result is its `Ended.usage` if it was running.
    """

    prompt_id: str


class PurgeConversations(_Request):
    max_age: float


class ListConversations(_Request):
    """The result maps each stored conversation's id to a version that every prompt changes."""


class DeleteConversations(_Request):
    """Keeps a conversation that is in use, or whose version is no longer the one in `versions`."""

    versions: dict[str, int]


class Shutdown(_Request):
    pass


type Request = (
    GetUid
    | GetHostId
    | GetDailyCost
    | CheckSandbox
    | ProbeAgent
    | StartPrompt
    | ReadEvents
    | ReadFile
    | WaitForDecision
    | DecideApproval
    | ClosePrompt
    | PurgeConversations
    | ListConversations
    | DeleteConversations
    | Shutdown
)


class HostError(Exception):
    """`reason` is shown to callers. `detail` can have paths and an agent's output, so only logs get it."""

    def __init__(self, reason: str, detail: str = "") -> None:
        super().__init__(f"{reason}: {detail}" if detail else reason)
        self.reason = reason
        self.detail = detail


class Response[T](Struct):
    result: T | None = None
    # The arguments of a HostError.
    error: tuple[str, str] | None = None


class TextChunk(Struct, tag=True):
    text: str


class Progress(Struct, tag=True):
    """A tool call, a plan or a notice."""

    text: str
    data: JsonObject | None = None


class ApprovalRequested(Struct, tag=True):
    approval_id: str
    tool_call: JsonObject


class OperatorApprovalRequested(Struct, tag=True):
    approval_id: str
    tool_call: JsonObject
    # The setting in `approvals` that applies.
    tool_kind: str
    # The Unix time at which the host denies the request.
    expires_at: float


class Ended(Struct, tag=True):
    state: Literal["completed", "failed", "rejected"]
    reason: str = ""
    answer: str = ""
    # The name and content of each artifact from the outbox.
    files: list[tuple[str, Part]] = []
    usage: JsonObject = {}
    # Whether the agent could not start or authenticate, so that the next prompt would fail too.
    is_agent_unusable: bool = False
    # Whether the failure preceded the prompt, so that it can be sent again.
    is_prompt_unsent: bool = False
    # Whether a new conversation's credential was rejected before any output. That conversation is reset.
    is_prompt_unused: bool = False
    # If set, `files` have no content, and `ReadFile` returns this many bytes for each.
    file_sizes: list[int] = []


type PromptEvent = TextChunk | Progress | ApprovalRequested | OperatorApprovalRequested | Ended
