"""Records which conversations had a task erased, so that a backend can delete its own files for them.

The absence of tasks is not evidence of an erasure: the store may be new, or restored from an older backup.
"""

import hashlib
from collections.abc import Iterable, Sequence
from itertools import batched

import msgspec

from bridge.protocol.caller import AgentRef
from bridge.store.dialect import Row
from bridge.store.transaction import Transaction

MAX_IDS_PER_QUERY = 512


def hash_conversation_key(agent_name: str, caller_id: str, context_id: str) -> str:
    """The result names the conversation's directory, so it must not change."""
    return hashlib.sha256(msgspec.json.encode([agent_name, caller_id, context_id])).hexdigest()[:32]


def read_conversation_ids(txn: Transaction, task_ids: Sequence[str]) -> set[str]:
    match, params = txn.dialect.match_any(task_ids)
    sql = f"SELECT agent, owner, context_id FROM bridge_tasks WHERE id {match}"
    return _hash_task_rows(txn.fetch_all(sql, *params))


def record_erasures(txn: Transaction, conversation_ids: set[str]) -> None:
    for conversation_id in sorted(conversation_ids):
        txn.buffer_statement(
            """INSERT INTO bridge_erased_conversations VALUES (?, ?)
            ON CONFLICT (id) DO UPDATE SET erased_at = excluded.erased_at""",
            conversation_id,
            txn.now,
        )


def find_erased_conversations(txn: Transaction, ids: Iterable[str], agent_patterns: list[str]) -> set[str]:
    """Return those of `ids` that had a task erased and have none left.

    `agent_patterns` are LIKE patterns that match the agents of all of `ids`.
    """
    erased_ids: set[str] = set()
    for batch in batched(ids, MAX_IDS_PER_QUERY, strict=False):
        match, params = txn.dialect.match_any(batch)
        sql = f"SELECT id FROM bridge_erased_conversations WHERE id {match}"
        erased_ids.update(row[0] for row in txn.fetch_all(sql, *params))
    if not erased_ids:
        return erased_ids
    condition = " OR ".join(["agent LIKE ?"] * len(agent_patterns))
    sql = f"SELECT DISTINCT agent, owner, context_id FROM bridge_tasks WHERE {condition}"
    return erased_ids - _hash_task_rows(txn.fetch_all(sql, *agent_patterns))


def _hash_task_rows(task_rows: Iterable[Row]) -> set[str]:
    return {
        hash_conversation_key(AgentRef.parse(agent).slug, owner, context_id)
        for agent, owner, context_id in task_rows
    }
