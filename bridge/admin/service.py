"""The operators' jobs. Each method checks the operator's role, and audits an action or a view of content."""

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

import msgspec
from msgspec.structs import replace
from prometheus_client import CollectorRegistry, generate_latest

from bridge import __version__
from bridge.admin import (
    approvals,
    settings,
    status,
    task_actions,
    task_detail,
    task_search,
    usage,
    webhooks,
)
from bridge.admin.agents import LISTING_TTL, AgentDirectory
from bridge.admin.errors import AdminError, Conflict, NotFound
from bridge.admin.keys import KeyManager
from bridge.admin.metrics import AgentMetrics
from bridge.admin.model import (
    AgentSummary,
    Alert,
    Approval,
    ApprovalContent,
    CallerUsage,
    CancelRequest,
    CancelResult,
    CreatedKey,
    EnableRequest,
    EraseRequest,
    EraseResult,
    KeyList,
    KeyRequest,
    KeySummary,
    RedeliverRequest,
    RedeliverResult,
    RevokeRequest,
    RevokeResult,
    Setting,
    Status,
    TaskContent,
    TaskDetail,
    TaskFilter,
    TaskPage,
    TaskQuery,
    WebhookPage,
    WebhookQuery,
)
from bridge.admin.operators import Operator, Role
from bridge.admin.queue_state import read_queue_state
from bridge.admin.reader import AdminReader
from bridge.admin.stored_keys import KeyStore
from bridge.admin.task_lookup import TaskLookup
from bridge.admin.times import MINUTE_MS, get_wall_time_ms
from bridge.admin.usage import UsageRecorder
from bridge.config.manager import ConfigManager
from bridge.protocol.model import TERMINAL
from bridge.store import dispatch
from bridge.store.cipher import SecretCipher
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.tasks.backend import Readiness
from bridge.tasks.backend_registry import BackendRegistry

MAX_WINDOW_MINUTES = usage.TOTAL.ttl_ms // MINUTE_MS


