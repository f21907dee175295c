"""The treq client against a loopback server that writes literal response bytes."""

import gzip
import threading
import tracemalloc
from contextlib import suppress

import pytest
from twisted.internet.defer import succeed

from bridge.http.client_request import USER_AGENT, RequestTimeout, ResponseTooLarge, TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.response_stream import END_TIMEOUT
from bridge.http.treq_client import TreqClient, fetch_trusted_document
from tests.support.reactor import ClockedReactor, call_in_reactor, reactor
from tests.support.sockets import QuietHandler, serve_http, serve_stalled_response

MAX_BYTES = 1000


def build_response(body=b"hi", *headers, version=b"1.1"):
    head = [b"HTTP/%s 200 OK" % version, b"Content-Length: %d" % len(body), *headers]
    return b"\r\n".join(head) + b"\r\n\r\n" + body


def build_gzip_response(body):
    return build_response(body, b"Content-Encoding: GZIP")


class Handler(QuietHandler):
    """Writes the next of the server's `responses`, and closes the connection if it is empty."""

    protocol_version = "HTTP/1.1"

    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.requests.append((self.path, self.headers, self.client_address))
        response = self.server.responses.pop(0)
        self.close_connection = not response
        self.wfile.write(response)

    do_POST = do_GET

    def handle(self):
        with suppress(OSError):
            super().handle()
        self.server.disconnected.set()


@pytest.fixture
def server():
    client = TreqClient(EndpointFactory(reactor), reactor, 1, 60)
    with serve_http(Handler, requests=[], responses=[], disconnected=threading.Event()) as server:

        async def fetch_body(method, host, path):
            response = await client.start_request(method, f"http://{host}:{server.server_port}{path}", {})
            return await response.read_body(MAX_BYTES)

        def fetch_response(*responses, method="GET", host="127.0.0.1", path=""):
            server.responses += responses
            return call_in_reactor(fetch_body, method, host, path)

        server.fetch_response = fetch_response
        yield server
        call_in_reactor(client.close)


def read_first_chunk(server, client, remainder):
    """The response has the chunk `a`, followed by the bytes `remainder`."""

    async def read_response():
        response = await client.start_request("POST", f"http://127.0.0.1:{server.server_port}", {})
        await response.read_chunks(MAX_BYTES, lambda chunk: chunk == b"a")

    server.responses.append(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n" + remainder)
    call_in_reactor(read_response)


def test_a_stream_that_ends_after_its_last_event_keeps_its_connection(server):
    client = TreqClient(EndpointFactory(reactor), reactor, 1, 60)
    for _ in range(5):
        read_first_chunk(server, client, b"0\r\n\r\n")
    call_in_reactor(client.close)
    assert len({peer for _, _, peer in server.requests}) == 1


@pytest.mark.parametrize(("remainder", "delay"), [(b"", END_TIMEOUT), (b"1\r\nb\r\n", 0)])
def test_a_stream_that_continues_after_its_last_event_is_aborted(server, remainder, delay):
    clocked_reactor = ClockedReactor()
    read_first_chunk(server, TreqClient(EndpointFactory(clocked_reactor), reactor, 1, 60), remainder)
    clocked_reactor.advance(delay)
    assert server.disconnected.wait(15)


def test_request_has_ordinary_headers_a_verbatim_target_and_no_cookie(server):
    server.fetch_response(build_response(b"", b"Set-Cookie: a=b"))
    server.fetch_response(build_response(), method="POST", path="/é/a%2Fb:send?x=a+b==&y=%2B#z")
    (first_path, _, first_peer), (path, headers, peer) = server.requests
    assert (first_path, path, peer) == ("/", "/%C3%A9/a%2Fb:send?x=a+b==&y=%2B", first_peer)
    assert dict(headers) == {
        "Host": f"127.0.0.1:{server.server_port}",
        "User-Agent": USER_AGENT,
        "Accept": "*/*",
        "Accept-Encoding": "gzip",
        "Content-Length": "0",
    }


def test_host_name_can_contain_an_underscore(server, monkeypatch):
    monkeypatch.setattr(reactor, "resolve", lambda name: succeed({"my_agent": "127.0.0.1"}[name]))
    assert server.fetch_response(build_response(), host="my_agent") == b"hi"


def test_size_limit_applies_after_decompression(server):
    assert server.fetch_response(build_gzip_response(gzip.compress(bytes(MAX_BYTES)))) == bytes(MAX_BYTES)
    for response in (
        build_response(bytes(MAX_BYTES + 1)),
        build_gzip_response(gzip.compress(bytes(MAX_BYTES + 1))),
    ):
        with pytest.raises(ResponseTooLarge):
            server.fetch_response(response)


def test_highly_compressed_body_is_not_expanded(server):
    response = build_gzip_response(gzip.compress(bytes(16 * 2**20)))
    server.fetch_response(build_response())
    tracemalloc.start()
    try:
        with pytest.raises(ResponseTooLarge):
            server.fetch_response(response)
        assert tracemalloc.get_traced_memory()[1] < 4 * 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (b"plain", "not valid gzip"),
        (gzip.compress(b"hi")[:-3], "truncated"),
        (gzip.compress(b"") + b"x", "after"),
    ],
    ids=["plain", "truncated", "trailing"],
)
def test_invalid_gzip_is_an_error(server, body, message):
    with pytest.raises(TransportError, match=message):
        server.fetch_response(build_gzip_response(body))
    assert server.fetch_response(build_response(), method="POST") == b"hi"


def test_oversized_headers_abort_the_connection(server):
    with pytest.raises(TransportError, match="headers are too large"):
        server.fetch_response(build_response(b"", *[b"A: " + b"b" * 1000] * 400))
    assert server.disconnected.wait(15)


@pytest.mark.parametrize(
    "response", [build_response(b"", version=b"1.0"), build_response(b"", b"Connection: Close")]
)
def test_connection_that_the_server_will_close_is_not_reused(server, response):
    server.fetch_response(response)
    server.fetch_response(response)
    assert len({peer for _, _, peer in server.requests}) == 2


def test_only_a_get_is_retried_and_only_on_a_reused_connection(server):
    server.fetch_response(build_response())
    assert server.fetch_response(b"", build_response()) == b"hi"
    for method in ("POST", "GET"):
        with pytest.raises(TransportError) as error:
            server.fetch_response(b"", method=method)
        assert error.value.sent
    assert len(server.requests) == 5


def test_one_deadline_covers_the_headers_and_the_body():
    clock = ClockedReactor()
    with serve_stalled_response(b"{") as server:
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(RequestTimeout):
            clock.run_past_timeout(server.request_received, 5, fetch_trusted_document, clock, url, 5)
        assert server.disconnected.wait(15)
