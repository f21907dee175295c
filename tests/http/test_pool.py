"""The HTTP client with a fake clock and a fake transport that receives literal response bytes."""

import pytest
from twisted.internet.defer import CancelledError, Deferred, DeferredSemaphore
from twisted.internet.error import ConnectionDone, ConnectionLost
from twisted.internet.task import Clock
from twisted.internet.testing import StringTransport
from twisted.python.failure import Failure

from bridge.http.client_request import (
    CLOSE_TIMEOUT,
    MAX_HEAD_BYTES,
    BufferedRequest,
    RequestTimeout,
    TransportError,
)
from bridge.http.pool import HttpPool

OK = b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi"
IDLE_TIMEOUT = 15


class FakeTransport(StringTransport):
    def __init__(self, protocol):
        super().__init__()
        self.receive_data = protocol.dataReceived
        self.drop_connection = lambda kind=ConnectionDone: protocol.connectionLost(Failure(kind()))
        protocol.makeConnection(self)

    def setTcpNoDelay(self, enabled):
        pass


class Server:
    def __init__(self):
        self.clock, self.transports, self.accepting = Clock(), [], True
        self.pool = HttpPool(self.clock, 2, IDLE_TIMEOUT)

    def connect(self, factory):
        connected = Deferred()
        if self.accepting:
            protocol = factory.buildProtocol(None)
            self.transports.append(FakeTransport(protocol))
            connected.callback(protocol)
        return connected

    def send_request(self, method="POST", semaphore=None, headers=None, timeout=10):
        """Return a list to which the response or the error is appended."""
        outcome = []
        self.call = BufferedRequest(method, "/x", headers or {}, None, self.clock.seconds() + timeout, 1000)
        self.pool.send_request(self, self.call, semaphore).addErrback(lambda f: f.value).addCallback(
            outcome.append
        )
        return outcome


@pytest.fixture
def server():
    return Server()


@pytest.mark.parametrize(
    "reply",
    [
        OK,
        OK.replace(b"\r\n", b"\n"),
        b"HTTP/1.1 103 Early\r\nLate: no\r\n\r\n" + OK,
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\nh\r\n1\r\ni\r\n0\r\nLate: no\r\n\r\n",
    ],
)
def test_response_split_at_any_offset_is_parsed_and_connection_is_reused(server, reply):
    for split_index in range(1, len(reply)):
        outcome = server.send_request()
        server.transports[0].receive_data(reply[:split_index])
        assert not outcome
        server.transports[0].receive_data(reply[split_index:])
        assert (outcome[0].status, outcome[0].body) == (200, b"hi") and "late" not in outcome[0].headers
    assert len(server.transports) == 1


@pytest.mark.parametrize(
    "pieces",
    [
        [OK + OK],
        [OK + b"junk"],
        [OK + b"HTTP/1.1 500"],
        [OK, OK],
        [OK.replace(b"OK\r\n", b"OK\r\nConnection: close\r\n")],
        [OK.replace(b"1.1", b"1.0")],
    ],
)
def test_connection_with_extra_data_or_no_keep_alive_is_not_reused(server, pieces):
    outcome = server.send_request()
    for chunk in pieces:
        server.transports[0].receive_data(chunk)
    server.send_request()
    assert outcome[0].body == b"hi" and server.transports[0].disconnecting and len(server.transports) == 2


@pytest.mark.parametrize(
    ("framing", "ending", "whole"),
    [
        (b"", ConnectionDone, True),
        (b"", ConnectionLost, False),
        (b"Content-Length: 9\r\n", ConnectionDone, False),
        (b"Transfer-Encoding: Chunked\r\n", ConnectionDone, False),
    ],
)
def test_only_an_unframed_body_ends_with_its_connection(server, framing, ending, whole):
    outcome = server.send_request()
    server.transports[0].receive_data(b"HTTP/1.1 200 OK\r\n%b\r\n5\r\nhe" % framing)
    server.transports[0].drop_connection(ending)
    assert outcome[0].body == b"5\r\nhe" if whole else outcome[0].sent


def test_post_is_never_retried(server):
    server.send_request()
    server.transports[0].receive_data(OK)
    outcome = server.send_request()
    server.transports[0].drop_connection()
    assert outcome[0].sent and len(server.transports) == 1


