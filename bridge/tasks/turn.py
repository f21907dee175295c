"""The backend's interface to one turn: a message to an agent and its reply."""

from collections.abc import Callable, Sequence
from enum import Enum, auto
from functools import partial
from typing import Any

import msgspec
from msgspec import UNSET
from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure
from txaio.tx import make_logger

from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.model import (
    ANSWER_ARTIFACT_NAME,
    Artifact,
    ArtifactUpdate,
    Event,
    JsonObject,
    Part,
    TaskState,
)
from bridge.scheduling.deferreds import DirectDeferred
from bridge.store import input_requests, slots
from bridge.store.database import Database
from bridge.store.dispatch import Claim
from bridge.store.errors import StoreUnavailable
from bridge.store.ids import generate_id
from bridge.store.lifecycle import build_agent_status
from bridge.store.rows import Phase
from bridge.store.slots import Requeue, TurnUpdate
from bridge.tasks.outage import OutageTracker

log = make_logger()

WRITE_RETRY_DELAY = 0.5

_encode_json = msgspec.json.Encoder().encode


class StopReason(Enum):
    # The core has ended the task. Interrupt the agent if that is right, drain, and return.
    CANCELED = auto()
    TIMED_OUT = auto()
    # The turn will be resumed elsewhere or later. Finish an in-flight send, checkpoint it, and return.
    PREEMPTED = auto()


_STOP_REASONS: dict[str, StopReason] = {
    Phase.CANCELED: StopReason.CANCELED,
    Phase.TIMED_OUT: StopReason.TIMED_OUT,
}


class LeaseLost(Exception):
    """Another replica owns the turn's lease, so this replica's further writes are rejected."""


class AccessRevoked(Exception):
    """The configuration no longer allows the turn's message to be sent. The argument is the reason."""


class TurnMoved(Exception):
    """The unsent turn leaves its slot for another member of its pool."""


