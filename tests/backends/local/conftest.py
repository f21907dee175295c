import pytest

from tests.support.local_agents import LocalBridge, build_scripted_agent


@pytest.fixture(scope="package")
def bridge(tmp_path_factory):
    """One bridge for the tests that do not stop it."""
    template = tmp_path_factory.mktemp("template")
    (template / "README").write_text("from the template")
    agents = [
        build_scripted_agent(
            env={"MODEL_KEY": "model-key-value"},
            workspace_template=str(template),
            approvals={"think": "allow"},
        ),
        build_scripted_agent("single", max_processes=1, approval_timeout="1s"),
        build_scripted_agent("transient", idle_timeout="0s"),
        build_scripted_agent("budgeted", max_cost_per_task=1, max_daily_cost_per_caller=2),
        build_scripted_agent("keyless", env={"NO_CREDENTIAL": "1"}),
    ]
    process = LocalBridge(tmp_path_factory.mktemp("local"), agents)
    try:
        yield process.start()
    finally:
        process.close()
    assert "traceback" not in process.log.lower(), process.log


@pytest.fixture
def new_local_bridge(tmp_path):
    bridges = []

    def create_bridge(*agents, **overrides):
        bridges.append(LocalBridge(tmp_path, list(agents) or [build_scripted_agent()], **overrides))
        return bridges[-1]

    yield create_bridge
    for process in bridges:
        process.close()
    for process in bridges:
        assert not process.process or "traceback" not in process.log.lower(), process.log
