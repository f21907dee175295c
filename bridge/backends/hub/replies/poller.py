"""Schedules one turn's polls of the Hub, and routes the messages of the live sources."""

import math
from collections.abc import Coroutine
from typing import Any

from twisted.internet.defer import CancelledError, Deferred, DeferredList
from twisted.python.failure import Failure

from bridge.backends.hub import files
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import HubMessage
from bridge.backends.hub.replies import events
from bridge.backends.hub.replies.driver import ReplyDriver
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.message_types import END_OF_TURN, is_agent_message
from bridge.backends.hub.replies.rows import RowReader
from bridge.backends.hub.replies.subscriptions import SubscriptionRegistry
from bridge.backends.hub.replies.tagged_replies import TaggedReplyBuffer
from bridge.backends.hub.tags import ParsedReply
from bridge.scheduling.backoff import Backoff
from bridge.scheduling.wakeup_timer import WakeupTimer
from bridge.tasks.outage import OutageTracker

INITIAL_STREAMING_POLL_INTERVAL = 0.5
POLL_BACKOFF = Backoff(0.1, 2, factor=1.5)
# Total across all open turns. Above this rate, each turn's poll interval increases.
MAX_POLLS_PER_SECOND = 100
CHILD_POLL_INTERVAL = 5
# Seconds to wait for the prompt's row after a send of unknown outcome.
PROMPT_ROW_TIMEOUT = 5


def _is_uneventful(before: MatchState, after: MatchState, now: float) -> bool:
    """True if the agent's record has not changed, and no timer of the turn can be due."""
    activity, settings = after.activity, after.inputs.settings
    return (
        after.phase == "AWAITING_REPLY"
        and (before.activity.kind, before.activity.status) == (activity.kind, activity.status)
        and before.counter.last_count == after.counter.last_count
        and (
            activity.kind == "BUSY"
            or now - activity.since < min(settings.trailing_window, settings.idle_timeout)
        )
    )


