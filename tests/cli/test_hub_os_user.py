"""`init` and `check` with a Hub that runs as another OS user."""

import os

import pytest
import yaml

from tests.support.os_users import NOBODY_UID, forward_as_user

pytestmark = pytest.mark.slow


def test_check_fails_until_the_hubs_os_user_is_allowed(new_hub, new_bridge, run_command, tmp_path):
    hub = new_hub()
    with forward_as_user(NOBODY_UID, hub.server.url.removeprefix("http://")) as address:
        bridge = new_bridge(hub, start=False, hub={"endpoint": f"http://{address}"})

        def run_check(allowed_users, status):
            bridge.write_config(plugin={"allowed_users": allowed_users})
            return run_command("check", "--config", bridge.config_path, status=status)

        bridge.write_config()
        output = run_command("check", "--config", bridge.config_path, status=1)
        assert "FAIL  plugin port: rejects OS user nobody" in output
        assert "Add nobody to plugin.allowed_users" in output
        assert "ok    plugin port: accepts OS user nobody" in run_check(["nobody"], 0)
        assert "note  plugin port: rejects OS user nobody" in run_check(["root"], 0)
        assert run_check(["no-such-user"], 1).count("has no OS user 'no-such-user'") == 1

        (tmp_path / "state.db").touch()
        os.chown(tmp_path / "state.db", NOBODY_UID, -1)
        assert "ok    plugin port: accepts OS user nobody" in run_check([], 0)


def test_init_writes_the_hubs_os_user_or_names_the_setting(run_command, tmp_path):
    assert "--hub-os-user: this machine has no" in run_command(
        "init", "--hub-os-user", "no-such-user", status=1
    )
    run_command("init", "--hub-os-user", "nobody")
    document = yaml.safe_load((tmp_path / "scion-a2a-bridge.yaml").read_text())
    assert document["plugin"] == {"allowed_users": ["nobody"]}
    assert "plugin.allowed_users" in run_command("init", "--config", "second.yaml")
