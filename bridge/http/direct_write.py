"""Socket writes that do not wait for the next reactor iteration."""

from socket import socket
from typing import Any

from twisted.internet import tcp
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure


class DirectWriteProtocol(Protocol):
    """Writes directly to a plain TCP socket until the first partial write, after which data is buffered.

    That saves two system calls and one reactor iteration per write.
    """

    transport: Any
    # None if writes are buffered.
    _socket: socket | None = None

    def connectionMade(self) -> None:
        if isinstance(self.transport, tcp.Connection):
            self._socket = self.transport.getHandle()
        self.transport.setTcpNoDelay(True)

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self._socket = None

    def write(self, data: bytes) -> None:
        if self._socket is not None:
            try:
                sent = self._socket.send(data)
            except OSError:
                sent = 0  # the transport waits until the socket is writable, or reports the lost connection
            if sent == len(data):
                return
            self._socket, data = None, data[sent:]
        self.transport.write(data)
