"""Reads the agent's stored messages, locates the turn's prompt, and dispatches the rows that follow it."""

from msgspec import Struct

from bridge.backends.hub.api import PAGE_SIZE
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import HubMessage, parse_timestamp
from bridge.backends.hub.replies import events
from bridge.backends.hub.replies.driver import HUB_CLOCK_TOLERANCE, ReplyDriver
from bridge.backends.hub.replies.message_types import is_agent_message
from bridge.backends.hub.replies.subscriptions import MessageSubscription, SubscriptionRegistry
from bridge.backends.hub.replies.tagged_replies import TaggedReplyBuffer
from bridge.backends.hub.tags import ParsedReply, find_tags, split_tag
from bridge.scheduling.clock import get_wall_time

INITIAL_PAGE_SIZE = 10
MAX_HISTORY_PAGES = 5
SUPERSEDED_REASON = "The agent received a later request before a reply to this one was recognized"


class RowReader(Struct):
    subscriptions: SubscriptionRegistry
    subscription: MessageSubscription
    identity: Identity
    driver: ReplyDriver
    tagged_replies: TaggedReplyBuffer
    # The turn was resumed, and no read has covered the messages that were sent before that.
    is_resumed: bool = False
    # Ids of the rows that the stream delivered, and so with their files.
    streamed_row_ids: set[str] = set()
    has_searched_history: bool = False

    async def fetch_rows(self, is_delivery_due: bool) -> list[HubMessage]:
        """Return rows, newest first. If `is_delivery_due`, a prompt that was delivered has its row."""
        paginate = self._prompt_created_at is not None or (is_delivery_due and not self.has_searched_history)
        api, agent_id = self.subscriptions.api, self.driver.checkpoint.agent_id
        rows = (await api.list_messages(self.identity, agent_id, INITIAL_PAGE_SIZE)).items or []
        if len(rows) < INITIAL_PAGE_SIZE or any(map(self._is_start_row, rows)):
            return rows
        # A tagged reply ends the turn, so all earlier rows must be fetched now.
        has_answer = self.has_answer(rows)
        if not (paginate or has_answer):
            return rows
        rows_by_id: dict[str, HubMessage] = {}
        cursors = [""]
        while True:
            page = await api.list_messages(self.identity, agent_id, PAGE_SIZE, cursors[-1])
            rows_by_id.update((row.id, row) for row in page.items or ())
            if not page.next_cursor or any(map(self._is_start_row, page.items or ())):
                break
            # Older Hubs return a cursor but ignore it in requests.
            if page.next_cursor in cursors or len(cursors) == MAX_HISTORY_PAGES:
                if has_answer or self._prompt_created_at is not None:
                    self._dispatch_event(events.MessagesMissed())
                break
            cursors.append(page.next_cursor)
        return list(rows_by_id.values())

    def process_rows(self, rows: list[HubMessage], source: str) -> bool:
        """Return True if `rows` has a new message of the agent."""
        checkpoint, now, has_new_message = self.driver.checkpoint, self.subscriptions.clock.seconds(), False
        start_index = next((index for index, row in enumerate(rows) if self._is_start_row(row)), None)
        if self._prompt_created_at is None and start_index is not None:
            prompt_created_at = parse_timestamp(rows[start_index].created_at)
            self._dispatch_event(events.PromptLocated(prompt_created_at))
            checkpoint.cursor = rows[start_index].id, prompt_created_at
            max_created_at = prompt_created_at + now - checkpoint.sent_at + HUB_CLOCK_TOLERANCE
            checkpoint.stale_row_ids = [
                row.id for row in rows[:start_index] if parse_timestamp(row.created_at) > max_created_at
            ]
        if start_index is None and self._prompt_created_at is not None:
            start_index = len(rows)
        self._check_dispatch_failure(rows)
        for index in range(len(rows) - 1, -1, -1):
            row, in_order = rows[index], start_index is not None and index < start_index
            if row.id in checkpoint.stale_row_ids:
                continue
            if in_order and self.is_resumed and self._is_other_prompt(row):
                # The checkpoint is from a restored backup, and the rows from here on belong to later turns.
                self.driver.dispatch_event(events.TurnAborted(SUPERSEDED_REASON), now)
                break
            created_at = parse_timestamp(row.created_at)
            if in_order:
                checkpoint.cursor = row.id, created_at
            if row.sender_id == checkpoint.agent_id and is_agent_message(row):
                self._process_message(row, created_at, source, now, in_order=in_order)
                has_new_message = has_new_message or in_order
        return has_new_message

    def handle_missing_prompt(self, rows: list[HubMessage], send_error: str) -> None:
        """Call after `process_rows` once delivery is due. Does nothing if the prompt has been located."""
        checkpoint = self.driver.checkpoint
        if self._prompt_created_at is None:
            self.has_searched_history = True
            # The prompt has no row, so treat all subsequent rows as following it.
            checkpoint.cursor = (rows[0].id, parse_timestamp(rows[0].created_at)) if rows else ("", 0)
            self._dispatch_event(events.PromptLocated(checkpoint.cursor[1], is_stored=False))
            if send_error:
                reason = f"Delivery unknown: {send_error}, and the Hub has no record of the message"
                self._dispatch_event(events.DeliveryFailed(reason))

    def _process_message(
        self, row: HubMessage, created_at: float, source: str, now: float, *, in_order: bool
    ) -> None:
        self.tagged_replies.on_row_read(row)
        parsed_reply = split_tag(row.msg)
        self.subscription.store_if_late(row, parsed_reply)
        emitted_digests = self.driver.state.output.digests
        if in_order:
            if self._has_missed_files(row, parsed_reply):
                self._dispatch_event(events.MessagesMissed())
            self.driver.dispatch_event(events.MessageRead(row, parsed_reply, created_at), now)
        elif self._prompt_created_at is None:
            if self.driver.state.is_own_tag(parsed_reply.tag):
                self.driver.dispatch_event(events.TaggedReplyReceived(row, parsed_reply), now)
        elif self.driver.state.is_own_tag(parsed_reply.tag) and created_at < self._prompt_created_at:
            if self.driver.state.ending.signal != "tag":
                self.driver.dispatch_tagged_reply(row, parsed_reply, created_at, now)
        elif not parsed_reply.tag or self.driver.state.attribution.tag:
            self.driver.dispatch_event(events.EarlierMessageRead(parsed_reply, created_at), now)
        if self.driver.state.output.digests is not emitted_digests and created_at:
            self.driver.record_reply_delay(source, get_wall_time(self.subscriptions.clock) - created_at)

    def _has_missed_files(self, row: HubMessage, parsed_reply: ParsedReply) -> bool:
        """Whether `row` may have had files. Only the stream lists them, and it did not deliver `row`."""
        return (
            (self.is_resumed or self.subscription.has_stream_gap)
            and self.driver.state.inputs.agent.is_on_newer_hub
            and row.recipient_id == self.identity.id
            and row.id not in self.streamed_row_ids
            and (not parsed_reply.tag or self.driver.state.is_own_tag(parsed_reply.tag))
        )

    def _check_dispatch_failure(self, rows: list[HubMessage]) -> None:
        for row in rows:
            if row.dispatch_state == "failed" and self._is_prompt(row):
                cause = row.dispatch_failure_reason
                self._dispatch_event(events.DeliveryFailed(f"The Hub could not deliver the message: {cause}"))

    def has_answer(self, rows: list[HubMessage]) -> bool:
        return any(self.driver.state.is_own_tag(split_tag(row.msg).tag) for row in rows)

    def _is_prompt(self, row: HubMessage) -> bool:
        return row.sender_id == self.identity.id and f"[a2a:{self.driver.checkpoint.tag}]" in row.msg

    def _is_other_prompt(self, row: HubMessage) -> bool:
        tags = find_tags(row.msg) if row.sender_id == self.identity.id else []
        return bool(tags) and not any(map(self.driver.state.is_own_tag, tags))

    def _is_start_row(self, row: HubMessage) -> bool:
        """True if `row` is the prompt or, once the prompt is located, is at or before the cursor."""
        if self._prompt_created_at is None:
            return self._is_prompt(row)
        row_id, created_at = self.driver.checkpoint.cursor
        return row.id == row_id or parse_timestamp(row.created_at) < created_at

    @property
    def _prompt_created_at(self) -> float | None:
        return self.driver.state.prompt_created_at

    def _dispatch_event(self, event: events.Event) -> None:
        self.driver.dispatch_event(event, self.subscriptions.clock.seconds())
