"""Rows that are written in bulk are read back unchanged, on both engines."""

from contextlib import closing

import pytest

from bridge.store.dialect import Table
from bridge.store.postgres import MAX_ARRAY_ELEMENT_BYTES, MAX_ARRAY_LENGTH, Postgres
from bridge.store.transaction import Transaction

TABLE = Table("samples", "id bigint, number bigint, label text, data bytes", first_mutable_column="number")
EDGE_CASE_ROWS = [
    (0, None, None, None),
    (1, 0, "", b""),
    (2, -1, "NULL", b"\xff\xff\xff\xff"),
    (3, -(2**63), 'é😀 "\\{,}?\n', bytes(range(256))),
    (4, 2**63 - 1, "large", b"x" * (MAX_ARRAY_ELEMENT_BYTES + 1)),
]


def create_table(txn, bytes_type):
    txn.execute(f"CREATE TABLE samples (id BIGINT PRIMARY KEY, number BIGINT, label TEXT, data {bytes_type})")


def write_and_read_rows(txn, rows):
    for row in rows:
        txn.buffer_row(TABLE, row[0], row)
    return txn.fetch_all(f"{TABLE.select_clause} WHERE id >= ? ORDER BY id", 0)


@pytest.mark.parametrize(
    "rows",
    [EDGE_CASE_ROWS, EDGE_CASE_ROWS[:1], [(n, n, str(n), b"%d" % n) for n in range(MAX_ARRAY_LENGTH + 1)]],
    ids=["edge cases", "one row of nulls", "two statements"],
)
def test_inserted_and_updated_rows_are_read_back(environment, bridge, rows):
    db = bridge.core.db
    environment.get_result(db.write(create_table, db.engine.schema_placeholders["bytes"]))
    assert environment.get_result(db.write(write_and_read_rows, rows)) == rows
    updated_rows = [(index, *row[1:]) for index, row in enumerate(reversed(rows))]
    assert environment.get_result(db.write(write_and_read_rows, updated_rows)) == updated_rows


@pytest.mark.slow
def test_text_does_not_depend_on_the_client_encoding(postgres):
    engine = Postgres(f"{postgres.create_database()}?client_encoding=LATIN1", 10)
    rows = [(0, 0, "é", b"\xe9")]
    with closing(engine.connect()) as connection:
        txn = Transaction(connection, 0, "replica", dialect=engine.dialect)
        create_table(txn, "BYTEA")
        assert write_and_read_rows(txn, rows) == rows
