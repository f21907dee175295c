import pytest

from bridge.app.local_agents import check_agent_paths
from bridge.backends.local.backend import LocalBackend
from bridge.config.errors import ConfigError
from bridge.config.live import LiveConfig
from bridge.config.loader import build_bootstrap
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.errors import AgentNotFound
from tests.support.reactor import call_in_reactor, reactor

AGENT = {"name": "coder", "command": ["true"]}


def build_snapshot(agent_changes=(), **sections):
    document = {"local_agents": [AGENT | dict(agent_changes)], **sections}
    return build_bootstrap(document, {"KEY": "model-key"}).snapshot


@pytest.mark.parametrize(
    ("agent_changes", "sections", "expected"),
    [
        ({}, {"projects": [{"slug": "local"}]}, "project local cannot be served"),
        ({}, {"state": {"database": "postgresql://db/state"}}, "agent_host.socket is required"),
        ({}, {"agent_host": {"socket": "a", "directory": "b"}}, "keep one"),
        ({"workspace_template": "a", "workspace_repository": "b"}, {}, "keep one"),
        ({}, {"local_agents": [AGENT, AGENT]}, "unique slug"),
        ({"command": []}, {}, "command: is required"),
        ({"instructions": "Be brief"}, {}, "unless driver is claude"),
        ({"driver": "claude", "denied_tools": ["bash"]}, {}, "is not a rule"),
        ({"approvals": {"edit": "operator"}}, {}, "admin.listen_address is set"),
        ({"sandbox": "off"}, {}, "one of bubblewrap, none"),
        ({"sandbox": "none", "wrapper": ["jail"]}, {}, "keep one"),
        ({"aprovals": {"edit": "deny"}}, {}, "did you mean"),
        ({"approvals": {"write": "deny"}}, {}, "is not a setting"),
        ({"env": {"HOME": "/root"}}, {}, "home_template"),
    ],
)
def test_invalid_settings_are_rejected(agent_changes, sections, expected):
    with pytest.raises(ConfigError, match=expected):
        build_snapshot(agent_changes, **sections)


@pytest.mark.parametrize("value", [None, "${EMPTY}"])
@pytest.mark.parametrize(
    "name", ["wrapper", "denied_tools", "max_cost_per_task", "max_daily_cost_per_caller"]
)
def test_a_restriction_with_no_value_is_rejected(name, value):
    with pytest.raises(ConfigError) as error:
        build_bootstrap({"local_agents": [AGENT | {"driver": "claude", name: value}]}, {"EMPTY": ""})
    assert error.value.key == f"local_agents[0].{name}"


def test_env_is_expanded_and_hidden_from_repr():
    snapshot = build_snapshot({"env": {"Model_Key": "${KEY}", "DEBUG": 1}})
    assert snapshot.local_agents[0].env == {"Model_Key": "model-key", "DEBUG": "1"}
    assert "model-key" not in repr(snapshot)


@pytest.mark.parametrize("setting", ["read_only_paths", "home_template", "workspace_template"])
@pytest.mark.parametrize("secret", ["database", "key_file", "config"])
def test_a_path_that_has_the_bridges_secrets_cannot_be_shared(tmp_path, setting, secret):
    (tmp_path / "link").symlink_to(tmp_path)
    state = {} if secret == "config" else {secret: str(tmp_path / "secret")}
    snapshot = build_snapshot({setting: str(tmp_path / "link")}, state=state)
    with pytest.raises(ConfigError, match="its callers could read"):
        check_agent_paths(snapshot, str(tmp_path / "secret") if secret == "config" else "")


@pytest.mark.parametrize("name", ["state.db.key", "state.db-wal", "state.db.admin-token", "account.json"])
def test_a_secret_that_no_setting_names_cannot_be_shared(tmp_path, monkeypatch, name):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", str(tmp_path / "account.json"))
    (tmp_path / name).touch()
    state = {"database": str(tmp_path / "state.db")}
    with pytest.raises(ConfigError, match="its callers could read"):
        check_agent_paths(build_snapshot({"read_only_paths": [str(tmp_path / name)]}, state=state), "")


@pytest.mark.parametrize("is_link", [False, True])
def test_the_directory_of_the_admin_token_cannot_be_shared(tmp_path, is_link):
    """The bridge replaces a link with the token, so the link's own directory has it."""
    if is_link:
        (tmp_path / "token").symlink_to(tmp_path.parent / "elsewhere")
    admin = {"listen_address": "127.0.0.1:0", "token_file": str(tmp_path / "token")}
    with pytest.raises(ConfigError, match="its callers could read"):
        check_agent_paths(build_snapshot({"read_only_paths": [str(tmp_path)]}, admin=admin), "")


def test_a_replica_needs_no_admin_listener_and_cannot_share_its_hosts_directory(tmp_path):
    sections = {
        "state": {"database": "postgresql://db/state"},
        "agent_host": {"directory": str(tmp_path / "a")},
    }
    check_agent_paths(build_snapshot(**sections), "")
    with pytest.raises(ConfigError, match="its callers could read"):
        check_agent_paths(build_snapshot({"read_only_paths": [str(tmp_path)]}, **sections), "")


def test_a_program_outside_the_sandbox_is_reported(tmp_path):
    (tmp_path / "agent").touch(0o755)
    with pytest.raises(ConfigError, match="read_only_paths: must list the directory"):
        check_agent_paths(build_snapshot({"command": [str(tmp_path / "agent")]}), "")


def test_a_hub_users_token_does_not_open_local_agents():
    snapshot, agent = build_snapshot(), AgentRef("local", "coder")
    backend = LocalBackend(reactor, LiveConfig(snapshot), None, None)
    hub_user = Caller("hub:1", "user@example.com")
    assert call_in_reactor(backend.list_agents, snapshot, Caller("key:a", "a"))
    assert call_in_reactor(backend.list_agents, snapshot, hub_user) == []
    with pytest.raises(AgentNotFound):
        call_in_reactor(backend.route_message, snapshot, hub_user, agent, None, context_chosen=False)
