"""`check` finds what would keep the admin listener from starting."""

import socket

import pytest
from msgspec.structs import replace

from bridge.app.admin_check import check_admin_listener
from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from tests.support.installation import run_command  # noqa: F401


@pytest.mark.parametrize(
    ("settings", "expected_key"),
    [
        ("tls: {cert: missing.crt, key: missing.key}", "admin.tls.cert"),
        ("metrics_token_file: missing", "admin.metrics_token_file"),
        ("token_file: bridge.yaml/token", "admin.token_file"),
        (
            "oidc: {issuer: 'https://id.example', client_id: c, client_secret_file: missing, viewer: {a: b}}",
            "admin.oidc.client_secret_file",
        ),
    ],
)
def test_unusable_file_is_named(tmp_path, monkeypatch, settings, expected_key):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "bridge.yaml").write_text(f"admin: {{listen_address: '127.0.0.1:0', {settings}}}")
    snapshot = load_config(tmp_path / "bridge.yaml", {}).snapshot
    snapshot = replace(snapshot, state=replace(snapshot.state, database=str(tmp_path / "state.db")))
    with pytest.raises(ConfigError) as raised:
        check_admin_listener(None, snapshot)
    assert raised.value.key == expected_key


@pytest.mark.slow
def test_port_in_use_fails_unless_the_bridge_has_it(new_hub, new_admin, run_command):  # noqa: F811
    bridge = new_admin(new_hub()).bridge
    assert "admin: the running bridge answers" in run_command("check", "--config", bridge.config_path)
    bridge.stop()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        bridge.write_config(admin={"listen_address": f"127.0.0.1:{listener.getsockname()[1]}"})
        output = run_command("check", "--config", bridge.config_path, status=1)
    assert "admin.listen_address: cannot listen on" in output
