"""Fixtures for tests of the client and its commands."""

from contextlib import ExitStack, closing

import pytest
from twisted.internet.task import Clock

from bridge.client.client import Client
from bridge.client.options import ClientOptions
from tests.support import sdk_agents
from tests.support.reactor import call_in_reactor, reactor
from tests.support.stub_servers import Issuer, StubServer


@pytest.fixture
def cleanup():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def make_client(cleanup):
    def create_client(*origins, clock=None, **options):
        client = Client(reactor, ClientOptions(credential_origins=" ".join(origins), **options), clock)
        cleanup.callback(call_in_reactor, client.close)
        return client

    return create_client


@pytest.fixture
def clock():
    return Clock()


@pytest.fixture
def stub(cleanup):
    return cleanup.enter_context(closing(StubServer()))


@pytest.fixture
def other_stub(cleanup):
    return cleanup.enter_context(closing(StubServer()))


@pytest.fixture
def issuer(cleanup):
    return cleanup.enter_context(closing(Issuer()))


@pytest.fixture(scope="session")
def sdk_agent():
    """A function that returns the URL of the named SDK's agent, which it starts on first use."""
    urls = {}
    with ExitStack() as stack:

        def get_url(name):
            if name not in urls:
                urls[name] = stack.enter_context(getattr(sdk_agents, f"start_{name}")())
            return urls[name]

        yield get_url


@pytest.fixture
def url(sdk_agent):
    return sdk_agent("python_1")
