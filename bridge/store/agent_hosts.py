"""The agent hosts of a PostgreSQL installation: which replica reaches each, and what callers spent there."""

from typing import NamedTuple

import msgspec

from bridge.store import rows
from bridge.store.ids import get_random_bytes
from bridge.store.transaction import Transaction

# The payload is the receiving replica's id, the new lease and the slot key, separated by spaces.
LEASE_TRANSFERRED = "transfer"
_DAY_MS = 24 * 3600 * 1000


class Host(NamedTuple):
    # `max_processes` by agent name.
    process_counts: dict[str, int]
    # The store time of its replica's last report.
    seen_at: int
    # Empty unless that replica is running.
    replica: str


def read_hosts(txn: Transaction) -> dict[str, Host]:
    sql = """SELECT h.id, h.process_counts, h.seen_at, r.id FROM bridge_agent_hosts h
        LEFT JOIN bridge_replicas r ON r.id = h.replica AND r.expires_at >= ?"""
    return {
        host_id: Host(msgspec.json.decode(process_counts), seen_at, replica or "")
        for host_id, process_counts, seen_at, replica in txn.fetch_all(sql, txn.now)
    }


def save_host(txn: Transaction, host_id: str, process_counts: dict[str, int]) -> None:
    txn.buffer_statement(
        """INSERT INTO bridge_agent_hosts VALUES (?, ?, ?, ?) ON CONFLICT (id) DO UPDATE SET
        replica = excluded.replica, process_counts = excluded.process_counts, seen_at = excluded.seen_at""",
        *(host_id, txn.replica, msgspec.json.encode(process_counts).decode(), txn.now),
    )


def delete_host(txn: Transaction, host_id: str) -> None:
    txn.buffer_statement("DELETE FROM bridge_agent_hosts WHERE id = ?", host_id)


def rebind_contexts(txn: Transaction, old_slot_key: str, new_slot_key: str) -> None:
    """Their pool must be locked. Call before its members change, which retargets its queued turns."""
    txn.buffer_statement("UPDATE bridge_contexts SET slot = ? WHERE slot = ?", new_slot_key, old_slot_key)


def transfer_lease(txn: Transaction, slot_key: str, task_id: str, replica: str) -> None:
    """Give this replica's turn to `replica`. If the notification is lost, its heartbeat finds the turn."""
    slot = rows.get_slot(txn, slot_key)
    if (slot.lease_owner, slot.task_id) == (txn.replica, task_id):
        slot.lease_owner, slot.lease = replica, get_random_bytes(8).hex()
        rows.save_slot(txn, slot)
        txn.notify_all(LEASE_TRANSFERRED, f"{replica} {slot.lease} {slot_key}")


def save_daily_cost(txn: Transaction, agent: str, owner: str, host_id: str, cost: float) -> None:
    """`cost` is that host's total for the current UTC day, so a repeated write changes nothing."""
    day = txn.wall_time // _DAY_MS
    txn.buffer_statement("DELETE FROM bridge_daily_costs WHERE day < ? AND host_id = ?", day, host_id)
    txn.buffer_statement(
        """INSERT INTO bridge_daily_costs VALUES (?, ?, ?, ?, ?) ON CONFLICT (day, agent, owner, host_id)
        DO UPDATE SET cost = excluded.cost""",
        *(day, agent, owner, host_id, repr(cost)),
    )


def read_remote_cost(txn: Transaction, agent: str, owner: str, host_id: str) -> float:
    """Return today's total on all hosts but `host_id`."""
    sql = "SELECT cost FROM bridge_daily_costs WHERE day = ? AND agent = ? AND owner = ? AND host_id <> ?"
    return sum(float(cost) for (cost,) in txn.fetch_all(sql, txn.wall_time // _DAY_MS, agent, owner, host_id))
