"""Answers `server/discover` while the `mcp` package is still being imported.

It is a host's first request. If that times out, the host falls back to a revision without elicitation.
"""

from collections.abc import Mapping

from bridge import __version__
from bridge.protocol.model import JsonObject
from bridge.server.mcp.messages import JsonRpcRequest

SERVER_NAME = "scion-a2a-bridge"
INSTRUCTIONS = "Call list_agents to find an agent, then send to give it a task."
_VERSION = "2026-07-28"

# A test compares it with the package's result.
DISCOVER_RESULT: JsonObject = {
    "resultType": "complete",
    "supportedVersions": [_VERSION],
    "capabilities": {"tools": {"listChanged": False}},
    "instructions": INSTRUCTIONS,
    "ttlMs": 0,
    "cacheScope": "private",
    "_meta": {"io.modelcontextprotocol/serverInfo": {"name": SERVER_NAME, "version": __version__}},
}


def is_discover_request(headers: Mapping[str, str], request: JsonRpcRequest) -> bool:
    return (
        request.method == headers.get("mcp-method") == "server/discover"
        and headers.get("mcp-protocol-version") == _VERSION
    )
