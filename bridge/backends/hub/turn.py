"""Runs one turn: sends its prompt to the agent at most once, then waits until the slot can be released."""

import math
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, cast

import msgspec
from msgspec.structs import replace

from bridge.backends.hub import files, prompt
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.exchange import Exchange
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.pools import format_agent_name
from bridge.backends.hub.preparation import AgentPreparer
from bridge.backends.hub.prepared_send import PreparedSend, create_first_checkpoint
from bridge.backends.hub.records import HubAgent, is_auto_provisioned
from bridge.backends.hub.replies import events, handover
from bridge.backends.hub.replies.activity import is_idle
from bridge.backends.hub.replies.checkpoints import create_state, restore_state
from bridge.backends.hub.replies.driver import ReplyDriver
from bridge.backends.hub.replies.match_state import MatchState, TurnInputs
from bridge.backends.hub.replies.poller import ReplyPoller
from bridge.backends.hub.replies.state import TurnCheckpoint, decode_slot_state
from bridge.backends.hub.retries import Retrier, TurnStopped
from bridge.backends.hub.services import Services
from bridge.protocol.errors import A2AError
from bridge.protocol.model import Part
from bridge.scheduling.backoff import Backoff
from bridge.scheduling.clock import get_wall_time
from bridge.tasks.turn import StopReason, Turn

# The intervals at which the agent is read while a prompt waits for the previous turn to end.
HOLD_BACKOFF = Backoff(0.1, 1)