class ReplyPoller:
    def __init__(
        self,
        subscriptions: SubscriptionRegistry,
        identity: Identity,
        driver: ReplyDriver,
        wakeup_timer: WakeupTimer,
        outage: OutageTracker,
    ) -> None:
        self._subscriptions = subscriptions
        self._clock = subscriptions.clock
        self._identity = identity
        self._driver = driver
        self._wakeup_timer = wakeup_timer
        self._outage = outage
        self.subscription = subscriptions.attach_listener(identity, driver.checkpoint.agent_id, self)
        self._tagged_replies = TaggedReplyBuffer(subscriptions, driver)
        self._row_reader = RowReader(subscriptions, self.subscription, identity, driver, self._tagged_replies)
        self.downloads: set[Deferred[None]] = set()
        self.is_closed = False
        self._failure: Failure | None = None
        # The source that last requested a poll for unread rows, or empty.
        self._poll_request_source = ""
        self._pending_read: Deferred[None] | None = None
        self._is_read_requested = False
        self._has_last_read_failed = False
        self._not_before = 0.0
        # While the stream is up, every second poll can omit the rows.
        self._can_skip_rows = False
        self._children_poll_at = 0.0
        # When delivery can be determined from the rows, and the error to report if the prompt has no row.
        self._delivery_deadline, self._send_error = math.inf, ""
        self._interval = (
            INITIAL_STREAMING_POLL_INTERVAL if self.subscription.is_streaming else POLL_BACKOFF.initial
        )
        self.poll_at = self._clock.seconds() + self._interval

    def on_send_complete(self, send_error: str) -> None:
        """`send_error` describes why the send's outcome is unknown, or is empty on success."""
        now, self._send_error = self._clock.seconds(), send_error
        self._delivery_deadline = (
            max(self._driver.checkpoint.sent_at + PROMPT_ROW_TIMEOUT, now + 1) if send_error else now
        )

    def mark_resumed(self) -> None:
        """No stream delivered the messages that were sent before this call."""
        self._row_reader.is_resumed = True

    def on_message(
        self, row: HubMessage, parsed_reply: ParsedReply, source: str, attachments: tuple[str, ...]
    ) -> None:
        state, now = self._driver.state, self._clock.seconds()
        is_recipient = row.recipient_id == self._identity.id
        if is_recipient and row.id:
            self._row_reader.streamed_row_ids.add(row.id)
        if (
            (attachments or row.attachments)
            and is_recipient
            and (state.is_own_tag(parsed_reply.tag) or not parsed_reply.tag)
        ):
            download = self._start_job(self._download_files(row, parsed_reply, attachments), "download files")
            self.downloads.add(download)
            download.addBoth(self._on_download_complete, download)
        if not is_agent_message(row):
            self.poll_soon()
        elif state.is_own_tag(parsed_reply.tag) and not parsed_reply.is_piece:
            self._tagged_replies.add_reply(row, parsed_reply, source, now)
            self._wakeup_timer.wake()
        elif is_recipient and not self._identity.is_registered and source == "publish":
            # The Hub stores no row that this user can read, so use the arrival order.
            created_at = (state.prompt_created_at or 0) + now - self._driver.checkpoint.sent_at
            self._driver.dispatch_event(events.MessageRead(row, parsed_reply, created_at), now)
            self.poll_soon()
        elif is_recipient and (
            state.attribution.tag or parsed_reply.tag not in self.subscription.finished_turns
        ):
            if source == "publish":
                self._tagged_replies.on_message_published(row, now)
            self.request_poll(source)
        elif not is_recipient and row.type == END_OF_TURN and not parsed_reply.tag:
            self._driver.dispatch_event(events.EndOfTurnReceived(), now)
            self.poll_soon()

    def request_poll(self, source: str) -> None:
        self._poll_request_source = source
        if source == "publish":
            self._reset_interval()
        self._wakeup_timer.wake()

    def poll_soon(self) -> None:
        """Reset the poll interval to its minimum and wake the turn."""
        self._reset_interval()
        self._wakeup_timer.wake()

    def run_due_work(self, now: float) -> float:
        """Run any due poll or flush. Return the time of the next call, unless the timer is woken earlier."""
        if self._failure is not None:
            self._failure.raiseException()
        if (
            self._pending_read is None
            and now >= self._not_before
            and (self._poll_request_source or now >= self.poll_at)
        ):
            state = self._driver.state
            # In the trailing window, the agent's record helps to attribute the first messages.
            needs_agent = state.activity.status is None and state.attribution.kind == "TRAILING_WINDOW"
            self._start_poll(include_agent=now >= self.poll_at or needs_agent)
        wake_at = math.inf
        if self._pending_read is None:
            wake_at = self._not_before if self._poll_request_source else max(self.poll_at, self._not_before)
        tagged_replies = self._tagged_replies
        if not tagged_replies.replies or self.downloads:
            return wake_at
        has_unread_rows = self._poll_request_source != "" or (
            self._pending_read is not None and self._is_read_requested
        )
        if now < (flush_at := tagged_replies.get_flush_time(has_unread_rows)):
            return min(flush_at, wake_at)
        if has_unread_rows:
            self._dispatch_event(events.MessagesMissed())
        elif tagged_replies.needs_confirmation() and self._identity.is_registered:
            self._poll_request_source = tagged_replies.start_confirmation(now)
            return self.run_due_work(now)
        tagged_replies.flush_replies(now)
        if self._driver.state.phase == "DONE":
            return wake_at
        self._reset_interval()
        return min(wake_at, self.poll_at) if self._pending_read is None else wake_at

    def close(self) -> None:
        self.is_closed = True
        self._subscriptions.detach_listener(self.subscription, self)
        if self.downloads:  # the stream will not resend these attachment ids
            self._dispatch_event(events.MessagesMissed())
        if self.downloads or self._driver.attachments.held_files:
            self._driver.attachments.release_files()
            self._driver.save_checkpoint()
        if self._pending_read is not None:
            self._pending_read.cancel()
        while self.downloads:
            self.downloads.pop().cancel()

    def _dispatch_event(self, event: events.Event) -> None:
        self._driver.dispatch_event(event, self._clock.seconds())

    def _start_job(self, coroutine: Coroutine[Any, Any, None], description: str) -> Deferred[None]:
        """An unexpected error in `coroutine` is raised in the turn, by `run_due_work`."""

        async def run_job() -> None:
            try:
                await coroutine
            except Exception:
                self._failure = self._failure or Failure()

        return self._subscriptions.jobs.start_job(run_job(), description)

    async def _download_files(
        self, row: HubMessage, parsed_reply: ParsedReply, attachments: tuple[str, ...]
    ) -> None:
        api = self._subscriptions.api
        parts = await files.fetch_attachments(api, self._clock, self._identity, row, attachments)
        now = self._tagged_replies.received_at = self._clock.seconds()
        self._driver.add_attachments(row, parsed_reply, parts, now)

    def _on_download_complete(self, _: object, download: Deferred[None]) -> None:
        self.downloads.discard(download)
        self._wake_turn()

    def _reset_interval(self) -> None:
        self._interval = POLL_BACKOFF.initial
        self.poll_at = min(self.poll_at, self._clock.seconds() + self._get_poll_interval())

    def _get_poll_interval(self) -> float:
        return max(self._interval, self._subscriptions.listener_count / MAX_POLLS_PER_SECOND)

    def _start_poll(self, *, include_agent: bool) -> None:
        source, self._poll_request_source = self._poll_request_source, ""
        self._is_read_requested = bool(source)
        self._pending_read = self._start_job(self._poll_hub(source or "poll", include_agent), "poll the Hub")
        self._pending_read.addBoth(self._on_poll_complete)

    def _on_poll_complete(self, _: object) -> None:
        self._pending_read = None
        self._wake_turn()

    def _wake_turn(self) -> None:
        if not self.is_closed:
            self._wakeup_timer.wake()

    async def _poll_hub(self, source: str, include_agent: bool) -> None:
        driver, clock = self._driver, self._clock
        was_streaming = self.subscription.is_streaming
        can_skip_rows, self._can_skip_rows = self._can_skip_rows and not self._is_read_requested, False
        try:
            is_deleted = False
            if include_agent:
                self._interval = POLL_BACKOFF.get_next_delay(self._interval)
                self.poll_at = clock.seconds() + self._get_poll_interval()
                agent = await self._subscriptions.api.get_agent(
                    self._identity, self._driver.checkpoint.agent_id
                )
                previous_state = driver.state
                self._dispatch_event(events.AgentObserved(agent))
                if (
                    can_skip_rows
                    and was_streaming
                    and _is_uneventful(previous_state, driver.state, clock.seconds())
                ):
                    return
                is_deleted = agent is None
                await self._poll_children()
            if not is_deleted:
                await self._read_rows(source)
            if include_agent and not self.downloads:
                self._dispatch_event(events.PollCompleted())
            driver.save_checkpoint()
            self._on_read_success(was_streaming)
            self._can_skip_rows = was_streaming and driver.state.prompt_created_at is not None
        except HubError as error:
            if error.is_transient and self._has_last_read_failed:
                self._outage.report_failure(error.get_outage_reason())
            self._has_last_read_failed = True
            now = clock.seconds()
            self._dispatch_event(events.PollFailed())
            self._poll_request_source = self._poll_request_source or (
                source if self._is_read_requested else ""
            )
            self._interval = POLL_BACKOFF.get_next_delay(self._interval)
            self._not_before = now + max(error.retry_after, self._get_poll_interval())
            if not (error.is_transient or error.is_not_found):
                if self._poll_request_source:
                    self._dispatch_event(events.MessagesMissed())
                self._tagged_replies.flush_replies(now)
                self._reset_interval()
                self._dispatch_event(events.TurnAborted(str(error)))

    async def _poll_children(self) -> None:
        state, now = self._driver.state, self._clock.seconds()
        if not state.is_blocked or now < self._children_poll_at:
            return
        self._children_poll_at = now + min(CHILD_POLL_INTERVAL, state.inputs.settings.idle_timeout / 3)
        parent = state.inputs.agent
        try:
            agents = await self._subscriptions.api.list_agents(
                self._identity, projectId=parent.project, groveId=parent.project
            )
        except HubError as error:
            if error.is_transient:
                raise
            return  # a token that cannot list agents sees no children
        children = tuple(agent for agent in agents if parent.id in (agent.ancestry or ()))
        self._dispatch_event(events.ChildrenObserved(children))

    def _on_read_success(self, was_streaming: bool) -> None:
        self._row_reader.is_resumed = False
        if was_streaming and self.subscription.is_streaming:
            self.subscription.has_stream_gap = False
        if self._has_last_read_failed:
            self._has_last_read_failed = False
            self.subscription.reconnect_stream()
        outage = self._outage.get_active_outage()
        # A successful read does not prove that sends succeed, so it ends no outage with failed turns.
        if outage and not outage.failed_turn_count and self._clock.seconds() >= self._delivery_deadline:
            self._outage.report_recovery()

    async def _read_rows(self, source: str) -> None:
        reader = self._row_reader
        is_delivery_due = self._clock.seconds() >= self._delivery_deadline
        rows = await reader.fetch_rows(is_delivery_due)
        if self.downloads and reader.has_answer(rows):  # the task should have its files when it ends
            await DeferredList(list(self.downloads))
            if self.is_closed:  # a DeferredList succeeds when it is cancelled
                raise CancelledError
        if reader.process_rows(rows, source):
            self._reset_interval()
        if is_delivery_due:
            reader.handle_missing_prompt(rows, self._send_error)
