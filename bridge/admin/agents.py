"""Joins the state of slots and pools with the agents that the backends serve."""

from collections.abc import Iterator
from contextlib import suppress
from math import inf
from typing import Any

from bridge.admin.errors import AdminError
from bridge.admin.model import AgentSummary, SlotSummary, Usage
from bridge.admin.pacing import collect_in_slices
from bridge.admin.queue_state import QueueState
from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import A2AError
from bridge.scheduling.coroutines import run_with_timeout
from bridge.store.slots import join_slot_key, split_slot_key
from bridge.tasks.backend_registry import BackendRegistry

# For the backends' lists of agents, in seconds.
LISTING_TIMEOUT = 2
LISTING_TTL = 10

_LISTING_CALLER = Caller("admin", "admin")


class AgentDirectory:
    """Maps between agents' names and stored keys. A key that no URL names is shown without its prefix."""

    def __init__(self, backends: BackendRegistry, clock: Any) -> None:
        self._backends = backends
        self._clock = clock
        self._listed_names: list[str] = []
        # By slot key.
        self._inactive_states: dict[str, str] = {}
        self._listed_at = -inf
        # Whether the last attempt to list the agents succeeded.
        self._is_complete = False

    async def refresh_names(self, snapshot: Snapshot, max_age: float = LISTING_TTL) -> None:
        """During an outage, the previous names remain."""
        if self._clock.seconds() < self._listed_at + max_age:
            return
        self._listed_at, is_complete = self._clock.seconds(), False
        with suppress(A2AError, TimeoutError):
            listing = self._backends.list_agents(snapshot, _LISTING_CALLER)
            infos = await run_with_timeout(self._clock, LISTING_TIMEOUT, listing)
            self._listed_names, is_complete = [str(info.ref) for info in infos], True
            states = self._backends.list_inactive_agents(snapshot)
            self._inactive_states = await run_with_timeout(self._clock, LISTING_TIMEOUT, states)
        self._is_complete = is_complete

    def find_agent(
        self, snapshot: Snapshot, summaries: dict[str, AgentSummary], name: str
    ) -> tuple[str, AgentSummary] | None:
        """Return the key and state of `name`. While agents cannot be listed, any exposed name exists."""
        for key, summary in summaries.items():
            if name in (summary.name, split_slot_key(key)[1]):
                return key, summary
        for key, summary in summaries.items():
            for member in summary.slots:
                if member.name == name:
                    return join_slot_key(split_slot_key(key)[0], name), AgentSummary(name, slots=[member])
        unlisted_key = None if self._is_complete else self._find_key(snapshot, name)
        return (unlisted_key, AgentSummary(name)) if unlisted_key else None

    def check_key_scope(self, snapshot: Snapshot, entry: str) -> None:
        """Raise `AdminError` unless `entry` is a project or an exposed agent."""
        if "/" in entry:
            if not self._backends.is_exposed(snapshot, AgentRef.parse(entry)):
                raise AdminError(f"The agent {entry} is not exposed. `admin agents` lists those that are")
        elif not (snapshot.find_project(entry) or any(n.startswith(f"{entry}/") for n in self._listed_names)):
            raise AdminError(
                f"There is no project {entry}. Write an agent as project/agent{self.suggest_names(entry)}"
            )

    def suggest_names(self, slug: str) -> str:
        names = [name for name in self._listed_names if name.endswith(f"/{slug}")]
        return f", such as {' or '.join(names)}" if names else ""

    def omit_unexposed_members(self, snapshot: Snapshot, agents: list[AgentSummary]) -> list[AgentSummary]:
        """An unexposed member is listed only under its pool, unless tasks wait in its own queue."""
        member_names = {slot.name for agent in agents if agent.is_pool for slot in agent.slots}
        return [
            agent
            for agent in agents
            if agent.name not in member_names or agent.waiting_count or self._find_key(snapshot, agent.name)
        ]

    def _find_key(self, snapshot: Snapshot, name: str) -> str | None:
        agent = AgentRef.parse(name)
        is_exposed = str(agent) == name and self._backends.is_exposed(snapshot, agent)
        return self._backends.get_pool_key(snapshot, agent) if is_exposed else None

    async def build_summaries(
        self, snapshot: Snapshot, state: QueueState, usage_by_name: dict[str, Usage]
    ) -> dict[str, AgentSummary]:
        """Return the agents by stored key, in the order of their names."""
        named_keys = (
            (self._find_key(snapshot, name), name)
            for name in dict.fromkeys((*usage_by_name, *self._listed_names))
        )
        names = {key: name for key, name in await collect_in_slices(self._clock, named_keys) if key}
        child_keys_by_parent = await self._group_child_pool_keys(snapshot, state)
        summaries = await collect_in_slices(
            self._clock, self._iter_summaries(snapshot, state, usage_by_name, names, child_keys_by_parent)
        )
        return dict(sorted(summaries, key=lambda item: item[1].name))

    def _iter_summaries(
        self,
        snapshot: Snapshot,
        state: QueueState,
        usage_by_name: dict[str, Usage],
        names: dict[str, str],
        child_keys_by_parent: dict[str, set[str]],
    ) -> Iterator[tuple[str, AgentSummary]]:
        for key in {*names, *state.slots, *state.suspended_counts}:
            name, row = names.get(key) or split_slot_key(key)[1], state.get_slot_row(key)
            pool = self._backends.get_pool(snapshot, key)
            member_keys = pool.slot_keys if pool else row.member_keys
            waiting_count = state.count_waiting_tasks(key)
            # A parent, such as a pool with `isolation: caller`, shows the totals of its child pools.
            child_keys = child_keys_by_parent.get(key, set())
            is_parent = (
                not pool and key in names and bool(child_keys or snapshot.find_pool(AgentRef.parse(name)))
            )
            if is_parent:
                member_keys = tuple(
                    sorted(each for each, slot in state.slots.items() if slot.last_pool_key in child_keys)
                )
                waiting_count += sum(state.count_waiting_tasks(child_key) for child_key in child_keys)
            slot_keys = member_keys if member_keys or is_parent else (key,)
            queue_keys = key, *member_keys, *child_keys
            summary = AgentSummary(
                name=name,
                is_pool=bool(member_keys) or is_parent,
                is_paused=row.summary.is_paused,
                slots=[self._build_slot_summary(state, slot_key) for slot_key in slot_keys],
                waiting_count=waiting_count,
                oldest_queued_at=state.find_oldest_time(queue_keys) if waiting_count else None,
                usage=usage_by_name.get(name) or Usage(),
            )
            yield key, summary

    async def _group_child_pool_keys(self, snapshot: Snapshot, state: QueueState) -> dict[str, set[str]]:
        """Return the keys of the active pools that have a parent, by the parent's key."""
        keys = {*state.slots, *state.suspended_counts, *(row.last_pool_key for row in state.slots.values())}
        keyed_pools = ((key, self._backends.get_pool(snapshot, key)) for key in keys if key)
        child_keys_by_parent: dict[str, set[str]] = {}
        for key, pool in await collect_in_slices(self._clock, keyed_pools):
            if pool and pool.parent_key:
                child_keys_by_parent.setdefault(pool.parent_key, set()).add(key)
        return child_keys_by_parent

    def _build_slot_summary(self, state: QueueState, key: str) -> SlotSummary:
        summary = state.get_slot_row(key).summary
        summary.inactive_state = self._inactive_states.get(key, "")
        return summary
