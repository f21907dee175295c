"""Stores a sent message as a turn, and opens the sender's subscription to its task."""

import hashlib
from functools import partial

import msgspec
from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime
from twisted.python.failure import Failure

from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import A2AError, InvalidParams
from bridge.protocol.media_types import select_output_modes
from bridge.protocol.model import Message, Role
from bridge.protocol.requests import SendRequest
from bridge.store import lifecycle, tasks
from bridge.store.cipher import SecretCipher
from bridge.store.database import Database
from bridge.store.events import EventEntry
from bridge.store.ids import generate_id
from bridge.store.lifecycle import Submission, SubmissionResult
from bridge.store.tasks import TaskKey
from bridge.store.turn_request import TurnRequest
from bridge.tasks.access import build_task_key, check_id
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.claim_preparer import get_token_context
from bridge.tasks.limits import TaskLimits
from bridge.tasks.pool_updater import PoolUpdater
from bridge.tasks.streams import EventBufferRegistry, EventSubscription
from bridge.tasks.webhooks import WebhookService

_encode_canonical_json = msgspec.json.Encoder(order="deterministic").encode


class TaskSubmitter:
    def __init__(
        self,
        db: Database,
        cipher: SecretCipher,
        backends: BackendRegistry,
        buffers: EventBufferRegistry,
        webhooks: WebhookService,
        pools: PoolUpdater,
        clock: IReactorTime,
    ) -> None:
        self._db = db
        self._cipher = cipher
        self._backends = backends
        self._buffers = buffers
        self._webhooks = webhooks
        self._pools = pools
        self._limits = TaskLimits(clock)

    async def submit_message(
        self,
        snapshot: Snapshot,
        caller: Caller,
        agent: AgentRef,
        request: SendRequest,
        dialect: str,
        trace: str,
    ) -> EventSubscription:
        """Return a subscription that starts with the task, or contains only the backend's direct reply."""
        now, original_message = self._db.clock.seconds(), request.message
        _validate_message(original_message, snapshot)
        if original_message.task_id:
            key = build_task_key(
                self._backends, snapshot, caller, agent, original_message.task_id, "message.taskId"
            )
            context_id = (await self._db.read(tasks.get_task_row, key)).context_id
            if original_message.context_id not in ("", context_id):
                raise InvalidParams(f"Task {key.id} belongs to another context", field="message.contextId")
        else:
            key = TaskKey(generate_id(now), caller.id, str(agent))
            context_id = original_message.context_id or generate_id(now)

        message = replace(
            original_message,
            message_id=original_message.message_id or generate_id(now),
            context_id=context_id,
        )
        route = await self._backends.route_message(
            snapshot, caller, agent, message, context_chosen=bool(original_message.context_id)
        )
        if isinstance(route, Message):
            return EventSubscription.from_entry(EventEntry.from_event(0, route))
        message.task_id = key.id

        webhook = None
        if inline_webhook := request.configuration.task_push_notification_config:
            webhook = await self._webhooks.build_registration(
                snapshot, caller, replace(inline_webhook, task_id=key.id), dialect, trace
            )
        token = None
        if caller.forwarded_token is not None:
            token = self._cipher.encrypt(caller.forwarded_token.encode(), get_token_context(key.id))
            caller = replace(caller, forwarded_token=None)
        retry_window = snapshot.timeouts.retry_window
        rate_error = self._limits.consume_rate_limit(caller.id, snapshot.limits)
        check_limits = (
            self._limits.check_follow_up if original_message.task_id else self._limits.check_new_task
        )
        submission = Submission(
            key=key,
            turn_request=TurnRequest(
                key.id,
                context_id,
                agent,
                caller,
                output_modes=select_output_modes(request.configuration.accepted_output_modes),
                trace=trace,
            ),
            token=token,
            message=message,
            is_follow_up=bool(original_message.task_id),
            pool_key=route,
            members=self._backends.get_pool(snapshot, route),
            config_loaded_at=self._pools.get_load_time(snapshot),
            requested_context_id=original_message.context_id,
            webhook=webhook,
            retry_key=_compute_retry_key(key, original_message)
            if retry_window and original_message.message_id
            else None,
            retry_window_ms=int(retry_window * 1000),
            check_limits=partial(check_limits, caller.id, snapshot.limits, rate_error),
            fail_over_limit=snapshot.limits.refuse_tasks_with == "failed_task",
        )
        if self._db.shared:
            self._limits.active_tasks.add_pending_owner(caller.id)
        subscription = self._buffers.open_subscription(key.id)
        try:
            write_result = self._db.write(lifecycle.submit_turn, submission)
            if rate_error is None and snapshot.limits.tasks_per_minute:
                write_result.addBoth(self._refund_unless_accepted, caller.id)
            result = await write_result
            if result.seq == 0:
                return subscription
            if result.task_id != key.id:
                subscription.close()
                key = key._replace(id=result.task_id)
                subscription = self._buffers.open_subscription(key.id)
            if inline_webhook and result.seq is None:  # a retry can add a webhook that the first send omitted
                await self._webhooks.create_config(
                    snapshot, caller, agent, replace(inline_webhook, task_id=key.id), dialect, trace
                )
            fold, seq = await self._db.read(tasks.load_task, key, result.seq)
            first = EventEntry.from_event(seq, fold.build_task())
            subscription.set_cursor(seq, seq, first=first, has_ended=first.is_final)
        except BaseException:
            subscription.close()
            raise
        return subscription

    def _refund_unless_accepted(
        self, result: SubmissionResult | Failure, owner: str
    ) -> SubmissionResult | Failure:
        # A disconnect cancels only the caller's wait. The turn still runs, so it counts against the limit.
        if result.check(A2AError) if isinstance(result, Failure) else not result.is_accepted:
            self._limits.refund_rate_limit(owner)
        return result


def _validate_message(message: Message, snapshot: Snapshot) -> None:
    if message.role is not Role.USER:
        raise InvalidParams("A message to an agent must have the user role", field="message.role")
    if not message.parts:
        raise InvalidParams("A message needs at least one part", field="message.parts")
    if 0 < snapshot.limits.parts < len(message.parts):
        raise InvalidParams(
            f"A message can have at most {snapshot.limits.parts} parts", field="message.parts"
        )
    check_id(message.message_id, "message.messageId")
    check_id(message.context_id, "message.contextId")


def _compute_retry_key(key: TaskKey, original_message: Message) -> bytes:
    return hashlib.sha256(_encode_canonical_json((key.owner, key.agent, original_message))).digest()[:16]