class AdminService:
    def __init__(
        self,
        db: Database,
        cipher: SecretCipher,
        manager: ConfigManager,
        key_store: KeyStore,
        backends: BackendRegistry,
        registry: CollectorRegistry,
        get_readiness: Callable[[], Awaitable[Readiness]],
        list_health_issues: Callable[[], list[str]],
        clock: Any,
        *,
        is_single_agent: bool = False,
    ) -> None:
        self.config = manager.live
        # Whether the callers' listener serves one agent, at /a2a.
        self.is_single_agent = is_single_agent
        self._db = db
        self._reader = AdminReader(db)
        self._lookup = TaskLookup(self._reader, db.shared, clock)
        self._cipher = cipher
        self._manager = manager
        self._registry = registry
        self._get_readiness = get_readiness
        self._list_health_issues = list_health_issues
        self._directory = AgentDirectory(backends, clock)
        self._keys = KeyManager(db, cipher, manager, key_store)
        self._key_store = key_store
        self._metrics = AgentMetrics()
        self.usage = UsageRecorder(db, clock, self._metrics.count_usage)

    async def get_status(self, operator: Operator, window_minutes: int = 60) -> Status:
        """During a database outage, the result has only this replica's health."""
        operator.require_role(Role.VIEWER, "get_status")
        if not 1 <= window_minutes <= MAX_WINDOW_MINUTES:
            raise AdminError(f"The period must be between 1 and {MAX_WINDOW_MINUTES} minutes")
        snapshot, readiness = self.config.current, await self._get_readiness()
        health = dict(readiness.details)
        alerts = list(status.iter_health_alerts(health, self._list_health_issues()))
        if warning := self._key_store.describe_disabled_keys():
            alerts.append(Alert("error", "keys", warning))
        try:
            step_ms = math.ceil(window_minutes / usage.SERIES_POINT_COUNT) * MINUTE_MS
            result, state = await self._reader.read_snapshot(status.read_status, step_ms)
        except StoreUnavailable as error:
            result = Status(checked_at=get_wall_time_ms(self._db))
            alerts.append(Alert("error", "database", f"The database cannot be read: {error.cause}"))
        else:
            await self._directory.refresh_names(snapshot)
            summaries = await self._directory.build_summaries(snapshot, state, {})
            # A blocking send that waits this long has timed out.
            max_wait_ms = snapshot.timeouts.send_message * 1000
            alerts += status.iter_agent_alerts(summaries, state, result.checked_at, max_wait_ms)
        if write_error := self._db.write_error:
            alerts.insert(0, Alert("error", "database", f"The database cannot be written: {write_error}"))
        return replace(
            result,
            version=__version__,
            is_ready=readiness.ready,
            health=health,
            engine="postgresql" if self._db.shared else "sqlite",
            alerts=status.sort_alerts(alerts + result.alerts),
        )

    async def list_tasks(self, operator: Operator, query: TaskQuery) -> TaskPage:
        operator.require_role(Role.VIEWER, "list_tasks")
        await self._check_agent_filter(query)
        page = await self._reader.read_snapshot(task_search.list_tasks, query)
        if query.id and not page.tasks and (task_ids := await self._lookup.find_task_ids(query)):
            return await self._reader.read_snapshot(task_search.list_tasks_by_id, query, task_ids)
        return page

    async def get_task(self, operator: Operator, task_id: str) -> TaskDetail:
        operator.require_role(Role.VIEWER, "get_task")
        return await self._reader.read_snapshot(
            task_detail.read_detail, _check_task_id(task_id), self._cipher
        )

    async def get_task_content(self, operator: Operator, task_id: str, after: int = 0) -> TaskContent:
        with operator.audit_action(Role.CONTENT_READER, "view_content", task_id=task_id):
            return await self._reader.read_snapshot(task_detail.read_content, _check_task_id(task_id), after)

    async def cancel_task(self, operator: Operator, task_id: str) -> CancelResult:
        with operator.audit_action(Role.OPERATOR, "cancel_task", task_id=task_id):
            if not await self._db.write(task_actions.cancel_task, _check_task_id(task_id)):
                task, _ = await self._db.read(task_detail.read_summary, task_id)
                raise Conflict(f"The task {task_id} is already {task.state}")
            return CancelResult(1)

    async def cancel_tasks(self, operator: Operator, request: CancelRequest) -> CancelResult:
        task_filter = {
            name: value for name in TaskFilter.__struct_fields__ if (value := getattr(request, name))
        }
        operator.require_role(Role.OPERATOR, "cancel_tasks", filter=task_filter)
        await self._check_agent_filter(request)
        if not task_filter:
            raise AdminError("A filter is required. To cancel every task, filter by the state open")
        if TERMINAL.intersection(task_search.list_states(request)):
            raise AdminError(f"A task that is {request.state} cannot be canceled")
        if request.dry_run:
            max_task_id = task_actions.get_next_task_id(self._db)
            task_count = await self._reader.read_snapshot(task_search.count_open_tasks, request, max_task_id)
            if request.agent and not task_count:
                await self._find_agent(request.agent)  # reports a misspelled name
            return CancelResult(task_count, max_task_id)
        with operator.audit_action(Role.OPERATOR, "cancel_tasks", filter=task_filter, task_count=0) as record:
            async for task_ids in task_actions.cancel_matching_tasks(self._db, request):
                record["task_count"] += len(task_ids)
            return CancelResult(record["task_count"])

    async def erase_tasks(self, operator: Operator, request: EraseRequest) -> EraseResult:
        target = {"task_id": request.task_id} if request.task_id else {"caller": request.caller}
        operator.require_role(Role.OPERATOR, "erase_tasks", **target)
        if bool(request.task_id) == bool(request.caller):
            raise AdminError("Name either one task or one caller to erase")
        if request.task_id:
            await self._db.read(task_detail.read_summary, request.task_id)
        if request.dry_run:
            return await self._db.read(task_actions.count_erasable_tasks, request)
        with operator.audit_action(Role.OPERATOR, "erase_tasks", **target, task_count=0) as record:
            while (task_count := await self._db.write(task_actions.erase_batch, request)) is not None:
                record["task_count"] += task_count
            await self._db.truncate_log()
        remaining = await self._db.read(task_actions.count_erasable_tasks, request)
        return EraseResult(record["task_count"], remaining.task_count + remaining.active_task_count)

    async def list_agents(self, operator: Operator) -> list[AgentSummary]:
        operator.require_role(Role.VIEWER, "list_agents")
        agents = list((await self._read_agents()).values())
        return self._directory.omit_unexposed_members(self.config.current, agents)

    async def get_agent(self, operator: Operator, name: str) -> AgentSummary:
        operator.require_role(Role.VIEWER, "get_agent")
        return (await self._find_agent(name))[1]

    async def pause_agent(self, operator: Operator, name: str) -> AgentSummary:
        with operator.audit_action(Role.OPERATOR, "pause_agent", agent=name):
            return await self._set_paused(name, is_paused=True)

    async def resume_agent(self, operator: Operator, name: str) -> AgentSummary:
        with operator.audit_action(Role.OPERATOR, "resume_agent", agent=name):
            return await self._set_paused(name, is_paused=False)

    async def list_approvals(self, operator: Operator) -> list[Approval]:
        operator.require_role(Role.VIEWER, "list_approvals")
        return await self._reader.read_snapshot(approvals.list_approvals)

    async def get_approval_content(self, operator: Operator, approval_id: str) -> ApprovalContent:
        with operator.audit_action(Role.CONTENT_READER, "view_content", approval_id=approval_id) as record:
            content = await self._reader.read_snapshot(approvals.read_content, approval_id)
            record["task_id"] = content.approval.task_id
            return content

    async def decide_approval(self, operator: Operator, approval_id: str, *, is_allowed: bool) -> Approval:
        action = "allow_tool_call" if is_allowed else "deny_tool_call"
        if is_allowed:  # nobody may allow a call that they cannot read
            operator.require_role(Role.CONTENT_READER, action, approval_id=approval_id)
        with operator.audit_action(Role.OPERATOR, action, approval_id=approval_id) as record:
            approval = await self._db.write(approvals.decide_approval, approval_id, is_allowed)
            if approval is None:
                raise approvals.build_not_pending_error(approval_id)
            record.update(task_id=approval.task_id, agent=approval.agent, tool_kind=approval.tool_kind)
            return approval

    async def list_webhook_failures(self, operator: Operator, query: WebhookQuery) -> WebhookPage:
        operator.require_role(Role.VIEWER, "list_webhook_failures")
        return await self._reader.read_snapshot(webhooks.list_failures, query)

    async def redeliver_webhooks(self, operator: Operator, request: RedeliverRequest) -> RedeliverResult:
        fields = {"filter": msgspec.to_builtins(request), "webhook_count": 0}
        with operator.audit_action(Role.OPERATOR, "redeliver_webhooks", **fields) as record:
            if not request.task_id and request.since is None:
                raise AdminError("Name a task, or the time since which deliveries have failed")
            if request.task_id:
                await self._db.read(task_detail.read_summary, request.task_id)
                await self._db.read(webhooks.check_webhook_exists, request.task_id, request.webhook_id)
            async for _ in webhooks.redeliver_events(self._db, request):
                record["webhook_count"] += 1
            return RedeliverResult(record["webhook_count"])

    async def list_keys(self, operator: Operator) -> KeyList:
        operator.require_role(Role.VIEWER, "list_keys")
        usage_by_caller = await self._reader.read_snapshot(usage.read_usage_by_name, usage.CALLER)
        callers = [CallerUsage(caller, counts) for caller, counts in sorted(usage_by_caller.items())]
        return KeyList(self._keys.list_keys(), sorted(callers, key=lambda entry: -entry.usage.created))

    async def create_key(self, operator: Operator, request: KeyRequest) -> CreatedKey:
        fields = {"key_name": request.name, "agents": request.agents, "rotate": request.rotate}
        with operator.audit_action(Role.OPERATOR, "create_key", **fields) as record:
            if request.agents:
                await self._directory.refresh_names(self.config.current)
            for entry in request.agents or ():
                self._directory.check_key_scope(self.config.current, entry)
            created = await self._keys.create_key(operator, request)
            record["key_id"] = created.key.id
            return created

    async def get_playground_key(self, operator: Operator) -> CreatedKey | None:
        """Return the key with which the console calls agents for `operator`, or None if none is needed."""
        operator.require_role(Role.OPERATOR, "get_playground_key")
        return await self._keys.get_playground_key(operator)

    async def enable_keys(self, operator: Operator, request: EnableRequest) -> list[KeySummary]:
        name_or_id = self._keys.replace_secret_with_id(request.key)
        with operator.audit_action(Role.OPERATOR, "enable_keys", key_name_or_id=name_or_id) as record:
            if bool(request.key) == request.all:
                raise AdminError("Name either one key or all keys to enable")
            keys = await self._keys.enable_keys(name_or_id or None)
            record["key_ids"] = [key.id for key in keys]
            return keys

    async def revoke_key(self, operator: Operator, request: RevokeRequest) -> RevokeResult:
        name_or_id = self._keys.replace_secret_with_id(request.key)
        with operator.audit_action(Role.OPERATOR, "revoke_key", key_name_or_id=name_or_id):
            result = RevokeResult(await self._keys.revoke_keys(name_or_id), 0)
        for caller in {key.caller for key in result.keys} if request.cancel_tasks else ():
            result.canceled_task_count += (
                await self.cancel_tasks(operator, CancelRequest(caller=caller))
            ).task_count
        return result

    async def list_settings(self, operator: Operator) -> list[Setting]:
        operator.require_role(Role.VIEWER, "list_settings")
        return settings.list_settings(self._manager)

    async def render_metrics(self) -> bytes:
        """The caller authenticates the request. During a database outage, the per-agent gauges are absent."""
        await self.usage.flush_counts()
        summaries = {}
        with suppress(StoreUnavailable):
            summaries = await self._read_agents()
        self._metrics.set_gauges(summaries.values(), get_wall_time_ms(self._db))
        return generate_latest(self._registry) + generate_latest(self._metrics)

    async def _check_agent_filter(self, task_filter: TaskFilter) -> None:
        if task_filter.agent and "/" not in task_filter.agent:
            await self._directory.refresh_names(self.config.current)
            raise AdminError(
                f"Write the agent {task_filter.agent} as project/agent"
                + self._directory.suggest_names(task_filter.agent)
            )

    async def _read_agents(self, max_listing_age: float = LISTING_TTL) -> dict[str, AgentSummary]:
        snapshot = self.config.current
        await self._directory.refresh_names(snapshot, max_listing_age)
        usage_by_name, state = await self._reader.read_snapshot(
            lambda txn: (usage.read_usage_by_name(txn, usage.AGENT), read_queue_state(txn))
        )
        return await self._directory.build_summaries(snapshot, state, usage_by_name)

    async def _find_agent(self, name: str) -> tuple[str, AgentSummary]:
        """Return the stored key and the state of the agent, pool or pool member `name`."""
        for max_listing_age in (LISTING_TTL, 0):
            summaries = await self._read_agents(max_listing_age)
            if found := self._directory.find_agent(self.config.current, summaries, name):
                return found
        raise NotFound(f"There is no agent or pool {name}. Write it as project/agent, as `admin agents` does")

    async def _set_paused(self, name: str, *, is_paused: bool) -> AgentSummary:
        key, _ = await self._find_agent(name)
        await self._db.write(dispatch.set_paused, key, is_paused)
        with suppress(NotFound):
            return (await self._find_agent(name))[1]
        return AgentSummary(name)  # it was listed only because it was paused


def _check_task_id(task_id: str) -> str:
    if not task_id.isprintable():
        raise AdminError("A task id has only printable characters")
    return task_id
