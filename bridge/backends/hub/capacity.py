"""Enforces the quotas of provisioned agents, and suspends or deletes idle ones. See docs/provisioning.md."""

from msgspec.structs import replace
from txaio.tx import make_logger

from bridge.backends.hub import pools, provisions
from bridge.backends.hub.api import HubApi
from bridge.backends.hub.errors import HubError, TemporarilyUnavailable
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import LAUNCH_PHASES, is_auto_provisioned
from bridge.backends.hub.replies.activity import BUSY_ACTIVITIES
from bridge.backends.hub.resolver import AgentResolver
from bridge.backends.hub.users import Users
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Provisioning, Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import LimitExceeded, Unavailable
from bridge.store.database import Database

log = make_logger()

MAX_RECOUNT = 20


class AgentCapacity:
    def __init__(
        self, api: HubApi, live: LiveConfig, db: Database, users: Users, resolver: AgentResolver
    ) -> None:
        self._api = api
        self._live = live
        self._db = db
        self._users = users
        self._resolver = resolver

    async def check_quota(
        self, snapshot: Snapshot, caller: Caller, identity: Identity, ref: AgentRef
    ) -> None:
        """Raise `LimitExceeded` if creating `ref` exceeds a quota, even after suspending an idle agent."""
        quota_args = ref, caller.id, snapshot.provisioning
        quota_name = await self._db.read(provisions.find_exceeded_quota, *quota_args)
        if quota_name and not await self._list_suspendable_agents(ref, caller.id, quota_name):
            # Agents that were deleted on the Hub no longer count.
            for unused_ref in await self._db.read(
                provisions.list_unused_agents, ref.project, caller.id, MAX_RECOUNT
            ):
                if await self._resolver.get_agent(identity, unused_ref) is None:
                    await self._db.write(provisions.delete_record_if_unused, unused_ref)
            _raise_if_quota_reached(await self._db.read(provisions.find_exceeded_quota, *quota_args))

    async def claim_agent(self, ref: AgentRef, owner: str, limits: Provisioning) -> None:
        """Count `ref` as running. At a quota, first suspend the least recently used idle agent."""
        tried_refs: set[AgentRef] = set()
        while quota_name := await self._db.write(provisions.claim_agent, ref, owner, limits):
            if not self._can_suspend_for(quota_name):
                _raise_if_quota_reached(quota_name)
            idle_refs = await self._list_suspendable_agents(ref, owner, quota_name)
            idle_ref = next((each for each in idle_refs if each not in tried_refs), None)
            if idle_ref is None:
                raise TemporarilyUnavailable(f"all agents that provisioning.{quota_name} allows are busy")
            tried_refs.add(idle_ref)
            if await self._db.write(provisions.lock_unused_agent, idle_ref, False):
                await self._release_locked_agent(idle_ref, must_delete=False)

    async def claim_suspended_agent(self, ref: AgentRef) -> None:
        """If this bridge suspended `ref`, count it as running again, for its original owner."""
        owner = await self._db.read(provisions.find_suspended_owner, ref)
        if owner is not None and self._can_suspend_agents():
            limits = replace(self._live.current.provisioning, total_agents_per_project=0)
            await self.claim_agent(ref, owner, limits)

    async def suspend_or_delete_idle_agents(self) -> None:
        config = self._live.current
        if self._users.list_missing_settings() or not any(
            project.auto_provision or project.pools for project in config.projects
        ):
            return
        settings, minimum_members = config.provisioning, pools.list_minimum_members(config)
        min_idle_time = min(filter(None, (settings.suspend_after, settings.delete_after)), default=0)
        while min_idle_time and (
            entry := await self._db.write(provisions.lock_idle_agent, min_idle_time, settings.delete_after)
        ):
            ref, idle_time = entry
            if ref in minimum_members:
                await self._db.write(provisions.unlock_agent, ref, False)
                continue
            try:
                await self._release_locked_agent(ref, must_delete=0 < settings.delete_after <= idle_time)
            except HubError, Unavailable:
                return

    async def _release_locked_agent(self, ref: AgentRef, *, must_delete: bool) -> None:
        """Suspend or delete `ref` unless it is busy, and unlock it. Raise an error only in a Hub outage."""
        is_deleted = is_suspended = False
        try:
            identity = await self._users.get_service_identity()
            agent = await self._resolver.fetch_agent(identity, ref)
            if agent is None or not is_auto_provisioned(agent):
                is_deleted = True
            elif agent.activity in BUSY_ACTIVITIES and agent.phase == "running":
                pass
            elif must_delete:
                await self._api.delete_agent(identity, agent)
                log.info("Deleted the unused agent {agent}", agent=str(ref))
                is_deleted = True
            # An older Hub can only stop an agent, which would discard its conversation state.
            elif not agent.is_on_older_hub:
                if agent.phase == "running":
                    await self._api.suspend_agent(identity, agent)
                    self._resolver.invalidate_agent(identity, ref)
                    log.info("Suspended the idle agent {agent}", agent=str(ref))
                is_suspended = agent.phase not in LAUNCH_PHASES
        except (HubError, Unavailable) as error:
            log.warn("Cannot suspend or delete {agent}: {cause}", agent=str(ref), cause=str(error))
            if isinstance(error, Unavailable) or error.is_transient:
                await self._db.write(provisions.unlock_agent, ref, False)
                raise
        # Not in a `finally`, which would also run after a shutdown. The lock expires by itself.
        await self._db.write(provisions.unlock_agent, ref, is_deleted, is_suspended)

    def _can_suspend_agents(self) -> bool:
        return self._live.current.provisioning.suspend_after > 0 and not (
            self._api.is_older_hub or self._users.list_missing_settings()
        )

    def _can_suspend_for(self, quota_name: str) -> bool:
        return quota_name != provisions.TOTAL_QUOTA and self._can_suspend_agents()

    async def _list_suspendable_agents(self, ref: AgentRef, owner: str, quota_name: str) -> list[AgentRef]:
        if not self._can_suspend_for(quota_name):
            return []
        quota_owner = owner if quota_name == "agents_per_caller" else None
        return await self._db.read(provisions.list_suspendable_agents, ref.project, quota_owner, MAX_RECOUNT)


def _raise_if_quota_reached(quota_name: str) -> None:
    if quota_name:
        raise LimitExceeded(
            f"No more agents can be made: provisioning.{quota_name} is reached. "
            "Wait for a task to end, reuse a contextId, or ask the operator to delete unused agents"
        )
