"""Connection tracking and call dispatch for a Broker, shared by net/rpc and gRPC."""

from collections.abc import Callable, Hashable, Mapping

from twisted.internet.defer import DeferredLock
from txaio.tx import make_logger

from plugin_rpc.broker import Broker, BrokerError, Peer, StructuredMessage
from plugin_rpc.limits import MAX_QUEUED_CONFIGURES
from plugin_rpc.subscriptions import Subscriber

log = make_logger()


class Service:
    """`on_quit` is set only if a host launched this process, which allows that host to terminate it."""

    def __init__(self, broker: Broker, on_quit: Callable[[], None] | None = None) -> None:
        self.broker = broker
        self.launched = on_quit is not None
        self._on_quit = on_quit
        self._configure_lock = DeferredLock()
        self._links: dict[Hashable, None] = {}  # least recently used first
        self._subscribers: dict[Hashable, Subscriber] = {}  # most recently configured last

    @property
    def links(self) -> list[Hashable]:
        """The connections that have made a broker call, least recently used first."""
        return list(self._links)

    def record_call(self, connection: Hashable) -> None:
        is_first_link = not self._links
        self._links.pop(connection, None)
        self._links[connection] = None
        if is_first_link:
            self.broker.on_link_changed(True)

    def on_connection_closed(self, connection: Hashable) -> None:
        if subscriber := self._subscribers.pop(connection, None):
            subscriber.stop()
            self.refresh_subscriptions()
        if connection in self._links:
            del self._links[connection]
            if not self._links:
                self.broker.on_link_changed(False)
                self.request_quit()  # an orphaned process would keep the ports that its replacement must bind

    def register_subscriber(self, connection: Hashable, subscriber: Subscriber) -> None:
        self._subscribers.pop(connection, None)
        self._subscribers[connection] = subscriber

    def refresh_subscriptions(self) -> None:
        if self._subscribers:
            *older, newest = self._subscribers.values()
            for subscriber in older:
                subscriber.stop()
            newest.set_patterns(self.broker.get_subscriptions())

    async def configure_broker(self, config: Mapping[str, str], peer: Peer) -> None:
        if len(self._configure_lock.waiting) >= MAX_QUEUED_CONFIGURES:
            raise BrokerError("too many Configure calls are waiting")
        async with self._configure_lock:
            try:
                await self.broker.configure(config, peer)
            finally:
                self.refresh_subscriptions()

    def publish_message(self, topic: str, message: StructuredMessage) -> None:
        try:
            self.broker.publish(topic, message)
        except Exception:
            log.failure("Handling a published message failed")

    def request_quit(self) -> None:
        if on_quit := self._on_quit:
            self.ignore_quit()
            on_quit()

    def ignore_quit(self) -> None:
        self._on_quit = None
