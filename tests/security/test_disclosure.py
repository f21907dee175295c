"""Metrics and cards disclose nothing to a caller that is not authorized to read it."""

import pytest

from tests.support.hub_users import add_user, issue_user_token

pytestmark = pytest.mark.slow


def test_metrics_name_only_the_projects_that_a_key_can_use(new_hub, new_bridge):
    agents_by_key = {"partner": ["other/agent"], "member": ["demo/helper"], "prometheus": []}
    api_keys = [{"name": name, "key": name, "agents": agents} for name, agents in agents_by_key.items()]
    bridge = new_bridge(new_hub(), auth={"api_keys": api_keys})
    bridge.send_message("hi")
    for key, is_project_visible in (("partner", False), ("member", True), ("prometheus", True)):
        text = bridge.http.get(f"{bridge.url}/metrics", headers={"X-API-Key": key}).text
        assert "a2a_bridge_build_info" in text and ("demo" in text) == is_project_visible, key


def test_metrics_name_no_project_to_a_hub_user(new_hub, new_bridge):
    hub = new_hub()
    user = add_user(hub, "ada")
    bridge = new_bridge(hub, auth={"scheme": "hubUAT", "api_keys": [{"name": "admin", "key": "admin"}]})
    bridge.send_message("hi", headers={"X-API-Key": "admin"})
    token = issue_user_token(hub, user, hub.project)
    text = bridge.http.get(f"{bridge.url}/metrics", headers={"X-API-Key": token}).text
    assert "a2a_bridge_build_info" in text and "demo" not in text


def test_card_with_loopback_url_is_not_served_to_remote_client(new_hub, new_bridge):
    hub = new_hub()
    bridge = new_bridge(hub)
    card_url, remote_headers = (
        f"{bridge.get_agent_url()}/.well-known/agent-card.json",
        {"Host": "a2a.example"},
    )
    assert bridge.http.get(card_url).status_code == 200
    response = bridge.http.get(card_url, headers=remote_headers)
    assert response.status_code == 503 and "bridge.external_url" in response.text
    hub.dial_bridge(bridge, {"external_url": "http://localhost:8443"}, "grpc")
    assert bridge.http.get(card_url, headers=remote_headers).status_code == 200
