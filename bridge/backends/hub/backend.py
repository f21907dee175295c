"""The `Backend` implementation for agents on a Scion Hub."""

from collections.abc import Collection, Coroutine
from typing import Any

from prometheus_client import CollectorRegistry

from bridge.backends.hub import pools, prompt
from bridge.backends.hub.api import HubApi
from bridge.backends.hub.capacity import AgentCapacity
from bridge.backends.hub.context_loss import ContextLossDetector
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.files import MAX_ATTACHMENTS
from bridge.backends.hub.http import Http, PooledHttp
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.lookup_cache import LookupCache
from bridge.backends.hub.max_turns import is_max_turns_missing
from bridge.backends.hub.metrics import HubMetrics
from bridge.backends.hub.prepared_send import PreparedSend, prepare_send
from bridge.backends.hub.project_ids import ProjectIds
from bridge.backends.hub.provisioning import Provisioner, get_template, is_private
from bridge.backends.hub.records import HubAgent
from bridge.backends.hub.replies.activity import get_inactive_state
from bridge.backends.hub.replies.late_replies import LateReplyStore
from bridge.backends.hub.replies.state import BACKEND_NAME
from bridge.backends.hub.replies.subscriptions import MAINTENANCE_INTERVAL, SubscriptionRegistry
from bridge.backends.hub.resolver import AgentResolver
from bridge.backends.hub.services import Services
from bridge.backends.hub.templates import has_template
from bridge.backends.hub.turn import HubTurn
from bridge.backends.hub.users import Users
from bridge.config.live import LiveConfig
from bridge.config.snapshot import AgentPool, Snapshot
from bridge.protocol.agent import AgentInfo, Skill
from bridge.protocol.caller import AgentRef, Caller, HubUser
from bridge.protocol.errors import A2AError, AgentNotFound, Unavailable
from bridge.protocol.model import Message
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.scheduling.timer_queue import TimerQueue
from bridge.store.database import Database
from bridge.store.dispatch import Claim
from bridge.store.rows import Pool
from bridge.tasks.backend import Backend, Readiness
from bridge.tasks.turn import Turn
from plugin_rpc.broker import StructuredMessage

# How long `stop` waits for late replies that are being downloaded or stored.
STOP_TIMEOUT = 2
PROBE_TTL = 2
_REPLY_SIGNAL = "hub-reply"
_SKILL_LABEL = "skill/"


class _HubErrorConverter:
    """A context manager that raises a `HubError` as an `A2AError`. A generator would slow each send."""

    def __enter__(self) -> None:
        pass

    def __exit__(self, _kind: object, error: BaseException | None, _traceback: object) -> None:
        if isinstance(error, HubError):
            raise error.to_a2a_error() from None


