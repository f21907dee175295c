import pytest

from bridge.hubsim.dialer import Dialer
from bridge.hubsim.hub import Hub
from bridge.hubsim.profile import NEWER, OLDER
from plugin_rpc.broker import BrokerError, HealthStatus, PluginInfo
from plugin_rpc.errors import LinkDown
from plugin_rpc.port import open_plugin_port
from plugin_rpc.settings import PortSettings
from tests.support.reactor import call_in_reactor, reactor
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class Plugin:
    def __init__(self):
        self.configs, self.texts = [], []
        self.address = f"127.0.0.1:{reserve_port()}"

    def start(self):
        self.port = call_in_reactor(open_plugin_port, reactor, self, PortSettings(address=self.address))

    def stop(self):
        call_in_reactor(self.port.stop)

    async def configure(self, config, peer):
        if config["key"] == "bad":
            raise BrokerError("bad key")
        self.configs.append(config["key"])

    def publish(self, topic, message):
        self.texts.append(message.msg)

    def get_info(self):
        return PluginInfo()

    def get_health(self):
        return HealthStatus()

    def get_subscriptions(self):
        return []

    def on_link_changed(self, connected):
        pass


@pytest.fixture
def plugin():
    plugin = Plugin()
    plugin.start()
    yield plugin
    plugin.stop()


@pytest.fixture
def create_dialer(plugin):
    dialers = []

    def create_dialer(profile, protocol="netrpc"):
        hub = Hub(reactor, profile)
        agent = hub.add_agent(hub.add_project("demo"), "helper")
        dialers.append(Dialer(reactor, hub, plugin.address, {"key": "first"}, protocol))
        return dialers[-1], lambda text: call_in_reactor(agent.send_message, hub.admin, text)

    yield create_dialer
    for dialer in dialers:
        call_in_reactor(dialer.stop)


@pytest.mark.parametrize("protocol", ["netrpc", "grpc"])
def test_dialer_configures_plugin_and_publishes_in_order(plugin, create_dialer, protocol):
    dialer, send_message = create_dialer(OLDER, protocol)
    call_in_reactor(dialer.start)
    with pytest.raises(BrokerError, match="bad key"):
        call_in_reactor(dialer.push_config, {"key": "bad"})
    call_in_reactor(dialer.push_config, {"key": "second"})
    for number in range(20):
        send_message(str(number))
    wait_until(lambda: len(plugin.texts) == 20)
    assert (plugin.configs, plugin.texts) == (["first", "second"], [str(number) for number in range(20)])


def test_an_older_hub_redials_for_the_next_message(plugin, create_dialer):
    dialer, send_message = create_dialer(OLDER)
    call_in_reactor(dialer.start)
    plugin.stop()
    wait_until(lambda: dialer.link is None)
    plugin.start()
    assert plugin.configs == ["first"]
    send_message("hello")
    wait_until(lambda: plugin.texts == ["hello"])
    assert plugin.configs == ["first", "first"]


def test_newer_hub_redials_in_background(plugin, create_dialer):
    plugin.stop()
    dialer, _ = create_dialer(NEWER)
    with pytest.raises(LinkDown):
        call_in_reactor(dialer.start)
    plugin.start()
    wait_until(lambda: dialer.link)
    call_in_reactor(dialer.drop_link)
    wait_until(lambda: plugin.configs == ["first", "first"])
