import pytest
from twisted.internet.task import Clock
from twisted.logger import globalLogPublisher

from tests.support.grpc_harness import harness  # noqa: F401
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import serve_http


@pytest.fixture
def log_records():
    records = []
    globalLogPublisher.addObserver(records.append)
    yield records
    globalLogPublisher.removeObserver(records.append)


@pytest.fixture
def server(tmp_path, log_records):
    """A server on a fake clock, which `server.advance_clock` advances. A logged traceback fails the test."""
    clock = Clock()
    with serve_http(tmp_path, clock=clock) as server:
        server.advance_clock = lambda seconds: call_in_reactor(clock.pump, [0.25] * int(seconds * 4))
        yield server
    assert [record["log_failure"].getTraceback() for record in log_records if "log_failure" in record] == []
