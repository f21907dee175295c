"""Synchronous wrappers that call the client from the test thread."""

from concurrent.futures import Future

from twisted.internet.defer import maybeDeferred

from bridge.client.agent import user_message
from bridge.protocol.model import ArtifactUpdate
from bridge.protocol.text import get_message_text, text_of
from tests.support.reactor import call_in_reactor, reactor

TRANSPORT_VERSIONS = [
    (transport, version) for transport in ("jsonrpc", "rest", "grpc") for version in ("1.0", "0.3")
]


def retry_with_longer_timeouts(attempt):
    """Call `attempt(timeout)` with increasing timeouts, because a subprocess's timeout uses real time."""
    for timeout in ("2", "10"):
        try:
            return attempt(timeout)
        except* AssertionError:
            pass
    return attempt("30")


def start_on_reactor(function, *args, **kwargs):
    """Start a call on the reactor, and return a Future of its result."""
    future = Future()

    def start_call():
        deferred = maybeDeferred(function, *args, **kwargs)
        deferred.addCallbacks(future.set_result, lambda failure: future.set_exception(failure.value))

    reactor.callFromThread(start_call)
    return future


async def send_greeting(client, url, **kwargs):
    agent = await client.connect(url, **kwargs)
    return get_message_text(await agent.send(user_message("hi")))


def send_message(agent, text, *parts, on_event=lambda event: None, **ids):
    return call_in_reactor(agent.send, user_message(text, *parts, **ids), on_event)


def get_streamed_text(events):
    return "".join(text_of(event.artifact.parts) for event in events if isinstance(event, ArtifactUpdate))
