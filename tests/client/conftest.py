import threading

import pytest

from bridge.http.response_stream import ResponseStream
from tests.support.client_fixtures import (  # noqa: F401
    cleanup,
    clock,
    issuer,
    make_client,
    other_stub,
    sdk_agent,
    stub,
    url,
)


@pytest.fixture
def body_read_started(monkeypatch):
    """An event that is set when the client has received response headers and starts to read the body."""
    event, read_chunks = threading.Event(), ResponseStream.read_chunks
    monkeypatch.setattr(ResponseStream, "read_chunks", lambda *args: event.set() or read_chunks(*args))
    return event
