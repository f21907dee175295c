"""Serves the bridge's requests on a Unix socket. Whoever can connect to it can run any command."""

import asyncio
import fcntl
import os
import socket
from contextlib import chdir, closing, suppress
from pathlib import Path

import msgspec
from txaio.tx import make_logger

from bridge.backends.local import messages
from bridge.backends.local.host.conversations import Conversations
from bridge.backends.local.host.prompt import Prompt
from bridge.backends.local.host.spending import SpendingLedger
from bridge.backends.local.host.storage import load_host_id
from bridge.backends.local.messages import MAX_LINE_BYTES, SOCKET_NAME, HostError, Request, Response
from bridge.config.snapshot import MIB

log = make_logger()

SWEEP_INTERVAL = 1
FILE_PIECE_BYTES = MIB
_decode_request = msgspec.json.Decoder(Request).decode


class AgentHost:
    def __init__(self, directory: Path, orphan_timeout: float | None) -> None:
        """The host exits after `orphan_timeout` seconds with no prompt and no request."""
        self.stop_requested = asyncio.Event()
        self._directory = directory
        self._orphan_timeout = orphan_timeout
        self._conversations = Conversations(directory)
        self._ledger = SpendingLedger(directory / "spending.json")
        self._prompts: dict[str, Prompt] = {}
        self._loop = asyncio.get_running_loop()
        # In the event loop's time: the last request, and the last that named each prompt.
        self._requested_at = self._loop.time()
        self._prompt_requested_at: dict[str, float] = {}

    async def serve_requests(self, inherited_socket: socket.socket | None) -> None:
        """Return once `stop_requested` is set and all agents have exited. Raises OSError or HostError."""
        with (self._directory / "host.lock").open("w") as lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise HostError(f"Another agent host uses {self._directory}") from None
            listener = inherited_socket or self._bind_socket()
            server = await asyncio.start_unix_server(self._serve_client, sock=listener, limit=MAX_LINE_BYTES)
            with closing(server):
                while not self.stop_requested.is_set():
                    await self._expire_idle_resources()
                    with suppress(TimeoutError):
                        await asyncio.wait_for(self.stop_requested.wait(), SWEEP_INTERVAL)
            await self._stop_agents()

    def _bind_socket(self) -> socket.socket:
        listener = socket.socket(socket.AF_UNIX)
        with chdir(self._directory):  # a socket's path is limited to about 100 bytes
            Path(SOCKET_NAME).unlink(missing_ok=True)
            listener.bind(SOCKET_NAME)
            os.chmod(SOCKET_NAME, 0o600)
        return listener

    async def _stop_agents(self) -> None:
        reason = "The agent host stopped before the agent answered"
        await asyncio.gather(*(prompt.close(reason) for prompt in self._prompts.values()))
        await self._conversations.stop_all_processes()

    async def _expire_idle_resources(self) -> None:
        await self._conversations.stop_idle_processes()
        for prompt_id, prompt in list(self._prompts.items()):
            requested_at = self._prompt_requested_at.get(prompt_id)
            if requested_at and self._loop.time() - requested_at > prompt.request.abandon_timeout:
                # Its events stay until its slot's next prompt, for a bridge that returns late.
                await prompt.close("The agent was stopped because the bridge was absent for timeouts.task")
                self._prompt_requested_at.pop(prompt_id, None)
        idle_time = self._loop.time() - self._requested_at
        if self._orphan_timeout and idle_time > self._orphan_timeout and not self._prompt_requested_at:
            self.stop_requested.set()

    async def _serve_client(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(ConnectionError):
            line = await reader.readline()
            self._requested_at = self._loop.time()
            response: Response[object] = Response()
            try:
                response.result = await self._handle_request(_decode_request(line))
            except msgspec.DecodeError as error:
                response.error = "The agent host needs a restart after an upgrade", str(error)
            except HostError as error:
                response.error = error.reason, error.detail
            except OSError as error:
                response.error = "The agent host cannot use its files", str(error)
            if not writer.is_closing():
                writer.write(msgspec.json.encode(response) + b"\n")
                await writer.drain()

    async def _handle_request(self, request: Request) -> object:
        match request:
            case messages.GetUid():
                return os.geteuid()
            case messages.GetHostId():
                return load_host_id(self._directory)
            case messages.GetDailyCost(agent_name, caller_id):
                return self._ledger.get_local_cost(agent_name, caller_id)
            case messages.CheckSandbox(agent):
                await self._conversations.check_sandbox(agent)
            case messages.ProbeAgent(agent):
                await self._conversations.probe_agent(agent)
            case messages.StartPrompt():
                self._start_prompt(request)
            case messages.ReadEvents(prompt_id, cursor):
                return await self._get_prompt(prompt_id).events.read_events(cursor)
            case messages.ReadFile(prompt_id, index, offset):
                return self._get_prompt(prompt_id).file_contents[index][offset : offset + FILE_PIECE_BYTES]
            case messages.WaitForDecision(prompt_id, approval_id, timeout):
                return await self._get_prompt(prompt_id).approvals.wait_for_decision(approval_id, timeout)
            case messages.DecideApproval(prompt_id, approval_id, is_allowed):
                approvals = self._get_prompt(prompt_id).approvals
                approvals.set_decision(approval_id, "allow" if is_allowed else "deny")
            case messages.ClosePrompt(prompt_id):
                if prompt := self._prompts.get(prompt_id):
                    usage = await prompt.close()
                    self._remove_prompt(prompt_id)
                    return usage
            case messages.PurgeConversations(max_age):
                await self._conversations.purge_conversations(max_age)
            case messages.ListConversations():
                return await self._conversations.list_versions()
            case messages.DeleteConversations(versions):
                await self._conversations.delete_conversations(versions)
            case messages.Shutdown():
                await self._stop_agents()
                self.stop_requested.set()
        return None

    def _start_prompt(self, request: messages.StartPrompt) -> None:
        replaced = [
            prompt
            for prompt in self._prompts.values()
            if prompt.request.slot_key == request.slot_key
            or prompt.request.conversation_id == request.conversation_id
        ]
        for prompt in replaced:
            self._remove_prompt(prompt.request.prompt_id)
        self._ledger.set_remote_cost(request.agent.name, request.caller_id, request.remote_daily_cost)
        self._prompts[request.prompt_id] = Prompt(request, self._conversations, self._ledger, replaced)
        self._prompt_requested_at[request.prompt_id] = self._loop.time()

    def _remove_prompt(self, prompt_id: str) -> None:
        self._prompts.pop(prompt_id, None)
        self._prompt_requested_at.pop(prompt_id, None)

    def _get_prompt(self, prompt_id: str) -> Prompt:
        if (prompt := self._prompts.get(prompt_id)) is None:
            raise HostError(messages.PROMPT_LOST_REASON)
        self._prompt_requested_at[prompt_id] = self._loop.time()
        return prompt
