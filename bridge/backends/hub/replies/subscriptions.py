"""Subscriptions to the live reply sources: the Hub's message stream and `Publish`. Both can lose messages."""

from collections.abc import Callable
from itertools import chain
from typing import Protocol

from cachetools import FIFOCache
from msgspec import Struct
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from txaio.tx import make_logger

from bridge.backends.hub import files
from bridge.backends.hub.api import HubApi
from bridge.backends.hub.artifacts import build_answer_artifact, build_attachments_artifact, compute_digest
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import HubMessage
from bridge.backends.hub.replies.message_types import is_agent_message
from bridge.backends.hub.replies.state import MAX_PENDING_REPLIES, PendingReply
from bridge.backends.hub.tags import ParsedReply, find_tags, split_tag
from bridge.protocol.model import Artifact
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.backoff import Backoff
from plugin_rpc.broker import StructuredMessage

log = make_logger()

# Seconds for which an unused subscription stays open, for reuse by the next turn.
SUBSCRIPTION_IDLE_TIMEOUT = 60
MAINTENANCE_INTERVAL = 15
LATE_REPLY_PAGE_SIZE = 50
RECONNECT_BACKOFF = Backoff(0.25, 10)
REJECTED_STREAM_RETRY_DELAY = 5 * 60
MAX_FINISHED_TURNS = 32
MAX_LATE_REPLIES = 10_000


class Listener(Protocol):
    def on_message(
        self, row: HubMessage, parsed_reply: ParsedReply, source: str, attachments: tuple[str, ...]
    ) -> None: ...

    def request_poll(self, source: str) -> None:
        """Request a poll of the stored rows, because `source` may have missed a message."""


class FinishedTurn(Struct):
    task_id: str
    # The digests of the texts emitted to the task, and the ids of its untagged messages.
    emitted_keys: set[str] = set()
    # Polling for the reply stops at this time, or when the reply arrives.
    expires_at: float = 0
    # The task had its answer when another caller's prompt was sent. A new message with its tag is ambiguous:
    # the agent may have reused the tag for that caller.
    is_closed: bool = False
    # The pieces of a late answer, by digest, since several sources deliver each.
    pieces: dict[str, str] = {}


def _add_turn(turns: dict[str, FinishedTurn], tag: str, turn: FinishedTurn, max_count: int) -> None:
    """Evict the oldest entry of `turns` if it has more than `max_count`."""
    turns[tag] = turn
    if len(turns) > max_count:
        del turns[next(iter(turns))]


