"""The bridge as the Hub's message-broker plugin."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress

import msgspec

from bridge import __version__
from bridge.backends.hub.backend import HubBackend
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.overlay import list_changed_keys
from bridge.protocol.errors import A2AError
from bridge.tasks.audit import write_audit_log
from plugin_rpc.broker import BrokerError, HealthStatus, Peer, PluginInfo, StructuredMessage

_TOPIC_ROOTS = ("scion.project.", "scion.grove.")
_MAX_ID_CHARACTERS = 128


class HubBroker:
    """`apply_overlay` applies pushed settings. Any result of `list_health_issues` degrades the health status.

    The results of `list_health_notes` are added to the health message without changing the status.
    """

    def __init__(
        self,
        backend: HubBackend,
        live: LiveConfig,
        apply_overlay: Callable[[Mapping[str, str]], Awaitable[object]],
        list_health_issues: Callable[[], Sequence[str]],
        on_link: Callable[[bool], object],
        list_health_notes: Callable[[], Sequence[str]] = tuple,
    ) -> None:
        self._backend = backend
        self._live = live
        self._apply_overlay = apply_overlay
        self._list_health_issues = list_health_issues
        self._on_link = on_link
        self._list_health_notes = list_health_notes
        self._is_configured = False
        self._slug_map = ""

    async def configure(self, config: Mapping[str, str], peer: Peer) -> None:
        previous = self._live.current
        try:
            await self._apply_overlay(config)
        except (ConfigError, A2AError) as error:
            write_audit_log(peer.identity, "configure", "rejected", address=peer.address, reason=str(error))
            raise BrokerError(str(error)) from None
        self._is_configured = True
        changed_keys = list_changed_keys(previous, self._live.current)
        slug_map = config.get("project_slug_map", "")
        if slug_map and slug_map != self._slug_map:
            self._slug_map = slug_map
            changed_keys.append("project_slug_map")
        write_audit_log(
            peer.identity, "configure", "applied", address=peer.address, changed_keys=changed_keys
        )
        with suppress(msgspec.DecodeError, A2AError):
            slugs = msgspec.json.decode(slug_map, type=dict[str, str])
            await self._backend.project_ids.store_project_ids(slugs)

    def publish(self, topic: str, message: StructuredMessage) -> None:
        # The user segment of a topic can be empty or contain dots.
        is_user_topic = topic.startswith(_TOPIC_ROOTS) and topic.split(".", 4)[3:4] == ["user"]
        if (
            is_user_topic
            and message.sender.startswith("agent:")
            and 0 < len(message.sender_id) <= _MAX_ID_CHARACTERS
        ):
            self._backend.on_publish(message)

    def get_info(self) -> PluginInfo:
        # A channel id would divert that channel's messages from the Hub's own chat.
        return PluginInfo(name="scion-a2a-bridge", version=__version__, capabilities=("a2a-bridge",))

    def get_health(self) -> HealthStatus:
        config = self._live.current
        health_issues = list(self._list_health_issues())
        if not self._is_configured:
            health_issues.append("The Hub has not sent its settings yet")
        details = {
            "auth_scheme": config.auth.scheme,
            "external_url": config.bridge.external_url,
            "exposed_projects": str(len(config.projects)),
        }
        if config.bridge.provider.organization:
            details["provider_org"] = config.bridge.provider.organization
        return HealthStatus(
            status="degraded" if health_issues else "healthy",
            message="; ".join(
                [*(health_issues or ["The A2A bridge is serving"]), *self._list_health_notes()]
            ),
            details=details,
        )

    def get_subscriptions(self) -> Sequence[str]:
        return [f"{root}*.user.*.messages" for root in _TOPIC_ROOTS]

    def on_link_changed(self, connected: bool) -> None:
        self._backend.on_link_changed(connected)
        self._on_link(connected)
