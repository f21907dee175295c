"""Set-based statements and pipelining, whose SQL differs between the engines."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import batched, chain
from typing import Any, Protocol

# Each row count is a prepared statement of its own, and each statement releases the GIL several times.
MAX_ROWS_PER_STATEMENT = 32

Row = tuple[Any, ...]
# SQL with `?` placeholders, and its parameters.
Statement = tuple[str, Sequence[object]]


class Cursor(Protocol):
    @property
    def rowcount(self) -> int: ...

    def fetchall(self) -> list[Row]: ...


class SqlConnection(Protocol):
    def execute(self, sql: str, params: Sequence[object] = (), /) -> Cursor:
        """Execute `sql`, which uses `?` as the placeholder for each of `params`."""

    def interrupt(self) -> None:
        """Make the running statement fail. Called from another thread, and does not block."""

    def close(self) -> None: ...


class Table:
    """A table whose rows are written in bulk. `columns` lists `name type` pairs, with the primary key first.

    The types are `text`, `bigint` and `bytes`. With `first_mutable_column`, writing an existing key updates
    that column and those after it. Without it, that is an error.
    """

    def __init__(self, name: str, columns: str, first_mutable_column: str = "") -> None:
        self.columns = dict(column.split() for column in columns.split(","))
        names = list(self.columns)
        self.column_list = ", ".join(names)
        self.select_clause = f"SELECT {self.column_list} FROM {name}"
        self.insert_clause = f"INSERT INTO {name} ({self.column_list})"
        self.conflict_clause = ""
        if first_mutable_column:
            assignments = [f"{name} = excluded.{name}" for name in names[names.index(first_mutable_column) :]]
            self.conflict_clause = f"ON CONFLICT ({names[0]}) DO UPDATE SET {', '.join(assignments)}"


class SqlDialect:
    """For a database with one writer and no network."""

    # Whether other replicas write concurrently, so that a transaction needs locks.
    needs_locks = False
    # Ends a subquery that selects rows to change, so that it omits those that another transaction has locked.
    skip_locked = ""
    insert_verb = "INSERT"

    def match_any(self, values: Sequence[object]) -> Statement:
        """Return the operator and operand that test a column for one of `values`, which is not empty."""
        # Padding to a power of two bounds the number of prepared statements.
        count = 1 << (len(values) - 1).bit_length()
        return f"IN ({format_placeholders(count)})", [*values, *[values[0]] * (count - len(values))]

    def build_inserts(self, table: Table, rows: Sequence[Row]) -> Iterator[Statement]:
        for chunk in batched(rows, MAX_ROWS_PER_STATEMENT, strict=False):
            yield _build_insert_sql(table, len(chunk), self.insert_verb), tuple(chain.from_iterable(chunk))

    def repeat_query(self, sql: str, param_rows: Sequence[Row]) -> list[Statement]:
        """Run the SELECT `sql` for each of `param_rows`. A result starts with the index of its parameters."""
        numbered_rows = [(index, *params) for index, params in enumerate(param_rows)]
        select = f"SELECT ?, * FROM ({sql})"
        return [
            (" UNION ALL ".join([select] * len(chunk)), tuple(chain.from_iterable(chunk)))
            for chunk in batched(numbered_rows, MAX_ROWS_PER_STATEMENT, strict=False)
        ]

    def execute_all(self, connection: SqlConnection, statements: Sequence[Statement]) -> list[Cursor]:
        """Execute `statements` in order, in one round trip. Stop at the first that fails."""
        return [connection.execute(sql, params) for sql, params in statements]


def format_placeholders(count: int) -> str:
    return ", ".join("?" * count)


@cache
def _build_insert_sql(table: Table, row_count: int, verb: str) -> str:
    values = ", ".join([f"({format_placeholders(len(table.columns))})"] * row_count)
    insert_clause = table.insert_clause.replace("INSERT", verb, 1)
    return f"{insert_clause} VALUES {values} {table.conflict_clause}"
