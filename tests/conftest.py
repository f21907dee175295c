import os

import pytest

from tests.support import reactor  # noqa: F401  Klein would otherwise install the default reactor on import
from tests.support.sockets import reserve_port

# Neither a test nor its child processes may use the machine's proxy or Google Cloud settings.
for name in list(os.environ):
    if name.lower().endswith("_proxy") or name.startswith(("SCION_", "GCE_METADATA_")):
        del os.environ[name]
# google-auth reads these on import. Its default is the real metadata server.
os.environ |= dict.fromkeys(
    ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), f"127.0.0.1:{reserve_port()}"
)


def pytest_itemcollected(item):
    if "postgres" in item.fixturenames:
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def postgres():
    from tests.support.postgres import PostgresServer

    server = PostgresServer()
    yield server
    server.destroy_cluster()


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.slow)])
def database(request, tmp_path):
    """A new, empty `state.database` on each engine."""
    if request.param == "sqlite":
        return str(tmp_path / "state.db")
    return request.getfixturevalue("postgres").create_database()


@pytest.fixture
def new_hub():
    """A factory of `SimulatedHub`s, which are stopped at teardown."""
    from tests.support.bridge import SimulatedHub

    hubs = []

    def create_hub(*args, **kwargs):
        hubs.append(SimulatedHub(*args, **kwargs))
        return hubs[-1]

    yield create_hub
    for hub in hubs:
        hub.stop()


@pytest.fixture
def new_bridge(tmp_path):
    """A factory of `BridgeProcess`es with YAML section overrides. Teardown fails on a logged traceback."""
    from tests.support.bridge import BridgeProcess, merge_settings

    bridges = []

    def create_bridge(hub, /, *, start=True, arguments=(), env=None, **overrides):
        settings = merge_settings(hub.build_settings(tmp_path), overrides)
        bridges.append(
            BridgeProcess(tmp_path, settings, name=f"bridge{len(bridges)}", arguments=arguments, env=env)
        )
        return bridges[-1].start() if start else bridges[-1]

    yield create_bridge
    for bridge in bridges:
        bridge.close()
    for bridge in bridges:
        assert not bridge.process or "traceback" not in bridge.log.lower(), bridge.log
