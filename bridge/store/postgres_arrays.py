"""Inserts many rows with one binary array for each column, which PostgreSQL decodes faster than JSON.

psycopg's own list dumper inspects each element's type, which costs more than the server saves.
"""

import struct
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from psycopg import postgres
from psycopg.abc import AdaptContext
from psycopg.adapt import Dumper
from psycopg.pq import Format

from bridge.store.dialect import Row, Statement, Table

_BIGINT, _BYTEA = postgres.types["int8"], postgres.types["bytea"]
# The dimension count, whether there are NULLs, the element's OID, the length and the lower bound.
_pack_header = struct.Struct("!iiIii").pack
# Each element starts with its length in bytes, or is -1 for NULL.
_pack_length = struct.Struct("!i").pack
_pack_bigint = struct.Struct("!iq").pack
_NULL = _pack_length(-1)


class _BigintArray(bytes):
    pass


class _ByteaArray(bytes):
    pass


class _ArrayDumper(Dumper):
    format = Format.BINARY

    def dump(self, obj: bytes) -> bytes:
        return obj


class _BigintArrayDumper(_ArrayDumper):
    oid = _BIGINT.array_oid


class _ByteaArrayDumper(_ArrayDumper):
    oid = _BYTEA.array_oid


def register_dumpers(connection: AdaptContext) -> None:
    connection.adapters.register_dumper(_BigintArray, _BigintArrayDumper)
    connection.adapters.register_dumper(_ByteaArray, _ByteaArrayDumper)


def build_array_insert(table: Table, rows: Sequence[Row]) -> Statement:
    """`rows` must not be empty."""
    columns = zip(table.columns.values(), zip(*rows, strict=True), strict=True)
    return _build_insert_sql(table), [_ENCODERS[kind](values) for kind, values in columns]


@cache
def _build_insert_sql(table: Table) -> str:
    # Text is sent as UTF-8 bytes, so that it does not depend on `client_encoding`.
    values = ", ".join(
        "convert_from(unnest(?), 'UTF8')" if kind == "text" else "unnest(?)"
        for kind in table.columns.values()
    )
    return f"{table.insert_clause} SELECT {values} {table.conflict_clause}"


def _encode_bigints(values: Sequence[int | None]) -> bytes:
    elements = [_NULL if value is None else _pack_bigint(8, value) for value in values]
    return _BigintArray(_join_elements(_BIGINT.oid, elements))


def _encode_bytes(values: Sequence[bytes | None]) -> bytes:
    elements = [_NULL if value is None else _pack_length(len(value)) + value for value in values]
    return _ByteaArray(_join_elements(_BYTEA.oid, elements))


def _encode_texts(values: Sequence[str | None]) -> bytes:
    return _encode_bytes([None if value is None else value.encode() for value in values])


def _join_elements(element_oid: int, elements: list[bytes]) -> bytes:
    return _pack_header(1, _NULL in elements, element_oid, len(elements), 1) + b"".join(elements)


_ENCODERS: dict[str, Callable[[Sequence[Any]], bytes]] = {
    "bigint": _encode_bigints,
    "bytes": _encode_bytes,
    "text": _encode_texts,
}
