import time

import pytest
from twisted.internet.task import Clock

from bridge.auth.authenticator import Authenticator


@pytest.fixture
def clock():
    clock = Clock()
    clock.advance(int(time.time()))
    return clock


@pytest.fixture
def auth(clock):
    return Authenticator(clock)
