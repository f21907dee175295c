"""The client commands and the MCP tools, calling the bridge around the scripted backend."""

import asyncio
import itertools
import statistics
import subprocess
import time
from functools import partial

from msgspec import json

from tests.bench.calls import get_agent_path
from tests.bench.environment import API_KEY, BRIDGE, COMMAND
from tests.bench.load import MS
from tests.bench.process import build_environment
from tests.bench.row import Row
from tests.bench.wide.mcp_endpoint import measure_endpoint
from tests.bench.wide.sizes import MEGABYTE_TEXT
from tests.bench.wire import expect

CHUNKS = 10_000
LAST_CHUNK = f"chunk {CHUNKS - 1}"
TOOL_CALLS = 5
MAX_LINE_BYTES = 64 * 1024 * 1024


class Client:
    """Starts the command as a user with a saved key would."""

    async def set_up(self, environment):
        self._environment, self._directory = environment, environment.create_directory()
        server = self.server = await environment.start_bridge()
        self.caller = server.create_caller("scripted")
        self._origin = f"http://127.0.0.1:{server.port}"
        self.url = self._origin + get_agent_path("scripted")
        self.small = (await self.caller.send_message("small"))["id"]
        self.large = (await self.caller.send_message(f"chunks {CHUNKS}"))["id"]
        return self

    async def open_task(self):
        return (await self.caller.start_task("held 1"))["id"]

    async def start_command(self, *arguments):
        env = build_environment(self._directory, A2A_API_KEY=API_KEY, A2A_CREDENTIAL_ORIGINS=self._origin)
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        process = await asyncio.create_subprocess_exec(
            COMMAND, *arguments, cwd=self._directory, env=env, limit=MAX_LINE_BYTES, **pipes
        )
        self._environment.callback(lambda: process.returncode is None and process.kill())
        return process


async def measure_commands(environment, implementation, seconds):
    client, figures = await Client().set_up(environment), {}
    url = client.url
    for label, arguments, piped, expected in (
        ("--help", ["--help"], "", "Commands"),
        ("card", ["card", url], "", "A scripted agent"),
        ("send", ["send", url, "small"], "", "length 5"),
        ("send, 1 MB", ["send", url, "-"], MEGABYTE_TEXT + ".", f"length {len(MEGABYTE_TEXT) + 1}"),
        (f"send, {CHUNKS:,} chunks back", ["send", url, f"chunks {CHUNKS}"], "", LAST_CHUNK),
        ("chat, one message", ["chat", url], "small\n", "length 5"),
        ("get", ["get", url, client.small], "", "length 5"),
        (f"get, {CHUNKS:,} chunks", ["get", url, client.large], "", LAST_CHUNK),
        (f"watch, {CHUNKS:,} chunks", ["watch", url, client.large], "", LAST_CHUNK),
        ("list", ["list", url], "", client.small),
        ("cancel", ["cancel", url, await client.open_task()], "", "canceled"),
    ):
        started = time.monotonic()
        process = await client.start_command(*arguments)
        output, stderr = await process.communicate(piped.encode())
        figures[f"{label} (ms)"] = (time.monotonic() - started) * MS
        expect(process.returncode == 0 and expected in output.decode(), (label, stderr, output))
    return figures


async def _send_request(process, ids, method, params):
    number = next(ids)
    process.stdin.write(
        json.encode({"jsonrpc": "2.0", "id": number, "method": method, "params": params}) + b"\n"
    )
    while True:
        line = await process.stdout.readline()
        expect(line, "the MCP server has stopped")
        if (reply := json.decode(line)).get("id") == number:
            expect("result" in reply and not reply["result"].get("isError"), reply)
            return line.decode()


async def measure_tools(environment, implementation, seconds):
    client = await Client().set_up(environment)
    started = time.monotonic()
    process = await client.start_command("mcp")
    send_request = partial(_send_request, process, itertools.count(1))
    hello = {
        "protocolVersion": "2025-06-18",
        "capabilities": {},
        "clientInfo": {"name": "bench", "version": "1"},
    }
    await send_request("initialize", hello)
    process.stdin.write(json.encode({"jsonrpc": "2.0", "method": "notifications/initialized"}) + b"\n")
    listing = await send_request("tools/list", {})
    expect("cancel_task" in listing, listing)
    figures = {"start to the list of tools (ms)": (time.monotonic() - started) * MS}

    open_tasks = [{"taskId": await client.open_task()} for _ in range(TOOL_CALLS)]
    for label, tool, calls, expected in (
        ("card", "card", [{}] * TOOL_CALLS, "A scripted agent"),
        ("send", "send", [{"message": "small"}] * TOOL_CALLS, "length 5"),
        ("send, 1 MB", "send", [{"message": MEGABYTE_TEXT}] * TOOL_CALLS, f"length {len(MEGABYTE_TEXT)}"),
        (f"send, {CHUNKS:,} chunks back", "send", [{"message": f"chunks {CHUNKS}"}], "chunk 0 chunk 1 "),
        ("get_task", "get_task", [{"taskId": client.small}] * TOOL_CALLS, "length 5"),
        (
            f"get_task, {CHUNKS:,} chunks",
            "get_task",
            [{"taskId": client.large}] * TOOL_CALLS,
            "chunk 0 chunk 1 ",
        ),
        ("cancel_task", "cancel_task", open_tasks, "canceled"),
    ):
        times = []
        for arguments in calls:
            started = time.monotonic()
            reply = await send_request(
                "tools/call", {"name": tool, "arguments": {"url": client.url, **arguments}}
            )
            times.append(time.monotonic() - started)
            expect(expected in reply, (label, reply))
        figures[f"{label} (ms)"] = statistics.median(times) * MS
    await process.communicate(b"")
    return figures | await measure_endpoint(client.server)


COMMANDS = Row("commands", "Each client command, from start to exit", measure_commands, (BRIDGE,))
TOOLS = Row("mcp", "Each MCP tool, over standard input and output, and at /mcp", measure_tools, (BRIDGE,))
