"""The real core and Hub backend against the simulator, with no sockets, on a fake clock."""

import heapq
import itertools
import json
from urllib.parse import parse_qsl, unquote

import msgspec
from prometheus_client import CollectorRegistry
from twisted.internet.base import DelayedCall
from twisted.internet.defer import Deferred, fail

from bridge.backends.hub.backend import HubBackend
from bridge.backends.hub.broker import HubBroker
from bridge.backends.hub.replies.answer import INCOMPLETE
from bridge.config.snapshot import Hub as HubSettings
from bridge.config.snapshot import Project, Snapshot
from bridge.http.client_request import ClientResponse, TransportError
from bridge.hubsim.api import Api
from bridge.hubsim.faults import ResponseWithheld
from bridge.hubsim.hub import Hub
from bridge.hubsim.stream import MessageStream
from bridge.protocol.caller import AgentRef, Caller, HubUser
from bridge.protocol.model import FINAL_STATES, Role, TaskState
from bridge.protocol.requests import TaskRequest
from plugin_rpc.broker import Peer
from tests.support.core import ALICE, build_send_request, get_result, get_text, make_core

HELPER = AgentRef("demo", "helper")
_BRIDGE_STATUS_PREFIXES = (INCOMPLETE, "An untagged message", "The message ", "Waiting ", "Queued")


class Clock:
    """Unlike `twisted.internet.task.Clock`, runs each call at its scheduled time and scales to many calls."""

    def __init__(self):
        self._now = 1_800_000_000.0
        self._calls = []
        self._order = itertools.count()

    def seconds(self):
        return self._now

    def callLater(self, delay, function, *args, **kwargs):
        call = DelayedCall(
            self._now + delay, function, args, kwargs, lambda _: None, self._schedule_call, self.seconds
        )
        self._schedule_call(call)
        return call

    def advance(self, seconds):
        end = self._now + seconds
        while self._calls and self._calls[0][0] <= end:
            self._now, _, call = heapq.heappop(self._calls)
            if call.active() and call.getTime() > self._now:
                self._schedule_call(call)
            elif call.active():
                call.called = True
                call.func(*call.args, **call.kw)
        self._now = end

    def _schedule_call(self, call):
        heapq.heappush(self._calls, (call.getTime(), next(self._order), call))


class ProcessLifetime:
    """The clock of one bridge process. No timer fires after the process is killed."""

    def __init__(self, clock):
        self._clock = clock
        self.seconds = clock.seconds
        self.is_alive = True

    def callLater(self, delay, function, *args, **kwargs):
        return self._clock.callLater(delay, lambda: self.is_alive and function(*args, **kwargs))