class HubTurn:
    def __init__(self, services: Services, turn: Turn) -> None:
        self._services = services
        self._clock = services.clock
        self._turn = turn
        self._settings = services.live.current.replies
        self._retrier = Retrier(services, turn)
        self._prepared_send = send = cast("PreparedSend | None", turn.prepared)
        previous = send.previous if send else decode_slot_state(turn.encoded_slot_state or b"{}")
        self._preparer = AgentPreparer(services, turn, previous)
        self._poller: ReplyPoller | None = None
        # By Hub user id and agent id, so that a repeated send does not repeat the upload.
        self._uploads: dict[tuple[str, str], list[str]] = {}

    async def run(self) -> None:
        turn = self._turn
        turn.on_stop(self._on_stop)
        try:
            if self._prepared_send is not None:
                await self._attempt_send(self._prepared_send)
            elif turn.checkpoint is not None:
                await self._resume_turn(msgspec.convert(turn.checkpoint, TurnCheckpoint))
            while turn.checkpoint is None and not turn.is_final:
                await self._attempt_send(*await self._prepare_send())
            if turn.outage.get_active_outage():
                await turn.move_to_another_slot()  # the turn has ended, so this only skips the member
        except TurnStopped:
            pass
        except HubError as error:
            raise error.to_a2a_error() from None
        finally:
            if self._preparer.is_provisioned and turn.stop_reason is not StopReason.PREEMPTED:
                self._services.provisioner.release_agent(turn.slot_key)

    def _on_stop(self, stop: StopReason) -> None:
        if self._retrier.pending_operation is not None:
            self._retrier.pending_operation.cancel()
        elif self._poller is not None and not self._poller.is_closed:
            self._poller.poll_soon()
        else:
            self._retrier.wakeup_timer.wake()

    async def _prepare_send(self) -> tuple[PreparedSend, Sequence[str]]:
        """Wait until the prompt can be sent, and store the checkpoint. Also return the attachment ids."""
        turn = self._turn
        identity, agent = await self._retrier.retry_transient(self._preparer.prepare_agent)
        is_previous_idle = False
        if handover.must_hold_prompt(self._preparer.slot_state, turn.caller.id, turn.context_id, identity.id):
            is_previous_idle = await self._wait_for_previous_turn(identity, agent)
        content = prompt.build_content(
            turn.message, turn.output_modes, identity, agent, self._services.api.is_older_hub
        )
        uploads = await self._upload_files(identity, agent, content.files) if content.files else ()
        previous = self._preparer.slot_state
        checkpoint = create_first_checkpoint(self._services, self._settings, previous, identity, agent)
        checkpoint.accepts_trailing_messages = is_previous_idle
        turn.checkpoint = checkpoint
        await turn.flush()
        return PreparedSend(identity, agent, content, checkpoint, previous), uploads

    async def _attempt_send(self, send: PreparedSend, uploads: Sequence[str] = ()) -> None:
        """Leave no checkpoint if the Hub definitely did not accept the prompt."""
        turn, identity, agent = self._turn, send.identity, send.agent
        checkpoint = replace(send.checkpoint)  # a copy, because the row reader changes its cursor
        if turn.stop_reason is not None:
            turn.checkpoint = None
            raise TurnStopped
        turn.require_access()
        body = prompt.build_send_body(
            identity, agent, turn.task_id, send.content, checkpoint.tag, get_wall_time(self._clock)
        )
        if uploads:
            body["attachment_ids"] = uploads
        if error := await self._start_exchange(identity, agent, checkpoint, body):
            turn.checkpoint = None
            # The cached agent record that the send used was stale.
            is_stale = (
                error.is_not_found
                or error.status == 409
                or (error.status == 400 and agent.phase != "running")
            )
            if is_stale:
                self._preparer.invalidate_agent(identity)
            elif not error.is_transient:
                raise error
            await turn.flush()
            await self._retrier.handle_transient_error(error, suppress_first_report=is_stale)

    async def _wait_for_previous_turn(self, identity: Identity, agent: HubAgent) -> bool:
        """Return True if the wait ended only because the agent is idle, which suffices for one caller."""
        previous, clock, interval = self._preparer.slot_state, self._clock, 0.0
        deadline = previous.closed_at + self._settings.trailing_window
        while clock.seconds() < deadline:
            record = await self._retrier.retry_transient(
                lambda: self._services.api.get_agent(identity, agent.id)
            )
            if record is None:
                break
            if handover.has_previous_turn_ended(previous, record):
                previous.end_signal, previous.turn_count = "end", record.current_turns
                break
            interval = HOLD_BACKOFF.get_next_delay(interval)
            if not handover.can_count_previous_turn(previous, record):
                if previous.caller_id != self._turn.caller.id:
                    interval = math.inf
                elif is_idle(record) and handover.is_idle_conclusive(previous, record.activity, record):
                    return True
            await self._retrier.sleep_until(min(clock.seconds() + interval, deadline))
        return False

    async def _resume_turn(self, checkpoint: TurnCheckpoint) -> None:
        turn, services = self._turn, self._services
        user = turn.caller.hub_user
        identity, agent = Identity("", user.id if user else ""), None

        async def fetch_identity_and_agent() -> tuple[Identity, HubAgent | None]:
            caller_identity = await services.users.get_caller_identity(turn.caller)
            return caller_identity, await services.api.get_agent(caller_identity, checkpoint.agent_id)

        self._preparer.set_agent_id(checkpoint.agent_id)
        reason = f"The agent {format_agent_name(turn)} was deleted"
        if turn.caller.forwarded_token or not checkpoint.uses_caller_token:
            try:
                identity, agent = await self._retrier.retry_transient(fetch_identity_and_agent)
            except (HubError, A2AError) as error:
                reason = str(error)
        if agent is not None:
            self._preparer.is_provisioned = is_auto_provisioned(agent)
            # The agent was not polled before the resume, so extend the drain to allow idle detection.
            checkpoint.drain_until = checkpoint.drain_until and max(
                checkpoint.drain_until, self._clock.seconds()
            )
            await self._start_exchange(identity, agent, checkpoint, None)
        else:
            driver = self._create_driver(identity, HubAgent(checkpoint.agent_id), checkpoint, restore_state)
            driver.dispatch_event(events.TurnAborted(reason), self._clock.seconds())
            turn.slot_state = driver.finish_turn(self._clock.seconds())

    def _create_driver(
        self,
        identity: Identity,
        agent: HubAgent,
        checkpoint: TurnCheckpoint,
        build_state: Callable[[TurnCheckpoint, TurnInputs], MatchState],
    ) -> ReplyDriver:
        turn = self._turn
        inputs = TurnInputs(
            checkpoint.tag,
            checkpoint.sent_at,
            turn.message,
            turn.caller.id,
            turn.context_id,
            identity.id,
            format_agent_name(turn),
            agent,
            self._preparer.slot_state,
            self._settings,
        )
        return ReplyDriver(turn, build_state(checkpoint, inputs), checkpoint, self._services.metrics)

    def _start_exchange(
        self, identity: Identity, agent: HubAgent, checkpoint: TurnCheckpoint, body: dict[str, Any] | None
    ) -> Coroutine[Any, Any, HubError | None]:
        driver = self._create_driver(identity, agent, checkpoint, create_state if body else restore_state)
        exchange = Exchange(self._services, self._turn, self._retrier, self._preparer, identity, driver)
        self._poller = exchange.poller
        return exchange.send_and_await_reply(body)

    async def _upload_files(self, identity: Identity, agent: HubAgent, parts: Sequence[Part]) -> list[str]:
        key = identity.id, agent.id
        if key not in self._uploads:
            self._uploads[key] = await self._retrier.retry_transient(
                lambda: files.upload_files(self._services.api, identity, agent, parts)
            )
        return self._uploads[key]
