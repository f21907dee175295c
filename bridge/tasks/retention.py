"""Purges expired rows to bound the size of the database."""

from bridge.config.live import LiveConfig
from bridge.store import retention
from bridge.store.database import Database

PURGE_INTERVAL = 60


async def purge_expired_rows(db: Database, config: LiveConfig) -> None:
    age_ms = int(config.current.state.retention * 1000)
    # Each batch shares its commit with the other pending writes.
    while await db.write(retention.purge_retry_keys, int(config.current.timeouts.retry_window * 1000)):
        pass
    while age_ms and await db.write(retention.purge_tasks, age_ms):
        pass
    while age_ms and await db.write(retention.purge_contexts, age_ms):
        pass
    while age_ms and await db.write(retention.purge_erasure_records, age_ms):
        pass
    while age_ms and await db.write(retention.purge_pools, age_ms):
        pass
    while await db.write(retention.purge_slots, age_ms):
        pass
