"""The transaction object that is passed to each query function."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from msgspec import Struct
from msgspec.structs import astuple

from bridge.store.dialect import Cursor, Row, SqlConnection, SqlDialect, Statement, Table
from bridge.store.row_cache import RowCache

# The first key of the advisory locks that `try_lock` takes.
_NAMED_LOCK_CLASS = 0xA2A0
_DEFAULT_DIALECT = SqlDialect()

# The topic, the payload, and whether it is also sent to the other replicas.
PendingNotification = tuple[str, Any, bool]


class LockUnavailable(Exception):
    """Another replica holds a lock that the query needs. `Database` runs the query again in a later batch."""


class Transaction:
    """Buffers the writes whose result is not needed, and sends them before the next statement."""

    def __init__(
        self,
        connection: SqlConnection,
        now: int,
        replica: str,
        wall_time: int = 0,
        dialect: SqlDialect = _DEFAULT_DIALECT,
    ) -> None:
        self._connection = connection
        self.dialect = dialect
        # Store time in milliseconds, for every stored time from which a duration is derived.
        self.now = now
        # Unix time in milliseconds, only for timestamps that callers read. It can step.
        self.wall_time = wall_time
        self.replica = replica
        self.has_changes = False
        self.notifications: list[PendingNotification] = []
        self.cache = RowCache()
        # Called once after the batch's last query. The values are unused.
        self.before_commit: dict[Callable[[Transaction], None], None] = {}
        self._rows: defaultdict[Table, dict[object, Any]] = defaultdict(dict)
        self._statements: list[Statement] = []
        self._named_locks: dict[str, bool] = {}

    def fetch_all(self, sql: str, *params: object) -> list[Row]:
        return self._execute_statement(sql, params).fetchall()

    def fetch_one(self, sql: str, *params: object) -> Row | None:
        rows = self._execute_statement(sql, params).fetchall()
        return rows[0] if rows else None

    def fetch_many(self, statements: Sequence[Statement]) -> list[list[Row]]:
        """Return the rows of each statement, in one round trip."""
        return [cursor.fetchall() for cursor in self.flush(statements)]

    def fetch_each(self, sql: str, param_rows: Sequence[Row]) -> list[list[Row]]:
        """Return the rows of the SELECT `sql` for each of `param_rows`, in one round trip."""
        results: list[list[Row]] = [[] for _ in param_rows]
        for result_rows in self.fetch_many(self.dialect.repeat_query(sql, param_rows) if param_rows else ()):
            for row in result_rows:
                results[row[0]].append(row[1:])
        return results

    def execute(self, sql: str, *params: object) -> int:
        """Execute `sql` and return the number of changed rows."""
        self.has_changes = True
        self.cache.record_write(sql)
        return self._execute_statement(sql, params).rowcount

    def execute_returning(self, sql: str, *params: object) -> list[Row]:
        self.has_changes = True
        self.cache.record_write(sql)
        return self.fetch_all(sql, *params)

    def buffer_statement(self, sql: str, *params: object) -> None:
        """Buffered statements run in order, after the buffered rows."""
        self.has_changes = True
        self.cache.record_write(sql)
        self._statements.append((sql, params))

    def buffer_row(self, table: Table, key: object, row: Struct | Row) -> None:
        """Write `row` in bulk, replacing a buffered one with the same `key`. Its fields are read then.

        All rows of one table must have the same type.
        """
        self.has_changes = True
        self._rows[table][key] = row

    def flush(self, statements: Sequence[Statement] = ()) -> list[Cursor]:
        """Send the buffered writes and then `statements`, in one round trip. Return the latter's cursors."""
        tables, buffered_statements = self._rows, self._statements
        self._rows, self._statements = defaultdict(dict), []
        pending: list[Statement] = []
        for table, rows in tables.items():
            values = list(rows.values())
            pending += self.dialect.build_inserts(
                table, values if isinstance(values[0], tuple) else list(map(astuple, values))
            )
        pending += buffered_statements
        return self.dialect.execute_all(self._connection, [*pending, *statements])[len(pending) :]

    def try_lock(self, name: str) -> bool:
        """Hold the lock `name` until the transaction ends. Return False if another replica has it."""
        return name in self.try_locks({name})

    def try_locks(self, names: set[str]) -> set[str]:
        """Like `try_lock` for each of `names`, in one round trip. Return those that are held."""
        if not self.dialect.needs_locks:
            return names
        if new_names := sorted(names - self._named_locks.keys()):
            sql = f"""SELECT name, pg_try_advisory_xact_lock({_NAMED_LOCK_CLASS}, hashtext(name))
                FROM unnest(?::text[]) AS name"""
            self._named_locks.update(self.fetch_all(sql, new_names))
        return {name for name in names if self._named_locks[name]}

    def acquire_lock(self, name: str) -> None:
        """Call before the query's first change, or `LockUnavailable` rolls back the whole batch."""
        if not self.try_lock(name):
            raise LockUnavailable(name)

    def notify_all(self, topic: str, text: str = "") -> None:
        """After the commit, call the topic's listeners on every replica."""
        self.notifications.append((topic, text, True))

    def notify_local(self, topic: str, payload: object = None) -> None:
        self.notifications.append((topic, payload, False))

    def _execute_statement(self, sql: str, params: Sequence[object]) -> Cursor:
        if self._rows or self._statements:
            return self.flush([(sql, params)])[0]
        return self._connection.execute(sql, params)
