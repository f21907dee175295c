"""The backend against the simulator over real HTTP and a real plugin link."""

import pytest
from twisted.internet.defer import Deferred, gatherResults
from twisted.internet.protocol import Factory, Protocol

from bridge.backends.hub import http
from bridge.backends.hub.backend import HubBackend
from bridge.backends.hub.broker import HubBroker
from bridge.backends.hub.http import PooledHttp
from bridge.backends.hub.replies import poller, tagged_replies
from bridge.config.snapshot import Replies
from bridge.http.client_request import TransportError
from bridge.hubsim import scripts, web
from bridge.hubsim.dialer import Dialer
from bridge.hubsim.hub import Hub
from bridge.hubsim.profile import MIDDLE, NEWER, OLDER
from bridge.protocol.model import Part
from bridge.protocol.requests import TaskRequest
from plugin_rpc.port import open_plugin_port
from plugin_rpc.settings import PortSettings
from tests.support.certificates import CertificateAuthority
from tests.support.core import ALICE, build_send_request, make_core
from tests.support.hub_environment import (
    HELPER,
    build_snapshot,
    enable_sources,
    get_artifact_texts,
    ignore_overlay,
)
from tests.support.reactor import ClockedReactor, call_in_reactor, reactor
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until
from tests.support.webhook_receiver import serve_receiver

pytestmark = pytest.mark.slow


TRACE = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01"


class Stack:
    async def start(self, directory, profile, sources):
        self.hub = Hub(reactor, profile, merge_window=0)
        self.agent = self.hub.add_agent(self.hub.add_project("demo"), "helper")
        enable_sources(self.hub, sources)
        self.server = web.start_server(reactor, self.hub, reserve_port())
        snapshot = build_snapshot(self.hub, self.server.url, replies=Replies(trailing_window=0.5))
        key = self.hub.accounts.signing_key
        self.core = await make_core(
            lambda db, live, registry: HubBackend(reactor, live, db, registry, key),
            snapshot,
            directory=directory,
        )
        self.core.backend.start()
        broker = HubBroker(self.core.backend, self.core.config, ignore_overlay, list, lambda connected: None)
        self.port = await open_plugin_port(reactor, broker, PortSettings(address="127.0.0.1:0"))
        self.dialer = Dialer(reactor, self.hub, self.port.address)
        if "publish" in sources:
            await self.dialer.start()

    async def stop(self):
        await self.dialer.stop()
        await self.port.stop()
        await self.core.service.stop()
        await self.core.backend.stop()
        await self.core.db.close()
        await self.server.stop()

    def send_message(self, text, *, wait=True, parts=(), trace=""):
        request = build_send_request(text, wait=wait)
        request.message.parts += parts
        return Deferred.fromCoroutine(
            self.core.service.send_message(self.core.config.current, ALICE, HELPER, request, "1.0", trace)
        )

    def fetch_artifact_texts(self, task):
        return get_artifact_texts(
            call_in_reactor(
                self.core.service.get_task, self.core.config.current, ALICE, HELPER, TaskRequest(task.id)
            )
        )


@pytest.fixture
def start_stack(tmp_path):
    stack = Stack()

    def start_stack(profile, sources=("stream", "publish")):
        call_in_reactor(stack.start, tmp_path, profile, sources)
        return stack

    yield start_stack
    call_in_reactor(stack.stop)


def test_tagged_and_untagged_replies_are_received(start_stack, profile, sources):
    stack = start_stack(profile, sources)
    assert get_artifact_texts(call_in_reactor(stack.send_message, "tagged")) == ["echo: tagged"]
    stack.agent.script = scripts.echo_without_tag
    assert get_artifact_texts(call_in_reactor(stack.send_message, "plain")) == ["echo: plain"]


@pytest.mark.parametrize(
    ("profile", "source"), [(OLDER, "stream"), (OLDER, "publish"), (MIDDLE, "publish"), (NEWER, "stream")]
)
def test_live_source_needs_no_poll(start_stack, monkeypatch, profile, source):
    stack = start_stack(profile, (source,))
    call_in_reactor(stack.send_message, "warm up")
    wait_until(
        lambda: stack.core.registry.get_sample_value("a2a_bridge_turn_endings_total", {"ending": "tagged"})
    )
    monkeypatch.setattr(poller, "POLL_BACKOFF", poller.POLL_BACKOFF._replace(initial=999))
    monkeypatch.setattr(poller, "INITIAL_STREAMING_POLL_INTERVAL", 999)
    monkeypatch.setattr(tagged_replies, "IMMEDIATE_REPLY_WINDOW", 999)
    for n in range(5):
        assert get_artifact_texts(call_in_reactor(stack.send_message, f"n{n}")) == [f"echo: n{n}"]


def test_concurrent_sends_complete_with_one_agent_lookup(start_stack, profile):
    stack = start_stack(profile)
    tasks = call_in_reactor(lambda: gatherResults([stack.send_message(f"n{n}") for n in range(40)]))
    assert [get_artifact_texts(task) for task in tasks] == [[f"echo: n{n}"] for n in range(40)]
    assert stack.hub.traffic.counts["agent_by_slug"] == 1


def test_hub_restart_loses_no_task(start_stack, profile):
    stack, resume_signal = start_stack(profile, ("stream",)), Deferred()

    async def run_turn(turn):
        if turn.text == "running":
            await resume_signal
        turn.send_reply(turn.text)

    stack.agent.script = run_turn
    running, queued = (
        call_in_reactor(stack.send_message, text, wait=False) for text in ("running", "queued")
    )
    wait_until(lambda: stack.agent.prompt_count)
    call_in_reactor(stack.server.stop)
    call_in_reactor(resume_signal.callback, None)
    assert "cannot be reached" in call_in_reactor(stack.core.backend.probe_hub)
    call_in_reactor(stack.server.start)
    wait_until(lambda: stack.fetch_artifact_texts(queued) == ["queued"])
    assert (stack.fetch_artifact_texts(running), stack.agent.prompt_count) == (["running"], 2)


