"""The real HTTP server, authenticator and core on a loopback port, with `CommandBackend` as the agent."""

import json
import socket
from contextlib import contextmanager
from uuid import uuid4

import httpx
from msgspec.structs import replace
from twisted.internet.defer import Deferred

from bridge.auth.authenticator import Authenticator
from bridge.auth.tls import ServerTls
from bridge.config.snapshot import ApiKey, Auth, Bridge, Project, Snapshot
from bridge.protocol.model import Artifact, Message, Part, Role
from bridge.server.gateway import Gateway
from bridge.server.http import HttpServer
from bridge.server.mcp.binding import McpEndpoint
from bridge.server.publisher import CardPublisher, list_hub_interfaces, make_single_agent_layout
from bridge.tasks.backend import Readiness
from tests.support.core import ScriptedBackend, get_text, make_core
from tests.support.reactor import call_in_reactor, reactor
from tests.support.waiting import wait_until

KEY = "alice-0123456789-0123456789-0123456789"
OTHER_KEY = "bob-0123456789-0123456789-0123456789"
AGENT_PATH = "/projects/demo/agents/echo"
SNAPSHOT = Snapshot(
    bridge=Bridge(listen_address="127.0.0.1:0"),
    auth=Auth(api_keys=(ApiKey(name="alice", key=KEY), ApiKey(name="bob", key=OTHER_KEY))),
    projects=(Project(slug="demo"),),
)


class CommandBackend(ScriptedBackend):
    """Runs the message text as a command, and echoes any other text.

    `ask` requests input, `hold` blocks until released, `direct` replies without a task, and `crash` raises.
    """

    def __init__(self):
        super().__init__(self._run_command)
        self.blocked_turns = {}

    async def route_message(self, snapshot, caller, agent, message, *, context_chosen):
        await self.describe_agent(snapshot, caller, agent)
        if get_text(message) == "crash":
            raise RuntimeError("an inner detail")
        if get_text(message) == "direct":
            return Message(Role.AGENT, [Part("at once")], "reply-1")
        return uuid4().hex

    async def _run_command(self, turn):
        if get_text(turn.message) == "ask":
            turn.request_input("Which one?")
        elif get_text(turn.message) == "hold":
            released = Deferred()
            self.blocked_turns[turn.task_id] = turn, released
            turn.on_stop(lambda _: released.called or released.callback(None))
            await released
        else:
            turn.emit_artifact(Artifact("echo", turn.message.parts))
            turn.complete()


