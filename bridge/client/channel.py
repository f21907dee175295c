"""Calls one endpoint, and repeats a request only if the agent rejected it without processing it."""

from collections.abc import Awaitable, Callable
from typing import Any

from twisted.internet.interfaces import IReactorTime

from bridge.client.bindings import LAST_EVENT_ID, Binding
from bridge.client.credentials import OriginCredentials, RequestCredentials
from bridge.client.endpoints import Endpoint
from bridge.client.errors import UnknownRoute
from bridge.client.rate_limits import retry_rate_limited
from bridge.client.stream_merger import TaskStreamMerger
from bridge.protocol import operations as ops
from bridge.protocol.errors import A2AError, MethodNotFound, Unauthenticated, VersionNotSupported
from bridge.protocol.operations import Operation

_OTHER_VERSION = {"1.0": "0.3", "0.3": "1.0"}
_VERSION_ERRORS = (MethodNotFound, UnknownRoute, VersionNotSupported)


class Channel:
    def __init__(
        self,
        endpoint: Endpoint,
        create_binding: Callable[[Endpoint], Binding],
        credentials: OriginCredentials,
        clock: IReactorTime,
        retry_timeout: float,
        *,
        on_version_change: Callable[[str], object] | None,
    ) -> None:
        """If `on_version_change` is None, the version of `endpoint` is fixed."""
        self.endpoint, self._credentials = endpoint, credentials
        self._create_binding, self._binding = create_binding, create_binding(endpoint)
        self._clock, self._retry_timeout = clock, retry_timeout
        self._on_version_change = on_version_change

    async def acquire_credentials(self) -> None:
        await retry_rate_limited(self._clock, self._retry_timeout, self._credentials.get_request_credentials)

    async def call_operation(
        self, operation: Operation, request: Any, *, allow_interactive: bool = True
    ) -> Any:
        def call_binding(binding: Binding) -> Awaitable[Any]:
            return self._credentials.call_authenticated(
                lambda credentials: binding.call_operation(operation, request, credentials),
                allow_interactive=allow_interactive,
            )

        return await self._call_with_retries(call_binding, lambda: True)

    async def stream_operation(self, operation: Operation, request: Any, merger: TaskStreamMerger) -> None:
        def can_retry() -> bool:
            """An event shows that the agent has accepted the message, so a retry would duplicate it."""
            return not (operation is ops.STREAM and merger.has_events)

        async def read_stream(binding: Binding, credentials: RequestCredentials) -> None:
            headers = dict(credentials.headers)
            if merger.last_event_id:
                headers[LAST_EVENT_ID] = merger.last_event_id
            try:
                await binding.stream_operation(
                    operation, request, RequestCredentials(headers, credentials.query), merger.on_stream_event
                )
            except Unauthenticated as error:
                # `call_authenticated` retries on Unauthenticated. The next poll renews the credentials.
                if can_retry():
                    raise
                if not merger.task_id:
                    raise A2AError(f"The agent's reply is incomplete: {error.message}") from None

        def call_binding(binding: Binding) -> Awaitable[None]:
            return self._credentials.call_authenticated(lambda credentials: read_stream(binding, credentials))

        await self._call_with_retries(call_binding, can_retry)

    async def _call_with_retries[T](
        self,
        call_binding: Callable[[Binding], Awaitable[T]],
        can_retry: Callable[[], bool],
    ) -> T:
        def call_within_rate_limit(binding: Binding) -> Awaitable[T]:
            return retry_rate_limited(
                self._clock, self._retry_timeout, lambda: call_binding(binding), can_retry
            )

        # Concurrent calls share these attributes, so read them before the first await.
        endpoint, binding, on_version_change = self.endpoint, self._binding, self._on_version_change
        try:
            result = await call_within_rate_limit(binding)
        except _VERSION_ERRORS as error:
            if not (on_version_change and can_retry()):
                raise
            endpoint = endpoint._replace(version=_OTHER_VERSION[endpoint.version])
            binding = self._create_binding(endpoint)
            try:
                result = await call_within_rate_limit(binding)
            except A2AError as second_error:
                if can_retry() and isinstance(second_error, _VERSION_ERRORS):
                    raise error from None
                self._select_binding(endpoint, binding)
                raise
        self._select_binding(endpoint, binding)
        self._on_version_change = None  # the agent speaks this version
        return result

    def _select_binding(self, endpoint: Endpoint, binding: Binding) -> None:
        """Use `binding` for later calls, unless a call has already confirmed a version."""
        if self._on_version_change and endpoint != self.endpoint:
            self._on_version_change(
                f"The agent rejected A2A {self.endpoint.version}: using {endpoint.version}"
            )
            self.endpoint, self._binding = endpoint, binding