def test_trace_and_file_reach_the_hub(start_stack, monkeypatch):
    stack, traces, process = start_stack(NEWER), [], web._Request.process
    monkeypatch.setattr(
        web._Request, "process", lambda r: (traces.append(r.getHeader("traceparent")), process(r))
    )
    call_in_reactor(
        stack.send_message, "hi", parts=[Part(raw=bytes(range(256)) * 4096, filename="é.bin")], trace=TRACE
    )
    assert TRACE in traces
    assert stack.agent.prompts[0].files[0].content == bytes(range(256)) * 4096


@pytest.fixture
def stub_server():
    """Yield a function that sets a server's fixed response and returns its client, connections and port."""
    connections = set()

    class StubProtocol(Protocol):
        response = b""

        def connectionMade(self):
            connections.add(self)

        def connectionLost(self, reason):
            connections.discard(self)

        def dataReceived(self, data):
            self.transport.write(self.response)

    port = call_in_reactor(
        reactor.listenTCP, reserve_port(), Factory.forProtocol(StubProtocol), interface="127.0.0.1"
    )
    client = PooledHttp(reactor, f"http://127.0.0.1:{port.getHost().port}", 64)

    def set_response(response):
        StubProtocol.response = response
        return client, connections, port

    yield set_response
    call_in_reactor(client.close)
    call_in_reactor(port.stopListening)


@pytest.mark.parametrize(
    ("response", "cause"),
    [
        (b"", "timed out"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 9\r\n\r\nhalf", "timed out"),
        (b"HTTP/1.1 200 OK\r\nContent-Length: 999\r\n\r\n" + bytes(500), "too large"),
        (b"not HTTP\r\n\r\n", ""),
    ],
)
def test_invalid_response_has_an_unknown_outcome_and_closes_its_connection(
    stub_server, monkeypatch, response, cause
):
    monkeypatch.setattr(http, "MAX_BODY_BYTES", 100)
    client, connections, _ = stub_server(response)
    with pytest.raises(TransportError) as failure:
        call_in_reactor(client.send_request, "POST", "/", "", None, 0.5 if cause == "timed out" else 30)
    assert failure.value.sent and cause in str(failure.value)
    wait_until(lambda: not connections)


def test_refused_connection_sent_nothing(stub_server):
    client, _, port = stub_server(b"")
    call_in_reactor(port.stopListening)
    with pytest.raises(TransportError) as failure:
        call_in_reactor(client.send_request, "POST", "/", "", None, 30)
    assert not failure.value.sent


def test_redirect_is_not_followed(stub_server):
    client, _, _ = stub_server(b"HTTP/1.1 307 Moved\r\nLocation: /elsewhere\r\nContent-Length: 0\r\n\r\n")
    assert call_in_reactor(client.send_request, "GET", "/", "secret", None, 30).status == 307


def test_events_are_parsed_from_single_byte_chunks(stub_server):
    body = b':heartbeat\n\nevent: message\r\ndata: {"a":1}\r\n\r\ndata:{"b":2}\n\n'
    chunks = b"".join(b"1\r\n%c\r\n" % byte for byte in body) + b"0\r\n\r\n"
    head = b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n"
    client, _, _ = stub_server(head + chunks)
    events = []
    call_in_reactor(client.stream_events, "/", "", lambda: events.append(b"open"), events.append)
    assert [event.strip() for event in events] == [b"open", b'{"a":1}', b'{"b":2}']


def test_tls_is_verified_against_the_hubs_name(tmp_path, monkeypatch):
    def send_post(host):
        client = PooledHttp(reactor, f"https://{host}:{receiver.server_port}/below/", 64)
        try:
            return call_in_reactor(client.send_request, "POST", "/api", "secret", None, 30).status
        except TransportError:
            return None
        finally:
            call_in_reactor(client.close)

    authority = CertificateAuthority(tmp_path)
    with serve_receiver(authority.issue_certificate()) as receiver:
        assert send_post("localhost") is None
        monkeypatch.setenv("SSL_CERT_FILE", str(authority.cert))
        assert send_post("[::ffff:127.0.0.1]") is None
        assert send_post("localhost") == 200
        assert [path for path, _, _ in receiver.posts] == ["/below/api"]


@pytest.mark.parametrize(("idle_time", "expected_connection_count"), [(0.1, 1), (2, 2)])
def test_post_does_not_race_with_a_proxy_idle_timeout(idle_time, expected_connection_count):
    clock, connections = ClockedReactor(), []

    class ClosingProxy(Protocol):
        """Simulates an idle-timeout close that always races with the next request."""

        def connectionMade(self):
            connections.append(self)
            self.idle_since = clock.seconds()

        def dataReceived(self, data):
            if clock.seconds() - self.idle_since >= 2:
                self.transport.abortConnection()
            else:
                self.transport.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")

    port = call_in_reactor(
        reactor.listenTCP, reserve_port(), Factory.forProtocol(ClosingProxy), interface="127.0.0.1"
    )
    client = PooledHttp(clock, f"http://127.0.0.1:{port.getHost().port}", 64)
    try:
        call_in_reactor(client.send_request, "GET", "/", "", None, 30)
        clock.advance(idle_time)
        assert call_in_reactor(client.send_request, "POST", "/", "", None, 30).status == 200
        assert len(connections) == expected_connection_count
    finally:
        call_in_reactor(client.close)
        call_in_reactor(port.stopListening)
