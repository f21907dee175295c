"""Shell commands that call an agent."""

import shlex

from msgspec import json

from bridge.admin.model import CreatedKey
from bridge.protocol.caller import AgentRef
from bridge.protocol.model import JsonObject
from bridge.protocol.paths import build_agent_path

_MESSAGE_ID_PLACEHOLDER = "MESSAGE_ID"
_HELLO: JsonObject = {"role": "ROLE_USER", "parts": [{"text": "Hello"}]}


def build_rpc_request(method: str, params: JsonObject) -> JsonObject:
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def build_curl_command(
    agent_url: str,
    method: str,
    message: JsonObject = _HELLO,
    key: CreatedKey | None = None,
    *,
    header: str = "",
) -> str:
    """`message` has no `messageId`. The command reads `key`'s secret from the variable A2A_KEY.

    Without `key`, the command sends `header` as it is.
    """
    if key:
        header = key.header.replace(key.secret, "$A2A_KEY")
    request = build_rpc_request(method, {"message": {"messageId": _MESSAGE_ID_PLACEHOLDER, **message}})
    # Vary messageId: a repeated id and text is deduplicated as a retry and returns the first task.
    body = shlex.quote(json.encode(request).decode()).replace(
        _MESSAGE_ID_PLACEHOLDER, f"{method}-'$(date +%s)'", count=1
    )
    lines = [
        f"curl {'-sN' if 'Streaming' in method else '-s'} {shlex.quote(f'{agent_url}/jsonrpc')}",
        *([f'-H "{header}"'] if header else []),
        "-H 'Content-Type: application/json' -H 'A2A-Version: 1.0'",
        f"-d {body}",
    ]
    return " \\\n    ".join(lines)


def build_agent_url(base_url: str, agent: str, is_single_agent: bool = False) -> str:
    """`agent` is `project/agent`."""
    if is_single_agent:
        return f"{base_url.rstrip('/')}/a2a"
    project, _, slug = agent.partition("/")
    return base_url.rstrip("/") + build_agent_path(AgentRef(project, slug))
