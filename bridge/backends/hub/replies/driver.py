"""Holds one turn's `MatchState`, and applies the effects of `transition` to its task."""

from msgspec.structs import replace

from bridge.backends.hub.artifacts import compute_digest
from bridge.backends.hub.metrics import HubMetrics
from bridge.backends.hub.records import HubMessage
from bridge.backends.hub.replies import effects
from bridge.backends.hub.replies.attachments import Attachments
from bridge.backends.hub.replies.checkpoints import write_state
from bridge.backends.hub.replies.events import Event, MessagesMissed, TaggedReplyReceived, TaskEnded
from bridge.backends.hub.replies.handover import build_slot_state
from bridge.backends.hub.replies.match_state import MatchState
from bridge.backends.hub.replies.state import LATE_REPLY_TIMEOUT, HubSlotState, PendingReply, TurnCheckpoint
from bridge.backends.hub.replies.transition import transition
from bridge.backends.hub.tags import ParsedReply
from bridge.protocol.model import Part
from bridge.tasks.turn import Turn

# How far the Hub's time between two rows may exceed the bridge's before it counts as a step of its clock.
HUB_CLOCK_TOLERANCE = 1


class ReplyDriver:
    def __init__(
        self, turn: Turn, state: MatchState, checkpoint: TurnCheckpoint, metrics: HubMetrics
    ) -> None:
        self._turn = turn
        self._metrics = metrics
        self.state = state
        # The row reader keeps its cursor here. The other fields are current only after `save_checkpoint`.
        self.checkpoint = checkpoint
        self.attachments = Attachments(turn, checkpoint.tag, is_holding=not state.output.is_answered)

    def dispatch_event(self, event: Event, now: float) -> None:
        if self._turn.is_final and not self.state.is_task_final:
            self.state, _ = transition(self.state, TaskEnded(), now)
        self.state, new_effects = transition(self.state, event, now)
        for effect in new_effects:
            self._apply_effect(effect, now)
        # The checkpoint must be stored with the output, or a resumed turn would repeat that output.
        if new_effects and self.state.phase != "DONE":
            self.save_checkpoint()

    def dispatch_tagged_reply(
        self, row: HubMessage, reply: ParsedReply, created_at: float, now: float
    ) -> None:
        if 0 < created_at < (self.state.prompt_created_at or 0) - HUB_CLOCK_TOLERANCE:
            # The Hub's clock stepped backwards, so untagged messages may also sort before the prompt.
            self.dispatch_event(MessagesMissed(), now)
        self.dispatch_event(TaggedReplyReceived(row, reply), now)

    def record_reply_delay(self, source: str, seconds: float) -> None:
        self._metrics.delay[source].observe(max(seconds, 0))

    def get_emitted_keys(self) -> set[str]:
        """Return the digests of the texts emitted to the task, and the ids of its untagged messages."""
        return {digest for digest, _ in self.state.output.digests} | self.attachments.emitted_keys

    def add_attachments(self, row: HubMessage, reply: ParsedReply, parts: list[Part], now: float) -> None:
        key, inputs = row.id or compute_digest(reply.text), self.state.inputs
        if self.state.is_own_tag(reply.tag):
            self.attachments.emit_attachments(key, parts)
            return
        if not row.id and now - inputs.previous.closed_at < inputs.settings.trailing_window:
            # The attachments may belong to an earlier turn, whose rows are not necessarily fetched.
            self.attachments.mark_ambiguous(key)
        if not self.attachments.on_attachments(key, parts):
            self.dispatch_event(MessagesMissed(), now)

    def save_checkpoint(self) -> None:
        write_state(self.state, self.checkpoint)
        self.checkpoint.has_held_files = bool(self.attachments.held_files)
        self._turn.checkpoint = replace(self.checkpoint)

    def finish_turn(self, now: float) -> HubSlotState:
        turn, inputs = self._turn, self.state.inputs
        self.attachments.release_files()
        self._metrics.outcomes[self.state.ending.outcome].inc()
        own_reply = PendingReply(
            inputs.tag,
            turn.task_id,
            inputs.user_id,
            now + LATE_REPLY_TIMEOUT,
            turn.caller.hub_user,
            self.checkpoint.uses_caller_token,
        )
        return build_slot_state(self.state, own_reply, now)

    def _apply_effect(self, effect: effects.Effect, now: float) -> None:
        match effect:
            case effects.EmitArtifact():
                self._turn.emit_artifact(effect.artifact, effect.append)
            case effects.ReleaseFiles():
                self.attachments.release_files()
            case effects.CompleteTask():
                self._turn.complete()
            case effects.EmitStatus():
                self._turn.emit_status(effect.text)
            case effects.RequestInput():
                # The data part marks an approval request, which a message with no ids cannot answer.
                parts = [Part(data={"type": effect.approval_type})] if effect.approval_type else []
                self._turn.request_input(effect.question, *parts)
            case effects.FailTask():
                self.attachments.release_files()
                self._turn.fail(effect.reason)
            case effects.AcceptFiles():
                if not self.attachments.mark_emitted(*effect.keys):
                    self.dispatch_event(MessagesMissed(), now)
            case effects.RejectFiles():
                self.attachments.mark_ambiguous(effect.digest)
            case effects.CountWithheldMessage():
                self._metrics.withheld.inc()
