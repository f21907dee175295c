"""Sends statements to PostgreSQL in one write, over psycopg's libpq wrapper.

`Connection.pipeline` makes a cursor, a flush and a poll for each statement, which dominates a small batch.
"""

import itertools
import re
import select
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import psycopg
from psycopg.adapt import PyFormat, Transformer
from psycopg.errors import error_from_result
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, Format
from psycopg.pq.abc import PGresult

from bridge.store.dialect import Cursor, Row, Statement

# Further statements are parsed at each execution.
MAX_PREPARED_STATEMENTS = 512

# A statement's SQL, and the type OIDs of its parameters.
_Signature = tuple[str, tuple[int, ...]]


class _Result(NamedTuple):
    rows: list[Row]
    rowcount: int

    def fetchall(self) -> list[Row]:
        return self.rows


class Pipeline:
    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._pgconn = connection.pgconn
        self._encoding = connection.info.encoding
        self._transformer = Transformer(connection)
        self._prepared_names: dict[_Signature, bytes] = {}
        self._name_counter = itertools.count()
        self.can_prepare = False

    def execute_statements(self, statements: Sequence[Statement]) -> list[Cursor]:
        """Raise the first error, after which the server skips the other statements."""
        pgconn, transformer = self._pgconn, self._transformer
        # Encode first, so that an invalid value leaves the connection usable.
        commands = []
        for sql, params in statements:
            values = transformer.dump_sequence(params, [PyFormat.BINARY] * len(params))
            commands.append((sql, values, transformer.types or (), transformer.formats))
        # For each result to expect: the statement that it prepares, or None if it is that of an execution.
        preparations: list[_Signature | None] = []
        names = self._prepared_names
        pgconn.enter_pipeline_mode()
        for sql, values, types, formats in commands:
            name = names.get((sql, types))
            if name is None and self.can_prepare and len(names) < MAX_PREPARED_STATEMENTS:
                name = names[sql, types] = b"bridge_%d" % next(self._name_counter)
                pgconn.send_prepare(name, _number_placeholders(sql), types)
                preparations.append((sql, types))
            if name is None:
                pgconn.send_query_params(_number_placeholders(sql), values, types, formats, Format.BINARY)
            else:
                pgconn.send_query_prepared(name, values, formats, Format.BINARY)
            preparations.append(None)
        pgconn.pipeline_sync()
        return self._read_results(preparations)

    def _read_results(self, preparations: list[_Signature | None]) -> list[Cursor]:
        cursors: list[Cursor] = []
        error: psycopg.Error | None = None
        try:
            while self._pgconn.flush():
                self._wait_for_socket(select.POLLIN | select.POLLOUT)
            for signature in preparations:
                result = self._read_result()
                if result.status == ExecStatus.FATAL_ERROR:
                    error = error or self._build_error(result)
                if signature is not None:
                    if error is not None:
                        del self._prepared_names[signature]
                elif error is None:
                    cursors.append(self._load_rows(result))
            # Outside a transaction block, the commit happens here and can fail.
            while (result := self._read_result()).status != ExecStatus.PIPELINE_SYNC:
                error = error or self._build_error(result)
            self._pgconn.exit_pipeline_mode()
        except psycopg.OperationalError:
            # The server's explanation for closing the connection is the better message.
            if not isinstance(error, psycopg.OperationalError | psycopg.InternalError):
                raise
        if error is not None:
            raise error
        return cursors

    def _read_result(self) -> PGresult:
        while self._pgconn.status == ConnStatus.OK:
            while self._pgconn.is_busy():
                self._wait_for_socket(select.POLLIN)
            # None separates the results of two statements.
            if (result := self._pgconn.get_result()) is not None:
                return result
        raise psycopg.OperationalError("the connection is closed")

    def _wait_for_socket(self, events: int) -> None:
        """Has no timeout, since `interrupt` shuts the socket down."""
        poller = select.poll()
        poller.register(self._pgconn.socket, events)
        poller.poll()
        self._pgconn.consume_input()

    def _load_rows(self, result: PGresult) -> _Result:
        rows: list[Row] = []
        if result.ntuples:
            self._transformer.set_pgresult(result)
            rows = self._transformer.load_rows(0, result.ntuples, tuple)
            self._transformer.set_pgresult(None)
        return _Result(rows, result.command_tuples or 0)

    def _build_error(self, result: PGresult) -> psycopg.Error:
        if result.error_field(DiagnosticField.SQLSTATE):
            return error_from_result(result, self._encoding)
        return psycopg.OperationalError(result.get_error_message(self._encoding))  # an error of libpq itself


@lru_cache(maxsize=MAX_PREPARED_STATEMENTS)
def _number_placeholders(sql: str) -> bytes:
    numbers = itertools.count(1)
    return re.sub(r"\?", lambda _: f"${next(numbers)}", sql).encode()
