"""The `mcp` command: the client's tools, over stdio."""

import asyncio
import itertools
import signal
from typing import Any

import click
lazy from mcp import types  # slow to import
lazy from mcp.server import Server
lazy from mcp.server.stdio import stdio_server

from bridge import __version__
from bridge.cli.client_options import SECRETS_HELP, add_client_options, load_options
from bridge.cli.runtime import Reactor, run
from bridge.client.client import Client
from bridge.client.errors import BadInput
from bridge.client.tool_specs import TOOLS
from bridge.client.tools import Tools
from bridge.scheduling.asyncio_compat import from_asyncio, from_twisted
from bridge.tools.specs import DEFAULT_CALL_TIMEOUT
lazy from bridge.tools.mcp_types import convert_result, convert_tools

_MAX_QUEUED_PROGRESS = 100


@click.command("mcp", epilog=SECRETS_HELP)
@click.option(
    "--time-limit",
    type=click.FloatRange(0, 10**9, min_open=True),
    default=DEFAULT_CALL_TIMEOUT,
    show_default=True,
    metavar="SECONDS",
    help="After this timeout a call returns the running task, which get_task can wait for",
)
@add_client_options
def serve_mcp(time_limit: float, **flags: Any) -> None:
    """Give an MCP host, such as Claude Desktop or Codex, the tools to call A2A agents."""

    async def main(reactor: Reactor) -> None:
        # Use the default handlers: the library's stdin read cannot be cancelled, and no state needs saving.
        for signal_number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(signal_number, signal.SIG_DFL)
        client = Client(reactor, load_options(flags))
        try:
            await from_asyncio(_serve_tools(Tools(client, timeout=time_limit, can_return_files=True)))
        finally:
            await client.close()

    try:
        run(main)
    except BadInput as error:
        raise click.UsageError(error.message) from None


async def _serve_tools(tools: Tools) -> None:
    async def list_tools(context: Any, params: object) -> types.ListToolsResult:
        return convert_tools(TOOLS)

    async def call_tool(context: Any, params: types.CallToolRequestParams) -> types.CallToolResult:
        lines: asyncio.Queue[str] = asyncio.Queue()

        def enqueue_progress(progress: object) -> None:
            if lines.qsize() < _MAX_QUEUED_PROGRESS:
                lines.put_nowait(str(progress))

        progress_task = asyncio.create_task(_report_progress(context.session, lines))
        try:
            call = tools.call_tool(
                params.name, params.arguments or {}, on_progress=enqueue_progress, on_sign_in=enqueue_progress
            )
            result = await from_twisted(call)
        finally:
            progress_task.cancel()
        return convert_result(result)

    server = Server("a2a", version=__version__, on_list_tools=list_tools, on_call_tool=call_tool)
    async with stdio_server() as (incoming, outgoing):
        await server.run(incoming, outgoing, server.create_initialization_options())


async def _report_progress(session: Any, lines: asyncio.Queue[str]) -> None:
    for step in itertools.count(1):
        await session.report_progress(step, message=await lines.get())
