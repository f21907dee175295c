import pytest
from twisted.logger import globalLogPublisher

from tests.support.binding_clients import BINDING_CLIENTS


@pytest.fixture(autouse=True)
def log_records():
    """Collects every log record. Fails the test if any record has a traceback."""
    records = []
    globalLogPublisher.addObserver(records.append)
    yield records
    globalLogPublisher.removeObserver(records.append)
    assert {record["log_failure"].getTraceback() for record in records if "log_failure" in record} == set()


@pytest.fixture(params=BINDING_CLIENTS, ids=str)
def binding_client(request):
    return request.param
