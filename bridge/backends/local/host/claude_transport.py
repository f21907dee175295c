"""Connects the Agent SDK to a process that the host started. The SDK's own transport has no sandbox."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import suppress

from claude_agent_sdk import Transport

from bridge.backends.local.host.child_process import ChildProcess
from bridge.protocol.model import JsonObject

COST_REQUEST_TIMEOUT = 10
_COST_REQUEST_ID = "session-cost"


class ChildTransport(Transport):
    def __init__(self, process: ChildProcess) -> None:
        self._process = process
        self._cost_responses = asyncio.Queue[JsonObject](maxsize=1)

    async def connect(self) -> None:
        pass

    async def write(self, data: str) -> None:
        if not self.is_ready():
            raise ConnectionError("Claude Code's standard input is closed")
        self._process.stdin.write(data.encode())
        await self._process.stdin.drain()

    async def read_messages(self) -> AsyncIterator[JsonObject]:
        while (message := await self._process.read_message()) is not None:
            match message:
                case {"type": "control_response", "response": {"request_id": request_id} as response} if (
                    request_id == _COST_REQUEST_ID
                ):
                    self._cost_responses.put_nowait(response)
                case _:
                    yield message
        raise ConnectionError("Claude Code closed its standard output")

    async def close(self) -> None:
        pass

    def is_ready(self) -> bool:
        return not self._process.stdin.is_closing()

    async def end_input(self) -> None:
        self._process.stdin.close()

    async def read_session_cost(self) -> float:
        """Return the total that a resumed session starts with. The SDK has no method for this request."""
        request = {"subtype": "get_usage", "skip_behaviors": True}
        message = {"type": "control_request", "request_id": _COST_REQUEST_ID, "request": request}
        await self.write(json.dumps(message) + "\n")
        with suppress(TimeoutError):
            match await asyncio.wait_for(self._cost_responses.get(), COST_REQUEST_TIMEOUT):
                case {"response": {"session": {"total_cost_usd": int(cost) | float(cost)}}}:
                    return cost
        return 0
