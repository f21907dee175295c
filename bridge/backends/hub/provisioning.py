"""Creates and starts agents for turns, and for pools' `min_agents`. See docs/provisioning.md."""

import hashlib
import re
from functools import lru_cache

import msgspec
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from txaio.tx import make_logger

from bridge.backends.hub import pools, provisions
from bridge.backends.hub.api import LAUNCH_TIMEOUT, HubApi
from bridge.backends.hub.capacity import AgentCapacity
from bridge.backends.hub.errors import AgentMissing, HubError, TemporarilyUnavailable
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.max_turns import choose_max_turns
from bridge.backends.hub.pools import format_agent_name
from bridge.backends.hub.records import LAUNCH_PHASES, PROVISIONED_LABEL, HubAgent, is_auto_provisioned
from bridge.backends.hub.replies.activity import get_phase_failure
from bridge.backends.hub.resolver import AgentResolver
from bridge.backends.hub.users import Users
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import A2AError, Unavailable
from bridge.scheduling.backoff import Backoff
from bridge.store.database import Database
from bridge.store.pools import MAX_CACHED_POOLS
from bridge.store.slots import split_slot_key
from bridge.tasks.turn import Turn

log = make_logger()

CONTEXT_PREFIX = "a2a-ctx-"
LAUNCH_POLL_BACKOFF = Backoff(0.1, 2, factor=1.5)
LAUNCH_TIMEOUT_MARGIN = 30
# A turn reserves its agent until it ends, or for this many seconds if its end is never recorded.
RESERVATION_TTL = 24 * 3600
# Seconds for which a new agent may be unreadable: after a successful create, and one of unknown outcome.
VISIBILITY_TIMEOUT = 5
UNCONFIRMED_CREATE_TIMEOUT = 30
# Seconds for which an agent may keep its phase after a start of unknown outcome.
UNCONFIRMED_START_TIMEOUT = 30

_STARTABLE = frozenset({"suspended", "stopped", "halted", "error"})
_FAILED_LAUNCH = frozenset({"failed", "timed_out", "lost", "not_launched"})
# A Hub normalizes any other name, and the result could collide with an existing agent's slug.
_NORMALIZED_SLUG = re.compile(r"(?=.{1,63}\Z)[a-z0-9]+(-[a-z0-9]+)*\Z")


@lru_cache(maxsize=MAX_CACHED_POOLS)
def parse_slot_key(slot_key: str) -> AgentRef:
    """A slot key ends with the `project/slug` of its Hub agent."""
    return AgentRef(*split_slot_key(slot_key)[1].split("/", 1))


def get_template(snapshot: Snapshot, ref: AgentRef) -> str:
    """Return the template for provisioning `ref`, or an empty string if it cannot be provisioned."""
    project = snapshot.find_project(ref.project)
    can_provision = project and project.auto_provision and _NORMALIZED_SLUG.match(ref.slug)
    return project.default_template if project and can_provision else ""


def is_private(slug: str) -> bool:
    """A private agent has no URL. It receives only the messages of one context, or of its pool."""
    return slug.startswith((CONTEXT_PREFIX, pools.MEMBER_PREFIX))


def list_missing_templates(config: Snapshot) -> list[str]:
    """Report `auto_provision` without `default_template`, where contexts would silently share an agent."""
    return [
        f"default_template: the project {project.slug} has auto_provision, but makes no agent without one"
        for project in config.projects
        if project.auto_provision and not project.default_template
    ]


