"""Handles calls of the mcp__a2a__* tools, and displays their progress in the session."""

from collections.abc import Callable
from functools import cached_property

from bridge.backends.claude.relay import Relay, RelayError
from bridge.client.client import Client
from bridge.client.errors import BadInput
from bridge.client.notices import SignIn
from bridge.client.text import printable
from bridge.client.tools import Tools
from bridge.protocol.model import JsonObject


class SessionTools:
    def __init__(self, relay: Relay, make_client: Callable[[], Client]) -> None:
        self._relay = relay
        self._make_client = make_client
        relay.register_handler("tool.run", self._on_tool_run)

    @cached_property
    def _tools(self) -> Tools:
        """Created lazily, so that an invalid client option fails a tool call and not the server."""
        try:
            return Tools(self._make_client())
        except BadInput as error:
            raise RelayError(error.message) from None

    async def _on_tool_run(self, event: JsonObject) -> str:
        name = event["tool"].removeprefix("mcp__a2a__")
        try:
            result = await self._tools.call_tool(
                name, event["input"], on_progress=self._show_status, on_sign_in=self._show_sign_in
            )
        finally:
            self._show_status("")
        if result.is_error:
            raise RelayError(result.text)
        return result.text

    def _show_status(self, line: str) -> None:
        self._relay.send_notification("ui.status", text=line)

    def _show_sign_in(self, notice: SignIn) -> None:
        for call_name in ("ui.log", "ui.toast"):  # a toast is transient; the log entry persists
            self._relay.send_notification(call_name, text=printable(str(notice)))
