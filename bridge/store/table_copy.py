"""Copies every table of the bridge from SQLite to PostgreSQL. Both must have the current schema."""

from bridge.store.dialect import SqlConnection, Table
from bridge.store.engine import StoreError
from bridge.store.transaction import Transaction

# A batch ends at the first row that reaches either limit, which bounds the memory use.
MAX_BATCH_ROWS = 4096
MAX_BATCH_BYTES = 4 * 1024 * 1024

_COLUMN_TYPES = {"TEXT": "text", "INTEGER": "bigint", "BIGINT": "bigint", "BLOB": "bytes"}


def copy_tables(source: SqlConnection, target: Transaction) -> dict[str, int]:
    """Replace the rows of each table in `target`. Return the row count of each."""
    sql = "SELECT name FROM sqlite_master WHERE type = 'table' AND name GLOB 'bridge_*' ORDER BY rowid"
    return {name: _copy_table(source, target, name) for (name,) in source.execute(sql).fetchall()}


def _copy_table(source: SqlConnection, target: Transaction, name: str) -> int:
    columns = source.execute("SELECT name, type FROM pragma_table_info(?)", [name]).fetchall()
    table = Table(name, ", ".join(f"{column} {_COLUMN_TYPES[kind]}" for column, kind in columns))
    # Migrations insert initial rows.
    target.execute(f"DELETE FROM {name}")
    row_count = batch_bytes = 0
    # An SQLite cursor reads one row at a time.
    for row in source.execute(table.select_clause):  # type: ignore[attr-defined]
        row_count += 1
        target.buffer_row(table, row_count, row)
        batch_bytes += sum(len(value) for value in row if isinstance(value, str | bytes))
        if batch_bytes >= MAX_BATCH_BYTES or row_count % MAX_BATCH_ROWS == 0:
            target.flush()
            batch_bytes = 0
    [(copied_count,)] = target.fetch_all(f"SELECT count(*) FROM {name}")
    if copied_count != row_count:
        raise StoreError(f"{name} has {row_count} rows in SQLite, but {copied_count} in PostgreSQL")
    return row_count
