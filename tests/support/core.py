"""The real core and a real database with any backend, on the reactor or on a fake clock."""

import asyncio
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry
from twisted.internet.defer import maybeDeferred
from twisted.python.failure import Failure

from bridge.config.live import LiveConfig
from bridge.config.snapshot import Project, Snapshot
from bridge.protocol.agent import AgentInfo
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import AgentNotFound
from bridge.protocol.model import Message, Part, Role
from bridge.protocol.requests import SendConfiguration, SendRequest
from bridge.store.cipher import SecretCipher
from bridge.store.database import Database
from bridge.store.executor import ThreadExecutor
from bridge.store.opening import create_engine, open_store
from bridge.tasks.backend import Backend
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.service import TaskService
from tests.support.reactor import reactor

AGENT = AgentRef("demo", "echo")
ALICE = Caller("key:alice", "alice")
BOB = Caller("key:bob", "bob")
SNAPSHOT = Snapshot(projects=(Project(slug="demo"),))


class InlineExecutor:
    """Runs SQL synchronously, and runs callbacks when the fake clock is next advanced, even by 0."""

    def __init__(self, clock):
        self._clock = clock
        self._is_stopped = False

    def submit_write(self, job):
        if not self._is_stopped:
            job()

    submit_read = submit_write

    def call_soon(self, callback):
        self._clock.callLater(0, lambda: self._is_stopped or callback())

    call_from_thread = call_soon

    def stop(self):
        self._is_stopped = True


def get_result(clock, awaitable):
    """Return the result of `awaitable`, which must complete when `clock` advances by 0."""
    results = []
    maybeDeferred(lambda: awaitable).addBoth(results.append)
    clock.advance(0)
    assert results, "the awaitable did not complete after clock.advance(0)"
    if isinstance(results[0], Failure):
        results[0].raiseException()
    return results[0]


async def echo_message(turn):
    turn.complete(f"echo: {get_text(turn.message)}")


class ScriptedBackend(Backend):
    """Runs `script(turn)`. Each agent has one slot. All agents exist except the slugs in `missing`."""

    name = "scripted"

    def __init__(self, script=echo_message, missing=("missing",)):
        self.script = script
        self.missing = missing
        self.turns = []

    async def describe_agent(self, snapshot, caller, agent):
        if agent.slug in self.missing:
            raise AgentNotFound.from_name(agent)
        return AgentInfo(agent, agent.slug, "A scripted agent")

    async def list_agents(self, snapshot, caller):
        return [await self.describe_agent(snapshot, caller, AGENT)]

    async def route_message(self, snapshot, caller, agent, message, *, context_chosen):
        await self.describe_agent(snapshot, caller, agent)
        return str(agent)

    async def run_turn(self, turn):
        self.turns.append(turn)
        await self.script(turn)


@dataclass
class Core:
    service: TaskService
    db: Database
    cipher: SecretCipher
    config: LiveConfig
    registry: CollectorRegistry
    backend: object
    executor: object

    async def stop(self):
        await self.service.stop()
        await self.db.close()

    def simulate_crash(self):
        """On a fake clock, stop all reads, writes and notifications, as SIGKILL would."""
        self.executor.stop()
        self.db.engine.close()


async def allow_any_address(url):
    pass


async def make_core(
    backend, snapshot=SNAPSHOT, *, directory, clock=None, guard=allow_any_address, database=None
):
    """Await this in the reactor (`call_in_reactor`), or pass a fake `clock` and use `get_result`.

    `backend` may be a list, or a function of (db, config, registry), for a backend that needs them.
    """
    executor = InlineExecutor(clock) if clock else ThreadExecutor(asyncio.get_running_loop())
    clock = clock or reactor
    engine = create_engine(database or str(Path(directory) / "state.db"))
    db, cipher = await open_store(engine, Path(directory) / "state.key", executor, clock)
    config, registry = LiveConfig(snapshot), CollectorRegistry()
    if callable(backend):
        backend = backend(db, config, registry)
    backends = backend if isinstance(backend, list) else [backend]
    service = TaskService(db, cipher, BackendRegistry(backends), config, guard, clock, registry)
    await service.start()
    return Core(service, db, cipher, config, registry, backend, executor)


def build_send_request(text, *, wait=True, webhook=None, **message_fields):
    configuration = SendConfiguration(return_immediately=not wait, task_push_notification_config=webhook)
    return SendRequest(Message(Role.USER, [Part(text)], **message_fields), configuration)


def get_text(container):
    """Return the text of a message or artifact, or of all artifacts of a task."""
    if hasattr(container, "artifacts"):
        return "".join(get_text(artifact) for artifact in container.artifacts)
    return "".join(part.text or "" for part in container.parts)
