"""The A2A operations, which all bindings call."""

from collections.abc import Callable

from prometheus_client import CollectorRegistry
from twisted.internet.interfaces import IReactorTime

from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import InvalidParams, UnsupportedOperation
from bridge.protocol.fold import TaskFold
from bridge.protocol.model import STATE_NAMES, TERMINAL, Message, Task, TaskState
from bridge.protocol.requests import ListTasksRequest, SendRequest, TaskPage, TaskRequest
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import lifecycle, restore, tasks
from bridge.store.cipher import SecretCipher
from bridge.store.database import Database
from bridge.store.events import EventEntry
from bridge.tasks import access, listing, retention
from bridge.tasks.answer_only import AnswerOnlySubscription
from bridge.tasks.authorization import RefreshCaller
from bridge.tasks.backend_registry import BackendRegistry
from bridge.tasks.blocking_sends import BlockingSends
from bridge.tasks.metrics import TaskMetrics
from bridge.tasks.queue_positions import PositionReporter
from bridge.tasks.requests import RequestLog
from bridge.tasks.scheduler import Scheduler
from bridge.tasks.streams import EventBufferRegistry, EventSubscription
from bridge.tasks.submitter import TaskSubmitter
from bridge.tasks.task_views import add_derived_fields
from bridge.tasks.turn import AccessRevoked
from bridge.tasks.webhooks import CheckUrl, WebhookService

# Above this size, the response to a send omits the task's history unless `historyLength` is set.
MAX_ECHO_BYTES = 256 * 1024
# Seconds that shutdown waits for in-flight sends to agents.
PREEMPTION_TIMEOUT = 10


