"""`UvReactor`, and the private parts of Twisted's asyncio reactor that it depends on."""

import itertools
import os
import socket

import pytest
import uvloop
from twisted.internet import tcp
from twisted.internet.asyncioreactor import AsyncioSelectorReactor
from twisted.internet.protocol import Factory, Protocol

from bridge.scheduling.reactor import UvReactor
from tests.support.reactor import call_in_reactor, reactor


class Selectable:
    def __init__(self, descriptor):
        self.fileno = lambda: descriptor
        self.calls = []
        self.doRead = lambda: self.calls.append("read")
        self.doWrite = lambda: self.calls.append("write")


def test_in_process_tests_use_the_production_reactor():
    assert isinstance(reactor, UvReactor) and isinstance(reactor._asyncioEventloop, uvloop.Loop)


def test_twisted_has_the_private_attributes_that_the_reactor_uses():
    loop = uvloop.new_event_loop()
    base = AsyncioSelectorReactor(loop)
    with socket.socket() as connection:
        selectable = Selectable(connection.fileno())
        base.addReader(selectable)
        base.addWriter(selectable)
        assert base._readers[selectable] == base._writers[selectable] == connection.fileno()
        base._readOrWrite(selectable, True)
        base._readOrWrite(selectable, False)
        port = base.listenTCP(0, Factory(), interface="127.0.0.1")
        assert isinstance(port, tcp.Port) and port.numberAccepts > 0
        base.removeAll()
        port.socket.close()
    assert (base._asyncioEventloop, selectable.calls) == (loop, ["read", "write"])
    loop.close()


@pytest.mark.parametrize(("size", "is_polled"), [(100, False), (8_000_000, True)])
def test_connection_is_polled_for_writing_only_after_a_partial_write(monkeypatch, size, is_polled):
    polled_writers, add_writer, data = [], AsyncioSelectorReactor.addWriter, os.urandom(size)

    def record_writer(self, writer):
        polled_writers.append(writer)
        add_writer(self, writer)

    class Sender(Protocol):
        def connectionMade(self):
            self.transport.write(data)
            self.transport.loseConnection()

    monkeypatch.setattr(AsyncioSelectorReactor, "addWriter", record_writer)
    port = call_in_reactor(reactor.listenTCP, 0, Factory.forProtocol(Sender), 1, "127.0.0.1")
    with socket.create_connection(("127.0.0.1", port.getHost().port), 10) as client:
        assert client.makefile("rb").read() == data
    call_in_reactor(port.stopListening)
    assert any(getattr(writer, "server", None) is port for writer in polled_writers) is is_polled


def test_error_while_one_connection_closes_does_not_stop_other_writes():
    loop, transports = uvloop.new_event_loop(), []
    loop.set_exception_handler(lambda *_: None)
    private_reactor, pairs = UvReactor(loop), [socket.socketpair() for _ in range(2)]
    for connection, _ in pairs:
        transports.append(tcp.Connection(connection, Protocol(), private_reactor))
        transports[-1].connected = True
    transports[0].protocol.connectionLost = lambda reason: 1 / 0
    transports[0].loseConnection()
    transports[1].write(b"data")
    loop.call_soon(loop.stop)
    loop.run_forever()
    assert pairs[1][1].recv(4, socket.MSG_DONTWAIT) == b"data"
    private_reactor.removeAll()
    loop.close()
    for connection in itertools.chain(*pairs):
        connection.close()
