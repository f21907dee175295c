"""Converts between store time, which rows and task ids hold, and the Unix time that operators see."""

from bridge.store.database import Database
from bridge.store.transaction import Transaction

MINUTE_MS = 60_000
HOUR_MS = 60 * MINUTE_MS
DAY_MS = 24 * HOUR_MS


def get_wall_time_ms(db: Database) -> int:
    return int(db.clock.get_wall_time() * 1000)


def convert_to_wall_time(txn: Transaction, store_time: int) -> int:
    return store_time - txn.now + txn.wall_time


def convert_to_store_time(txn: Transaction, wall_time: int) -> int:
    return wall_time - txn.wall_time + txn.now