class Provisioner:
    def __init__(
        self,
        api: HubApi,
        clock: IReactorTime,
        live: LiveConfig,
        db: Database,
        users: Users,
        resolver: AgentResolver,
        capacity: AgentCapacity,
    ) -> None:
        self._api = api
        self._clock = clock
        self._live = live
        self._db = db
        self._users = users
        self._resolver = resolver
        self._capacity = capacity

    async def resolve_context_agent(self, caller: Caller, ref: AgentRef, context_id: str) -> AgentRef:
        """Return the agent already assigned to `context_id`, or a private agent for a new context."""
        slot_key = await self._db.read(provisions.find_context_slot, caller.id, ref, context_id)
        if slot_key and not pools.is_pool_key(slot_key):
            return parse_slot_key(slot_key)
        name = hashlib.sha256(msgspec.json.encode([caller.id, ref, context_id])).hexdigest()
        return AgentRef(ref.project, CONTEXT_PREFIX + name[:24])

    async def ensure_agent_ready(self, turn: Turn, identity: Identity, agent: HubAgent | None) -> HubAgent:
        """Return the turn's agent once it is running, or is suspended and can be woken by a send."""
        ref = parse_slot_key(turn.slot_key)
        if agent is None:
            agent, is_preexisting = await self._create_agent(turn, identity, ref)
            if agent is None or not is_preexisting:
                return await self._wait_for_launch(turn, identity, ref, agent)
        if is_private(ref.slug) and not is_auto_provisioned(agent):
            raise Unavailable(
                "The name of this context's agent is in use by an agent that was not auto-provisioned"
            )
        if is_auto_provisioned(agent) and agent.phase != "running":
            await self._capacity.claim_suspended_agent(ref)
        if is_auto_provisioned(agent) and await self._reserve_agent(ref) and agent.phase in _STARTABLE:
            _report_attempt(turn, "Starting the agent")
            agent = await self._start_agent(identity, ref, agent)
        elif agent.phase not in ("running", "suspended", *LAUNCH_PHASES):
            state = "has failed" if agent.phase == "error" else f"is {agent.phase}"
            raise TemporarilyUnavailable(
                f"the agent {format_agent_name(turn)} {state}",
                get_phase_failure(format_agent_name(turn), agent),
            )
        return await self._wait_for_launch(turn, identity, ref, agent)

    def release_agent(self, slot_key: str) -> None:
        """Start the agent's idle timer. If this write fails, it starts when the reservation expires."""
        self._db.write(provisions.reserve_agent, parse_slot_key(slot_key), 0).addErrback(
            lambda failure: failure.trap(A2AError)
        )

    async def start_minimum_members(self) -> None:
        """Create or start each pool member that `min_agents` requires."""
        if self._users.list_missing_settings():
            return
        for ref, template in pools.list_minimum_members(self._live.current).items():
            try:
                await self._start_minimum_member(ref, template)
            except (HubError, A2AError) as error:
                log.warn("Cannot start the pool member {agent}: {cause}", agent=str(ref), cause=str(error))

    async def _start_minimum_member(self, ref: AgentRef, template: str) -> None:
        identity = await self._users.get_service_identity()
        agent = await self._resolver.get_agent(identity, ref)
        if agent and not (is_auto_provisioned(agent) and agent.phase in _STARTABLE):
            return
        project_id = await self._resolver.get_project_id(identity, ref.project)
        if project_id is None or not await self._db.write(provisions.lock_unused_agent, ref, True):
            return
        try:
            if agent:
                await self._start_agent(identity, ref, agent)
            else:
                max_turns = await choose_max_turns(self._api, identity, project_id, template)
                await self._create_agent_if_absent(identity, project_id, ref, template, max_turns)
        except (HubError, A2AError) as error:
            # While a create may still take effect, the lock keeps a turn from repeating it.
            if not (isinstance(error, HubError) and error.may_still_launch):
                await self._db.write(provisions.unlock_agent, ref, False)
            raise
        await self._db.write(provisions.unlock_agent, ref, False)

    async def _reserve_agent(self, ref: AgentRef) -> bool:
        """Prevent the agent's suspension or deletion. Return True if this bridge provisioned it."""
        while True:
            state = await self._db.write(provisions.reserve_agent, ref, RESERVATION_TTL)
            if state != "locked":
                return state == "reserved"
            await deferLater(self._clock, LAUNCH_POLL_BACKOFF.maximum)

    async def _start_agent(self, identity: Identity, ref: AgentRef, agent: HubAgent) -> HubAgent | None:
        """Return the agent's record after the start."""
        try:
            try:
                await self._api.start_agent(identity, agent)
            except HubError as error:
                if not self._can_use_service_user(identity, error):
                    raise
                await self._api.start_agent(await self._users.get_service_identity(), agent)
        except HubError as error:
            if not (error.is_outcome_unknown and error.code):
                raise
            if error.may_still_launch:
                deadline = self._clock.seconds() + UNCONFIRMED_START_TIMEOUT
                while self._clock.seconds() < deadline:
                    record = await self._resolver.fetch_agent(identity, ref)
                    if record is None or record.phase != agent.phase:
                        return record
                    await deferLater(self._clock, 1)
            raise error.to_a2a_error() from None
        return await self._resolver.fetch_agent(identity, ref)

    def _can_use_service_user(self, identity: Identity, error: HubError) -> bool:
        """False on older Hubs: only an agent's owner can message it there, so the caller could not use it."""
        return error.is_forbidden and not (
            identity.is_service_user or self._api.is_older_hub or self._users.list_missing_settings()
        )

    async def _create_agent(
        self, turn: Turn, identity: Identity, ref: AgentRef
    ) -> tuple[HubAgent | None, bool]:
        """Return the agent, and whether it existed already, as when another client has just created it."""
        config, owner = self._live.current, turn.caller.id
        template = get_template(config, ref)
        if turn.pool_key != turn.slot_key:
            pool = config.find_pool(turn.agent)
            template = pool.template if pool and is_private(ref.slug) else ""
            if pool and pool.isolation == "shared":
                owner = provisions.POOL_OWNER
        project_id = await self._resolver.get_project_id(identity, ref.project)
        if not template or project_id is None:
            raise AgentMissing(f"the agent {format_agent_name(turn)} does not exist")
        settings_reader = await self._select_settings_reader(identity, turn.agent)
        max_turns = await choose_max_turns(self._api, settings_reader, project_id, template)
        await self._capacity.claim_agent(ref, owner, config.provisioning)
        await self._reserve_agent(ref)
        _report_attempt(turn, f"Creating an agent from the template {template}")
        failure, timeout = None, VISIBILITY_TIMEOUT
        try:
            try:
                is_preexisting = not await self._create_agent_if_absent(
                    identity, project_id, ref, template, max_turns
                )
            except HubError as error:
                if not (
                    self._can_use_service_user(identity, error)
                    and await self._resolver.has_project_access(identity, turn.agent)
                ):
                    raise
                is_preexisting = not await self._create_agent_if_absent(
                    await self._users.get_service_identity(), project_id, ref, template, max_turns
                )
        except HubError as error:
            if error.operation != "create" or (error.is_transient and not error.is_outcome_unknown):
                raise
            failure, timeout = error, UNCONFIRMED_CREATE_TIMEOUT if error.may_still_launch else 0
            # The code is `agent_exists_resumable` for an agent that is not running, otherwise `conflict`.
            is_preexisting = error.status == 409
        # Never retry a create that may have succeeded: an older Hub would replace the agent.
        agent = await self._wait_until_visible(identity, ref, timeout)
        if agent is None or (is_preexisting and not is_auto_provisioned(agent)):
            await self._db.write(provisions.delete_record, ref)
        if agent is None and failure is not None:
            # Without an error from the Hub itself this is an outage. The next attempt looks up the name.
            raise failure if failure.is_transient and not failure.code else failure.to_a2a_error()
        return agent, is_preexisting

    async def _select_settings_reader(self, identity: Identity, ref: AgentRef) -> Identity:
        """Prefer the service user, who can read more defaults, but only for a caller with project access."""
        if (
            identity.is_service_user
            or self._users.list_missing_settings()
            or not await self._resolver.has_project_access(identity, ref)
        ):
            return identity
        return await self._users.get_service_identity()

    async def _create_agent_if_absent(
        self, identity: Identity, project_id: str, ref: AgentRef, template: str, max_turns: int
    ) -> bool:
        """Return False if the agent exists already."""
        if await self._api.get_agent_by_slug(identity, project_id, ref.slug) is not None:
            return False
        detach = self._live.current.bridge.async_create
        await self._api.create_agent(
            identity, project_id, ref.slug, template, {PROVISIONED_LABEL: "true"}, max_turns, detach
        )
        return True

    async def _wait_until_visible(self, identity: Identity, ref: AgentRef, timeout: float) -> HubAgent | None:
        deadline = self._clock.seconds() + timeout
        while True:
            is_last_attempt = self._clock.seconds() >= deadline
            try:
                agent = await self._resolver.fetch_agent(identity, ref)
            except HubError as error:
                if not error.is_forbidden or is_last_attempt:
                    raise
            else:
                if agent is not None or is_last_attempt:
                    return agent
            await deferLater(self._clock, 1)

    async def _wait_for_launch(
        self, turn: Turn, identity: Identity, ref: AgentRef, agent: HubAgent | None
    ) -> HubAgent:
        remaining = agent.launch.remaining_seconds if agent and agent.launch else 0
        deadline = self._clock.seconds() + (
            remaining + LAUNCH_TIMEOUT_MARGIN if remaining else LAUNCH_TIMEOUT
        )
        reported_step, poll_interval = "", LAUNCH_POLL_BACKOFF.initial
        while agent is not None and agent.phase in LAUNCH_PHASES:
            launch = agent.launch
            if launch and not launch.active and (launch.error or launch.end_reason in _FAILED_LAUNCH):
                raise Unavailable(f"The agent did not launch: {launch.error or launch.end_reason}")
            step = (launch and launch.step) or agent.phase
            if self._clock.seconds() >= deadline:
                raise Unavailable(f"The agent did not launch in time; it is still at the step {step}")
            if step != reported_step:
                reported_step = step
                turn.emit_status(f"Launching the agent: {step}")
            await deferLater(self._clock, poll_interval)
            poll_interval = LAUNCH_POLL_BACKOFF.get_next_delay(poll_interval)
            agent = await self._resolver.fetch_agent(identity, ref)
        if agent is None or agent.phase not in ("running", "suspended"):
            raise Unavailable(get_phase_failure(format_agent_name(turn), agent))
        return agent


def _report_attempt(turn: Turn, text: str) -> None:
    """Retries during an outage add no status, so the task's history does not grow with the outage."""
    if turn.outage.get_active_outage() is None:
        turn.emit_status(text)
