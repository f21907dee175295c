"""Reads the state of the slots and pools, and of their queues."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

import msgspec

from bridge.admin.model import SlotPhase, SlotSummary
from bridge.admin.times import convert_to_wall_time
from bridge.store.pools import decode_pool
from bridge.store.rows import Phase
from bridge.store.slots import split_slot_key
from bridge.store.transaction import Transaction
from bridge.tasks.outage import Outage

# This backend's turn keeps its slot after an input request, which is always for an approval.
_LOCAL_BACKEND_NAME = "local"
_PHASE_NAMES: dict[str, SlotPhase] = {
    Phase.FREE: "free",
    Phase.RUNNING: "running",
    Phase.RESERVED: "reserved",
}


class SlotRow(NamedTuple):
    summary: SlotSummary
    # Empty unless the row is a pool with members.
    member_keys: tuple[str, ...] = ()
    queue_length: int = 0
    # The pool of the slot's latest turn.
    last_pool_key: str | None = None


class QueueState(NamedTuple):
    """Each member is keyed by the stored key of a slot or pool."""

    slots: dict[str, SlotRow]
    suspended_counts: Counter[str]
    # By queue target.
    oldest_queued_at: dict[str, int]

    def get_slot_row(self, key: str) -> SlotRow:
        return self.slots.get(key) or SlotRow(SlotSummary(split_slot_key(key)[1], "free", is_paused=False))

    def count_waiting_tasks(self, key: str) -> int:
        return self.get_slot_row(key).queue_length + self.suspended_counts[key]

    def find_oldest_time(self, keys: Iterable[str]) -> int | None:
        return min((self.oldest_queued_at[key] for key in keys if key in self.oldest_queued_at), default=None)


def read_slots(txn: Transaction, condition: str = "1 = 1", *params: object) -> dict[str, SlotRow]:
    """Return the slots and pools that are occupied, paused or have a queue, and match `condition`."""
    slots = {}
    sql = f"""SELECT name, phase, paused_at, task_id, since, holder, outage, members, waiting, last_pool
        FROM bridge_lanes WHERE is_active = 1 AND {condition}"""
    for row in txn.fetch_all(sql, *params):
        key, phase, paused_at, task_id, started_at, replica, outage = row[:7]
        members, queue_length, last_pool_key = row[7:]
        summary = SlotSummary(
            name=split_slot_key(key)[1],
            phase=_get_phase_name(key, phase),
            is_paused=bool(paused_at),
            task_id=task_id or "",
            started_at=convert_to_wall_time(txn, started_at) if task_id else None,
            replica=replica or "",
            outage=_get_outage_reason(outage),
        )
        member_keys = decode_pool(members).slot_keys if members else ()
        slots[key] = SlotRow(summary, member_keys, queue_length, last_pool_key)
    return slots


def read_queue_state(txn: Transaction) -> QueueState:
    slots, suspended_counts = read_slots(txn), Counter[str]()
    oldest_times: dict[str, int] = dict(
        txn.fetch_all("SELECT target, min(queued_at) FROM bridge_queue WHERE queued_at > 0 GROUP BY target")
    )
    for key, count, suspended_at in txn.fetch_all(
        "SELECT lane, count(*), min(suspended_at) FROM bridge_suspended_turns GROUP BY lane"
    ):
        suspended_counts[key] = count
        oldest_times[key] = min(suspended_at, oldest_times.get(key, suspended_at))
    return QueueState(
        slots, suspended_counts, {key: convert_to_wall_time(txn, time) for key, time in oldest_times.items()}
    )


def _get_phase_name(slot_key: str, phase: str) -> SlotPhase:
    if phase == Phase.INPUT_REQUIRED and split_slot_key(slot_key)[0] == _LOCAL_BACKEND_NAME:
        return "awaiting-approval"
    return _PHASE_NAMES.get(phase, "draining")


def _get_outage_reason(encoded_outage: bytes | None) -> str:
    outage = encoded_outage and msgspec.json.decode(encoded_outage, type=Outage)
    return outage.reason if outage and outage.ended_at is None else ""
