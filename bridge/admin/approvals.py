"""The inbox of local agents' tool calls that wait for an operator."""

from msgspec import Raw

from bridge.admin.errors import NotFound
from bridge.admin.model import Approval, ApprovalContent
from bridge.admin.times import convert_to_wall_time
from bridge.store import approvals
from bridge.store.approvals import PendingApproval
from bridge.store.transaction import Transaction


def list_approvals(txn: Transaction) -> list[Approval]:
    return [_convert_approval(txn, pending) for pending in approvals.list_pending(txn)]


def read_content(txn: Transaction, approval_id: str) -> ApprovalContent:
    """Raises NotFound."""
    for pending in approvals.list_pending(txn, "a.id = ?", approval_id):
        return ApprovalContent(
            _convert_approval(txn, pending), Raw(approvals.read_tool_call(txn, pending.id))
        )
    raise build_not_pending_error(approval_id)


def decide_approval(txn: Transaction, approval_id: str, is_allowed: bool) -> Approval | None:
    """Return None if the request is not pending."""
    pending = approvals.store_decision(txn, approval_id, is_allowed)
    return pending and _convert_approval(txn, pending)


def build_not_pending_error(approval_id: str) -> NotFound:
    return NotFound(f"No request {approval_id} is pending. It may have been decided, timed out or canceled")


def _convert_approval(txn: Transaction, pending: PendingApproval) -> Approval:
    return Approval(
        id=pending.id,
        task_id=pending.task_id,
        caller=pending.owner,
        agent=pending.agent,
        tool_kind=pending.tool_kind,
        requested_at=convert_to_wall_time(txn, pending.requested_at),
        expires_at=convert_to_wall_time(txn, pending.expires_at),
    )
