"""Records of the agents that the bridge has provisioned on the Hub, with their owner and last use."""

from typing import Literal

from bridge.config.snapshot import Provisioning
from bridge.protocol.caller import AgentRef
from bridge.store.transaction import Transaction

# The interval between checks of an idle agent, and the TTL of the lock that blocks its tasks during one.
RECHECK_INTERVAL_MS = 5 * 60 * 1000
LOCK_TTL_MS = 2 * 60 * 1000

# The `checked_at` of an agent that the bridge has suspended. It is checked again only for deletion.
SUSPENDED = 2**62
# The owner of a shared pool's member. `max_agents` limits those, so they count towards no quota.
POOL_OWNER = ""
TOTAL_QUOTA = "total_agents_per_project"

_KEY_CONDITION = "project = ? AND slug = ?"
_INSERT_RECORD = """INSERT INTO bridge_provisions (project, slug, owner, used_at, checked_at, locked_until)
    VALUES (?, ?, ?, ?, 0, 0)"""


def find_context_slot(txn: Transaction, owner: str, agent: AgentRef, context_id: str) -> str:
    row = txn.fetch_one(
        """SELECT lane FROM bridge_tasks WHERE owner = ? AND agent = ? AND context_id = ?
        ORDER BY updated_at DESC LIMIT 1""",
        owner,
        str(agent),
        context_id,
    )
    return str(row[0]) if row else ""


def has_records(txn: Transaction, project: str) -> bool:
    return txn.fetch_one("SELECT 1 FROM bridge_provisions WHERE project = ? LIMIT 1", project) is not None


def find_exceeded_quota(txn: Transaction, agent: AgentRef, owner: str, limits: Provisioning) -> str:
    """Return the name of the quota that running `agent` would exceed, or an empty string."""
    if owner == POOL_OWNER:
        return ""
    is_running = f"checked_at != {SUSPENDED}"
    [(total_count, project_count, caller_count)] = txn.fetch_all(
        f"""SELECT count(*), count(*) FILTER (WHERE {is_running}),
        count(*) FILTER (WHERE {is_running} AND owner = ?)
        FROM bridge_provisions WHERE project = ? AND slug != ? AND owner != ?""",
        owner,
        *agent,
        POOL_OWNER,
    )
    if 0 < limits.total_agents_per_project <= total_count:
        return TOTAL_QUOTA
    if 0 < limits.agents_per_caller <= caller_count:
        return "agents_per_caller"
    return "agents_per_project" if 0 < limits.agents_per_project <= project_count else ""


def claim_agent(txn: Transaction, agent: AgentRef, owner: str, limits: Provisioning) -> str:
    """Record `agent` for `owner` unless it exceeds a quota. Return that quota's name, or an empty string."""
    txn.acquire_lock(f"provision quota {agent.project}")
    _lock_record(txn, agent)
    quota_name = find_exceeded_quota(txn, agent, owner, limits)
    if not quota_name:
        txn.execute(
            f"""{_INSERT_RECORD} ON CONFLICT (project, slug)
            DO UPDATE SET owner = excluded.owner, used_at = excluded.used_at, checked_at = 0""",
            *agent,
            owner,
            txn.now + LOCK_TTL_MS,
        )
    return quota_name


def find_suspended_owner(txn: Transaction, agent: AgentRef) -> str | None:
    sql = f"SELECT owner FROM bridge_provisions WHERE {_KEY_CONDITION} AND checked_at = {SUSPENDED}"
    row = txn.fetch_one(sql, *agent)
    return row[0] if row else None


def list_suspendable_agents(txn: Transaction, project: str, owner: str | None, limit: int) -> list[AgentRef]:
    """Return the running agents with no turn, least recently used first. `owner` None matches any caller."""
    rows = txn.fetch_all(
        f"""SELECT slug FROM bridge_provisions WHERE project = ? AND owner {"=" if owner else "!="} ?
        AND used_at <= ? AND checked_at != {SUSPENDED} ORDER BY used_at LIMIT ?""",
        project,
        owner or POOL_OWNER,
        txn.now,
        limit,
    )
    return [AgentRef(project, slug) for (slug,) in rows]