class MessageSubscription:
    """One agent's messages that are visible to one Hub user. Also stores replies that arrive late."""

    def __init__(self, registry: SubscriptionRegistry, identity: Identity, agent_id: str) -> None:
        self._registry = registry
        self.identity = identity
        self._agent_id = agent_id
        self.listener: Listener | None = None
        self.is_streaming = False
        # The stream was interrupted, and no read has covered the messages of that interval yet.
        self.has_stream_gap = False
        self.used_at = 0.0
        self._caller_id = ""
        self.finished_turns: dict[str, FinishedTurn] = {}
        self.pending_turns: dict[str, FinishedTurn] = {}
        self._is_polling = False
        self._can_reconnect_early = False
        self._stream_loop = self._start_stream_loop()

    def record_finished_turn(self, tag: str, task_id: str, emitted_keys: set[str]) -> None:
        _add_turn(self.finished_turns, tag, FinishedTurn(task_id, emitted_keys), MAX_FINISHED_TURNS)

    def set_caller(self, caller_id: str) -> None:
        """Call before a turn of `caller_id` is sent."""
        if caller_id != self._caller_id:
            self._caller_id = caller_id
            for tag, finished_turn in chain(self.finished_turns.items(), self.pending_turns.items()):
                finished_turn.is_closed = not finished_turn.expires_at or tag in self._registry.answered_at

    def register_pending_reply(self, entry: PendingReply) -> bool:
        """Return True if the reply for `entry` has not been received yet."""
        if entry.user_id != self.identity.id:
            return True
        if entry.tag not in self.pending_turns:
            finished_turn = self.finished_turns.get(entry.tag) or FinishedTurn(entry.task_id)
            finished_turn.expires_at = entry.expires_at
            _add_turn(self.pending_turns, entry.tag, finished_turn, MAX_PENDING_REPLIES)
        return entry.tag not in self._registry.answered_at

    def dispatch_message(
        self, row: HubMessage, source: str = "stream", attachments: tuple[str, ...] = ()
    ) -> None:
        if row.sender_id != self._agent_id:
            if (
                self.listener is None
                and self._caller_id
                and self.finished_turns.keys().isdisjoint(find_tags(row.msg))
            ):
                self.set_caller("")  # a prompt from another replica, or from outside the bridge
            return
        parsed_reply = split_tag(row.msg)
        self.store_if_late(row, parsed_reply, attachments)
        if self.listener is not None:
            self.listener.on_message(row, parsed_reply, source, attachments)

    def store_if_late(
        self, row: HubMessage, parsed_reply: ParsedReply, attachments: tuple[str, ...] = ()
    ) -> None:
        tag = parsed_reply.tag
        if row.attachments and not tag:  # a poll can end the turn before the stream delivers the files
            tag = next(
                (
                    finished_tag
                    for finished_tag, finished_turn in self.finished_turns.items()
                    if row.id in finished_turn.emitted_keys
                ),
                "",
            )
        finished_turn = self.pending_turns.get(tag) or self.finished_turns.get(tag)
        if finished_turn is None or row.recipient_id != self.identity.id or not is_agent_message(row):
            return
        fingerprint = compute_digest(parsed_reply.text)
        if parsed_reply.tag and finished_turn.is_closed and fingerprint not in finished_turn.emitted_keys:
            return
        if parsed_reply.is_piece:
            if finished_turn.expires_at and len(finished_turn.pieces) < LATE_REPLY_PAGE_SIZE:
                finished_turn.pieces[fingerprint] = parsed_reply.text
        elif parsed_reply.tag:
            self._store_late_reply(finished_turn, parsed_reply, fingerprint)
        if attachments or row.attachments:
            download = self._store_attachments(
                finished_turn.task_id, tag, row, row.id or fingerprint, attachments
            )
            self._registry.jobs.start_job(download, "download the files of a late reply")

    def poll_late_replies(self, now: float) -> bool:
        """Start a poll if a reply is pending. Return True if the subscription is still in use."""
        has_pending_reply = any(
            finished_turn.expires_at > now and tag not in self._registry.answered_at
            for tag, finished_turn in self.pending_turns.items()
        )
        if has_pending_reply and not self._is_polling:
            self._is_polling = True
            self._registry.jobs.start_job(self._fetch_late_replies(), "fetch late replies")
        return (
            has_pending_reply or self.listener is not None or now < self.used_at + SUBSCRIPTION_IDLE_TIMEOUT
        )

    def reconnect_stream(self) -> None:
        """Skip the stream's remaining retry delay, because only the stream lists a reply's files."""
        if self._can_reconnect_early:
            self._stream_loop.cancel()
            self._stream_loop = self._start_stream_loop()

    def close(self) -> None:
        self._stream_loop.cancel()

    def _store_late_reply(
        self, finished_turn: FinishedTurn, parsed_reply: ParsedReply, fingerprint: str
    ) -> None:
        if finished_turn.expires_at and parsed_reply.tag not in self._registry.answered_at:
            self._registry.answered_at[parsed_reply.tag] = self._registry.clock.seconds()
        if parsed_reply.text and fingerprint not in finished_turn.emitted_keys:
            finished_turn.emitted_keys.add(fingerprint)
            text = "\n".join([*finished_turn.pieces.values(), parsed_reply.text])
            finished_turn.pieces.clear()
            self._registry.store_late_reply(
                finished_turn.task_id, build_answer_artifact(parsed_reply.tag, text, fingerprint, "tag")
            )

    async def _store_attachments(
        self, task_id: str, tag: str, row: HubMessage, message_key: str, attachments: tuple[str, ...]
    ) -> None:
        registry = self._registry
        parts = await files.fetch_attachments(registry.api, registry.clock, self.identity, row, attachments)
        registry.store_late_reply(task_id, build_attachments_artifact(tag, message_key, parts))

    def _start_stream_loop(self) -> Deferred[None]:
        return self._registry.jobs.start_job(self._run_stream_loop(), "read the Hub's message stream")

    async def _fetch_late_replies(self) -> None:
        try:
            page = await self._registry.api.list_messages(self.identity, self._agent_id, LATE_REPLY_PAGE_SIZE)
        except HubError as error:
            if not error.is_transient:
                self.pending_turns.clear()
        else:
            for row in reversed(page.items or ()):
                if row.sender_id == self._agent_id:
                    self.store_if_late(row, split_tag(row.msg))
        finally:
            self._is_polling = False

    async def _run_stream_loop(self) -> None:
        clock = self._registry.clock
        retry_delay = RECONNECT_BACKOFF.initial
        try:
            while True:
                started_at, min_delay = clock.seconds(), 0.0
                self._can_reconnect_early, is_transient = False, True
                try:
                    await self._registry.api.stream_messages(
                        self.identity, self._agent_id, self._on_stream_open, self.dispatch_message
                    )
                except HubError as error:
                    is_permanent = error.status == 501 or error.is_unknown_route or not error.is_transient
                    min_delay = REJECTED_STREAM_RETRY_DELAY if is_permanent else error.retry_after
                    is_transient = error.is_transient and error.status != 501 and not error.retry_after
                    log.debug("The Hub's message stream is down: {cause}", cause=str(error))
                self.is_streaming, self._can_reconnect_early = False, is_transient
                self.has_stream_gap = is_transient
                was_stable = clock.seconds() - started_at > RECONNECT_BACKOFF.maximum
                retry_delay = RECONNECT_BACKOFF.get_next_delay(0 if was_stable else retry_delay)
                await deferLater(clock, max(retry_delay, min_delay))
        except CancelledError:
            pass

    def _on_stream_open(self) -> None:
        self.is_streaming = True
        if self.listener is not None:
            self.listener.request_poll("poll")
        else:
            self.has_stream_gap = False


