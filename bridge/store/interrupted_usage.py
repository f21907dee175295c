"""The tokens and cost of a turn whose task had already ended, so that no event of the task can have them."""

from typing import NamedTuple

from bridge.protocol.model import JsonObject
from bridge.store.transaction import Transaction

# The payload is an `InterruptedUsage`.
REPORTED = "interrupted usage"


class InterruptedUsage(NamedTuple):
    owner: str
    agent: str
    # As in a final status.
    metadata: JsonObject


def report_usage(txn: Transaction, task_id: str, metadata: JsonObject) -> None:
    if row := txn.fetch_one("SELECT owner, agent FROM bridge_tasks WHERE id = ?", task_id):
        txn.notify_local(REPORTED, InterruptedUsage(row[0], row[1], metadata))
