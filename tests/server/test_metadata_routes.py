"""Cards, health, metrics, authentication errors, CORS and single-agent mode."""

import pytest

from bridge.config.snapshot import AgentCard, CardSkill
from bridge.server.http import SingleAgent
from bridge.server.metadata_routes import MetadataRoutes
from bridge.tasks.backend import Readiness
from tests.support.core import AGENT
from tests.support.server_harness import KEY, build_send_params, get_state, serve_http

NO_CREDENTIAL = {"X-API-Key": ""}
CARD_PATH = "/.well-known/agent-card.json"


@pytest.mark.parametrize("end", ["", "/", CARD_PATH, "/.well-known/agent.json"])
def test_cards_are_served_at_each_path_and_only_the_root_card_is_public(server, end):
    root = server.client.get(server.url + end, headers=NO_CREDENTIAL)
    assert (root.json()["name"], root.headers["cache-control"]) == ("scion-a2a-bridge", "public, max-age=300")
    for url in (server.agent_url + end, server.agent_url.replace("projects", "groves") + end):
        card = server.client.get(url)
        assert (card.json()["name"], card.headers["cache-control"]) == ("echo", "private, max-age=300")
        assert server.client.get(url, headers=NO_CREDENTIAL).status_code == 401


def test_conditional_get_returns_304_until_the_card_changes(server):
    url = server.agent_url + CARD_PATH
    first = server.client.head(url)
    assert first.content == b"" and int(first.headers["content-length"]) == len(
        server.client.get(url).content
    )
    conditions = {"If-None-Match": first.headers["etag"], "If-Modified-Since": first.headers["last-modified"]}
    for expected in (304, 200):
        for name, value in conditions.items():
            assert server.client.get(url, headers={name: value}).status_code == expected
        server.advance_clock(1)
        server.update_config("bridge", external_url="https://a2a.example.com")


def test_the_directory_lists_addresses_that_serve_cards(server):
    assert server.client.get(f"{server.url}/agents", headers=NO_CREDENTIAL).status_code == 401
    [agent] = server.client.get(f"{server.url}/agents").json()["agents"]
    assert server.client.get(agent["url"]).json()["name"] == agent["name"] == "echo"


def test_health_routes_skip_authentication_and_rate_limit(server):
    server.update_config("rate_limit", enabled=True, burst=1)

    def get_probe_result(path):
        response = server.client.get(server.url + path, headers=NO_CREDENTIAL)
        return response.status_code, response.json()

    assert get_probe_result("/healthz") == (200, {"status": "ok"})
    assert get_probe_result("/livez") == (200, {"status": "live"})
    assert get_probe_result("/readyz") == (200, {"database": "ok", "status": "ready"})
    server.readiness = Readiness(False, {"broker": "waiting"})
    assert get_probe_result("/readyz") == (503, {"broker": "waiting", "status": "not_ready"})


def test_metrics_need_a_credential_and_have_bounded_labels(server):
    assert server.client.get(f"{server.url}/metrics", headers=NO_CREDENTIAL).status_code == 401
    server.call_method("ListTasks")
    assert server.client.request("PATCH", f"{server.url}/anything").status_code == 404
    text = server.client.get(f"{server.url}/metrics").text
    assert 'a2a_bridge_requests_total{method="POST /jsonrpc",status="200"} 1.0' in text
    assert 'a2a_bridge_request_duration_seconds_count{method="OTHER /other"} 1.0' in text


def test_every_metadata_route_has_a_metrics_label(server):
    for route in MetadataRoutes._site.url_map.iter_rules():
        status = server.client.get(server.url + route.rule).status_code
        assert server.get_metric("requests_total", method="GET /other", status=str(status)) is None, (
            route.rule
        )


def test_405_response_lists_the_allowed_methods(server):
    for method, url, allowed in (
        ("GET", f"{server.agent_url}/jsonrpc", "POST"),
        ("GET", f"{server.agent_url}/rest/tasks/1:cancel", "POST"),
        ("POST", f"{server.url}/healthz", "GET, HEAD"),
    ):
        response = server.client.request(method, url)
        assert (response.status_code, response.headers["allow"]) == (405, allowed)


def test_401_and_429_set_headers_and_are_audited(server, log_records):
    response = server.post_rpc(
        "SendMessage", build_send_params("private words"), headers={"X-API-Key": "a-wrong-key"}
    )
    assert (response.status_code, response.json()["id"], response.json()["error"]["code"]) == (
        401,
        None,
        -32600,
    )
    assert "Bearer" in response.headers["www-authenticate"]
    server.update_config("rate_limit", enabled=True, burst=1, requests_per_sec=0.5)
    server.call_method("ListTasks")
    limited = server.post_rpc("ListTasks")
    assert (limited.status_code, limited.headers["retry-after"]) == (429, "2")
    lines = [
        (entry["who"], entry["outcome"], entry["request_id"]) for entry in log_records if "outcome" in entry
    ]
    assert lines[0] == ("127.0.0.1", "UNAUTHENTICATED", response.headers["x-request-id"])
    assert lines[1][1] == "LIMIT_EXCEEDED"
    assert not any(secret in repr(log_records) for secret in (KEY, "a-wrong-key", "private words"))


