"""Applies a changed configuration to the pools that have queued turns. Others get it with their next send."""

from twisted.internet.interfaces import IReactorTime

from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import dispatch, pools
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.tasks.backend_registry import BackendRegistry

RETRY_INTERVAL = 5


class PoolUpdater:
    def __init__(
        self, db: Database, backends: BackendRegistry, config: LiveConfig, clock: IReactorTime
    ) -> None:
        self._db = db
        self._backends = backends
        self._config = config
        self._is_update_due = False
        self._loaded_at = 0
        self._job = PeriodicJob(clock, RETRY_INTERVAL, self._update_pools, "update the pools' members")

    def start(self) -> None:
        self._job.start()
        self._config.add_listener(lambda _: self._request_update())
        self._request_update()

    def stop(self) -> None:
        self._job.stop()

    def get_load_time(self, snapshot: Snapshot) -> int:
        """Return the store time in milliseconds at which `snapshot` was loaded, or 0 if it is outdated."""
        return self._loaded_at if snapshot is self._config.current else 0

    def _request_update(self) -> None:
        self._loaded_at = int(self._db.clock.seconds() * 1000)
        self._is_update_due = True
        if self._job.is_running:
            self._job.run_once()

    async def _update_pools(self) -> None:
        if not self._is_update_due:
            return
        self._is_update_due = False
        try:
            for pool_key in await self._db.read(pools.list_queued_pool_keys):
                if members := self._backends.get_pool(self._config.current, pool_key):
                    await self._db.write(dispatch.update_pool, pool_key, members, self._loaded_at)
        except StoreUnavailable:
            self._is_update_due = True
            raise
