"""The message-broker plugin interface and its value types, independent of the wire protocol."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol


class BrokerError(Exception):
    """An error whose message is sent to the Hub, so it must not contain secrets."""


@dataclass(frozen=True, slots=True, kw_only=True)
class Conversation:
    surface: str = ""
    external_ref: str = ""
    parent_ref: str = ""
    display_name: str = ""


@dataclass(frozen=True, slots=True, kw_only=True)
class StructuredMessage:
    """A Hub message. Hubs differ in the fields they have, and any field may be left unset."""

    version: int = 0
    timestamp: str = ""
    sender: str = ""
    sender_id: str = ""
    recipient: str = ""
    recipient_id: str = ""
    recipients: str = ""
    msg: str = ""
    type: str = ""
    plain: bool = False
    raw: bool = False
    urgent: bool = False
    broadcasted: bool = False
    observer_only: bool = False
    status: str = ""
    attachments: tuple[str, ...] = ()
    metadata: Mapping[str, str] = field(default_factory=dict)
    channel: str = ""
    thread_id: str = ""
    visibility: str = ""
    conversation_id: str = ""
    delivery_text: str = ""
    conversation: Conversation | None = None


@dataclass(frozen=True, slots=True, kw_only=True)
class PluginInfo:
    name: str = ""
    version: str = ""
    min_scion_version: str = ""
    channel_id: str = ""
    capabilities: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True, kw_only=True)
class HealthStatus:
    status: Literal["healthy", "degraded", "unhealthy"] = "healthy"
    message: str = ""
    details: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Peer:
    """The sender of a call, for the audit log."""

    identity: str
    """`user:NAME`, `certificate:SUBJECT`, `token:ACCOUNT`, `remote` or `launching host`."""
    address: str = ""


class Broker(Protocol):
    """The plugin's behaviour. Every method is called on the reactor's thread and must not block.

    The Hub's Subscribe, Unsubscribe and Close calls do not affect what it publishes, so the port
    handles them without calling the broker.
    """

    async def configure(self, config: Mapping[str, str], peer: Peer) -> None:
        """Apply the Hub's `config`, or raise BrokerError.

        Runs as a Twisted coroutine. Calls are serialized in arrival order; there can be zero or more.
        """

    def publish(self, topic: str, message: StructuredMessage) -> None:
        """Handle `message`, whether or not `topic` matches a subscription.

        The Hub blocks on this call and resends the message on failure, so an exception
        is logged and reported to the Hub as success.
        """

    def get_info(self) -> PluginInfo: ...

    def get_health(self) -> HealthStatus: ...

    def get_subscriptions(self) -> Sequence[str]:
        """The topic patterns to request from a Hub that offers host callbacks. Read after each Configure."""

    def on_link_changed(self, connected: bool) -> None:
        """`connected` is True at a Hub's first broker call, False when the last such connection closes."""
