"""Limits the admin service's concurrent reads, so that callers always have a reader thread."""

from collections.abc import Callable
from typing import Concatenate

from twisted.internet.defer import DeferredSemaphore

from bridge.store.database import Database
from bridge.store.executor import READER_THREADS
from bridge.store.transaction import Transaction


class AdminReader:
    def __init__(self, db: Database) -> None:
        self._db = db
        self._semaphore = DeferredSemaphore(READER_THREADS - 1)

    async def read_snapshot[**P, T](
        self, function: Callable[Concatenate[Transaction, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        async with self._semaphore:
            return await self._db.read_snapshot(function, *args, **kwargs)
