import pytest

from tests.support.claude_service import machine  # noqa: F401
from tests.support.claude_session import Machine
from tests.support.mock_model import MockModel


@pytest.fixture(scope="module")
def model():
    mock = MockModel()
    yield mock
    mock.close()


@pytest.fixture(scope="module")
def create_machine(model, tmp_path_factory):
    return lambda: Machine(tmp_path_factory.mktemp("machine"), model)


@pytest.fixture
def serve_session(session):
    """Runs /a2a-serve in the module's shared session, for one test."""
    yield lambda flags="": session.run_prompt(f"/a2a-serve {flags}")
    session.run_prompt("/a2a-stop")
