import pytest

from plugin_rpc.port import open_plugin_port
from plugin_rpc.settings import PortSettings
from tests.support.go_host import GoHost
from tests.support.reactor import call_in_reactor, reactor
from tests.support.recording_broker import RecordingBroker


@pytest.fixture
def broker():
    return RecordingBroker()


@pytest.fixture
def open_port(broker):
    ports = []

    def open_port(address="localhost:0", **settings):
        ports.append(
            call_in_reactor(open_plugin_port, reactor, broker, PortSettings(address=address, **settings))
        )
        return ports[-1]

    yield open_port
    for port in ports:
        call_in_reactor(port.stop)


@pytest.fixture
def go():
    with GoHost() as host:
        yield host
