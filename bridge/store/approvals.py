"""The tool calls that wait for an operator. Any replica can store a decision, and the turn polls for it."""

from typing import NamedTuple

from bridge.store.transaction import Transaction

# A row can outlast its turn by one write, or until it expires if the database was unavailable then.
_PENDING = """bridge_approvals a JOIN bridge_tasks t ON t.id = a.task_id
    WHERE a.is_allowed IS NULL AND a.expires_at > ? AND t.state = 'TASK_STATE_WORKING'"""


class PendingApproval(NamedTuple):
    id: str
    task_id: str
    owner: str
    agent: str
    tool_kind: str
    # Both in store time.
    requested_at: int
    expires_at: int


def insert_request(
    txn: Transaction, approval_id: str, task_id: str, tool_kind: str, tool_call: bytes, timeout_ms: int
) -> None:
    txn.execute(
        "INSERT INTO bridge_approvals VALUES (?, ?, ?, ?, ?, ?, NULL) ON CONFLICT (id) DO NOTHING",
        *(approval_id, task_id, tool_kind, tool_call, txn.now, txn.now + timeout_ms),
    )


def delete_request(txn: Transaction, approval_id: str) -> None:
    txn.execute("DELETE FROM bridge_approvals WHERE id = ?", approval_id)


def delete_expired_requests(txn: Transaction) -> None:
    txn.execute("DELETE FROM bridge_approvals WHERE expires_at < ?", txn.now)


def read_decision(txn: Transaction, approval_id: str) -> bool | None:
    row = txn.fetch_one("SELECT is_allowed FROM bridge_approvals WHERE id = ?", approval_id)
    return None if row is None or row[0] is None else bool(row[0])


def store_decision(txn: Transaction, approval_id: str, is_allowed: bool) -> PendingApproval | None:
    """Return None if the request is not pending, as when another operator was first."""
    if not (approvals := list_pending(txn, "a.id = ?", approval_id)):
        return None
    sql = "UPDATE bridge_approvals SET is_allowed = ? WHERE id = ? AND is_allowed IS NULL"
    return approvals[0] if txn.execute(sql, int(is_allowed), approval_id) else None


def list_pending(txn: Transaction, condition: str = "1 = 1", *params: object) -> list[PendingApproval]:
    """Oldest first. A slot has at most one, which bounds the result."""
    sql = f"""SELECT a.id, t.id, t.owner, t.agent, a.tool_kind, a.requested_at, a.expires_at
        FROM {_PENDING} AND {condition} ORDER BY a.requested_at, a.id"""
    return [PendingApproval(*row) for row in txn.fetch_all(sql, txn.now, *params)]


def read_tool_call(txn: Transaction, approval_id: str) -> bytes:
    """The request must exist."""
    [(tool_call,)] = txn.fetch_all("SELECT tool_call FROM bridge_approvals WHERE id = ?", approval_id)
    return bytes(tool_call)