class DirectHttp:
    """Calls the simulator's API. Delays requests, responses and events by `environment.latency()`."""

    def __init__(self, environment, lifetime):
        self._environment = environment
        self._lifetime = lifetime
        self.streams = []

    def send_request(self, method, path, token, body, timeout, trace=""):
        return self._send_request(method, path, token, body and body.data, timeout, None)

    def stream_events(self, path, token, on_open, on_data):
        return self._send_request("GET", path, token, None, 75, (on_open, on_data))

    async def close(self):
        for stream in self.streams:
            stream.close()

    def _send_request(self, method, path, token, body, timeout, callbacks):
        environment, lifetime = self._environment, self._lifetime
        if environment.is_hub_down:
            return fail(TransportError("connection refused", sent=False))
        open_streams = []
        result = Deferred(lambda _: [stream.close() for stream in open_streams])

        def fire_result(outcome):
            if not result.called:
                (result.errback if isinstance(outcome, TransportError) else result.callback)(outcome)

        def handle_request():
            route, _, query = path.partition("?")
            try:
                response, delay = (
                    environment.api.handle_request(
                        method, unquote(route), dict(parse_qsl(query)), token, body
                    ),
                    0,
                )
            except ResponseWithheld as withheld:
                response, delay = withheld.response, withheld.seconds
            if response is None or delay > timeout:
                lifetime.callLater(min(delay, timeout), fire_result, TransportError("no answer", sent=True))
            elif isinstance(response.body, MessageStream):
                if not result.called and lifetime.is_alive:
                    open_streams.append(response.body)
                    self._open_stream(
                        response.body, *callbacks, lambda: fire_result(ClientResponse(200, {}, b""))
                    )
            else:
                data = response.body or b""
                data = data.encode() if isinstance(data, str) else data
                data = data if isinstance(data, bytes) else msgspec.json.encode(data)
                headers = {name.lower(): value for name, value in response.headers.items()}
                lifetime.callLater(
                    delay + environment.latency(), fire_result, ClientResponse(response.status, headers, data)
                )

        lifetime.callLater(environment.latency(), handle_request)
        return result

    def _open_stream(self, stream, on_open, on_data, on_end):
        lag = self._environment.latency() + self._environment.live_lag

        def on_event(event, data):
            if event != "heartbeat":
                self._lifetime.callLater(lag, on_data, msgspec.json.encode(data))

        self.streams.append(stream)
        stream.open(on_event, lambda: self._lifetime.callLater(lag, on_end))
        self._lifetime.callLater(lag, on_open)


def build_snapshot(hub, endpoint="http://hub.test", /, **sections):
    settings = HubSettings(endpoint=endpoint, user=hub.admin.email, user_id=hub.admin.id)
    return Snapshot(**{"hub": settings, "projects": (Project(slug="demo"),), **sections})


def enable_sources(hub, sources):
    hub.streams_enabled = "stream" in sources
    hub.publish_enabled = "publish" in sources


def make_token_caller(hub, user, project=None, scopes=None):
    token = hub.accounts.issue_token(user, project, scopes)
    return Caller(f"hub:{user.id}", user.email, HubUser(user.email, user.id, user.role), token)


def make_jwt_caller(user):
    return Caller(f"hub:{user.id}", user.email, HubUser(user.email, user.id, user.role))


def get_artifact_texts(task):
    return [get_text(artifact) for artifact in task.artifacts]


def get_progress_texts(task):
    """Return the agent's and the bridge's status texts, without the copy of the answer in `history`."""
    is_question = task.status.state is TaskState.INPUT_REQUIRED  # `history` then ends with the status message
    messages = [*task.history, *filter(None, [not is_question and task.status.message])]
    texts = [get_text(message) for message in messages if message.role is Role.AGENT]
    if task.status.state is TaskState.COMPLETED and texts[-1:] == get_artifact_texts(task)[:1]:
        return texts[:-1]
    return texts


def get_reply_texts(task):
    """Return the agent's progress messages, followed by the text of each artifact."""
    progress = [text for text in get_progress_texts(task) if not text.startswith(_BRIDGE_STATUS_PREFIXES)]
    return progress + get_artifact_texts(task)


def is_marked_incomplete(task):
    return INCOMPLETE in get_progress_texts(task)


def get_status_text(task):
    return get_text(task.status.message)


async def ignore_overlay(config):
    pass


