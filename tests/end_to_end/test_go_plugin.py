"""The real command under a host built on the real go-plugin."""

import httpx
import pytest

from tests.support.bridge import API_KEY, COMMAND, get_answer_text
from tests.support.go_host import GoHost
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run builds the host


@pytest.mark.parametrize("protocol", ["netrpc", "grpc"])
def test_host_connects_to_and_configures_the_bridge(new_hub, new_bridge, protocol):
    bridge = new_bridge(new_hub(), auth={"api_key": ""})
    assert bridge.http.get(f"{bridge.url}/readyz").status_code == 503
    with GoHost() as go:
        host = go.dial_plugin(bridge.plugin_address, protocol)
        host("configure", config={"api_key": "pushed" + API_KEY, "external_url": "https://a2a.example.com"})
        assert host("info")["Name"] == "scion-a2a-bridge"
        assert host("health")["Status"] == "healthy"
        assert bridge.http.get(f"{bridge.url}/readyz").json()["status"] == "ready"
    assert get_answer_text(bridge.send_message("hi", headers={"X-API-Key": "pushed" + API_KEY})) == "echo: hi"


@pytest.mark.parametrize(("protocol", "auto_mtls"), [("netrpc", False), ("grpc", True)])
def test_host_launches_the_bridge_without_arguments(new_hub, new_bridge, tmp_path, protocol, auto_mtls):
    port = reserve_port()
    bridge = new_bridge(
        new_hub(), start=False, bridge={"listen_address": f"127.0.0.1:{port}"}, plugin={"protocol": protocol}
    )
    (tmp_path / ".scion").mkdir()
    bridge.config_path = tmp_path / ".scion/scion-a2a-bridge.yaml"
    bridge.write_config()
    bridge.url = f"http://127.0.0.1:{port}"
    with GoHost() as go:
        host = go.launch_plugin(["env", f"HOME={tmp_path}", COMMAND], protocol, auto_mtls=auto_mtls)
        host("configure", config={})

        def is_ready():
            try:
                return bridge.http.get(f"{bridge.url}/readyz").is_success
            except httpx.ConnectError:
                return False

        wait_until(is_ready)
        assert get_answer_text(bridge.send_message("hi")) == "echo: hi"
        assert host("kill") == 0
