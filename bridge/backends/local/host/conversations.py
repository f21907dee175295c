"""The conversations that have a process: one each, at most `max_processes` for an agent."""

import asyncio
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from pathlib import Path

from txaio.tx import make_logger

from bridge.backends.local.host.child_process import ChildProcess
from bridge.backends.local.host.driver import AgentUnusable, Driver
from bridge.backends.local.host.drivers import create_driver
from bridge.backends.local.host.storage import (
    CONVERSATIONS_NAME,
    ConversationFiles,
    Record,
    is_expired,
    read_version,
    read_versions,
    remove_paths,
)
from bridge.backends.local.messages import HostError
from bridge.backends.local.sandbox import Launch, build_launch, list_shared_paths
from bridge.config.snapshot import LocalAgent

log = make_logger()

SANDBOX_CHECK_TIMEOUT = 30


class Conversation:
    def __init__(self, agent: LocalAgent, root: Path) -> None:
        self.agent = agent
        self._root = root
        self.files = ConversationFiles(root)
        self.record = Record()
        self.driver: Driver | None = None
        # The event loop's time when the last prompt ended, or None during a prompt.
        self.idle_since: float | None = None

    async def open_session(self) -> bool:
        """Start the process unless it is running. Return whether an earlier session is lost."""
        if self.driver is not None and self.driver.is_running:
            return False
        await self.stop_process()
        await asyncio.to_thread(_check_shared_paths, self.agent, self._root.parent)
        await self._load_record()
        self.driver = create_driver(self.agent, self.files.directories)
        previous_id = self.record.session_id
        if (session_id := await self.driver.open_session(previous_id)) != previous_id:
            self.record = Record(session_id)
        await self.save_record()
        return previous_id not in ("", session_id)

    async def save_record(self) -> None:
        await asyncio.to_thread(self.files.save_record, self.record)

    async def stop_process(self) -> None:
        if (driver := self.driver) is not None:
            await driver.stop()
            self.driver = None

    async def reset_files(self) -> None:
        """Make the next prompt start with a new session, HOME and workspace."""
        await self.stop_process()
        self.record = Record()
        await asyncio.to_thread(self.files.delete_record)

    async def _load_record(self) -> None:
        """A cancellation waits for the thread, which must not write to a workspace that is in use."""
        task = asyncio.create_task(asyncio.to_thread(self.files.load_record, self.agent))
        try:
            self.record = await asyncio.shield(task)
        finally:
            await asyncio.wait([task])


