"""The standard gRPC health service. It reports the same status as /readyz."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from contextlib import suppress
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from bridge.scheduling.asyncio_compat import from_twisted
from bridge.tasks.backend import Readiness

WATCH_INTERVAL = 2.0

Requests = AsyncIterator[HealthCheckRequest]


class HealthServicer:
    """Evaluates readiness only during a call, because the evaluation sends a request to the Hub."""

    def __init__(self, services: Collection[str], get_readiness: Callable[[], Awaitable[Readiness]]) -> None:
        self.stopping = asyncio.Event()
        self._services = {"", *services}
        self._get_readiness = get_readiness

    async def Check(self, requests: Requests, context: Any) -> AsyncIterator[HealthCheckResponse]:
        request = await anext(requests, HealthCheckRequest())
        if request.service not in self._services:
            await context.abort(grpc.StatusCode.NOT_FOUND, "There is no such service")
        yield await from_twisted(self._get_status(request.service))

    async def Watch(self, requests: Requests, _context: Any) -> AsyncIterator[HealthCheckResponse]:
        request = await anext(requests, HealthCheckRequest())
        reported_status, is_final = None, False
        while not is_final:
            is_final = self.stopping.is_set()
            if (status := await from_twisted(self._get_status(request.service))) != reported_status:
                yield (reported_status := status)
            with suppress(TimeoutError):
                await asyncio.wait_for(self.stopping.wait(), WATCH_INTERVAL)

    async def _get_status(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status="SERVICE_UNKNOWN")
        is_ready = not self.stopping.is_set() and (await self._get_readiness()).ready
        return HealthCheckResponse(status="SERVING" if is_ready else "NOT_SERVING")
