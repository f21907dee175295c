"""The tools of `/mcp`. No argument is a URL, a credential or a path, since the server would act on it."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from bridge.protocol.requests import MAX_PAGE_SIZE
from bridge.tools import specs
from bridge.tools.specs import ToolSpec

_StateName = Literal[
    "submitted", "working", "input-required", "auth-required", "completed", "failed", "canceled", "rejected"
]


class ListAgentsArguments(specs.Arguments, kw_only=True):
    offset: specs.AgentOffset = 0


class AgentArguments(specs.Arguments, kw_only=True):
    agent: Annotated[str, Meta(description="The agent, as project/name from list_agents")]


class SendArguments(AgentArguments, kw_only=True):
    message: specs.MessageText
    context_id: specs.ContextId = ""
    task_id: specs.FollowUpTaskId = ""
    data: specs.MessageData = UNSET
    idempotency_key: Annotated[
        str, Meta(description="A unique string. A repeat of this call with it returns the same task")
    ] = ""
    approval_id: specs.ApprovalId = ""
    user_decision: specs.UserDecision = UNSET


class CancelArguments(AgentArguments, kw_only=True):
    task_id: specs.TaskId


class GetArguments(AgentArguments, kw_only=True):
    task_id: specs.TaskId
    wait: specs.Wait = False
    artifact_index: specs.ArtifactIndex = 0
    text_offset: specs.TextOffset = 0


class ListTasksArguments(AgentArguments, kw_only=True):
    context_id: Annotated[str, Meta(description="Only the tasks of this conversation")] = ""
    state: Annotated[_StateName | UnsetType, Meta(description="Only the tasks in this state")] = UNSET
    page_size: Annotated[int, Meta(ge=1, le=MAX_PAGE_SIZE)] = 20
    page_token: Annotated[str, Meta(description="The nextPageToken of the previous result")] = ""


TOOLS: tuple[ToolSpec[ListAgentsArguments | AgentArguments], ...] = (
    ToolSpec("list_agents", specs.LIST_AGENTS_DESCRIPTION, ListAgentsArguments, read_only=True),
    ToolSpec("send", specs.SEND_DESCRIPTION, SendArguments, read_only=False),
    ToolSpec("get_task", specs.GET_TASK_DESCRIPTION, GetArguments, read_only=True),
    ToolSpec(
        "list_tasks",
        "List your tasks with an agent, the most recently updated first." + specs.UNTRUSTED_NOTE,
        ListTasksArguments,
        read_only=True,
    ),
    ToolSpec("cancel_task", specs.CANCEL_TASK_DESCRIPTION, CancelArguments, read_only=False),
)
