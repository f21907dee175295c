"""Worker threads that run SQL, so that queries never block the reactor."""

import threading
from asyncio import AbstractEventLoop
from collections.abc import Callable
from queue import SimpleQueue
from typing import Protocol

READER_THREADS = 3

Job = Callable[[], None]


class SqlExecutor(Protocol):
    def submit_write(self, job: Job) -> None:
        """Run `job` in the single writer thread."""

    def submit_read(self, job: Job) -> None: ...

    def call_soon(self, callback: Job) -> None:
        """Call `callback` in the next iteration of the event loop."""

    def call_from_thread(self, callback: Job) -> None:
        """Call `callback` in the reactor thread. Thread-safe."""

    def stop(self) -> None: ...


class ThreadExecutor:
    """Uses the asyncio loop directly, because `callLater` and `callFromThread` each allocate a timer."""

    def __init__(self, loop: AbstractEventLoop) -> None:
        self._loop = loop
        self._writes: SimpleQueue[Job | None] = SimpleQueue()
        self._reads: SimpleQueue[Job | None] = SimpleQueue()
        self._queues = [self._writes] + [self._reads] * READER_THREADS
        for queue in self._queues:
            threading.Thread(target=_run_jobs, args=(queue,), name="sql", daemon=True).start()

    def submit_write(self, job: Job) -> None:
        self._writes.put(job)

    def submit_read(self, job: Job) -> None:
        self._reads.put(job)

    def call_soon(self, callback: Job) -> None:
        self._loop.call_soon(callback)

    def call_from_thread(self, callback: Job) -> None:
        self._loop.call_soon_threadsafe(callback)

    def stop(self) -> None:
        for queue in self._queues:
            queue.put(None)


def _run_jobs(queue: SimpleQueue[Job | None]) -> None:
    while job := queue.get():
        job()
        del job  # an idle thread must not retain a reference to a large message