class HubEnvironment:
    """A Hub with the project `demo` and the echo agent `helper`. The bridge starts on first use."""

    def __init__(self, directory, profile, sources=("stream", "publish"), merge_window=2):
        self.directory = directory
        self.clock = Clock()
        self.hub = Hub(self.clock, profile, merge_window=merge_window, seed=1)
        self.api = Api(self.hub)
        self.project = self.hub.add_project("demo")
        self.agent = self.hub.add_agent(self.project, "helper", shared=True)
        self.sections = {}
        self.key = self.hub.accounts.signing_key
        self.is_hub_down = False
        self.latency = lambda: 0.001
        # Additional delay, in seconds, of stream events and `Publish` calls.
        self.live_lag = 0
        self._core = None
        enable_sources(self.hub, sources)
        self.hub.publish_listeners.append(self._publish_message)

    @property
    def core(self):
        if self._core is None:
            self.start_bridge()
        return self._core

    def start_bridge(self):
        lifetime = self._lifetime = ProcessLifetime(self.clock)
        http = self._http = DirectHttp(self, lifetime)

        def create_backend(db, live, registry):
            hub_backend = HubBackend(lifetime, live, db, registry, self.key, http)
            hub_backend.start()
            self.broker = HubBroker(hub_backend, live, ignore_overlay, list, lambda connected: None)
            self.broker.on_link_changed(self.hub.publish_enabled)
            return hub_backend

        snapshot = build_snapshot(self.hub, **self.sections)
        self._core = get_result(
            self.clock, make_core(create_backend, snapshot, directory=self.directory, clock=lifetime)
        )

    def create_replica_backend(self):
        """Return a backend that shares the database but runs no turn."""
        return HubBackend(
            self._lifetime, self.core.config, self.core.db, CollectorRegistry(), self.key, self._http
        )

    def push_project_ids(self):
        slugs = {project.id: project.slug for project in self.hub.projects.values()}
        assert self.core
        self.run_coroutine(self.broker.configure({"project_slug_map": json.dumps(slugs)}, Peer("remote")))

    def kill_bridge(self):
        if self._core is not None:
            self._lifetime.is_alive = False
            self._core.simulate_crash()
            self._core = None
            for stream in self._http.streams:
                stream.close()

    def stop_bridge(self):
        self.run_coroutine(self.core.service.stop())
        self.run_coroutine(self.core.backend.stop())
        self.kill_bridge()

    def run_coroutine(self, coroutine, timeout=600):
        """Advance the clock until `coroutine` completes, and return its result."""
        done, outcome = [], Deferred.fromCoroutine(coroutine)
        outcome.addBoth(lambda result: done.append(None) or result)
        self.wait_until(lambda: done, timeout, step=0.002)
        return get_result(self.clock, outcome)

    def wait_until(self, predicate, timeout=600, step=0.05):
        """Advance the clock until `predicate` is true. Return the elapsed seconds."""
        started_at = self.clock.seconds()
        self.clock.advance(0)
        while not predicate():
            assert self.clock.seconds() - started_at < timeout, (
                f"condition still false after timeout={timeout} s"
            )
            self.clock.advance(step)
        return self.clock.seconds() - started_at

    def submit_task(self, text, caller=ALICE, agent=HELPER, parts=(), **fields):
        request = build_send_request(text, wait=False, **fields)
        request.message.parts += parts
        return TaskHandle(
            self,
            caller,
            agent,
            self.run_coroutine(
                self.core.service.send_message(self.core.config.current, caller, agent, request, "1.0")
            ),
        )

    def send_and_wait(self, text, *args, **kwargs):
        return self.submit_task(text, *args, **kwargs).wait_for_result()

    def get_metric(self, name, **labels):
        return self.core.registry.get_sample_value(f"a2a_bridge_{name}", labels) or 0

    def _publish_message(self, topic, message):
        if self._core is not None:
            self._lifetime.callLater(0.001 + self.live_lag, self.broker.publish, topic, message)


class TaskHandle:
    def __init__(self, environment, caller, agent, task):
        self._environment = environment
        self._request_args = caller, agent, TaskRequest(task.id)
        self.id = task.id

    @property
    def task(self):
        return get_result(
            self._environment.clock,
            self._environment.core.service.get_task(
                self._environment.core.config.current, *self._request_args
            ),
        )

    @property
    def state(self):
        return self.task.status.state

    def wait_for_result(self, timeout=600):
        self._environment.wait_until(lambda: self.state in FINAL_STATES, timeout, step=0.25)
        return self.task

    def cancel_task(self):
        return self._environment.run_coroutine(
            self._environment.core.service.cancel_task(
                self._environment.core.config.current, *self._request_args
            )
        )
