"""Client for one remote agent, using the endpoint selected from its card."""

import uuid
from contextlib import suppress

from msgspec.structs import replace
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.client.card import Card
from bridge.client.card_verifier import CardVerifier
from bridge.client.channel import Channel
from bridge.client.endpoints import Endpoint
from bridge.client.errors import BadInput, Dropped, NoResponse, SignInFailed, UnknownRoute, Unreachable
from bridge.client.stream_merger import PLACEHOLDER_STATUS, OnEvent, TaskStreamMerger
from bridge.protocol import operations as ops
from bridge.protocol.answer import find_answer
from bridge.protocol.errors import (
    A2AError,
    LimitExceeded,
    MethodNotFound,
    TaskNotFound,
    TaskStillRunning,
    Unavailable,
    UnsupportedOperation,
)
from bridge.protocol.model import Message, Part, Role, Task, TaskState
from bridge.protocol.requests import ListTasksRequest, SendConfiguration, SendRequest, TaskPage, TaskRequest
from bridge.scheduling.backoff import Backoff

# Seconds between polls or resubscriptions. The delay doubles while the task does not change.
RETRY_BACKOFF = Backoff(0.1, 5)
# Seconds that an agent may be unreachable before `send` or `watch` raises Unreachable.
OUTAGE_TIMEOUT = 120
# A server that keeps tasks in each worker's memory finds a task only when the poll reaches that worker.
MAX_NOT_FOUND_POLLS = 8
_UNSUPPORTED_ERRORS = (MethodNotFound, UnknownRoute, UnsupportedOperation)
_TRANSIENT_ERRORS = (Unreachable, Unavailable, LimitExceeded)


def user_message(text: str, *parts: Part, context_id: str = "", task_id: str = "") -> Message:
    content = ([Part(text=text)] if text else []) + list(parts)
    if not content:
        raise BadInput("The message is empty")
    try:
        (text + context_id + task_id).encode()
    except UnicodeEncodeError:
        raise BadInput("The message is not valid UTF-8 text") from None
    return Message(Role.USER, content, str(uuid.uuid4()), context_id, task_id)


def _ignore_event(event: object) -> None:
    pass


