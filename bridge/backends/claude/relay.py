"""The Python side of the JSON Lines protocol with the hooks module, .claude-plugin/relay.js.

The module sends events and this side sends calls. A message that has an `id` requires a reply.
"""

import itertools
from collections.abc import Callable
from typing import Any

import msgspec
from twisted.internet.defer import CancelledError, Deferred, fail, maybeDeferred
from twisted.internet.protocol import Protocol, connectionDone
from twisted.python.failure import Failure
from txaio.tx import make_logger

from bridge.protocol.model import JsonObject

log = make_logger()

_SESSION_ENDED_MESSAGE = "the session has ended"


class RelayError(Exception):
    """The peer rejected a call or an event. The message is displayed to the user or the model."""


class _RelayMessage(msgspec.Struct):
    id: int | None = None
    event: str = ""
    args: JsonObject = {}
    result: Any = None
    error: str | None = None


class Relay(Protocol):
    def __init__(self) -> None:
        self.closed: Deferred[None] = Deferred()
        self._handlers: dict[str, Callable[[JsonObject], object]] = {"abort": self._on_abort}
        self._ids = itertools.count(1)
        self._pending_calls: dict[int, Deferred[Any]] = {}
        self._pending_events: dict[int, Deferred[Any]] = {}
        self._line_buffer = bytearray()

    def register_handler(self, event: str, handler: Callable[[JsonObject], object]) -> None:
        """Register `handler`, which may be async, for `event`. Its return value is the reply."""
        self._handlers[event] = handler

    def send_request(self, call: str, **args: object) -> Deferred[Any]:
        """Send `call` and return a Deferred of its result, which fails with RelayError."""
        if self.transport is None:
            return fail(RelayError(_SESSION_ENDED_MESSAGE))
        call_id = next(self._ids)
        reply = self._pending_calls[call_id] = Deferred()
        self._write_message({"id": call_id, "call": call, "args": args})
        return reply

    def send_notification(self, call: str, **args: object) -> None:
        """Send `call` without an `id`, ignoring its result."""
        self._write_message({"call": call, "args": args})

    def dataReceived(self, data: bytes) -> None:
        *line_endings, remainder = data.split(b"\n")
        for line_ending in line_endings:
            line, self._line_buffer = self._line_buffer + line_ending, bytearray()
            self._handle_message(msgspec.json.decode(line, type=_RelayMessage))
        self._line_buffer += remainder

    def connectionLost(self, reason: Failure = connectionDone) -> None:
        self.transport = None
        while self._pending_calls:
            self._pending_calls.popitem()[1].errback(RelayError(_SESSION_ENDED_MESSAGE))
        for pending_event in list(self._pending_events.values()):
            pending_event.cancel()
        self.closed.callback(None)

    def _handle_message(self, line: _RelayMessage) -> None:
        if line.event:
            pending_event: Deferred[Any] = maybeDeferred(self._handlers[line.event], line.args)
            if line.id is not None:
                self._pending_events[line.id] = pending_event
            pending_event.addBoth(self._send_reply, line)
        elif reply := self._pending_calls.pop(line.id or 0, None):
            reply.callback(line.result if line.error is None else Failure(RelayError(line.error)))

    def _send_reply(self, outcome: object, line: _RelayMessage) -> None:
        reply = {"result": outcome}
        if isinstance(outcome, Failure):
            if not outcome.check(RelayError, CancelledError):
                log.failure("Could not handle {event}", failure=outcome, event=line.event)
            is_expected = outcome.check(RelayError)
            reply = {
                "error": str(outcome.value) if is_expected else "The a2a plugin failed; see claude --debug."
            }
        if line.id is not None:
            del self._pending_events[line.id]
            self._write_message({"id": line.id, **reply})

    def _on_abort(self, args: JsonObject) -> None:
        if pending_event := self._pending_events.get(args["id"]):
            pending_event.cancel()

    def _write_message(self, message: JsonObject) -> None:
        if self.transport is not None:
            self.transport.write(msgspec.json.encode(message) + b"\n")
