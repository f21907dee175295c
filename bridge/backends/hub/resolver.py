"""Resolves projects and agents, always with the permissions of the requesting user."""

from twisted.internet.interfaces import IReactorTime

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.lookup_cache import LookupCache
from bridge.backends.hub.project_ids import ProjectIds
from bridge.backends.hub.records import HubAgent
from bridge.protocol.caller import AgentRef

RECORD_TTL = 30
LISTING_TTL = 5


class AgentResolver:
    def __init__(self, api: HubApi, clock: IReactorTime, project_ids: ProjectIds) -> None:
        self._project_ids = project_ids
        self._api = api
        self._projects: LookupCache[str | None] = LookupCache(clock, RECORD_TTL)
        self._agents: LookupCache[HubAgent | None] = LookupCache(clock, RECORD_TTL)
        self._listings: LookupCache[list[HubAgent]] = LookupCache(clock, LISTING_TTL)

    async def get_project_id(self, identity: Identity, slug: str) -> str | None:
        key = identity, slug
        return self._projects.get(key) or await self._projects.load(
            key, lambda: self._find_project(identity, slug)
        )

    async def list_agents(self, identity: Identity, project: str) -> list[HubAgent]:
        key = identity, project
        return self._listings.get(key) or await self._listings.load(
            key, lambda: self._fetch_agents(identity, project)
        )

    async def get_agent(self, identity: Identity, ref: AgentRef) -> HubAgent | None:
        return self.get_cached_agent(identity, ref) or await self.fetch_agent(identity, ref)

    async def has_project_access(self, identity: Identity, ref: AgentRef) -> bool:
        """Whether the user can read this agent or another in its project.

        A listing is no proof, since some Hubs ignore a token's project and scopes in it.
        """
        try:
            if await self.get_agent(identity, ref):
                return True
            project_agents = await self.list_agents(identity, ref.project)
            return bool(project_agents and await self._api.get_agent(identity, project_agents[0].id))
        except HubError as error:
            if not error.is_forbidden:
                raise
            return False

    def get_cached_agent(self, identity: Identity, ref: AgentRef) -> HubAgent | None:
        return self._agents.get((identity, ref))

    def invalidate_agent(self, identity: Identity, ref: AgentRef) -> None:
        self._agents.put((identity, ref), None)

    async def fetch_agent(self, identity: Identity, ref: AgentRef) -> HubAgent | None:
        return await self._agents.load((identity, ref), lambda: self._find_agent(identity, ref))

    async def _find_agent(self, identity: Identity, ref: AgentRef) -> HubAgent | None:
        project_id = await self.get_project_id(identity, ref.project)
        agent = project_id and await self._api.get_agent_by_slug(identity, project_id, ref.slug)
        if not agent:
            return None
        # Only a read by id proves the user's access.
        return agent if identity.is_service_user else await self._api.get_agent(identity, agent.id)

    async def _fetch_agents(self, identity: Identity, project: str) -> list[HubAgent]:
        project_id = await self.get_project_id(identity, project)
        if project_id is None:
            return []
        # Each Hub version ignores the filter that it does not support.
        agents = await self._api.list_agents(identity, projectId=project_id, groveId=project_id)
        return [agent for agent in agents if agent.project == project_id]

    async def _find_project(self, identity: Identity, slug: str) -> str | None:
        try:
            for project in await self._api.list_projects(identity, slug):
                if project.slug == slug:
                    return project.id
        except HubError as error:
            if not error.is_forbidden or identity.key is not None:
                raise
        if identity.key is not None or self._api.is_older_hub:
            return None
        # A newer Hub shows a project only to a token with project:read, and its agents only with agent:list.
        if stored_id := await self._project_ids.get_project_id(slug):
            return stored_id
        for agent in await self._api.list_agents(identity, projectId=slug, groveId=slug):
            return agent.project
        raise HubError("project", identity, 403, "it does not list the project", "forbidden")
