"""The keys of pools, and the names of their members. See docs/pools.md."""

import hashlib
import re
from functools import lru_cache

from bridge.config.snapshot import AgentPool, Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.store.pools import MAX_CACHED_POOLS
from bridge.store.rows import Pool
from bridge.tasks.turn import Turn

MEMBER_PREFIX = "a2a-pool-"
_KEY_INFIX = "/pool/"


def build_pool_key(ref: AgentRef, caller: Caller | None = None) -> str:
    """Pass `caller` for a pool with `isolation: caller`."""
    key = f"{ref.project}{_KEY_INFIX}{ref.slug}"
    return f"{key}/{_hash_text(caller.id)}" if caller else key


def is_pool_key(key: str) -> bool:
    return _KEY_INFIX in key


def format_agent_name(turn: Turn) -> str:
    """Return the words that follow "the agent" in a status. Callers do not see the names of members."""
    return f"in the pool {turn.agent.slug}" if is_pool_key(turn.pool_key) else turn.agent.slug


def find_members(snapshot: Snapshot, pool_key: str) -> Pool | None:
    project, _, suffix = pool_key.partition(_KEY_INFIX)
    name, _, caller_hash = suffix.partition("/")
    pool = name and snapshot.find_pool(AgentRef(project, name))
    if not pool:
        return None
    # With `isolation: caller`, the key without a caller has no members. It is the parent of the others.
    if pool.isolation == "caller" and not caller_hash:
        return None
    return _build_members(project, pool_key, pool)


def list_minimum_members(snapshot: Snapshot) -> dict[AgentRef, str]:
    """Return the template of each member that `min_agents` keeps running."""
    return {
        AgentRef.parse(slot_key): pool.template
        for project in snapshot.projects
        for pool in project.pools
        for slot_key in _build_members(
            project.slug, build_pool_key(AgentRef(project.slug, pool.name)), pool
        ).slot_keys[: pool.min_agents]
    }


@lru_cache(maxsize=MAX_CACHED_POOLS)
def _build_members(project: str, pool_key: str, pool: AgentPool) -> Pool:
    if not pool.template:
        return Pool(tuple(f"{project}/{slug}" for slug in pool.agents))
    parent_key = build_pool_key(AgentRef(project, pool.name)) if pool.isolation == "caller" else ""
    # A Hub allows 63 characters, and collapses consecutive hyphens.
    prefix = re.sub("-+", "-", f"{MEMBER_PREFIX}{pool.name[:20]}-{_hash_text(pool_key)}-")
    slot_keys = tuple(f"{project}/{prefix}{index}" for index in range(pool.max_agents or 0))
    return Pool(slot_keys, fills_in_order=True, parent_key=parent_key)


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