def lock_unused_agent(txn: Transaction, agent: AgentRef, is_pool_member: bool) -> bool:
    """Return False if `agent` is in use or locked. A pool member's record is created if it is missing."""
    _lock_record(txn, agent)
    if is_pool_member:
        txn.execute(f"{_INSERT_RECORD} ON CONFLICT DO NOTHING", *agent, POOL_OWNER, txn.now)
    return bool(
        txn.execute(
            f"""UPDATE bridge_provisions SET locked_until = ?, checked_at = ?
            WHERE {_KEY_CONDITION} AND used_at <= ? AND locked_until <= ?""",
            *(txn.now + LOCK_TTL_MS, txn.now, *agent, txn.now, txn.now),
        )
    )


def reserve_agent(
    txn: Transaction, agent: AgentRef, duration: float
) -> Literal["reserved", "locked", "unknown"]:
    """Mark `agent` as in use for `duration` seconds. It is locked while being suspended or deleted."""
    _lock_record(txn, agent)
    row = txn.fetch_one(f"SELECT locked_until FROM bridge_provisions WHERE {_KEY_CONDITION}", *agent)
    if row is None:
        return "unknown"
    reserved_until = txn.now + int(duration * 1000)
    txn.buffer_statement(
        f"UPDATE bridge_provisions SET used_at = ?, checked_at = 0 WHERE {_KEY_CONDITION}",
        reserved_until,
        *agent,
    )
    return "locked" if row[0] > txn.now else "reserved"


def lock_idle_agent(
    txn: Transaction, idle_timeout: float, delete_after: float = 0
) -> tuple[AgentRef, float] | None:
    """Lock one agent that has been unused for `idle_timeout` seconds. Return it and its idle time."""
    sql = f"""SELECT project, slug, used_at FROM bridge_provisions WHERE used_at <= ?
        AND (checked_at <= ? OR (checked_at = {SUSPENDED} AND used_at <= ?)) ORDER BY checked_at LIMIT 1"""
    delete_before = txn.now - int(delete_after * 1000) if delete_after else -1
    params = txn.now - int(idle_timeout * 1000), txn.now - RECHECK_INTERVAL_MS, delete_before
    row = txn.fetch_one(sql, *params)
    if row is None:
        return None
    agent = AgentRef(row[0], row[1])
    _lock_record(txn, agent)
    if txn.fetch_one(sql, *params) != row:  # another replica changed the record before it was locked
        return lock_idle_agent(txn, idle_timeout, delete_after)
    txn.execute(
        f"UPDATE bridge_provisions SET checked_at = ?, locked_until = ? WHERE {_KEY_CONDITION}",
        txn.now,
        txn.now + LOCK_TTL_MS,
        *agent,
    )
    return agent, (txn.now - row[2]) / 1000


def unlock_agent(txn: Transaction, agent: AgentRef, is_deleted: bool, is_suspended: bool = False) -> None:
    _lock_record(txn, agent)
    txn.execute(f"UPDATE bridge_provisions SET locked_until = 0 WHERE {_KEY_CONDITION}", *agent)
    if is_deleted:
        delete_record_if_unused(txn, agent)
    elif is_suspended:
        sql = f"UPDATE bridge_provisions SET checked_at = {SUSPENDED} WHERE {_KEY_CONDITION} AND used_at <= ?"
        txn.execute(sql, *agent, txn.now)


def delete_record(txn: Transaction, agent: AgentRef) -> None:
    _lock_record(txn, agent)
    txn.execute(f"DELETE FROM bridge_provisions WHERE {_KEY_CONDITION}", *agent)


def list_unused_agents(txn: Transaction, project: str, owner: str, limit: int) -> list[AgentRef]:
    query = "SELECT slug FROM bridge_provisions WHERE project = ? AND owner = ? AND used_at <= ?"
    rows = txn.fetch_all(query + " ORDER BY used_at LIMIT ?", project, owner, txn.now, limit)
    return [AgentRef(project, slug) for (slug,) in rows]


def delete_record_if_unused(txn: Transaction, agent: AgentRef) -> None:
    """Keep the record if `agent` is in use, because a turn may be recreating the agent."""
    _lock_record(txn, agent)
    txn.execute(f"DELETE FROM bridge_provisions WHERE {_KEY_CONDITION} AND used_at <= ?", *agent, txn.now)


def _lock_record(txn: Transaction, agent: AgentRef) -> None:
    txn.acquire_lock(f"provision {agent}")
