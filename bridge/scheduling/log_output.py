"""Writes encoded log lines to standard error, immediately or at the end of a block."""

import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _ThreadState(threading.local):
    # None outside `buffer_log_lines`.
    buffered_lines: list[bytes] | None = None


_thread_state = _ThreadState()


def write_log_line(line: bytes) -> None:
    if (buffered_lines := _thread_state.buffered_lines) is not None:
        buffered_lines.append(line)
        return
    try:
        sys.stderr.buffer.write(line + b"\n")
        sys.stderr.buffer.flush()
    except OSError:
        pass  # a full disk or a closed pipe must not fail the calling code


@contextmanager
def buffer_log_lines() -> Iterator[None]:
    """Write the lines that this thread logs in the block at its end, with one system call."""
    lines: list[bytes] = []
    outer_lines, _thread_state.buffered_lines = _thread_state.buffered_lines, lines
    try:
        yield
    finally:
        _thread_state.buffered_lines = outer_lines
        if lines:
            write_log_line(b"\n".join(lines))
