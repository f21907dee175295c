"""Limits open streams per caller, and aborts streams and blocking sends that lose authorization."""

from collections import Counter
from collections.abc import Callable, Sequence

from twisted.internet.interfaces import IReactorTime

from bridge.auth.authenticator import Authenticator
from bridge.config.live import LiveConfig
from bridge.config.snapshot import Snapshot
from bridge.http.memory_budget import Reservation
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import A2AError, AgentNotFound, LimitExceeded, Unauthenticated, Unavailable
from bridge.scheduling.background_jobs import BackgroundJobs
from bridge.scheduling.timeouts import Timeouts
from bridge.server.request_context import RequestContext
from bridge.store.events import EventEntry
from bridge.tasks.streams import EventSubscription, PageRange

RECHECK_INTERVAL = 2.0
# One interval until the next check, plus one for the Hub's response.
HUB_REFRESH_MARGIN = 2 * RECHECK_INTERVAL
# An event being written exists decoded, as stored JSON, encoded for its binding, and in the transport.
COPIES_PER_EVENT = 4


class AuthorizedStream:
    """An event subscription that the server can abort. The owner must call `close`."""

    __slots__ = ("_abort_error", "_release", "_reservation", "_subscription", "group")

    def __init__(self, group: _StreamGroup, release: Callable[[AuthorizedStream], None]) -> None:
        self.group = group
        self._release = release
        self._subscription: EventSubscription | None = None
        self._reservation: Reservation | None = None
        self._abort_error: A2AError | None = None

    def attach_subscription(self, subscription: EventSubscription) -> None:
        self._subscription = subscription
        if self._abort_error:
            subscription.close()

    async def read_batch(self, reservation: Reservation) -> Sequence[EventEntry]:
        """Return the next batch, which is empty at the end. Raise the error passed to `abort`, if any.

        `reservation` counts the batch until the next call, by which time the caller must have dropped it.
        """
        reservation.resize(0)
        subscription, self._reservation = self._subscription, reservation
        entries = await subscription.read_entries() if subscription else ()
        size = COPIES_PER_EVENT * sum([len(entry.json) for entry in entries])
        if subscription and not (self._abort_error or reservation.try_acquire(size)):
            if entries[0].seq:
                page, entries = PageRange.from_entries(entries), ()
                await reservation.acquire(size)
                entries = await subscription.reload_page(page)
            else:  # a backend's direct reply is not stored, so it cannot be read again
                reservation.resize(size)
        if self._abort_error:
            raise self._abort_error
        return entries

    def abort(self, error: A2AError) -> None:
        self._abort_error = error
        self.close()
        if self._reservation:
            self._reservation.stop_waiting()

    def close(self) -> None:
        if self in self.group.streams:
            self._release(self)
        if self._subscription:
            self._subscription.close()


class _StreamGroup:
    """The streams of one credential on one agent. They share one authorization check."""

    def __init__(self, key: object, context: RequestContext, now: float) -> None:
        self.key = key
        self.credentials = context.credentials
        self.caller = context.caller
        self.agent = context.agent
        self.verified_at = now
        self.streams: set[AuthorizedStream] = set()


class AuthorizedStreams:
    def __init__(
        self,
        config: LiveConfig,
        authenticator: Authenticator,
        can_use_agent: Callable[[Snapshot, Caller, AgentRef], bool],
        clock: IReactorTime,
    ) -> None:
        self._config = config
        self._authenticator = authenticator
        self._can_use_agent = can_use_agent
        self._clock = clock
        self._groups: dict[object, _StreamGroup] = {}
        self._stream_counts: Counter[str] = Counter()
        self._recheck_timeouts = Timeouts(clock, lambda: RECHECK_INTERVAL, self._start_recheck)
        self._jobs = BackgroundJobs(clock)
        self._is_shutting_down = False

    def reserve_stream(self, context: RequestContext) -> AuthorizedStream:
        """Count a stream against `limits.streams_per_caller`. Call it before the task starts.

        A rejected stream then leaves no task running.
        """
        if self._is_shutting_down:
            raise _create_shutdown_error()
        limit = context.snapshot.limits.streams_per_caller
        if 0 < limit <= self._stream_counts[context.caller.id]:
            raise LimitExceeded(f"The caller has reached its limit of {limit} open streams", retry_after=1)
        self._stream_counts[context.caller.id] += 1
        return self._register_stream(context, self._release_stream)

    def register_blocking_send(self, context: RequestContext) -> AuthorizedStream:
        """Track a blocking send, exempt from the stream limit. On abort it returns the current task."""
        return self._register_stream(context, self._unregister_stream)

    def abort_all(self) -> None:
        self._is_shutting_down = True
        for stream in [stream for group in self._groups.values() for stream in group.streams]:
            stream.abort(_create_shutdown_error())
        self._jobs.cancel_jobs()

    def _register_stream(
        self, context: RequestContext, release: Callable[[AuthorizedStream], None]
    ) -> AuthorizedStream:
        credentials = context.credentials
        key = (
            context.caller.id,
            context.agent,
            credentials.authorization,
            credentials.api_key,
            credentials.certificate,
        )
        group = self._groups.get(key)
        if group is None:
            group = self._groups[key] = _StreamGroup(key, context, self._clock.seconds())
            self._recheck_timeouts.restart(group)
        stream = AuthorizedStream(group, release)
        group.streams.add(stream)
        return stream

    def _release_stream(self, stream: AuthorizedStream) -> None:
        self._unregister_stream(stream)
        caller_id = stream.group.caller.id
        self._stream_counts[caller_id] -= 1
        if not self._stream_counts[caller_id]:
            del self._stream_counts[caller_id]

    def _unregister_stream(self, stream: AuthorizedStream) -> None:
        group = stream.group
        group.streams.remove(stream)
        if not group.streams:
            del self._groups[group.key]
            self._recheck_timeouts.cancel(group)

    def _start_recheck(self, group: _StreamGroup) -> None:
        self._jobs.start_job(self._recheck_group(group), "check an open stream's credential")

    async def _recheck_group(self, group: _StreamGroup) -> None:
        try:
            if create_error := await self._find_authorization_error(group):
                for stream in list(group.streams):
                    stream.abort(create_error())
        finally:
            if group.streams:
                self._recheck_timeouts.restart(group)

    async def _find_authorization_error(self, group: _StreamGroup) -> Callable[[], A2AError] | None:
        snapshot = self._config.current
        caller = await self._authenticator.revalidate_caller(
            snapshot, group.credentials, group.caller, HUB_REFRESH_MARGIN
        )
        if not self._can_use_agent(self._config.current, caller or group.caller, group.agent):
            return lambda: AgentNotFound.from_name(group.agent)
        now = self._clock.seconds()
        if caller is not None:
            group.verified_at = now
            return None
        # Key rotation must not fail in-flight calls, so they get `auth.uat_cache_ttl` seconds to finish.
        # A Hub token gets no grace period, because it was already cached for that long.
        grace = 0 if group.caller.forwarded_token else snapshot.auth.uat_cache_ttl
        if now + RECHECK_INTERVAL < group.verified_at + grace:
            return None
        return lambda: Unauthenticated("The credential that opened this stream is no longer accepted")


def _create_shutdown_error() -> Unavailable:
    return Unavailable("The server is shutting down. Tasks continue; subscribe again", retry_after=1)
