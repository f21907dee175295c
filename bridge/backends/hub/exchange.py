"""One attempt to send a turn's prompt, and the wait for its reply and for the slot to drain."""

import math
import sys
from typing import Any

from txaio.tx import make_logger

from bridge.backends.hub import prompt
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.pools import format_agent_name
from bridge.backends.hub.preparation import AgentPreparer
from bridge.backends.hub.replies import events
from bridge.backends.hub.replies.activity import HARNESS_ERROR
from bridge.backends.hub.replies.driver import ReplyDriver
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.poller import ReplyPoller
from bridge.backends.hub.replies.transition import can_interrupt
from bridge.backends.hub.retries import Retrier, TurnStopped
from bridge.backends.hub.services import Services
from bridge.backends.hub.tags import generate_tag
from bridge.scheduling.clock import get_wall_time
from bridge.tasks.turn import StopReason, Turn

log = make_logger()


class Exchange:
    def __init__(
        self,
        services: Services,
        turn: Turn,
        retrier: Retrier,
        preparer: AgentPreparer,
        identity: Identity,
        driver: ReplyDriver,
    ) -> None:
        self._services = services
        self._turn = turn
        self._retrier = retrier
        self._preparer = preparer
        self._identity = identity
        self._driver = driver
        self.poller = ReplyPoller(services.subscriptions, identity, driver, retrier.wakeup_timer, turn.outage)
        self._is_sending = False
        self._send_error: HubError | None = None
        # False if a delivery failure is specific to this prompt and does not predict the next turn's result.
        self._is_send_representative = False

    async def send_and_await_reply(self, body: dict[str, Any] | None) -> HubError | None:
        """Send `body`, if any, and process replies. Return the error if the Hub definitely rejected it.

        A reply can arrive before the send's HTTP response.
        """
        turn, driver, poller = self._turn, self._driver, self.poller
        clock, wakeup_timer = self._services.clock, self._retrier.wakeup_timer
        for entry in self._preparer.slot_state.pending_replies:
            poller.subscription.register_pending_reply(entry)
        poller.subscription.set_caller(turn.caller.id)
        if body is None:
            poller.mark_resumed()
            poller.on_send_complete("the bridge stopped while it was sending")
            poller.request_poll("poll")
        else:
            self._is_sending = self._is_send_representative = True
            driver.dispatch_event(events.SendStarted(), driver.checkpoint.sent_at)
            self._services.subscriptions.jobs.start_job(self._send_prompt(body), "send a prompt")
        interrupt_at = 0.0
        try:
            await wakeup_timer.sleep_until(poller.poll_at)
            while self._send_error is None:
                now = clock.seconds()
                if turn.stop_reason is StopReason.PREEMPTED:
                    if not self._is_sending:
                        raise TurnStopped
                    await wakeup_timer.sleep_until(math.inf)
                    continue
                wake_at = poller.run_due_work(now)
                if turn.is_final and driver.state.phase != "DONE":
                    driver.dispatch_event(events.DrainChecked(), now)
                state = driver.state
                is_done = state.phase == "DONE"
                # While the send is in flight, an agent that has not replied can still receive the prompt.
                if (
                    is_done
                    and (state.ending.signal == "tag" or not self._is_sending)
                    and not poller.downloads
                ):
                    self._finish_turn(now)
                    return None
                if (
                    turn.stop_reason is StopReason.CANCELED
                    and now >= interrupt_at
                    and not self._is_sending
                    and can_interrupt(state, now)
                ):
                    interrupt_at = await self._interrupt_agent()
                else:
                    await wakeup_timer.sleep_until(math.inf if is_done else wake_at)
            return self._send_error
        finally:
            # If this coroutine is being garbage-collected, so are the poller's, which cannot be canceled.
            if not isinstance(sys.exception(), GeneratorExit):
                poller.close()

    async def _send_prompt(self, body: dict[str, Any]) -> None:
        turn, driver, poller, error, is_deferred = self._turn, self._driver, self.poller, None, False
        try:
            is_deferred = await self._services.api.send_message(
                self._identity, driver.state.inputs.agent, body, turn.trace
            )
        except Exception as send_error:
            error = send_error
        self._is_sending = False
        if poller.is_closed:
            return
        if error is None:
            poller.on_send_complete("")
            turn.outage.report_recovery()
            if self._retrier.reported_reason:
                turn.restart_timeout()
            if self._retrier.reported_reason or self._preparer.has_launch_status:
                turn.emit_status("The message was sent")
            driver.dispatch_event(events.SendAccepted(is_deferred), self._services.clock.seconds())
        elif isinstance(error, HubError) and not error.is_outcome_unknown:
            self._send_error = error
        else:
            cause = str(error) or type(error).__name__
            if isinstance(error, HubError) and error.is_too_large:
                self._is_send_representative = False
            log.warn("A send's outcome is unknown: {cause}", cause=cause, task_id=turn.task_id)
            poller.on_send_complete(cause)
            driver.dispatch_event(events.SendUncertain(), self._services.clock.seconds())
        self._retrier.wakeup_timer.wake()

    def _finish_turn(self, now: float) -> None:
        turn, state, subscription = self._turn, self._driver.state, self.poller.subscription
        slot_state = self._driver.finish_turn(now)
        subscription.record_finished_turn(state.inputs.tag, turn.task_id, self._driver.get_emitted_keys())
        if slot_state.pending_replies:
            slot_state.pending_replies = list(
                filter(subscription.register_pending_reply, slot_state.pending_replies)
            )
        slot_state.replaced_at = self._preparer.slot_state.replaced_at
        turn.slot_state = slot_state
        if state.ending.signal in ("", "end"):
            self._preparer.invalidate_agent(self._identity)
        self._update_outage(state)

    def _update_outage(self, state: MatchState) -> None:
        """Pass the cause of this turn's failure to the next turn, so that it does not fail the same way."""
        outage, name = self._turn.outage, format_agent_name(self._turn)
        if state.activity.kind == "FAILED":
            # Only another prompt can show that a harness has recovered.
            has_failed_turn = state.activity.name == HARNESS_ERROR
            outage.report_failure(f"the agent {name} is unavailable", has_failed_turn=has_failed_turn)
        elif state.delivery == "failed" and not state.is_correlated:
            if self._is_send_representative:
                outage.report_failure(f"messages are not reaching the agent {name}", has_failed_turn=True)
        elif state.ending.signal:
            outage.report_recovery()

    async def _interrupt_agent(self) -> float:
        """Return the retry time if the Hub rejected the interrupt with a transient error, else infinity."""
        turn, driver, clock, tag = self._turn, self._driver, self._services.clock, generate_tag()
        identity, agent = self._identity, driver.state.inputs.agent
        driver.dispatch_event(events.InterruptChanged(tag), clock.seconds())
        driver.save_checkpoint()
        await turn.flush()
        notice = prompt.Content(prompt.CANCEL_NOTICE)
        body = prompt.build_send_body(identity, agent, turn.task_id, notice, tag, get_wall_time(clock))
        retry_at = math.inf
        try:
            await self._services.api.send_message(
                identity, agent, body | {"interrupt": True, "wake": False}, turn.trace
            )
        except HubError as error:
            log.warn(
                "The agent may not have been interrupted: {cause}", cause=str(error), task_id=turn.task_id
            )
            if not error.is_outcome_unknown:
                tag = ""
                if error.is_transient:
                    retry_at = clock.seconds() + max(error.retry_after, 1)
        driver.dispatch_event(events.InterruptChanged(tag), clock.seconds())
        driver.save_checkpoint()
        return retry_at