class HubBackend(Backend):
    """Does no I/O until it is used. `hub.*` is read once, so a change to it needs a restart."""

    name = BACKEND_NAME

    def __init__(
        self,
        reactor: Any,
        live: LiveConfig,
        db: Database,
        registry: CollectorRegistry,
        signing_key: bytes | None,
        http: Http | None = None,
    ) -> None:
        self._live = live
        self._db = db
        self._settings = live.current.hub
        self._http = http or PooledHttp(
            reactor, self._settings.endpoint, live.current.replies.concurrent_reads
        )
        metrics = HubMetrics(registry)
        api = self._api = HubApi(self._http, reactor, metrics)
        users = self._users = Users(api, reactor, self._settings, signing_key)
        self.project_ids = ProjectIds(api, users, live, db)
        resolver = self._resolver = AgentResolver(api, reactor, self.project_ids)
        self._capacity = AgentCapacity(api, live, db, users, resolver)
        self._provisioner = Provisioner(api, reactor, live, db, users, resolver, self._capacity)
        self._jobs = BackgroundJobs(reactor)
        # Turns persist timestamps in checkpoints and slot state, so they use the store's clock.
        late_replies = LateReplyStore(db, db.clock, users, self._jobs)
        self._subscriptions = SubscriptionRegistry(api, db.clock, late_replies.store_reply, self._jobs)
        self._services = Services(
            db.clock,
            live,
            api,
            users,
            resolver,
            self._provisioner,
            self._subscriptions,
            TimerQueue(db.clock),
            metrics,
            ContextLossDetector(db, reactor),
        )
        self._probe_cache: LookupCache[str] = LookupCache(reactor, PROBE_TTL)
        self._notifying_agent_ids: set[str] = set()
        self._project_lookup_job = PeriodicJob(
            reactor, MAINTENANCE_INTERVAL, self.project_ids.look_up_new_projects, "look up projects"
        )
        self._pool_member_job = PeriodicJob(
            reactor, MAINTENANCE_INTERVAL, self._provisioner.start_minimum_members, "start pool members"
        )
        self._periodic_jobs = [
            self._project_lookup_job,
            self._pool_member_job,
            PeriodicJob(
                reactor,
                MAINTENANCE_INTERVAL,
                lambda: late_replies.restore_pending_replies(self._subscriptions),
                "restore pending replies",
            ),
            PeriodicJob(
                reactor, MAINTENANCE_INTERVAL, self._subscriptions.poll_late_replies, "poll for late replies"
            ),
            PeriodicJob(
                reactor,
                MAINTENANCE_INTERVAL,
                self._capacity.suspend_or_delete_idle_agents,
                "suspend or delete idle agents",
            ),
        ]

    def start(self) -> None:
        self._db.add_listener(_REPLY_SIGNAL, self._subscriptions.request_poll)
        for job in self._periodic_jobs:
            job.start()
        self._live.add_listener(lambda _: self._apply_projects())
        self._apply_projects()

    def _apply_projects(self) -> None:
        self._project_lookup_job.run_once()
        self._pool_member_job.run_once()

    async def stop(self) -> None:
        for job in self._periodic_jobs:
            job.stop()
        self._subscriptions.close()
        await self._jobs.drain_jobs(STOP_TIMEOUT)
        self._jobs.cancel_jobs()
        self._services.timer_queue.clear()
        await self._http.close()

    async def get_health(self) -> Readiness:
        is_unreachable = bool(await self.probe_hub())
        return Readiness(not is_unreachable, {"hub": "unreachable" if is_unreachable else "ok"})

    def list_missing_settings(self) -> list[str]:
        """Return the unset settings that the service user needs. Token callers need only `hub.endpoint`."""
        return self._users.list_missing_settings() if self._settings.endpoint else ["hub.endpoint"]

    async def introspect_token(self, token: str) -> HubUser | None:
        """Return the owner of `token`, or None if the Hub rejects it. Raise `Unavailable` in an outage."""
        self._require_endpoint()
        return await self._users.introspect_token(token)

    async def probe_hub(self) -> str:
        """Return the Hub's health check error, or an empty string on success. Needs no credential."""
        cached_error = self._probe_cache.get(None)
        return (
            await self._probe_cache.load(None, self._fetch_health_error)
            if cached_error is None
            else cached_error
        )

    async def check_authentication(self) -> str:
        """Return the service user's email. On failure, raise an `A2AError` that names the setting."""
        self._require_endpoint()
        with _HubErrorConverter():
            service_identity = await self._users.get_service_identity()
            current_user = await self._api.get_current_user(service_identity)
            is_registered = await self._users.is_registered(service_identity.email)
        if current_user.email and current_user.email.lower() != service_identity.email.lower():
            raise Unavailable(
                f"hub.user_id is not the id of {service_identity.email}. "
                f"Set hub.user to {current_user.email}, or change the id"
            )
        if not is_registered:
            raise Unavailable(
                f"The Hub has no user {service_identity.email}. "
                "Set hub.user to a user who has signed in to it"
            )
        return service_identity.email

    async def check_project(self, slug: str) -> list[str]:
        """Return the slugs of the project's agents that have a URL. Raise `A2AError` if it is unreadable."""
        self._require_endpoint()
        with _HubErrorConverter():
            service_identity = await self._users.get_service_identity()
            if await self._resolver.get_project_id(service_identity, slug) is None:
                raise Unavailable(f"The Hub has no project {slug} that {service_identity.email} can read")
            agents = await self._resolver.list_agents(service_identity, slug)
        return [agent.slug for agent in agents if not is_private(agent.slug)]

    async def check_template(self, project: str, template: str) -> bool:
        """Raise `A2AError` if `template` is missing, or return False if a runtime broker may have it."""
        with _HubErrorConverter():
            service_identity = await self._users.get_service_identity()
            project_id = await self._resolver.get_project_id(service_identity, project) or ""
            is_listed = await has_template(self._api, service_identity, project_id, template)
        if not (is_listed or self._api.is_older_hub):
            raise Unavailable(
                f"The Hub has no template {template} that {service_identity.email} can read. "
                "Create it, or correct the name"
            )
        return is_listed

    async def list_agents_without_max_turns(self, project: str, slugs: Collection[str]) -> list[str]:
        """Return those of `slugs` whose harness is not known to count turns."""
        with _HubErrorConverter():
            service_identity = await self._users.get_service_identity()
            return sorted(
                [
                    agent.slug
                    for agent in await self._resolver.list_agents(service_identity, project)
                    if agent.slug in slugs
                    and await is_max_turns_missing(self._api, service_identity, agent.id)
                ]
            )

    async def describe_agent(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> AgentInfo:
        with _HubErrorConverter():
            identity = await self._resolve_identity(caller)
            record = await self._find_agent(snapshot, identity, agent)
            return self._build_agent_info(identity, agent, None if snapshot.find_pool(agent) else record)

    async def list_agents(self, snapshot: Snapshot, caller: Caller) -> list[AgentInfo]:
        agent_infos = []
        with _HubErrorConverter():
            identity = await self._resolve_identity(caller)
            for project in snapshot.projects:
                try:
                    agents = await self._resolver.list_agents(identity, project.slug)
                except HubError as error:
                    if not error.is_forbidden:
                        raise
                    continue
                for pool in project.pools:
                    ref = AgentRef(project.slug, pool.name)
                    if await self._is_pool_visible(snapshot, identity, ref):
                        agent_infos.append(self._build_agent_info(identity, ref, None))
                for agent in sorted(agents, key=lambda agent: agent.slug):
                    if not (is_private(agent.slug) or project.find_pool(agent.slug)):
                        agent_infos.append(
                            self._build_agent_info(identity, AgentRef(project.slug, agent.slug), agent)
                        )
        return agent_infos

    async def list_inactive_agents(self, snapshot: Snapshot) -> dict[str, str]:
        with _HubErrorConverter():
            identity = await self._users.get_service_identity()
            return {
                str(AgentRef(project.slug, agent.slug)): state
                for project in snapshot.projects
                for agent in await self._resolver.list_agents(identity, project.slug)
                if (state := get_inactive_state(agent))
            }

    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str | Message:
        target, pool = agent, snapshot.find_pool(agent)
        with _HubErrorConverter():
            identity = await self._resolve_identity(caller)
            record = await self._find_agent(snapshot, identity, agent)
            if not (pool or message.task_id) and get_template(snapshot, agent):
                if context_chosen:
                    target = await self._provisioner.resolve_context_agent(caller, agent, message.context_id)
                if target != agent:
                    record = await self._resolver.get_agent(identity, target)
                if record is None:
                    await self._capacity.check_quota(snapshot, caller, identity, target)
        newer_hub = record.is_on_newer_hub if record else not self._api.is_older_hub
        content = prompt.extract_content(message, identity, newer_hub)
        prompt.check_size(content.text, identity, self._api.is_older_hub)
        if pool:
            return pools.build_pool_key(agent, caller if pool.isolation == "caller" else None)
        return str(target)

    def get_pool(self, snapshot: Snapshot, pool_key: str) -> Pool | None:
        return pools.find_members(snapshot, pool_key)

    def is_exposed(self, snapshot: Snapshot, agent: AgentRef) -> bool:
        return snapshot.is_exposed(agent) and not is_private(agent.slug)

    def get_pool_key(self, snapshot: Snapshot, agent: AgentRef) -> str:
        return pools.build_pool_key(agent) if snapshot.find_pool(agent) else str(agent)

    def prepare_turn(self, claim: Claim, caller: Caller) -> PreparedSend | None:
        return prepare_send(self._services, claim, caller)

    def run_turn(self, turn: Turn) -> Coroutine[Any, Any, None]:
        return HubTurn(self._services, turn).run()

    def on_publish(self, message: StructuredMessage) -> None:
        """Handle an agent-to-user message received through the plugin's `Publish` RPC."""
        agent_id = message.sender_id
        if (
            not self._subscriptions.on_publish(message)
            and self._db.shared
            and agent_id not in self._notifying_agent_ids
        ):
            self._notifying_agent_ids.add(agent_id)
            notification = self._db.write(lambda txn: txn.notify_all(_REPLY_SIGNAL, agent_id))
            notification.addBoth(lambda _: self._notifying_agent_ids.discard(agent_id))

    def on_link_changed(self, connected: bool) -> None:
        self._subscriptions.on_link_changed(connected)

    def _resolve_identity(self, caller: Caller) -> Coroutine[Any, Any, Identity]:
        self._require_endpoint()
        return self._users.get_caller_identity(caller)

    def _require_endpoint(self) -> None:
        if not self._settings.endpoint:
            raise Unavailable("The bridge has no Hub to call until hub.endpoint is set")

    async def _find_agent(self, snapshot: Snapshot, identity: Identity, ref: AgentRef) -> HubAgent | None:
        """Return None if the agent does not exist but can be provisioned. For a pool, return a member."""
        if pool := snapshot.find_pool(ref):
            return await self._find_member(identity, ref, pool)
        if not is_private(ref.slug):
            record = await self._resolver.get_agent(identity, ref)
            if record or (
                get_template(snapshot, ref) and await self._resolver.get_project_id(identity, ref.project)
            ):
                return record
        raise AgentNotFound.from_name(ref)

    async def _find_member(self, identity: Identity, ref: AgentRef, pool: AgentPool) -> HubAgent | None:
        if pool.template and await self._resolver.get_project_id(identity, ref.project):
            return None
        for slug in pool.agents:
            if record := self._resolver.get_cached_agent(identity, AgentRef(ref.project, slug)):
                return record
        for slug in pool.agents:
            if record := await self._resolver.fetch_agent(identity, AgentRef(ref.project, slug)):
                return record
        raise AgentNotFound.from_name(ref)

    async def _is_pool_visible(self, snapshot: Snapshot, identity: Identity, ref: AgentRef) -> bool:
        try:
            await self._find_agent(snapshot, identity, ref)
        except AgentNotFound:
            return False
        except HubError as error:
            if not error.is_forbidden:
                raise
            return False
        return True

    def _build_agent_info(self, identity: Identity, ref: AgentRef, agent: HubAgent | None) -> AgentInfo:
        agent = agent or HubAgent("")
        name = agent.name or ref.slug
        skills = tuple(
            Skill(label.removeprefix(_SKILL_LABEL), label.removeprefix(_SKILL_LABEL), text)
            for label, text in sorted((agent.labels or {}).items())
            if label.startswith(_SKILL_LABEL)
        )
        size, unit = prompt.get_text_limit(identity.email, self._api.is_older_hub)
        # Never use `task_summary`, which describes the previous caller's task.
        description = (agent.annotations or {}).get("description") or f"The Scion agent {name}"
        limits = ((f"message_{unit}", size), ("message_attachments", MAX_ATTACHMENTS))
        return AgentInfo(ref, name, description, skills, limits=limits)

    async def _fetch_health_error(self) -> str:
        try:
            self._require_endpoint()
            await self._api.check_health()
        except (HubError, A2AError) as error:
            return str(error)
        return ""
