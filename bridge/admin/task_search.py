"""Finds tasks across callers. Each filter has an index, and none needs a new entry for a successful task.

| Filter | Index | Order |
| an id | the primary key and `bridge_tasks_by_context` | creation |
| `submitted`, `working` | the queue, the suspended turns and the active slots | creation |
| another state but `completed` | `bridge_tasks_by_state` | creation |
| otherwise, a caller or agent | `bridge_tasks_by_owner`, with one range for each caller and agent | update |
| otherwise | the primary key | creation |
"""

from collections.abc import Iterator
from typing import Self

from msgspec.structs import replace

from bridge.admin.cursors import decode_cursor, encode_cursor
from bridge.admin.model import TaskFilter, TaskPage, TaskQuery, TaskSummary, Text, Timestamp
from bridge.admin.times import convert_to_store_time
from bridge.protocol.model import STATE_NAMES, TERMINAL, TaskState
from bridge.store.dialect import Row, Statement
from bridge.store.ids import get_min_id_at
from bridge.store.transaction import Transaction

COLUMNS = "t.id, t.updated_at, t.context_id, t.owner, t.agent, t.state, t.clock_offset"
# The condition of `bridge_tasks_by_state`, which a query must repeat to use it.
IS_IN_STATE_INDEX = "t.state NOT IN ('TASK_STATE_SUBMITTED', 'TASK_STATE_WORKING', 'TASK_STATE_COMPLETED')"
OPEN_STATES = (TaskState.SUBMITTED, TaskState.WORKING, TaskState.INPUT_REQUIRED, TaskState.AUTH_REQUIRED)

_STATES_BY_NAME = {name: state for state, name in STATE_NAMES.items()}
_SLOT_TASKS = "(SELECT task_id FROM bridge_lanes WHERE is_active = 1 AND phase = 'running')"
# Lists the distinct values of `column` with one index lookup each.
_DISTINCT_VALUES = """WITH RECURSIVE names(name) AS (
    SELECT min({column}) FROM bridge_tasks WHERE {prefix} UNION ALL
    SELECT (SELECT min({column}) FROM bridge_tasks WHERE {prefix} AND {column} > name)
    FROM names WHERE name IS NOT NULL)"""
_BY_UPDATE = "ORDER BY t.updated_at DESC, t.id DESC"


class Conditions:
    """A conjunction of SQL conditions on `bridge_tasks t`."""

    def __init__(self, sql: str = "1 = 1", params: tuple[object, ...] = ()) -> None:
        self.sql = sql
        self.params = params

    def add(self, condition: str, *params: object) -> Self:
        return type(self)(f"{self.sql} AND {condition}", (*self.params, *params))


def list_tasks(txn: Transaction, query: TaskQuery) -> TaskPage:
    before = decode_cursor(query.cursor, tuple[Timestamp, Text]) if query.cursor else None
    states, row_limit = list_states(query), query.limit + 1
    if (query.caller or query.agent) and not query.id and states in ((), (TaskState.COMPLETED,)):
        task_ids = _list_ids_by_update(txn, query, before, row_limit)
    else:
        task_ids = list_ids_by_creation(txn, query, states, before[1] if before else "", row_limit)
    return _read_page(txn, task_ids, query.limit)


def list_tasks_by_id(txn: Transaction, query: TaskQuery, task_ids: list[str]) -> TaskPage:
    """Return those of `task_ids` that match the other filters of `query`."""
    before_id = decode_cursor(query.cursor, tuple[Timestamp, Text])[1] if query.cursor else ""
    matching_ids = [
        task_id
        for task_id in sorted(task_ids, reverse=True)
        if task_id in list_ids_by_creation(txn, replace(query, id=task_id), list_states(query), before_id, 1)
    ]
    return _read_page(txn, matching_ids, query.limit)


def _read_page(txn: Transaction, task_ids: list[str], limit: int) -> TaskPage:
    tasks, has_more = _read_summaries(txn, task_ids[:limit]), len(task_ids) > limit
    return TaskPage(tasks, encode_cursor((tasks[-1].updated_at, tasks[-1].id)) if has_more else "")


def list_states(task_filter: TaskFilter) -> tuple[TaskState, ...]:
    """Return the states that `task_filter` selects, or nothing for all."""
    if task_filter.state == "open":
        return OPEN_STATES
    return (_STATES_BY_NAME[task_filter.state],) if task_filter.state else ()


def build_summary(row: Row) -> TaskSummary:
    task_id, updated_at, context_id, owner, agent, state, clock_offset = row
    created_at = min(int(task_id[:13].replace("-", ""), 16) - clock_offset, updated_at)
    return TaskSummary(
        task_id, context_id, owner, agent, STATE_NAMES[TaskState(state)], created_at, updated_at
    )


def list_ids_by_creation(
    txn: Transaction, task_filter: TaskFilter, states: tuple[TaskState, ...], before_id: str, row_limit: int
) -> list[str]:
    """Return the greatest ids below `before_id`, unless that is empty. The indexes cover these queries."""
    statements: list[Statement] = []
    for source, id_column, conditions in _iter_sources(txn, task_filter, states):
        if before_id:
            conditions = conditions.add(f"{id_column} < ?", before_id)
        sql = f"SELECT t.id FROM {source} WHERE {conditions.sql} ORDER BY {id_column} DESC LIMIT ?"
        statements.append((sql, (*conditions.params, row_limit)))
    task_ids = {task_id for id_rows in txn.fetch_many(statements) for (task_id,) in id_rows}
    return sorted(task_ids, reverse=True)[:row_limit]


