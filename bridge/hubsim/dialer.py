"""The Hub side of the plugin connection."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from twisted.internet.defer import Deferred, DeferredLock
from twisted.internet.interfaces import IDelayedCall

from bridge.hubsim.hub import Hub
from plugin_rpc.broker import BrokerError, StructuredMessage
from plugin_rpc.errors import LinkDown
from plugin_rpc.host import PluginLink, dial_plugin
from plugin_rpc.settings import WireProtocol

REDIAL_INTERVAL = 0.5
MAX_QUEUED_MESSAGES = 1000


class Dialer:
    """Dials a plugin, configures it and forwards what the Hub publishes. Nothing is replayed.

    Newer Hubs redial in the background. Older Hubs redial only when a Publish call fails,
    and never if the first dial failed.
    """

    def __init__(
        self,
        reactor: Any,
        hub: Hub,
        address: str,
        config: Mapping[str, str] | None = None,
        protocol: WireProtocol = "netrpc",
    ) -> None:
        self._reactor = reactor
        self._hub = hub
        self._address = address
        self._config = config or {}
        self._protocol = protocol
        self._lock = DeferredLock()
        self._redial_timer: IDelayedCall | None = None
        self._stopped = False
        self.link: PluginLink | None = None  # for `get_info` and `check_health`

    async def start(self) -> None:
        """Raise LinkDown if the plugin is unreachable, or BrokerError if it rejects the config."""
        if self._hub.profile.redials_in_background:
            self._hub.publish_listeners.append(self._forward_message)
        async with self._lock:
            await self._connect_plugin()
        if not self._hub.profile.redials_in_background:
            self._hub.publish_listeners.append(self._forward_message)

    async def push_config(self, config: Mapping[str, str]) -> None:
        """Send `config` now and on each reconnect, as the Hub's admin page does."""
        self._config = config
        async with self._lock:
            await (self.link.configure(self._build_config()) if self.link else self._connect_plugin())

    async def drop_link(self) -> None:
        """Close the connection to simulate a network failure."""
        link, self.link = self.link, None
        if link is not None:
            await link.close()
        self._on_link_lost()

    async def stop(self) -> None:
        self._stopped = True
        if self._forward_message in self._hub.publish_listeners:
            self._hub.publish_listeners.remove(self._forward_message)
        if self._redial_timer is not None and self._redial_timer.active():
            self._redial_timer.cancel()
        await self.drop_link()

    def _build_config(self) -> Mapping[str, str]:
        if not self._hub.profile.authorizes_listings:
            return self._config
        slugs = {project.id: project.slug for project in self._hub.projects.values()}
        return {"project_slug_map": json.dumps(slugs), **self._config}

    async def _connect_plugin(self) -> PluginLink:
        link = None
        try:
            link = await dial_plugin(self._reactor, self._address, self._protocol, self._on_link_lost)
            await link.configure(self._build_config())
            if self._stopped:
                raise LinkDown("the Hub has stopped")
        except LinkDown, BrokerError:
            if link is not None:
                await link.close()
            self._on_link_lost()
            raise
        self.link = link
        return link

    def _on_link_lost(self) -> None:
        self.link = None
        is_redial_scheduled = self._redial_timer is not None and self._redial_timer.active()
        if self._hub.profile.redials_in_background and not (self._stopped or is_redial_scheduled):
            self._redial_timer = self._hub.clock.callLater(
                REDIAL_INTERVAL, lambda: Deferred.fromCoroutine(self._reconnect_plugin())
            )

    async def _reconnect_plugin(self) -> None:
        async with self._lock:
            with suppress(LinkDown, BrokerError):
                if self.link is None:
                    await self._connect_plugin()

    def _forward_message(self, topic: str, message: StructuredMessage) -> None:
        if len(self._lock.waiting) < MAX_QUEUED_MESSAGES:
            Deferred.fromCoroutine(self._publish_message(topic, message))

    async def _publish_message(self, topic: str, message: StructuredMessage) -> None:
        async with self._lock:
            if self.link is not None:
                try:
                    await self.link.publish(topic, message)
                    return
                except LinkDown, BrokerError:
                    await self.drop_link()
            if not (self._stopped or self._hub.profile.redials_in_background):
                with suppress(LinkDown, BrokerError):
                    await (await self._connect_plugin()).publish(topic, message)
