"""Routes each request to a backend by its project, and each turn by its slot key."""

from collections.abc import Coroutine, Sequence
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from bridge.config.snapshot import Snapshot
from bridge.protocol.agent import AgentInfo
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import A2AError, AgentNotFound, Unavailable
from bridge.protocol.media_types import check_media_types
from bridge.protocol.model import Message
from bridge.store.dispatch import Claim, PreparedTurn
from bridge.store.pools import MAX_CACHED_POOLS
from bridge.store.rows import Pool
from bridge.store.slots import join_slot_key, split_slot_key
from bridge.tasks.backend import Backend, Readiness
from bridge.tasks.turn import Turn

MAX_CACHED_PROJECTS = 256


class BackendRegistry:
    def __init__(self, backends: Sequence[Backend]) -> None:
        self._backends = {backend.name: backend for backend in backends}
        self._find_backend = lru_cache(MAX_CACHED_PROJECTS)(partial(_find_backend, backends))
        assert len(self._backends) == len(backends), "backend names must be unique"

    def start(self) -> None:
        for backend in self._backends.values():
            backend.start()

    async def stop(self) -> None:
        for backend in reversed(self._backends.values()):
            await backend.stop()

    async def get_health(self) -> Readiness:
        """Ready if any backend is, since that backend's agents can be served."""
        results = [await backend.get_health() for backend in self._backends.values()]
        details = {key: text for result in results for key, text in result.details.items()}
        return Readiness(any(result.ready for result in results), details)

    def is_exposed(self, snapshot: Snapshot, agent: AgentRef) -> bool:
        backend = self._find_backend(agent.project)
        return backend is not None and backend.is_exposed(snapshot, agent)

    def can_use_agent(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> bool:
        return self.is_exposed(snapshot, agent) and caller.can_use_agent(agent)

    async def describe_agent(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> AgentInfo:
        backend = self._get_backend(snapshot, caller, agent)
        info = await backend.describe_agent(snapshot, caller, agent)
        return replace(info, input_modes=backend.get_input_modes(snapshot, agent))

    async def list_agents(self, snapshot: Snapshot, caller: Caller) -> list[AgentInfo]:
        """A backend's error is raised only if no other backend has an agent for `caller`."""
        agents: list[AgentInfo] = []
        errors: list[A2AError] = []
        for backend in self._backends.values():
            try:
                agents += [
                    replace(info, input_modes=backend.get_input_modes(snapshot, info.ref))
                    for info in await backend.list_agents(snapshot, caller)
                    if self._find_backend(info.ref.project) is backend
                    and self.can_use_agent(snapshot, caller, info.ref)
                ]
            except A2AError as error:
                errors.append(error)
        if errors and not agents:
            raise errors[0]
        return agents

    async def list_inactive_agents(self, snapshot: Snapshot) -> dict[str, str]:
        """The returned slot keys have the backend's name as their prefix."""
        return {
            join_slot_key(name, key): state
            for name, backend in self._backends.items()
            for key, state in (await backend.list_inactive_agents(snapshot)).items()
        }

    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str | Message:
        """Return the stored slot key, which has the backend's name as its prefix, or a direct reply."""
        backend = self._get_backend(snapshot, caller, agent)
        check_media_types(message.parts, backend.get_input_modes(snapshot, agent))
        route = await backend.route_message(snapshot, caller, agent, message, context_chosen=context_chosen)
        return route if isinstance(route, Message) else join_slot_key(backend.name, route)

    def get_pool(self, snapshot: Snapshot, pool_key: str) -> Pool | None:
        """Both `pool_key` and the returned slot keys have the backend's name as their prefix."""
        name, local_key = split_slot_key(pool_key)
        backend = self._backends.get(name)
        pool = backend.get_pool(snapshot, local_key) if backend else None
        return pool and _prefix_slot_keys(name, local_key, pool)

    def get_pool_key(self, snapshot: Snapshot, agent: AgentRef) -> str | None:
        """Return the stored key of the slot or pool that operators pause `agent` by."""
        backend = self._find_backend(agent.project)
        return join_slot_key(backend.name, backend.get_pool_key(snapshot, agent)) if backend else None

    def prepare_turn(self, claim: Claim, caller: Caller) -> PreparedTurn | None:
        backend = self._backends.get(split_slot_key(claim.slot.key)[0])
        return backend.prepare_turn(claim, caller) if backend else None

    def run_turn(self, turn: Turn) -> Coroutine[Any, Any, None]:
        """Route by the slot key, so that no backend receives a checkpoint that another one wrote."""
        name, _ = split_slot_key(turn.slot_key)
        if (backend := self._backends.get(name)) is None:
            raise Unavailable(f"This task belongs to the backend {name}, which this bridge does not run")
        return backend.run_turn(turn)

    def _get_backend(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> Backend:
        backend = self._find_backend(agent.project)
        if backend is None or not (backend.is_exposed(snapshot, agent) and caller.can_use_agent(agent)):
            raise AgentNotFound.from_name(agent)
        return backend


def _find_backend(backends: Sequence[Backend], project: str) -> Backend | None:
    return next((backend for backend in backends if backend.has_project(project)), None)


@lru_cache(maxsize=MAX_CACHED_POOLS)
def _prefix_slot_keys(backend_name: str, pool_key: str, pool: Pool) -> Pool:
    if not pool.slot_keys or pool_key in pool.slot_keys:
        raise ValueError(f"The pool {pool_key} needs slot keys other than its own, but has {pool.slot_keys}")
    slot_keys = tuple(join_slot_key(backend_name, key) for key in dict.fromkeys(pool.slot_keys))
    parent_key = pool.parent_key and join_slot_key(backend_name, pool.parent_key)
    return replace(pool, slot_keys=slot_keys, parent_key=parent_key)
