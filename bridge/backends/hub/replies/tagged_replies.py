"""Buffers a turn's tagged replies until the messages and files that precede them have been processed."""

from msgspec import Struct

from bridge.backends.hub.artifacts import compute_digest
from bridge.backends.hub.records import HubMessage, parse_timestamp
from bridge.backends.hub.replies.driver import ReplyDriver
from bridge.backends.hub.replies.message_types import END_OF_TURN
from bridge.backends.hub.replies.subscriptions import SubscriptionRegistry
from bridge.backends.hub.tags import ParsedReply
from bridge.scheduling.clock import get_wall_time

# A reply within this many seconds of its prompt needs no read of the rows to confirm that it is complete.
IMMEDIATE_REPLY_WINDOW = 0.5
# Only `Publish` has a reply's attachments, and it arrives shortly after the stream event.
PUBLISH_TIMEOUT = 0.1
# Some Hubs publish a message shortly before they store it.
STORE_TIMEOUT = 1
# Seconds for which a tagged reply is buffered while earlier messages cannot be read.
EARLIER_MESSAGES_TIMEOUT = 60
# Seconds for which it is buffered if no source has reported an earlier message.
CONFIRMATION_TIMEOUT = 5
MAX_BUFFERED_MESSAGES = 64


class TaggedReplyBuffer(Struct):
    subscriptions: SubscriptionRegistry
    driver: ReplyDriver
    # Each reply with its source.
    replies: list[tuple[HubMessage, ParsedReply, str]] = []
    # When the first reply was received, or the last download ended.
    received_at: float = 0
    publish_deadline: float = 0
    # By digest: when to stop waiting for the row of a message that was published.
    store_deadlines: dict[str, float] = {}
    # When to stop waiting for the read that confirms the replies. 0 until it is requested.
    confirmation_deadline: float = 0

    def add_reply(self, row: HubMessage, parsed_reply: ParsedReply, source: str, now: float) -> None:
        state = self.driver.state
        if source == "publish":
            self.publish_deadline = 0
        elif row.type != END_OF_TURN and not state.ending.signal and not self.replies:
            is_hub_publishing = self.subscriptions.is_hub_publishing
            if is_hub_publishing is None:
                is_hub_publishing = state.inputs.agent.is_on_older_hub
            self.publish_deadline = now + PUBLISH_TIMEOUT if is_hub_publishing else 0
        if not self.replies:
            self.received_at = now
        if len(self.replies) < MAX_BUFFERED_MESSAGES:
            self.replies.append((row, parsed_reply, source))

    def on_message_published(self, row: HubMessage, now: float) -> None:
        if len(self.store_deadlines) < MAX_BUFFERED_MESSAGES:
            self.store_deadlines[compute_digest(row.msg)] = now + STORE_TIMEOUT

    def on_row_read(self, row: HubMessage) -> None:
        if self.store_deadlines:
            self.store_deadlines.pop(compute_digest(row.msg), None)

    def get_flush_time(self, has_unread_rows: bool) -> float:
        """Earlier messages are emitted first, because they may be the first pieces of a long reply."""
        if has_unread_rows:
            return self.confirmation_deadline or self.received_at + EARLIER_MESSAGES_TIMEOUT
        if self.store_deadlines:
            return max(self.publish_deadline, *self.store_deadlines.values())
        return self.publish_deadline

    def needs_confirmation(self) -> bool:
        """A live source can drop messages, so the rows are read unless the reply was immediate."""
        return (
            self.received_at - self.driver.checkpoint.sent_at >= IMMEDIATE_REPLY_WINDOW
            and not self.confirmation_deadline
            and not self.driver.state.ending.signal
        )

    def start_confirmation(self, now: float) -> str:
        """Return the source on whose behalf the rows must be read."""
        self.confirmation_deadline = now + CONFIRMATION_TIMEOUT
        return self.replies[0][2]

    def flush_replies(self, now: float) -> None:
        driver = self.driver
        if self.publish_deadline:
            self.subscriptions.is_hub_publishing, self.publish_deadline = False, 0
        replies, self.replies, self.confirmation_deadline = self.replies, [], 0
        for row, parsed_reply, source in replies:
            emitted_digests, created_at = driver.state.output.digests, parse_timestamp(row.created_at)
            driver.dispatch_tagged_reply(row, parsed_reply, created_at, now)
            if driver.state.output.digests is not emitted_digests:
                wall_time = get_wall_time(self.subscriptions.clock)
                driver.record_reply_delay(
                    source, wall_time - created_at if created_at else now - self.received_at
                )
