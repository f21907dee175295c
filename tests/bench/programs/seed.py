"""Fills a new database with tasks. Arguments: `state.database`, `state.key_file` and the task count."""

import asyncio
import sys
from pathlib import Path

from bridge.admin.times import DAY_MS
from bridge.cli import runtime
from bridge.store.executor import ThreadExecutor
from bridge.store.opening import create_engine, open_store
from tests.admin.seed import insert_history, insert_tasks, insert_usage

BATCH_SIZE = 5000
# The tasks of the newest batches have events and webhook failures.
HISTORY_BATCH_COUNT = 4
# Less than the default `state.retention`.
OLDEST_AGE_MS = 29 * DAY_MS
QUERY_TIMEOUT = 300


def insert_batch(txn, oldest_age_ms, newest_age_ms, has_history):
    tasks = insert_tasks(txn, BATCH_SIZE, oldest_age_ms, newest_age_ms)
    if has_history:
        insert_history(txn, tasks)


async def seed_database(reactor):
    database, key_file, task_count = sys.argv[1:]
    executor = ThreadExecutor(asyncio.get_running_loop())
    db, _ = await open_store(create_engine(database, QUERY_TIMEOUT), Path(key_file), executor, reactor)
    batch_count = max(1, int(task_count) // BATCH_SIZE)
    batch_age_ms = OLDEST_AGE_MS // batch_count
    for index in range(batch_count, 0, -1):
        has_history = index <= HISTORY_BATCH_COUNT
        await db.write(insert_batch, index * batch_age_ms, (index - 1) * batch_age_ms, has_history)
    await db.write(insert_usage)
    await db.close()


if __name__ == "__main__":
    runtime.run(seed_database)
