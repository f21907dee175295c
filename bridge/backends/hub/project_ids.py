"""Stores exposed projects' ids, for callers whose token can use an agent but not read its project.

No caller triggers a lookup as the service user: the ids are stored in advance, from the Hub's
settings push or by a periodic job.
"""

from collections.abc import Mapping

from twisted.internet.defer import DeferredLock
from txaio.tx import make_logger

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.users import Users
from bridge.config.live import LiveConfig
from bridge.protocol.errors import Unavailable
from bridge.store import settings
from bridge.store.database import Database

log = make_logger()

_SETTING = "hub-project-id "
_TOKEN_SCHEMES = ("hubUAT", "hubBearer")


class ProjectIds:
    def __init__(self, api: HubApi, users: Users, live: LiveConfig, db: Database) -> None:
        self._api = api
        self._users = users
        self._live = live
        self._db = db
        self._resolved_slugs: set[str] = set()
        self._lookup_lock = DeferredLock()

    async def get_project_id(self, slug: str) -> str | None:
        async with self._lookup_lock:
            return await self._db.read(settings.get_setting, _SETTING + slug)

    async def store_project_ids(self, slugs_by_id: Mapping[str, str]) -> None:
        for project_id, slug in slugs_by_id.items():
            if self._live.current.find_project(slug):
                await self._db.write(settings.set_setting, _SETTING + slug, project_id)

    async def look_up_new_projects(self) -> None:
        config = self._live.current
        if config.auth.scheme not in _TOKEN_SCHEMES or self._users.list_missing_settings():
            return
        async with self._lookup_lock:
            for slug in {project.slug for project in config.projects} - self._resolved_slugs:
                try:
                    projects = await self._api.list_projects(await self._users.get_service_identity(), slug)
                except (HubError, Unavailable) as error:
                    log.debug("Cannot look up the project {slug}: {cause}", slug=slug, cause=str(error))
                    return
                if slugs_by_id := {project.id: slug for project in projects if project.slug == slug}:
                    await self.store_project_ids(slugs_by_id)
                    self._resolved_slugs.add(slug)