class ServerHarness:
    async def start(self, directory, snapshot, signing_key, single_agent, clock):
        self.backend = CommandBackend()
        self.core = await make_core(self.backend, snapshot, directory=directory)
        self.config, self.readiness = self.core.config, Readiness(True, {"database": "ok"})
        self.authenticator = Authenticator(clock, hub_lookup=lambda token: self.hub_lookup(token))
        layout = (
            make_single_agent_layout(http=not single_agent.card_only, grpc=single_agent.card_only)
            if single_agent
            else list_hub_interfaces
        )
        cards = CardPublisher(
            self.authenticator.build_security,
            signing_key,
            clock,
            layout,
        )
        self.gateway = Gateway(self.config, self.authenticator, self.core.service, cards, clock)
        self.tls = ServerTls(snapshot.bridge.tls) if snapshot.bridge.tls.cert else None
        self.http = HttpServer(
            self.gateway,
            clock,
            self.core.registry,
            self.get_readiness,
            McpEndpoint(self.gateway, self.core.cipher, self.core.db.clock),
            tls=self.tls,
            single_agent=single_agent,
        )
        self._listener = reactor.listenTCP(0, self.http.factory, backlog=1024, interface="127.0.0.1")
        self.port = self._listener.getHost().port
        self.url = f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"
        self.agent_url = self.url + ("/a2a" if single_agent else AGENT_PATH)
        self.config.set_snapshot(replace(snapshot, bridge=replace(snapshot.bridge, external_url=self.url)))
        self.client = httpx.Client(
            headers={"X-API-Key": KEY}, trust_env=False, timeout=30, verify=_SSL_CONTEXT
        )

    async def stop(self, clock):
        await self._listener.stopListening()
        drained = Deferred.fromCoroutine(self.http.drain(0))
        if clock is not reactor:
            clock.advance(0)
        await drained
        await self.core.stop()

    async def get_readiness(self):
        return self.readiness

    def update_config(self, section, **settings):
        snapshot = self.config.current
        call_in_reactor(
            self.config.set_snapshot,
            replace(snapshot, **{section: replace(getattr(snapshot, section), **settings)}),
        )

    def post_rpc(self, method, params=None, **options):
        return self.client.post(f"{self.agent_url}/jsonrpc", json=build_envelope(method, params), **options)

    def call_method(self, method, params=None, **options):
        response = self.post_rpc(method, params, **options).json()
        assert "result" in response, response
        return response["result"]

    @contextmanager
    def open_stream(self, method, params, **options):
        url = f"{self.agent_url}/jsonrpc"
        with self.client.stream("POST", url, json=build_envelope(method, params), **options) as response:
            assert response.headers["content-type"] == "text/event-stream", response.read()
            yield parse_events(response.iter_lines())

    def start_blocked_task(self):
        """Start a task that stays in WORKING until `complete_task`, and return its id."""
        task_id = self.call_method("SendMessage", build_send_params("hold", returnImmediately=True))["task"][
            "id"
        ]
        wait_until(
            lambda: self.call_method("GetTask", {"id": task_id})["status"]["state"] == "TASK_STATE_WORKING"
        )
        wait_until(lambda: task_id in self.backend.blocked_turns)
        return task_id

    def emit_chunks(self, task_id, *texts):
        turn, _ = wait_until(lambda: self.backend.blocked_turns.get(task_id))
        for text in texts:
            call_in_reactor(turn.emit_artifact, Artifact("out", [Part(text)]), append=True, last_chunk=False)

    def complete_task(self, task_id):
        turn, released = wait_until(lambda: self.backend.blocked_turns.get(task_id))
        call_in_reactor(lambda: (turn.complete(), released.callback(None)))
        wait_until(
            lambda: (
                get_state(self.call_method("ListTasks", {"contextId": turn.context_id})["tasks"][0])
                == "COMPLETED"
            )
        )

    def get_metric(self, name, **labels):
        return call_in_reactor(self.core.registry.get_sample_value, f"a2a_bridge_{name}", labels)

    def connect(self):
        return socket.create_connection(("127.0.0.1", self.port), timeout=30)


# Shared, because loading CA certificates for each client would take longer than most tests.
_SSL_CONTEXT = httpx.create_ssl_context(trust_env=False)


@contextmanager
def serve_http(directory, snapshot=SNAPSHOT, *, signing_key=None, single_agent=None, clock=reactor):
    """Yield a running `ServerHarness`. Its timers use `clock`, and the core always uses the real reactor."""
    server = ServerHarness()
    call_in_reactor(server.start, directory, snapshot, signing_key, single_agent, clock)
    try:
        yield server
    finally:
        server.client.close()
        call_in_reactor(server.stop, clock)


def build_envelope(method, params=None):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def build_send_params(text, *parts, message=(), **configuration):
    fields = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": text}, *parts]}
    return {"message": fields | dict(message), "configuration": configuration}


def build_send_params_0_3(text, **configuration):
    message = {"messageId": uuid4().hex, "role": "user", "parts": [{"kind": "text", "text": text}]}
    return {"message": message, "configuration": configuration}


def get_state(task_or_event):
    return task_or_event["status"]["state"].removeprefix("TASK_STATE_")


def parse_events(lines):
    """Yield the id and the JSON of each event."""
    event_id = None
    for line in lines:
        if line.startswith("id: "):
            event_id = line[4:]
        elif line.startswith("data: "):
            yield event_id, json.loads(line[6:])
            event_id = None


def build_raw_post(body, *headers, path=f"{AGENT_PATH}/jsonrpc", key=KEY):
    """Return an HTTP request as bytes. If `body` is None, return only the head, framed by `headers`."""
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    framing = [] if body is None else [f"Content-Length: {len(body)}"]
    lines = [
        f"POST {path} HTTP/1.1",
        "Host: localhost",
        f"X-API-Key: {key}",
        "Content-Type: application/json",
    ]
    return "\r\n".join([*lines, *framing, *headers, "", ""]).encode() + (body or b"")


def read_until(connection, marker=None):
    """Read until `marker` is received or the server closes the connection."""
    received = bytearray()
    while (marker is None or marker not in received) and (data := connection.recv(1 << 20)):
        received += data
    return bytes(received)