def count_open_tasks(txn: Transaction, task_filter: TaskFilter, before_id: str) -> int:
    states = tuple(state for state in list_states(task_filter) or OPEN_STATES if state not in TERMINAL)
    statements = [
        (
            f"SELECT count(*) FROM {source} WHERE {conditions.sql} AND t.id < ?",
            (*conditions.params, before_id),
        )
        for source, _, conditions in _iter_sources(txn, task_filter, states)
    ]
    return sum(count for [(count,)] in txn.fetch_many(statements)) if states else 0


def _iter_sources(
    txn: Transaction, task_filter: TaskFilter, states: tuple[TaskState, ...]
) -> Iterator[tuple[str, str, Conditions]]:
    """Yield disjoint sets of tasks, each as a FROM clause, the expression to sort by, and conditions."""
    conditions = build_time_conditions(txn, task_filter)
    # The concatenations keep the planner from choosing an index that is not selective.
    for column, value in (("owner", task_filter.caller), ("agent", task_filter.agent)):
        if value:
            conditions = conditions.add(f"t.{column} || '' = ?", value)
    if task_filter.id:
        if states:
            match, params = txn.dialect.match_any([state.value for state in states])
            conditions = conditions.add(f"t.state || '' {match}", *params)
        yield "bridge_tasks t", "t.id", conditions.add("t.id = ?", task_filter.id)
        yield (
            "bridge_tasks t",
            "t.id || ''",
            conditions.add("t.context_id = ? AND t.id <> t.context_id", task_filter.id),
        )
        return
    if not states:
        yield "bridge_tasks t", "t.id", conditions
    for state in states:
        in_state = conditions.add("t.state || '' = ?", state.value)
        if state is TaskState.COMPLETED:
            yield "bridge_tasks t", "t.id", in_state
        elif state in (TaskState.SUBMITTED, TaskState.WORKING):
            tables = ("bridge_queue", "bridge_suspended_turns") if state is TaskState.SUBMITTED else ()
            for table in (*tables, _SLOT_TASKS):
                # CROSS JOIN fixes SQLite's join order.
                yield f"{table} s CROSS JOIN bridge_tasks t", "s.task_id", in_state.add("t.id = s.task_id")
        else:
            yield (
                "bridge_tasks t",
                "t.id",
                conditions.add(f"t.state = ? AND {IS_IN_STATE_INDEX}", state.value),
            )


def build_time_conditions(txn: Transaction, task_filter: TaskFilter, id_column: str = "t.id") -> Conditions:
    conditions = Conditions()
    if (since := task_filter.since) is not None:
        min_id = get_min_id_at(convert_to_store_time(txn, since))
        conditions = conditions.add(f"{id_column} >= ? AND t.updated_at >= ?", min_id, since)
    if (until := task_filter.until) is not None:
        max_id = get_min_id_at(convert_to_store_time(txn, until))
        conditions = conditions.add(f"{id_column} < ? AND t.updated_at < ?", max_id, until)
    return conditions


def _read_summaries(txn: Transaction, task_ids: list[str]) -> list[TaskSummary]:
    if not task_ids:
        return []
    match, params = txn.dialect.match_any(task_ids)
    task_rows = txn.fetch_all(f"SELECT {COLUMNS} FROM bridge_tasks t WHERE t.id {match}", *params)
    summaries = {row[0]: build_summary(row) for row in task_rows}
    return [summaries[task_id] for task_id in task_ids]


def _list_ids_by_update(
    txn: Transaction, query: TaskQuery, before: tuple[int, str] | None, row_limit: int
) -> list[str]:
    """Merge the index ranges of those pairs of caller and agent that have the latest tasks."""
    conditions = build_time_conditions(txn, query, "t.id || ''")
    if query.state:
        conditions = conditions.add("t.state || '' = ?", TaskState.COMPLETED.value)
    if before:
        conditions = conditions.add("(t.updated_at, t.id) < (?, ?)", *before)
    pairs = [(query.caller, query.agent)]
    if not (query.caller and query.agent):
        pairs = _list_latest_pairs(txn, query, conditions, row_limit)
    sql = f"""SELECT t.updated_at, t.id FROM bridge_tasks t
        WHERE t.owner = ? AND t.agent = ? AND {conditions.sql} {_BY_UPDATE} LIMIT ?"""
    ranges = txn.fetch_many([(sql, (*pair, *conditions.params, row_limit)) for pair in pairs])
    sort_keys = sorted((row for range_rows in ranges for row in range_rows), reverse=True)[:row_limit]
    return [task_id for _, task_id in sort_keys]


def _list_latest_pairs(
    txn: Transaction, query: TaskQuery, conditions: Conditions, row_limit: int
) -> list[Row]:
    if query.caller:
        names = _DISTINCT_VALUES.format(column="agent", prefix="owner = ?")
        pair, params = "t.owner = ? AND t.agent = name", [query.caller] * 3
    else:
        names = _DISTINCT_VALUES.format(column="owner", prefix="1 = 1")
        pair, params = "t.owner = name AND t.agent = ?", [query.agent]
    return txn.fetch_all(
        f"""{names}, heads AS MATERIALIZED (
            SELECT (SELECT t.id FROM bridge_tasks t WHERE {pair} AND {conditions.sql} {_BY_UPDATE} LIMIT 1)
            AS id FROM names WHERE name IS NOT NULL)
        SELECT t.owner, t.agent FROM heads CROSS JOIN bridge_tasks t WHERE t.id = heads.id
        {_BY_UPDATE} LIMIT ?""",
        *params,
        *conditions.params,
        row_limit,
    )