class Agent:
    def __init__(self, card: Card, channel: Channel, verifier: CardVerifier, clock: IReactorTime) -> None:
        self.card = card
        self._channel, self._verifier, self._clock = channel, verifier, clock
        self._can_stream = card.streaming

    @property
    def endpoint(self) -> Endpoint:
        return self._channel.endpoint

    async def acquire_credentials(self) -> None:
        """Acquire any OAuth token now instead of on the first request."""
        await self._channel.acquire_credentials()

    async def best_card(self) -> Card:
        """Return the extended card if it is readable without an interactive sign-in, else the public card."""
        if not self.card.has_extended:
            return self.card
        try:
            json = await self._channel.call_operation(ops.EXTENDED_CARD, None, allow_interactive=False)
        except BadInput:
            raise
        except A2AError:
            return self.card
        # Keep a verified card if the extended card is unsigned, or if the 0.3 proto dropped signed fields.
        is_lossy = self.endpoint.version == "0.3" and self.endpoint.transport != "jsonrpc"
        if self.card.signature == "verified" and (is_lossy or not json.get("signatures")):
            return self.card
        return await self._verifier.verify_signature(json, self.card.source, extended=True)

    async def send(self, message: Message, on_event: OnEvent = _ignore_event) -> Task | Message:
        """Send `message` at most once, and pass events to `on_event` until the task is final."""
        interrupted_task = await self._get_interrupted_task(message)
        message = _fill_context_id(message, interrupted_task)
        merger = TaskStreamMerger(on_event, interrupted_task, message)
        try:
            await self._deliver_message(message, merger)
        except A2AError as error:
            if isinstance(error, TaskStillRunning) and error.task_id and not merger.task_id:
                # The agent has stopped waiting, but the task continues.
                merger.apply_event(Task(error.task_id, PLACEHOLDER_STATUS, message.context_id))
            elif not merger.task_id and isinstance(error, NoResponse):
                raise type(error)(f"{error.message}. The agent may have received the message") from None
            elif not (merger.task_id and isinstance(error, _TRANSIENT_ERRORS)):
                raise
        finally:
            merger.flush_messages()
        if merger.task_id:
            await self._wait_until_final(merger, RETRY_BACKOFF.initial)
        return merger.result

    async def start(self, message: Message) -> Task | Message:
        """Send `message` and return without waiting for the task to finish."""
        interrupted_task = None if message.context_id else await self._get_interrupted_task(message)
        configuration = SendConfiguration(return_immediately=True)
        request = SendRequest(_fill_context_id(message, interrupted_task), configuration)
        result: Task | Message = await self._channel.call_operation(ops.SEND, request)
        return result

    async def watch(self, task_id: str, on_event: OnEvent = _ignore_event) -> Task:
        """Replay the task's output to `on_event`, then stream it until it is terminal or interrupted."""
        merger = TaskStreamMerger(on_event)
        merger.apply_event(await self.get(task_id))
        await self._wait_until_final(merger, 0)
        assert isinstance(merger.result, Task)
        return merger.result

    async def get(self, task_id: str, history_length: int | None = None) -> Task:
        task: Task = await self._channel.call_operation(
            ops.GET, TaskRequest(_validate_task_id(task_id), history_length)
        )
        return task

    async def cancel(self, task_id: str) -> Task:
        task: Task = await self._channel.call_operation(ops.CANCEL, TaskRequest(_validate_task_id(task_id)))
        return task

    async def list_tasks(self, request: ListTasksRequest | None = None) -> TaskPage:
        page: TaskPage = await self._channel.call_operation(ops.LIST, request or ListTasksRequest())
        return page

    async def _get_interrupted_task(self, message: Message) -> Task | None:
        """Return None also if the agent cannot look the task up: it may still accept the message."""
        if message.task_id:
            with suppress(TaskNotFound, *_UNSUPPORTED_ERRORS):
                return await self.get(message.task_id)
        return None

    async def _deliver_message(self, message: Message, merger: TaskStreamMerger) -> None:
        if self._can_stream:
            try:
                await self._channel.stream_operation(ops.STREAM, SendRequest(message), merger)
                return
            except _UNSUPPORTED_ERRORS:
                if merger.has_events:
                    raise
        # Blocking, because an agent that does not stream may be unable to answer a poll.
        merger.apply_response(await self._channel.call_operation(ops.SEND, SendRequest(message)))
        self._can_stream = False

    async def _wait_until_final(self, merger: TaskStreamMerger, delay: float) -> None:
        """Resubscribe, or poll if subscription is unsupported, until the task is terminal or interrupted."""
        can_subscribe, not_found_count = self._can_stream, 0
        last_contact_at = self._clock.seconds()
        while not merger.is_done:
            await deferLater(self._clock, delay)
            change_count, retry_after = merger.change_count, 0.0
            try:
                if can_subscribe and delay and not merger.last_event_id:
                    # Some servers start a subscription without a snapshot, so fetch the task first.
                    merger.apply_event(await self.get(merger.task_id))
                if can_subscribe and not merger.is_done:
                    can_subscribe = await self._resubscribe_to_task(merger)
                if not merger.is_done:
                    merger.apply_event(await self.get(merger.task_id))
                last_contact_at, not_found_count = self._clock.seconds(), 0
            except TaskNotFound:
                not_found_count += 1
                if not_found_count >= MAX_NOT_FOUND_POLLS:
                    raise
            except Dropped:
                last_contact_at = self._clock.seconds()
            except _TRANSIENT_ERRORS as error:
                retry_after = error.retry_after or 0
                if isinstance(error, LimitExceeded) and retry_after > OUTAGE_TIMEOUT:
                    raise
                if merger.change_count != change_count:
                    last_contact_at = self._clock.seconds()
                elif self._clock.seconds() - last_contact_at >= OUTAGE_TIMEOUT:
                    raise Unreachable(
                        f"Gave up on the task after {OUTAGE_TIMEOUT} s. {error.message}"
                    ) from None
            delay = RETRY_BACKOFF.get_next_delay(delay if merger.change_count == change_count else 0)
            if retry_after <= OUTAGE_TIMEOUT:
                delay = max(delay, retry_after)
        await self._fetch_missing_output(merger)

    async def _fetch_missing_output(self, merger: TaskStreamMerger) -> None:
        """Fetch a task whose stream completed with no output: some servers store it without an event."""
        task = merger.result
        if (
            isinstance(task, Task)
            and task.status.state is TaskState.COMPLETED
            and not (merger.is_from_snapshot or task.status.message or find_answer(task).artifacts)
        ):
            try:
                stored_task = await self.get(task.id)
            except A2AError as error:
                if isinstance(error, _TRANSIENT_ERRORS) and find_answer(task).is_empty:
                    raise
                return
            if stored_task.status.state is TaskState.COMPLETED:
                has_message = stored_task.status.message is not None
                merger.apply_event(stored_task if has_message else replace(stored_task, status=task.status))

    async def _resubscribe_to_task(self, merger: TaskStreamMerger) -> bool:
        """Return whether the agent accepted the subscription. The error for a finished task varies."""
        merger.on_resubscribe()
        try:
            await self._channel.stream_operation(ops.SUBSCRIBE, TaskRequest(merger.task_id), merger)
        except (*_TRANSIENT_ERRORS, BadInput, SignInFailed):
            raise
        except A2AError:
            return False
        return True


def _fill_context_id(message: Message, interrupted_task: Task | None) -> Message:
    """Default the context id to that of `interrupted_task`. Some servers would create a new context."""
    return (
        replace(message, context_id=message.context_id or interrupted_task.context_id)
        if interrupted_task
        else message
    )


def _validate_task_id(task_id: str) -> str:
    if not task_id.strip(".") or not task_id.isprintable():
        raise BadInput(f"{task_id!r} is not a task id")
    return task_id