def test_cors_is_off_until_an_origin_is_listed(server):
    origin_header = {"Origin": "https://app.example.com"}
    assert "access-control-allow-origin" not in server.post_rpc("ListTasks", headers=origin_header).headers
    server.update_config("bridge", cors_origins=("https://App.example.com/",))
    preflight = server.client.options(f"{server.agent_url}/jsonrpc", headers=origin_header | NO_CREDENTIAL)
    assert preflight.status_code == 204 and "X-API-Key" in preflight.headers["access-control-allow-headers"]
    response = server.post_rpc("ListTasks", headers=origin_header | NO_CREDENTIAL)
    assert response.headers["access-control-allow-origin"] == origin_header["Origin"]
    other = server.post_rpc("ListTasks", headers={"Origin": "https://other.example.com"})
    assert "access-control-allow-origin" not in other.headers


def test_anonymous_server_rejects_cross_origin_requests(server):
    server.update_config("auth", scheme="none", api_keys=())
    for headers in (
        {"Host": "rebound.example.com"},
        {"Origin": "https://page.example.com"},
        {"Origin": "null"},
        {"Content-Type": "text/plain"},
        {"Content-Type": "application/x-www-form-urlencoded"},
        {"Content-Type": ""},
    ):
        assert "error" in server.post_rpc("SendMessage", build_send_params("hi"), headers=headers).json()
    assert server.backend.turns == []
    for host in ("localhost:1", "[::1]:1", "127.0.0.1"):
        assert (
            get_state(
                server.call_method("SendMessage", build_send_params("hi"), headers={"Host": host})["task"]
            )
            == "COMPLETED"
        )


def test_single_agent_mode_serves_a_public_card_and_a2a_paths(tmp_path):
    with serve_http(tmp_path, single_agent=SingleAgent(AGENT)) as server:
        card = server.client.get(server.url + CARD_PATH, headers=NO_CREDENTIAL).json()
        urls = {entry["protocolBinding"]: entry["url"] for entry in card["supportedInterfaces"]}
        assert urls == {"JSONRPC": f"{server.url}/a2a/jsonrpc", "HTTP+JSON": f"{server.url}/a2a/rest"}
        task = server.call_method("SendMessage", build_send_params("hi"))["task"]
        assert server.client.get(f"{urls['HTTP+JSON']}/tasks/{task['id']}").json() == task
        assert server.post_rpc("ListTasks", headers=NO_CREDENTIAL).status_code == 401
        for path in ("/projects/demo/agents/echo", "/agents", "/.well-known/jwks.json"):
            assert server.client.get(server.url + path).status_code == 404


def test_card_only_server_rejects_operations(tmp_path):
    with serve_http(tmp_path, single_agent=SingleAgent(AGENT, card_only=True)) as server:
        assert server.client.get(server.url + CARD_PATH).json()["preferredTransport"] == "GRPC"
        assert server.post_rpc("ListTasks").status_code == 404
        assert server.client.get(f"{server.agent_url}/rest/tasks").status_code == 404


def test_card_is_served_under_each_url_that_it_lists(server):
    server.update_config("bridge", external_url=server.url)
    card = server.client.get(server.agent_url).json()
    interfaces = card["supportedInterfaces"]
    assert {entry["url"] for entry in interfaces if entry["protocolBinding"] == "JSONRPC"} == {
        server.agent_url
    }
    for url in {entry["url"] for entry in interfaces} | {f"{server.agent_url}/jsonrpc"}:
        assert server.client.get(url + CARD_PATH).json() == card
        assert server.client.get(url + CARD_PATH, headers=NO_CREDENTIAL).status_code == 401


def test_card_settings_apply_only_to_their_agent_and_do_not_open_calls(server):
    settings = AgentCard(
        agent="demo/echo", description="Echoes", skills=(CardSkill(id="repeat"),), public=True
    )
    server.update_config("cards", agents=(settings, AgentCard(agent="unexposed/echo", public=True)))
    card = server.client.get(server.agent_url, headers=NO_CREDENTIAL).json()
    assert (card["description"], [skill["id"] for skill in card["skills"]]) == ("Echoes", ["repeat"])
    assert server.client.get(f"{server.url}/agents").json()["agents"][0]["description"] == "Echoes"
    for path in ("demo/agents/other", "unexposed/agents/echo", "demo/agents/echo/rest/extendedAgentCard"):
        assert server.client.get(f"{server.url}/projects/{path}", headers=NO_CREDENTIAL).status_code == 401


@pytest.mark.parametrize("path", [CARD_PATH, f"/a2a/jsonrpc{CARD_PATH}"])
def test_single_agent_on_a_wildcard_address_serves_no_loopback_card_to_other_hosts(tmp_path, path):
    with serve_http(tmp_path, single_agent=SingleAgent(AGENT)) as server:
        server.update_config("bridge", listen_address="0.0.0.0:1", external_url="http://localhost:1")
        assert server.client.get(server.url + path, headers=NO_CREDENTIAL).status_code == 200
        response = server.client.get(server.url + path, headers={"Host": "agent.example.com"})
        assert response.status_code == 503 and "publicHost" in response.text
