"""The tools of the stdio server and the plugin, which call any agent by URL. Imports no networking code."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, UnsetType

from bridge.tools import specs
from bridge.tools.specs import ToolSpec

Transport = Literal["jsonrpc", "rest", "grpc"]
_OVERRIDE = "for this call only, in place of the saved one. It stays in the transcript"


class ClientArguments(specs.Arguments, kw_only=True):
    api_key: Annotated[str, Meta(description=f"An API key {_OVERRIDE}")] = ""
    token: Annotated[str, Meta(description=f"A bearer token {_OVERRIDE}")] = ""


class ListAgentsArguments(ClientArguments, kw_only=True):
    url: Annotated[str, Meta(description="The bridge's base URL")]
    offset: specs.AgentOffset = 0


class CardArguments(ClientArguments, kw_only=True):
    url: Annotated[str, Meta(description="The agent's base URL, or the URL of its card")]
    transport: Annotated[Transport | UnsetType, Meta(description="Default: the card's preference")] = UNSET


class SendArguments(CardArguments, kw_only=True):
    message: specs.MessageText
    context_id: specs.ContextId = ""
    task_id: specs.FollowUpTaskId = ""
    data: specs.MessageData = UNSET
    files: Annotated[
        tuple[str, ...], Meta(description="Files to attach. They must be in the client's files directory")
    ] = ()
    approval_id: specs.ApprovalId = ""
    user_decision: specs.UserDecision = UNSET


class CancelArguments(CardArguments, kw_only=True):
    task_id: specs.TaskId


class GetArguments(CancelArguments, kw_only=True):
    wait: specs.Wait = False
    artifact_index: specs.ArtifactIndex = 0
    text_offset: specs.TextOffset = 0


TOOLS: tuple[ToolSpec[ListAgentsArguments | CardArguments], ...] = (
    ToolSpec(
        "list_agents",
        specs.LIST_AGENTS_DESCRIPTION + specs.UNTRUSTED_NOTE,
        ListAgentsArguments,
        read_only=True,
    ),
    ToolSpec(
        "card",
        "Read an A2A agent's card: what it can do, how to sign in, and whether its signature is trusted."
        + specs.UNTRUSTED_NOTE,
        CardArguments,
        read_only=True,
    ),
    ToolSpec("send", specs.SEND_DESCRIPTION, SendArguments, read_only=False),
    ToolSpec("get_task", specs.GET_TASK_DESCRIPTION, GetArguments, read_only=True),
    ToolSpec("cancel_task", specs.CANCEL_TASK_DESCRIPTION, CancelArguments, read_only=False),
)