class Turn:
    """Emitted events are stored in order and in batches. Writes are retried during a database outage."""

    # Without slots, an object with over 30 attributes gets a separate dict, which slows every access.
    __slots__ = (
        "__weakref__", "_clock", "_db", "_encoded_checkpoint", "_encoded_slot_state", "_events", "_flushes",
        "_has_answered", "_is_lease_lost", "_is_writing", "_lease", "_outcome", "_requeue", "_require_access",
        "_should_release", "_slot_state", "_stop_callbacks", "_stored_caller", "_timeout_reason",
        "_update_seq", "_was_queued", "agent", "caller", "checkpoint", "context_bound_at", "context_id",
        "is_context_lost", "is_final", "is_resumed", "message", "metadata", "outage", "output_modes",
        "pool_key", "prepared", "queued_at", "slot_key", "started_at", "stop_reason", "task_id", "trace",
    )  # fmt: skip

    def __init__(
        self,
        claim: Claim,
        db: Database,
        clock: IReactorTime,
        require_access: Callable[[Caller, AgentRef], None],
        on_outage: Callable[[Turn], None],
    ) -> None:
        turn_request, slot = claim.turn_request, claim.slot
        assert slot.lease is not None
        self.task_id = turn_request.task_id
        self.context_id = turn_request.context_id
        self.agent = turn_request.agent
        self.slot_key = slot.key
        self.pool_key = slot.last_pool_key or slot.key
        # In a pool with members: the store time in milliseconds of the context's first turn on this slot, or
        # None if this is that turn; and whether the context's earlier turns ran on a slot that is gone.
        self.context_bound_at = turn_request.context_bound_at
        self.is_context_lost = turn_request.is_context_lost
        self.caller = self._stored_caller = turn_request.caller
        self.message = claim.message
        self.trace = turn_request.trace
        self.output_modes = turn_request.output_modes
        self.is_resumed = claim.is_resumed
        # The task is terminal or requires input. After that, only artifacts are stored.
        self.is_final = slot.phase != Phase.RUNNING
        self.stop_reason = _STOP_REASONS.get(slot.phase)
        # The result of `Backend.prepare_turn`. If set, `checkpoint` is stored and the message is unsent.
        self.prepared = prepared = claim.prepared
        # A JSON value that is stored with the next write.
        self.checkpoint: Any = _decode_json(slot.checkpoint) if prepared is None else prepared.checkpoint
        self._slot_state: Any = UNSET
        # Sent with the final status, and merged into the task's `metadata`. Set it only for a terminal
        # status, because a read with `historyLength` skips earlier ones.
        self.metadata: JsonObject | None = None
        self.outage = OutageTracker(slot.outage, db.clock, partial(on_outage, self))
        # Both in milliseconds of store time. `timeouts.task` counts from `started_at`.
        self.queued_at = turn_request.queued_at or slot.started_at
        self.started_at = slot.started_at
        self._encoded_checkpoint, self._encoded_slot_state = slot.checkpoint, slot.state
        self._require_access = require_access
        self._was_queued = bool(turn_request.queued_at)
        self._requeue: Requeue | None = None
        self._db = db
        self._clock = clock
        self._lease = slot.lease
        self._update_seq = slot.update_seq
        self._stop_callbacks: list[Callable[[StopReason], object]] = []
        self._events: list[Event] = []
        self._outcome: Phase | None = None
        self._has_answered = False
        self._should_release = False
        self._flushes: list[Deferred[None]] = []
        self._is_writing = False
        self._timeout_reason = ""
        self._is_lease_lost = False
        if claim.is_resumed and self.outage.get_active_outage():
            self.outage.reset_start_time()
            if slot.checkpoint is None:
                self.restart_timeout()

    @property
    def slot_state(self) -> Any:
        """Like `checkpoint`, but the slot's next turn inherits it."""
        if self._slot_state is UNSET:
            self._slot_state = _decode_json(self._encoded_slot_state)
        return self._slot_state

    @slot_state.setter
    def slot_state(self, value: Any) -> None:
        self._slot_state = value

    @property
    def encoded_slot_state(self) -> bytes | None:
        """The JSON of `slot_state` at the last write, for a backend that has a typed decoder."""
        return self._encoded_slot_state

    def emit_status(self, text: str, *data_parts: Part) -> None:
        if text or data_parts:
            self._set_status(TaskState.WORKING, text, None, data_parts)

    def emit_artifact(self, artifact: Artifact, append: bool = False, last_chunk: bool = True) -> None:
        self._events.append(ArtifactUpdate(self.task_id, self.context_id, artifact, append, last_chunk))
        self._schedule_write()

    def complete(self, text: str = "", *, status_text: str = "") -> None:
        """`text`, if any, becomes the artifact named `answer`, and `status_text` the status message."""
        if text:
            self.emit_artifact(
                Artifact(generate_id(self._clock.seconds()), [Part(text)], ANSWER_ARTIFACT_NAME)
            )
        self._set_status(TaskState.COMPLETED, status_text, Phase.ENDED)

    def request_input(self, text: str, *data_parts: Part) -> None:
        self._set_status(TaskState.INPUT_REQUIRED, text, Phase.INPUT_REQUIRED, data_parts)

    async def withdraw_input_request(self) -> bool:
        """Return to `working` after a flushed `request_input`. False if it was answered or canceled.

        Raises StoreUnavailable, after which it can be called again.
        """
        if not await self._db.write(input_requests.withdraw_input_request, self.slot_key, self._lease):
            return False
        self.is_final = False
        if self._timeout_reason:
            self.time_out(self._timeout_reason)
        return True

    def request_authorization(self, text: str, *data_parts: Part) -> None:
        """End the turn as `auth-required`. As with `request_input`, the slot is reserved for a follow-up."""
        self._set_status(TaskState.AUTH_REQUIRED, text, Phase.INPUT_REQUIRED, data_parts)

    def reject(self, reason: str) -> None:
        self._set_status(TaskState.REJECTED, reason, Phase.ENDED)

    def fail(self, reason: str) -> None:
        self._set_status(TaskState.FAILED, reason, Phase.ENDED)

    def flush(self) -> Deferred[None]:
        """Fire once the events, `checkpoint` and `slot_state` are durable, or fail with `LeaseLost`."""
        flushed: Deferred[None] = DirectDeferred()
        if self._is_lease_lost:
            flushed.errback(LeaseLost())
        else:
            self._flushes.append(flushed)
            self._schedule_write()
        return flushed

    def require_access(self) -> None:
        """Call before each attempt to send the message. Let `AccessRevoked` propagate out of `run_turn`."""
        self._require_access(self._stored_caller, self.agent)

    async def move_to_another_slot(
        self, *, is_slot_gone: bool = False, is_template_failure: bool = False
    ) -> None:
        """Call when this member of a pool has failed before the send. Let `TurnMoved` propagate.

        Returns if the turn must stay: it has a checkpoint, its context has memory on a slot that is not gone,
        or no other member is usable. Either way, the pool's new contexts skip this slot for a while.
        Set `is_template_failure` if the member failed to launch from the template that all members share.
        """
        if self.pool_key == self.slot_key:
            return
        try:
            has_alternative = await self._db.write(
                slots.skip_slot, self.slot_key, self.pool_key, self._lease, is_template_failure
            )
        except StoreUnavailable:
            return
        is_movable = self.checkpoint is None and (is_slot_gone or self.context_bound_at is None)
        if has_alternative and is_movable and not self.is_final and self.stop_reason is None:
            raise TurnMoved

    def restart_timeout(self) -> None:
        """Call when the message is sent after a wait, so that the agent has all of `timeouts.task`."""
        self.started_at = int(self._db.clock.seconds() * 1000)

    def on_stop(self, callback: Callable[[StopReason], object]) -> None:
        """Call `callback` with each stop reason, and immediately if `stop_reason` is already set."""
        self._stop_callbacks.append(callback)
        if self.stop_reason is not None:
            callback(self.stop_reason)

    # The methods below are for the scheduler.

    def cancel(self) -> None:
        if not self.is_final:
            self.is_final = True
            self._set_stop_reason(StopReason.CANCELED)

    def time_out(self, reason: str) -> None:
        self._timeout_reason = reason
        if not self.is_final and self.stop_reason is None:
            self._set_status(TaskState.FAILED, reason, Phase.TIMED_OUT)
            self._set_stop_reason(StopReason.TIMED_OUT)

    def suspend(self, status_text: str) -> None:
        """Make `close` move the unsent turn from its slot to `bridge_suspended_turns`."""
        self.checkpoint = None
        if self.stop_reason is None:
            self._requeue = Requeue.SUSPEND
            self._set_status(TaskState.SUBMITTED, status_text, None)

    def move(self) -> None:
        """Make `close` return the unsent turn to its pool."""
        if self.checkpoint is None:
            self._requeue = Requeue.MOVE

    def preempt(self) -> None:
        self._set_stop_reason(StopReason.PREEMPTED)

    def on_lease_lost(self) -> None:
        self._is_lease_lost = True
        self.preempt()
        flushes, self._flushes = self._flushes, []
        for flushed in flushes:
            flushed.errback(LeaseLost())

    def close(self) -> Deferred[None]:
        """Call after `Backend.run_turn` returns. Release the slot, unless the turn was preempted."""
        self._stop_callbacks.clear()
        self.outage.close()
        if self.stop_reason is not StopReason.PREEMPTED:
            if self._requeue is None and not self.is_final:
                self.fail("The agent's turn ended with no answer")
            self._should_release = True
        return self.flush()

    def _set_stop_reason(self, stop_reason: StopReason) -> None:
        if self.stop_reason is not StopReason.PREEMPTED:
            self.stop_reason = stop_reason
            for callback in tuple(self._stop_callbacks):
                callback(stop_reason)

    def _set_status(
        self, state: TaskState, text: str, outcome: Phase | None, data_parts: Sequence[Part] = ()
    ) -> None:
        if self.is_final:
            return
        update = build_agent_status(
            self.task_id, self.context_id, state, text, self._clock.seconds(), data_parts
        )
        if outcome is not None:
            self.is_final, self._outcome, update.metadata = True, outcome, self.metadata
            self._has_answered = state is not TaskState.FAILED
        self._events.append(update)
        self._schedule_write()

    def _schedule_write(self) -> None:
        if not self._is_writing:
            self._is_writing = True
            # A slot that had a queue probably has a next turn, which waits for these writes.
            self._db.call_before_batch(self._write_pending_changes, is_urgent=self._was_queued)

    def _write_pending_changes(self) -> None:
        self._update_seq += 1
        try:
            # A released slot keeps no checkpoint.
            has_checkpoint = self.checkpoint is not None and not self._should_release
            self._encoded_checkpoint = _encode_json(self.checkpoint) if has_checkpoint else None
            if (slot_state := self._slot_state) is not UNSET:
                self._encoded_slot_state = None if slot_state is None else _encode_json(slot_state)
        except Exception:
            self._on_encoding_error()
        update = TurnUpdate(
            self.slot_key,
            self.task_id,
            self._lease,
            self._update_seq,
            self._events,
            self._encoded_checkpoint,
            self._encoded_slot_state,
            self._outcome,
            self._should_release,
            None if self.outage.state is None else _encode_json(self.outage.state),
            self._requeue,
            self.started_at,
            self._should_release and self._has_answered and self.outage.get_active_outage() is None,
        )
        flushes = self._flushes
        self._events, self._outcome, self._flushes = [], None, []
        self._write_update(update, flushes)

    def _on_encoding_error(self) -> None:
        """Restore the last encoded values of `checkpoint` and `slot_state`, and fail the task."""
        log.failure("Could not encode a turn's checkpoint", task_id=self.task_id)
        self.checkpoint = _decode_json(self._encoded_checkpoint)
        self._slot_state = UNSET
        if not self.is_final:
            self.fail("The bridge could not encode the turn's checkpoint")
            self._set_stop_reason(StopReason.CANCELED)

    def _write_update(self, update: TurnUpdate, flushes: list[Deferred[None]]) -> None:
        self._db.write(slots.apply_turn_update, update).add_consumer(
            partial(self._on_update_written, update, flushes)
        )

    def _on_update_written(
        self, update: TurnUpdate, flushes: list[Deferred[None]], phase: str | Failure | None
    ) -> None:
        if isinstance(phase, Failure):
            if phase.check(StoreUnavailable):
                self._clock.callLater(WRITE_RETRY_DELAY, self._write_update, update, flushes)
                return
            log.failure("Could not store a turn's output", failure=phase, task_id=self.task_id)
            self._clock.callLater(
                WRITE_RETRY_DELAY, self._write_update, self._build_failure_update(update), flushes
            )
            return
        if phase is None:
            self._flushes[:0] = flushes
            self.on_lease_lost()
            return
        if phase == Phase.CANCELED:
            self.cancel()
        self._is_writing = False
        if self._events or self._flushes:
            self._schedule_write()
        for flushed in flushes:
            flushed.callback(None)

    def _build_failure_update(self, update: TurnUpdate) -> TurnUpdate:
        """Replace unstorable events, such as invalid Unicode, with a failure that unblocks the slot."""
        reason = "The bridge could not store the agent's output"
        failed_status = build_agent_status(
            self.task_id, self.context_id, TaskState.FAILED, reason, self._clock.seconds()
        )
        self.cancel()
        return replace(update, events=[failed_status], outcome=Phase.ENDED)


def _decode_json(stored: bytes | None) -> Any:
    return None if stored is None else msgspec.json.decode(stored)
