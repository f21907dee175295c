"""The API keys that operators create. Every replica accepts them, even one without an admin listener."""

from collections.abc import Callable
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace
from twisted.internet.defer import DeferredLock
from txaio.tx import make_logger

from bridge.auth.policy import PlaygroundKey
from bridge.config.manager import PLACEHOLDER_NAME, ConfigManager
from bridge.config.snapshot import ApiKey
from bridge.scheduling.periodic_job import PeriodicJob
from bridge.store import settings
from bridge.store.database import Database
from bridge.store.restore import has_live_marker
from bridge.store.transaction import Transaction

log = make_logger()

SETTING_NAME = "api_keys"
# Interval of the fallback poll, in seconds, which detects changes whose notification was lost.
POLL_INTERVAL = 2


class StoredKey(Struct, frozen=True, omit_defaults=True):
    name: str
    sha256: str
    created_at: int
    created_by: str
    agents: tuple[str, ...] | None = None
    answer_only: bool = False
    # Only for a playground key, which the console itself sends.
    encrypted_secret: bytes | None = None
    # Set by a restore, since the key may have been revoked after the backup was taken.
    is_disabled: bool = False

    def build_setting(self) -> ApiKey:
        key_type = PlaygroundKey if self.encrypted_secret else ApiKey
        # A disabled key remains, with a digest of no known secret, so that callers still need a key.
        digest = self.sha256[::-1] if self.is_disabled else self.sha256
        return key_type(name=self.name, key_sha256=digest, agents=self.agents, answer_only=self.answer_only)


class KeyStore:
    """Keeps the snapshot's `auth.api_keys` in step with the database."""

    def __init__(self, db: Database, manager: ConfigManager, clock: Any) -> None:
        self._db = db
        self._manager = manager
        self.keys: list[StoredKey] = []
        self._encoded_keys: str | None = None
        # Otherwise a read that began before a revocation could finish after a later read.
        self._lock = DeferredLock()
        self._poll_job = PeriodicJob(clock, POLL_INTERVAL, self.load_keys, "load the stored API keys")

    async def start(self) -> None:
        """Call before the task service starts, which marks a restored database as live."""
        if not await self._db.read(has_live_marker):
            await self._db.write(_disable_restored_credentials)
        await self.load_keys()
        if warning := self.describe_disabled_keys():
            log.warn("{concern}", concern=warning)
        if self._db.shared:
            self._db.add_listener(settings.CHANGED, self._on_setting_changed)
        self._poll_job.start()

    def stop(self) -> None:
        self._poll_job.stop()

    def describe_disabled_keys(self) -> str:
        """Return an empty string if no key is disabled."""
        if not (count := sum(key.is_disabled for key in self.keys)):
            return ""
        return (
            f"API keys that a restore has disabled: {count}. Revoke those that were revoked after the "
            "backup, and then run `admin keys enable --all`"
        )

    def _on_setting_changed(self, _name: str) -> None:
        self._poll_job.run_once()

    async def load_keys(self) -> None:
        async with self._lock:
            encoded_keys = await self._db.read(settings.get_setting, SETTING_NAME)
            if encoded_keys != self._encoded_keys:
                self._encoded_keys, self.keys = encoded_keys, _decode_keys(encoded_keys)
                self._manager.set_stored_keys(tuple(key.build_setting() for key in self.keys))

    async def update_keys(self, update: Callable[[list[StoredKey]], list[StoredKey]]) -> list[StoredKey]:
        """Return the previous keys. `update` runs in the writer's thread, and may be called again."""
        previous_keys = await self._db.write(_update_keys, update)
        await self.load_keys()
        return previous_keys


def _decode_keys(encoded_keys: str | None) -> list[StoredKey]:
    return msgspec.json.decode(encoded_keys or "[]", type=list[StoredKey])


def _disable_restored_credentials(txn: Transaction) -> None:
    """A backup cannot know of later revocations and logouts. A playground key never leaves the bridge."""

    def disable_key(key: StoredKey) -> StoredKey:
        return replace(key, is_disabled=not key.encrypted_secret and key.name != PLACEHOLDER_NAME)

    _update_keys(txn, lambda keys: list(map(disable_key, keys)))
    txn.buffer_statement("DELETE FROM bridge_admin_sessions")


def _update_keys(txn: Transaction, update: Callable[[list[StoredKey]], list[StoredKey]]) -> list[StoredKey]:
    txn.acquire_lock(settings.LOCK_NAME)
    keys = _decode_keys(settings.get_setting(txn, SETTING_NAME))
    settings.set_setting(txn, SETTING_NAME, msgspec.json.encode(update(keys)).decode())
    return keys
