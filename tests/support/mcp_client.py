"""Calls `/mcp`, with plain HTTP requests or with the official MCP client."""

import asyncio
import json

lazy import httpx2
lazy import mcp
lazy from mcp.client.streamable_http import streamable_http_client

CURRENT_VERSION = "2026-07-28"
HANDSHAKE_VERSION = "2025-06-18"
VERSIONS = (CURRENT_VERSION, HANDSHAKE_VERSION)


def build_tool_call(name, arguments, *, version=CURRENT_VERSION, can_elicit=False, **params):
    """Return the headers and the body of a `tools/call` request."""
    headers = {"mcp-protocol-version": version, "accept": "application/json, text/event-stream"}
    meta = params.pop("meta", {})
    if version == CURRENT_VERSION:
        headers |= {"mcp-method": "tools/call", "mcp-name": name}
        meta |= {
            "io.modelcontextprotocol/protocolVersion": version,
            "io.modelcontextprotocol/clientCapabilities": {"elicitation": {"form": {}}} if can_elicit else {},
        }
    params |= {"name": name, "arguments": arguments, "_meta": meta}
    return headers, {"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": params}


def post_tool_call(http, url, name, arguments, headers=None, **options):
    mcp_headers, body = build_tool_call(name, arguments, **options)
    return http.post(f"{url}/mcp", json=body, headers=mcp_headers | (headers or {}))


def read_result(response):
    """Return the JSON-RPC result of a JSON response, or of a stream's last event."""
    message = json.loads(response.text.rpartition("\ndata: ")[2])
    assert "result" in message, message
    return message["result"]


def parse_result(result):
    """Return a tool result's JSON, or its message if it is an error."""
    text = result["content"][0]["text"]
    return text if result.get("isError") else json.loads(text)


def run_with_official_client(url, run_scenario, *, headers=None, auth=None, **options):
    """Await `run_scenario(host, call_tool)`, and return its result."""

    async def main():
        async with (
            httpx2.AsyncClient(headers=headers, auth=auth, trust_env=False, timeout=60) as http,
            mcp.Client(streamable_http_client(f"{url}/mcp", http_client=http), **options) as host,
        ):

            async def call_tool(name, on_progress=None, **arguments):
                result = await host.call_tool(name, arguments, progress_callback=on_progress)
                return parse_result(result.model_dump(by_alias=True))

            return await run_scenario(host, call_tool)

    return asyncio.run(main())
