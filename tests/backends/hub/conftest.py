import pytest
from twisted.logger import LogLevel, globalLogPublisher

from bridge.hubsim.profile import MIDDLE, NEWER, OLDER
from tests.support.hub_environment import HubEnvironment

SOURCES = {"all": ("stream", "publish"), "stream": ("stream",), "publish": ("publish",), "poll": ()}


@pytest.fixture(autouse=True)
def no_logged_failure():
    """Fail the test on an unhandled background failure, which Twisted only logs."""
    failures = []

    def record_failure(event):
        if event.get("log_level") is LogLevel.critical and "log_failure" in event:
            failures.append(event["log_failure"].getTraceback())

    globalLogPublisher.addObserver(record_failure)
    yield
    globalLogPublisher.removeObserver(record_failure)
    assert not failures, failures[0]


@pytest.fixture
def make_environment(tmp_path):
    environments = []

    def create_environment(*args, **kwargs):
        environments.append(HubEnvironment(tmp_path, *args, **kwargs))
        return environments[-1]

    yield create_environment
    for environment in environments:
        environment.kill_bridge()


@pytest.fixture(params=[OLDER, MIDDLE, NEWER], ids=lambda profile: profile.name)
def profile(request):
    return request.param


@pytest.fixture(params=SOURCES)
def sources(request):
    return SOURCES[request.param]


@pytest.fixture
def environment(make_environment, profile):
    return make_environment(profile)


@pytest.fixture
def any_environment(make_environment, profile, sources):
    """Each Hub version, with each combination of reply sources."""
    return make_environment(profile, sources)


@pytest.fixture
def older_environment(make_environment):
    return make_environment(OLDER)


@pytest.fixture
def newer_environment(make_environment):
    return make_environment(NEWER)