class Conversations:
    def __init__(self, directory: Path) -> None:
        self._directory = directory / CONVERSATIONS_NAME
        self._directory.mkdir(mode=0o700, exist_ok=True)
        self._open: dict[str, Conversation] = {}
        # Held while a conversation is opened, closed or renamed, so that no two processes share its files.
        self._lock = asyncio.Lock()
        self._purge_lock = asyncio.Lock()
        self._probe_roots: set[Path] = set()

    @asynccontextmanager
    async def use_conversation(self, conversation_id: str, agent: LocalAgent) -> AsyncIterator[Conversation]:
        """The bridge runs at most `agent.max_processes` prompts, so only idle processes are stopped here."""
        async with self._lock:
            if conversation_id in self._open and self._open[conversation_id].agent != agent:
                await self._close_conversation(conversation_id)
            if conversation_id not in self._open:
                await self._evict_idle_conversations(agent)
                self._open[conversation_id] = Conversation(agent, self._directory / conversation_id)
            conversation = self._open[conversation_id]
            conversation.idle_since = None
        try:
            yield conversation
        finally:
            conversation.idle_since = asyncio.get_running_loop().time()

    async def probe_agent(self, agent: LocalAgent) -> None:
        async with self._use_temp_conversation(agent) as conversation:
            await conversation.open_session()

    async def check_sandbox(self, agent: LocalAgent) -> None:
        async with self._use_temp_conversation(agent) as conversation:
            await asyncio.to_thread(conversation.files.load_record, agent)
            await _run_to_completion(build_launch(agent, conversation.files.directories, ["/bin/true"]))

    async def stop_idle_processes(self) -> None:
        now = asyncio.get_running_loop().time()
        async with self._lock:
            for conversation_id, each in list(self._open.items()):
                if each.idle_since is not None and now - each.idle_since >= each.agent.idle_timeout:
                    await self._close_conversation(conversation_id)

    async def purge_conversations(self, max_age: float) -> None:
        await self._delete_matching(lambda root: is_expired(root, max_age))

    async def list_versions(self) -> dict[str, int]:
        return await asyncio.to_thread(read_versions, self._directory)

    async def delete_conversations(self, versions: dict[str, int]) -> None:
        await self._delete_matching(
            lambda root: root.name in versions and read_version(root) == versions[root.name]
        )

    async def _delete_matching(self, predicate: Callable[[Path], bool]) -> None:
        """Deletion can take minutes, so it runs without the lock that each prompt needs."""
        async with self._purge_lock:
            for root in await asyncio.to_thread(self._directory.iterdir):
                try:
                    if expired_root := await self._detach_if_matching(root, predicate):
                        await asyncio.to_thread(remove_paths, [expired_root], self._directory)
                except OSError as error:
                    log.warn("Could not delete {path}: {problem}", path=str(root), problem=error.strerror)

    async def stop_all_processes(self) -> None:
        await asyncio.gather(*(each.stop_process() for each in self._open.values()))

    @asynccontextmanager
    async def _use_temp_conversation(self, agent: LocalAgent) -> AsyncIterator[Conversation]:
        root = self._directory / f"probe-{secrets.token_hex(8)}"
        root.mkdir()
        self._probe_roots.add(root)
        conversation = Conversation(agent, root)
        try:
            yield conversation
        finally:
            try:
                await conversation.stop_process()
                await asyncio.to_thread(remove_paths, [root], self._directory)
            finally:
                self._probe_roots.remove(root)

    async def _detach_if_matching(self, root: Path, predicate: Callable[[Path], bool]) -> Path | None:
        """Rename `root`, and return its new path. The next purge deletes it if this one is interrupted."""
        async with self._lock:
            conversation = self._open.get(root.name)
            is_in_use = root in self._probe_roots or (conversation and conversation.idle_since is None)
            if is_in_use or not await asyncio.to_thread(predicate, root):
                return None
            await self._close_conversation(root.name)
            return await asyncio.to_thread(root.rename, root.with_name(f"expired-{secrets.token_hex(8)}"))

    async def _evict_idle_conversations(self, agent: LocalAgent) -> None:
        siblings = {key: each for key, each in self._open.items() if each.agent.name == agent.name}
        idle = sorted((each.idle_since, key) for key, each in siblings.items() if each.idle_since is not None)
        for _, conversation_id in idle[: max(len(siblings) + 1 - agent.max_processes, 0)]:
            await self._close_conversation(conversation_id)

    async def _close_conversation(self, conversation_id: str) -> None:
        if conversation := self._open.get(conversation_id):
            await conversation.stop_process()
            del self._open[conversation_id]


def _check_shared_paths(agent: LocalAgent, conversations_directory: Path) -> None:
    """The bridge cannot check this, because it does not know the directory of a separate host."""
    for path in list_shared_paths(agent):
        if conversations_directory.is_relative_to(path) or path.is_relative_to(conversations_directory):
            raise AgentUnusable(
                "The agent's settings would expose other conversations",
                f"{path} overlaps {conversations_directory}. Move one of them",
            )


async def _run_to_completion(launch: Launch) -> None:
    process = await ChildProcess.spawn(launch)
    await process.stop(SANDBOX_CHECK_TIMEOUT)
    if process.exit_status != 0:
        raise HostError("The agent's sandbox is unavailable", process.format_diagnostics())
