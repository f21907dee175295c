"""A Broker that records its calls, and a message with every field set."""

from plugin_rpc.broker import BrokerError, Conversation, HealthStatus, PluginInfo, StructuredMessage

INFO = PluginInfo(
    name="recorder", version="1.2", min_scion_version="0.1", channel_id="c", capabilities=("a",)
)
HEALTH = HealthStatus(status="degraded", message="warming up ☕", details={"projects": "2", "empty": ""})
FULL_MESSAGE = StructuredMessage(
    version=-3,
    timestamp="2026-01-02T03:04:05Z",
    sender="agent:writer",
    sender_id="sender id",
    recipient="user:someone",
    recipient_id="recipient id",
    recipients="a,b",
    msg="héllo\n\x00🙂",
    type="instruction",
    plain=True,
    raw=True,
    urgent=True,
    broadcasted=True,
    observer_only=True,
    status="COMPLETED",
    attachments=("one", ""),
    metadata={"Msg": "a key that looks like a field", "": ""},
    channel="web",
    thread_id="thread",
    visibility="normal",
    conversation_id="conversation",
    delivery_text="delivered",
    conversation=Conversation(surface="s", external_ref="e", parent_ref="p", display_name="d"),
)


class RecordingBroker:
    def __init__(self):
        self.configs = []
        self.peers = []
        self.published = []
        self.link_changes = []
        self.patterns = ["scion.project.*.user.*.messages"]
        self.configure_blocker = None

    async def configure(self, config, peer):
        self.peers.append(peer)
        self.configs.append(dict(config))
        if self.configure_blocker is not None:
            blocker, self.configure_blocker = self.configure_blocker, None
            await blocker
        if "refuse" in config:
            raise BrokerError(config["refuse"])
        if "crash" in config:
            raise RuntimeError(config["crash"])

    def publish(self, topic, message):
        if topic == "crash":
            raise RuntimeError("a bug in the broker")
        self.published.append((topic, message))

    def get_info(self):
        return INFO

    def get_health(self):
        return HEALTH

    def get_subscriptions(self):
        return self.patterns

    def on_link_changed(self, connected):
        self.link_changes.append(connected)
