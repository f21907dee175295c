"""Plugin link state shared by replicas: the overlay that the Hub pushed, and whether it has ever dialed."""

from contextlib import suppress
from typing import Any

from bridge.config.manager import ConfigManager
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import settings
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable

OVERLAY_KEY = "admin_overlay"
DIALED_KEY = "hub_dialed"
# Interval of the fallback poll, in seconds, which detects changes whose notification was lost.
POLL_INTERVAL = 2


class HubLink:
    def __init__(self, db: Database, manager: ConfigManager, clock: Any) -> None:
        self._db = db
        self._manager = manager
        self.is_connected = False
        # Never reset: some Hubs redial only when they have traffic, and connect to only one replica.
        self.has_dialed = False
        self._is_dial_stored = False
        self._sync_job = PeriodicJob(clock, POLL_INTERVAL, self._sync_state, "load the shared settings")

    async def start(self) -> None:
        with suppress(StoreUnavailable):
            await self._sync_state()
        self._db.add_listener(settings.CHANGED, self._on_setting_changed)
        self._sync_job.start()

    def stop(self) -> None:
        self._sync_job.stop()

    async def load_overlay(self) -> str | None:
        return await self._db.read(settings.get_setting, OVERLAY_KEY)

    async def save_overlay(self, text: str) -> None:
        await self._db.write(settings.set_setting, OVERLAY_KEY, text)

    def on_connection_changed(self, connected: bool) -> None:
        self.is_connected = connected
        self.has_dialed |= connected
        self._sync_job.run_once()

    def _on_setting_changed(self, *_: object) -> None:
        self._sync_job.run_once()

    async def _sync_state(self) -> None:
        if not self._is_dial_stored:
            is_stored = await self._db.read(settings.get_setting, DIALED_KEY) is not None
            if self.has_dialed and not is_stored:
                await self._db.write(settings.set_setting, DIALED_KEY, "true")
                is_stored = True
            self._is_dial_stored |= is_stored
            self.has_dialed |= is_stored
        await self._manager.sync_overlay()
