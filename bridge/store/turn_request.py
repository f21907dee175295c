"""The stored request of a turn, which follows it through the queue and its slot."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

import msgspec
from msgspec import Struct

from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.model import Message, Task
from bridge.store import events, rows
from bridge.store.dialect import Statement
from bridge.store.rows import RowRequest
from bridge.store.transaction import Transaction


class TurnRequest(Struct, omit_defaults=True, gc=False):
    """The data that any replica needs to run a turn. The caller's token is stored separately, encrypted."""

    task_id: str
    context_id: str
    agent: AgentRef
    caller: Caller
    # The sequence number of the event that contains the caller's message.
    seq: int = 1
    worked_ms: int = 0
    trace: str = ""
    # The turn's round in the queue, and when it was queued. Both are 0 if the turn was never queued.
    round: int = 0
    queued_at: int = 0
    # The media types that the caller prefers: a hint for the agent, which never filters its output.
    output_modes: tuple[str, ...] = ()
    # In a pool with members. `Turn` describes the first two, which are set when the turn is claimed.
    context_bound_at: int | None = None
    is_context_lost: bool = False
    move_count: int = 0


encode_turn_request = msgspec.json.Encoder().encode
decode_turn_request = msgspec.json.Decoder(TurnRequest).decode


def read_turn_requests(txn: Transaction, sql: str, *params: object) -> list[TurnRequest]:
    return [decode_turn_request(turn_request) for (turn_request,) in txn.fetch_all(sql, *params)]


def read_messages(
    txn: Transaction, turn_requests: Sequence[TurnRequest], request: RowRequest | None = None
) -> list[Message]:
    """Return the caller's message of each turn. The rows in `request` are loaded in the same round trip."""
    task_ids_by_seq = defaultdict(list)
    for turn in turn_requests:
        task_ids_by_seq[turn.seq].append(turn.task_id)
    statements: list[Statement] = []
    for seq, task_ids in task_ids_by_seq.items():
        match, params = txn.dialect.match_any(task_ids)
        sql = f"SELECT task_id, seq, kind, body FROM bridge_events WHERE task_id {match} AND seq = ?"
        statements.append((sql, (*params, seq)))
    event_rows = chain.from_iterable(rows.load_rows(txn, request or RowRequest(), statements))
    stored_events = {
        (task_id, seq): events.decode_event(kind, body) for task_id, seq, kind, body in event_rows
    }
    messages = []
    for turn in turn_requests:
        event = stored_events[turn.task_id, turn.seq]
        message = event.history[0] if isinstance(event, Task) else event
        assert isinstance(message, Message)
        messages.append(message)
    return messages
