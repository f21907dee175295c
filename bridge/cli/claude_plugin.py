"""The Claude Code plugin's child process. It communicates with the hooks module over stdin and stdout."""

import os
from contextlib import AsyncExitStack

from twisted.internet.defer import DeferredList, DeferredLock, succeed
from twisted.internet.stdio import StandardIO

from bridge.backends.claude.commands import format_summary, parse_flags
from bridge.backends.claude.modes import SessionRunner
from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.relay import Relay, RelayError
from bridge.backends.claude.session import Session
from bridge.backends.claude.temp_directories import TempDirectories, build_permission_rules
from bridge.backends.claude.tool_policy import ToolPolicy
from bridge.backends.claude.tools import SessionTools
from bridge.cli import runtime
from bridge.client.client import Client
from bridge.client.options import ClientOptions
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.protocol.model import JsonObject
from bridge.store.engine import StoreError
from bridge.telemetry.logs import start_logging
lazy from bridge.app.claude_application import run_claude_application
lazy from bridge.backends.claude.backend import ClaudeBackend


def main() -> None:
    # Redirect stdout to stderr, so that library output cannot corrupt the relay protocol.
    relay_fd = os.dup(1)
    os.dup2(2, 1)
    runtime.run(lambda reactor: _run_relay(reactor, relay_fd))


async def _run_relay(reactor: runtime.Reactor, relay_fd: int) -> None:
    start_logging(LiveConfig(Snapshot()), "text")
    relay = Relay()
    plugin = _Plugin(reactor, relay)
    StandardIO(relay, stdout=relay_fd, reactor=reactor)  # type: ignore[call-arg]  # typed as on Windows
    await DeferredList([relay.closed, runtime.wait_for_stop_signal()], fireOnOneCallback=True)
    # Claude Code kills this process after 0.5 s, so delete callers' files before any step that can block.
    plugin.temp_directories.remove_all()
    await plugin.run_command({"command": "a2a-stop"})


class _Plugin:
    def __init__(self, reactor: runtime.Reactor, relay: Relay) -> None:
        self._reactor = reactor
        self.temp_directories = TempDirectories()
        self._saved_options: JsonObject = {}
        self._session = Session(relay, reactor)
        self._tool_policy = ToolPolicy(self._session, reactor)
        self._command_lock = DeferredLock()
        self._server = AsyncExitStack()
        self._status = ""
        SessionTools(relay, lambda: Client(reactor, ClientOptions.load(os.environ, self._saved_options)))
        relay.register_handler("hello", self._on_hello)
        relay.register_handler("command.run", self.run_command)

    def _on_hello(self, event: JsonObject) -> None:
        self._saved_options = event["options"]
        self._session.main_turn = event.get("turnId")

    async def run_command(self, event: JsonObject) -> str:
        async with self._command_lock:
            return await (
                self._stop_server() if event["command"] == "a2a-stop" else self._start_server(event["args"])
            )

    async def _start_server(self, arguments: str) -> str:
        flags = parse_flags(arguments)
        if self._status:
            return f"Already serving. To change anything, run /a2a-stop first.\n{self._status}"
        try:
            options = ServerOptions.from_sources(os.environ, self._saved_options, flags)
            client_key = self._saved_options.get("clientTlsKey") or os.environ.get("A2A_TLS_KEY")
            key_files = (options.tls_key, options.card_signing_key, client_key)
            self._tool_policy.key_files = tuple(filter(None, key_files))
            runner = SessionRunner(self._session, options.task_mode)
            backend = ClaudeBackend(options, runner, self.temp_directories, self._reactor)
            async with AsyncExitStack() as server:
                state = server.enter_context(self.temp_directories.create_directory("state"))
                application = run_claude_application(
                    self._reactor, options, state, lambda _: succeed(backend)
                )
                snapshot = await server.enter_async_context(application)
                self._server = server.pop_all()
        except (ConfigError, StoreError, OSError) as error:
            raise RelayError(f"Not serving. {error}") from None
        mode = f"Task mode: {options.task_mode}"
        if options.task_mode != "subagent":
            mode += "; callers can ask for anything in this conversation"
        files = "\n  ".join(["For tasks' files, allow:", *build_permission_rules()])
        self._status = "\n".join([*format_summary(options, snapshot), files, mode])
        return f"Serving {options.name} over A2A.\n{self._status}"

    async def _stop_server(self) -> str:
        if not self._status:
            return "This session is not serving."
        self._status = ""
        await self._server.aclose()
        return "Stopped serving."