def test_get_on_a_stale_connection_is_retried_once(server):
    server.send_request()
    server.transports[0].receive_data(OK)
    outcome = server.send_request("GET")
    server.transports[0].drop_connection()
    assert not outcome and server.transports[1].value() == b"GET /x HTTP/1.1\r\n\r\n"
    server.transports[1].drop_connection()
    assert isinstance(outcome[0], TransportError) and len(server.transports) == 2


def test_idle_connections_are_limited_and_expire_without_leaking_timers(server):
    for _ in range(3):
        server.send_request()
    for transport in server.transports:
        transport.receive_data(OK)
    assert [transport.disconnecting for transport in server.transports] == [False, False, True]
    server.clock.pump([IDLE_TIMEOUT, CLOSE_TIMEOUT])
    assert (
        all(transport.disconnected for transport in server.transports) and not server.clock.getDelayedCalls()
    )


def test_expired_or_closed_idle_connection_is_not_reused(server):
    server.send_request()
    server.transports[0].receive_data(OK)
    server.transports[0].drop_connection()
    server.send_request()
    server.transports[1].receive_data(OK)
    server.clock.rightNow += IDLE_TIMEOUT  # before any sweep
    server.send_request()
    assert [transport.value().count(b"POST") for transport in server.transports] == [1, 1, 1]


def test_steady_posts_keep_every_connection_reusable_for_the_next_burst(server):
    server.pool = HttpPool(server.clock, 4, IDLE_TIMEOUT, non_retryable_idle_timeout=0.5)

    def send_burst(request_count):
        for transport in server.transports:
            transport.clear()
        for _ in range(request_count):
            server.send_request()
        for transport in filter(StringTransport.value, server.transports):
            transport.receive_data(OK)

    for request_count in [4, *[1] * 10, 4]:
        server.clock.advance(0.1)
        send_burst(request_count)
    assert len(server.transports) == 4
    server.clock.advance(0.5)
    send_burst(1)
    assert [bool(transport.value()) for transport in server.transports] == [False] * 4 + [True]


@pytest.mark.parametrize("accepting", [True, False])
def test_timeout_error_reports_whether_the_request_was_sent(server, accepting):
    server.accepting = accepting
    outcome = server.send_request()
    server.clock.advance(10)
    assert isinstance(outcome[0], RequestTimeout) and outcome[0].sent is accepting


def test_synchronous_connect_error_fails_the_request_as_unsent(server):
    def connect(factory):
        raise ValueError("no such name")

    server.connect, semaphore = connect, DeferredSemaphore(1)
    for (failure,) in (server.send_request(), server.send_request("GET", semaphore)):
        assert (str(failure), failure.sent) == ("no such name", False)
    assert semaphore.tokens == 1


def test_cancelled_request_aborts_its_connection(server):
    outcome = server.send_request()
    server.call.result.cancel()
    assert isinstance(outcome[0], CancelledError) and server.transports[0].disconnected


def test_request_that_times_out_waiting_for_the_semaphore_is_not_sent(server):
    semaphore = DeferredSemaphore(1)
    calls = [server.send_request("GET", semaphore, timeout=2) for _ in range(20)]
    server.clock.advance(2)
    assert [failure.sent for (failure,) in calls] == [True] + [False] * 19


def test_semaphore_is_fifo_and_the_deadline_includes_the_wait(server):
    semaphore = DeferredSemaphore(1)
    first, timed_out, last = (
        server.send_request("GET", semaphore, timeout=seconds) for seconds in (10, 2, 10)
    )
    server.clock.advance(2)
    assert not timed_out[0].sent and not first
    server.transports[0].receive_data(OK)
    server.transports[0].receive_data(OK)
    assert first[0].status == last[0].status == 200 and semaphore.tokens == 1 and len(server.transports) == 1


@pytest.mark.parametrize("endless", [b"HTTP/1.1 200 OK\r\nA: ", b"HTTP/1.1 100 Continue\r\n\r\n" * 9999])
def test_oversized_response_headers_abort_the_connection(server, endless):
    outcome = server.send_request()
    server.transports[0].receive_data(endless.ljust(MAX_HEAD_BYTES + 1, b"a"))
    assert "too large" in str(outcome[0]) and server.transports[0].disconnected


def test_header_values_and_paths_cannot_inject_lines(server):
    server.send_request(headers={"A": "b\r\nC: d\ne"})
    assert server.transports[0].value() == b"POST /x HTTP/1.1\r\nA: b C: d e\r\nContent-Length: 0\r\n\r\n"
    with pytest.raises(ValueError, match="percent-encoded"):
        BufferedRequest("GET", "/a HTTP/1.1\r\n", {}, None, 0, 0)