class SubscriptionRegistry:
    def __init__(
        self,
        api: HubApi,
        clock: IReactorTime,
        store_late_reply: Callable[[str, Artifact], object],
        jobs: BackgroundJobs,
    ) -> None:
        self.api = api
        self.jobs = jobs
        self.clock = clock
        self.store_late_reply = store_late_reply
        # Whether the Hub publishes agents' replies to this process. None until a new link delivers one.
        self.is_hub_publishing: bool | None = False
        self.listener_count = 0
        # The time at which each pending reply was received, by tag.
        self.answered_at: FIFOCache[str, float] = FIFOCache(MAX_LATE_REPLIES)
        self._by_agent: dict[str, dict[str, MessageSubscription]] = {}

    def get_subscription(self, identity: Identity, agent_id: str) -> MessageSubscription:
        subscriptions = self._by_agent.setdefault(agent_id, {})
        key = identity.token if identity.key is None else identity.id
        subscription = subscriptions.get(key)
        if subscription is None:
            subscription = subscriptions[key] = MessageSubscription(self, identity, agent_id)
        return subscription

    def attach_listener(self, identity: Identity, agent_id: str, listener: Listener) -> MessageSubscription:
        subscription = self.get_subscription(identity, agent_id)
        subscription.identity, subscription.listener = identity, listener
        subscription.reconnect_stream()
        self.listener_count += 1
        return subscription

    def detach_listener(self, subscription: MessageSubscription, listener: Listener) -> None:
        # A turn that has lost its lease can detach after the next turn has attached.
        if subscription.listener is listener:
            subscription.listener, subscription.used_at = None, self.clock.seconds()
        self.listener_count -= 1

    def on_publish(self, message: StructuredMessage) -> bool:
        """Return True if the agent's open turn runs in this process."""
        if message.type not in ("state-change", "input-needed"):
            self.is_hub_publishing = True
        has_local_listener = False
        for subscription in list(self._by_agent.get(message.sender_id, {}).values()):
            recipient_id = message.recipient_id
            if (
                not recipient_id
                and message.recipient.lower() == f"user:{subscription.identity.email.lower()}"
            ):
                recipient_id = subscription.identity.id
            # `created_at` stays unset, so arrival time is used: a published time is absent or in seconds.
            row = HubMessage(
                sender_id=message.sender_id,
                recipient_id=recipient_id,
                msg=message.msg,
                type="state-change" if message.status else message.type,
            )
            has_local_listener = has_local_listener or subscription.listener is not None
            subscription.dispatch_message(row, "publish", message.attachments)
        return has_local_listener

    def request_poll(self, agent_id: str) -> None:
        for subscription in list(self._by_agent.get(agent_id, {}).values()):
            if subscription.listener is not None:
                subscription.listener.request_poll("publish")

    def on_link_changed(self, connected: bool) -> None:
        self.is_hub_publishing = None if connected else False
        for agent_id in list(self._by_agent):
            self.request_poll(agent_id)

    def poll_late_replies(self) -> None:
        now = self.clock.seconds()
        for agent_id, subscriptions in list(self._by_agent.items()):
            for key, subscription in list(subscriptions.items()):
                if not subscription.poll_late_replies(now):
                    del subscriptions[key]
                    subscription.close()
            if not subscriptions:
                del self._by_agent[agent_id]

    def close(self) -> None:
        for subscriptions in self._by_agent.values():
            for subscription in subscriptions.values():
                subscription.close()
        self._by_agent.clear()