class TaskService:
    def __init__(
        self,
        db: Database,
        cipher: SecretCipher,
        backends: BackendRegistry,
        config: LiveConfig,
        guard: CheckUrl,
        clock: IReactorTime,
        registry: CollectorRegistry,
        refresh_caller: RefreshCaller | None = None,
    ) -> None:
        self._db = db
        self._cipher = cipher
        self.backends = backends
        self._requests = RequestLog()
        metrics = TaskMetrics(db, registry, self._requests)
        self._buffers = EventBufferRegistry(db, clock)
        self._scheduler = Scheduler(db, cipher, backends, config, clock, metrics, refresh_caller)
        self._retention = PeriodicJob(
            clock,
            retention.PURGE_INTERVAL,
            lambda: retention.purge_expired_rows(db, config),
            "delete old tasks",
        )
        self._positions = PositionReporter(db, clock)
        self._blocking_sends = BlockingSends(clock)
        self.webhooks = WebhookService(db, cipher, backends, guard)
        self._submitter = TaskSubmitter(
            db, cipher, backends, self._buffers, self.webhooks, self._scheduler.pools, clock
        )

    async def start(self) -> None:
        """Resume the tasks that were open when the last process ended."""
        while await self._db.write(restore.fail_unsent_tasks):
            pass
        self._retention.start()
        await self._scheduler.start()

    def drain(self) -> None:
        """Make blocking sends stop waiting immediately, so that callers have a task id to poll."""
        self._blocking_sends.drain()

    async def stop(self) -> None:
        self.drain()
        self._retention.stop()
        await self._scheduler.stop(PREEMPTION_TIMEOUT)
        self._positions.stop()
        self._buffers.stop()

    def get_access_error(self, caller: Caller, agent: AgentRef) -> str:
        """Return why the stored `caller` may no longer use `agent`, or an empty string if it may."""
        try:
            self._scheduler.authorizer.authorize_caller(caller, agent)
        except AccessRevoked as error:
            return str(error)
        return ""

    async def send_message(
        self,
        snapshot: Snapshot,
        caller: Caller,
        agent: AgentRef,
        request: SendRequest,
        dialect: str,
        trace: str = "",
        request_id: str = "",
        on_wait: Callable[[EventSubscription], None] = lambda subscription: None,
    ) -> Task | Message:
        """`on_wait` receives the subscription that a blocking send waits on. Closing it ends the wait."""
        history_length = _validate_history_length(request.configuration.history_length)
        timeout = snapshot.timeouts.send_message
        subscription = await self._submitter.submit_message(snapshot, caller, agent, request, dialect, trace)
        try:
            first, *entries = await subscription.read_entries()
            if not isinstance(first.event, Task):
                assert isinstance(first.event, Message)
                return first.event
            fold, history_length = TaskFold(first.event), _get_echo_history_length(first, history_length)
            task_id = first.event.id
            del first  # its JSON may be large
            for entry in entries:
                fold.apply_event(entry.event)
            if request.configuration.return_immediately or self._blocking_sends.is_draining:
                self._requests.write_entry(caller.id, agent, task_id, request_id)
            else:
                is_deferred = self._requests.defer_entry(caller.id, agent, task_id, request_id)
                try:
                    await self._blocking_sends.wait_for_task(subscription, fold, timeout, on_wait)
                finally:
                    if is_deferred:
                        self._requests.write_deferred_entry(caller.id, agent, task_id)
        finally:
            subscription.close()
        return await self._build_task_view(fold, history_length)

    async def send_streaming_message(
        self,
        snapshot: Snapshot,
        caller: Caller,
        agent: AgentRef,
        request: SendRequest,
        dialect: str,
        trace: str = "",
        request_id: str = "",
    ) -> EventSubscription:
        history_length = _validate_history_length(request.configuration.history_length)
        subscription = await self._submitter.submit_message(snapshot, caller, agent, request, dialect, trace)
        first, *entries = await subscription.read_entries()
        if isinstance(first.event, Task):
            self._requests.write_entry(caller.id, agent, first.event.id, request_id)
            if not entries and first.event.status.state is TaskState.SUBMITTED:
                self._positions.add_subscription(subscription, first.event.id)
        subscription.prepend_entries([_trim_history(first, history_length), *entries])
        return subscription

    async def subscribe_to_task(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, task_id: str, after: int | None = None
    ) -> EventSubscription:
        """Stream a task snapshot and later events or, if `after` is set, only the events after that one."""
        key = access.build_task_key(self.backends, snapshot, caller, agent, task_id)
        subscription = self._buffers.open_subscription(task_id)
        try:
            if after is None:
                fold, seq = await self._db.read(tasks.load_task, key)
                if fold.status.state in TERMINAL:
                    raise UnsupportedOperation(f"Task {task_id} is already {STATE_NAMES[fold.status.state]}")
                first = _trim_history(EventEntry.from_event(seq, fold.build_task()), None)
                first.is_final = (
                    False  # the subscription to an interrupted task ends at its next final status
                )
                subscription.set_cursor(seq, seq, first=first)
            else:
                head, has_ended = await self._db.read(tasks.get_resume_point, key, after)
                subscription.set_cursor(after, head, has_ended=has_ended)
        except BaseException:
            subscription.close()
            raise
        self._positions.add_subscription(subscription, task_id)
        return subscription

    def convert_to_answer_only(self, subscription: EventSubscription) -> EventSubscription:
        return AnswerOnlySubscription(subscription, self._db)

    async def get_task(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, request: TaskRequest
    ) -> Task:
        history_length = _validate_history_length(request.history_length)
        key = access.build_task_key(self.backends, snapshot, caller, agent, request.id)
        fold, _ = await self._db.read(tasks.load_task, key, None, history_length)
        return await self._build_task_view(fold, history_length)

    async def cancel_task(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, request: TaskRequest
    ) -> Task:
        await self._db.write(
            lifecycle.cancel_task, access.build_task_key(self.backends, snapshot, caller, agent, request.id)
        )
        return await self.get_task(snapshot, caller, agent, request)

    async def list_tasks(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, request: ListTasksRequest
    ) -> TaskPage:
        _validate_history_length(request.history_length)
        is_accessible = self.backends.can_use_agent(snapshot, caller, agent)
        page = await listing.list_tasks(
            self._db, self._cipher, caller.id, str(agent), request, is_accessible=is_accessible
        )
        await add_derived_fields(self._db, page.tasks, request.history_length)
        return page

    async def _build_task_view(self, fold: TaskFold, history_length: int | None) -> Task:
        task = fold.build_task(history_length)
        await add_derived_fields(self._db, [task], history_length)
        return task


def _validate_history_length(history_length: int | None) -> int | None:
    if history_length is not None and history_length < 0:
        raise InvalidParams("historyLength cannot be negative", field="historyLength")
    return history_length


def _get_echo_history_length(first: EventEntry, history_length: int | None) -> int | None:
    return 0 if history_length is None and len(first.json) > MAX_ECHO_BYTES else history_length


def _trim_history(first: EventEntry, history_length: int | None) -> EventEntry:
    history_length = _get_echo_history_length(first, history_length)
    if history_length is None or not isinstance(first.event, Task):
        return first
    return EventEntry.from_event(first.seq, TaskFold(first.event).build_task(history_length))
