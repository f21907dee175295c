"""Twisted's asyncio reactor, extended to detect every TCP reset under uvloop and to poll less."""

# mypy: allow-untyped-calls

import select
from asyncio import AbstractEventLoop
from typing import Any

from twisted.internet import tcp
from twisted.internet.asyncioreactor import AsyncioSelectorReactor

from bridge.scheduling.clock import SystemClock
from bridge.scheduling.descriptors import get_accept_batch_size


class UvReactor(SystemClock, AsyncioSelectorReactor):
    """After a socket error, uvloop calls the reader once more and then stops polling the socket.

    If data arrived just before a reset, that read returns the data, and the connection would never close.
    """

    def __init__(self, loop: AbstractEventLoop) -> None:
        # The connections whose buffered data is written in the next iteration, without a poll.
        self._unpolled_writers: set[tcp.Connection] = set()
        super().__init__(loop)
        # The descriptors that were read in this iteration of the event loop.
        self._read_descriptors: dict[int, Any] = {}

    def addReader(self, reader: Any) -> None:
        super().addReader(reader)
        if (descriptor := self._readers.get(reader)) is not None:
            # Bypass Twisted's wrapper, which creates a legacy logging context for every read.
            on_readable = self._accept_connections if isinstance(reader, tcp.Port) else self._readOrWrite
            self._asyncioEventloop.add_reader(descriptor, on_readable, reader, True)

    def addWriter(self, writer: Any) -> None:
        """A connected socket is almost always writable, so it is polled only after a partial write."""
        is_connected = isinstance(writer, tcp.Connection) and writer.connected
        if not is_connected:
            super().addWriter(writer)
        elif writer not in self._writers and writer not in self._unpolled_writers:
            self._unpolled_writers.add(writer)
            self._asyncioEventloop.call_soon(self._write_buffered_data, writer)

    def removeWriter(self, writer: Any) -> None:
        self._unpolled_writers.discard(writer)
        super().removeWriter(writer)

    def _write_buffered_data(self, writer: tcp.Connection) -> None:
        if writer in self._unpolled_writers:
            super()._readOrWrite(writer, False)
        if writer in self._unpolled_writers:
            self._unpolled_writers.remove(writer)
            super().addWriter(writer)

    def _accept_connections(self, port: Any, read: bool) -> None:
        """Twisted's batch size grows without limit, and one batch could take every free descriptor."""
        port.numberAccepts = min(port.numberAccepts, get_accept_batch_size())
        self._readOrWrite(port, read)

    def _readOrWrite(self, selectable: Any, read: bool) -> None:
        super()._readOrWrite(selectable, read)
        if read and (descriptor := self._readers.get(selectable)) is not None:
            if not self._read_descriptors:
                self._asyncioEventloop.call_soon(self._detect_socket_errors)
            self._read_descriptors[descriptor] = selectable

    def _detect_socket_errors(self) -> None:
        """One system call checks all the sockets that the previous iteration read."""
        selectables, self._read_descriptors = self._read_descriptors, {}
        errors = select.poll()
        for descriptor in selectables:
            errors.register(descriptor, 0)  # POLLERR and POLLHUP need no event mask
        for descriptor, _ in errors.poll(0):
            self._reregister_selectable(selectables[descriptor])

    def _reregister_selectable(self, selectable: Any) -> None:
        reading = selectable in self._readers
        writing = selectable in self._writers or selectable in self._unpolled_writers
        self.removeReader(selectable)
        self.removeWriter(selectable)
        if reading:
            self.addReader(selectable)
        if writing:
            self.addWriter(selectable)
