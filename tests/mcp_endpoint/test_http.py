"""The transport's rules: methods, headers, Origin, request limits and authentication schemes."""

import subprocess
import sys
import threading
from functools import partial

import pytest
from twisted.internet.task import Clock

from bridge.protocol.caller import HubUser
from bridge.server.mcp import binding
from tests.support.hub_tokens import SIGNING_KEY, create_hub_jwt
from tests.support.mcp_client import VERSIONS, build_tool_call, parse_result, post_tool_call, read_result
from tests.support.server_harness import KEY

SEND = {"agent": "demo/echo", "message": "hi"}


@pytest.mark.parametrize("method", ["GET", "DELETE"])
def test_there_is_no_session_and_no_stream_to_get(server, method):
    response = server.client.request(method, f"{server.url}/mcp")
    assert (response.status_code, response.headers["allow"]) == (405, "POST")


@pytest.mark.parametrize(
    ("headers", "status", "code"),
    [
        ({"mcp-name": "get_task"}, 400, -32020),
        ({"mcp-method": "tools/list"}, 400, -32020),
        ({"content-type": "text/plain"}, 415, -32005),
    ],
)
def test_headers_that_contradict_the_body_are_rejected(server, headers, status, code):
    response = post_tool_call(server.client, server.url, "send", SEND, headers)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert server.backend.turns == []


@pytest.mark.parametrize("version", VERSIONS)
def test_only_the_servers_own_and_listed_origins_are_accepted(server, version):
    def get_status(origin):
        headers = {"origin": origin}
        return post_tool_call(server.client, server.url, "send", SEND, headers, version=version).status_code

    assert [get_status(origin) for origin in ("https://page.invalid", "null", server.url)] == [403, 403, 200]
    server.update_config("bridge", cors_origins=("https://page.invalid",))
    assert get_status("https://page.invalid") == 200
    preflight = server.client.options(f"{server.url}/mcp", headers={"origin": "https://page.invalid"})
    assert "Mcp-Method" in preflight.headers["access-control-allow-headers"]


@pytest.mark.parametrize(
    ("limit", "status"), [({"request_bytes": 500}, 413), ({"json_depth": 5}, 400), ({"json_values": 50}, 400)]
)
def test_the_request_limits_apply(server, limit, status):
    server.update_config("limits", **limit)
    arguments = SEND | {"data": {"a": [[[[[[1] * 500]]]]]}}
    assert post_tool_call(server.client, server.url, "send", arguments).status_code == status
    assert post_tool_call(server.client, server.url, "send", SEND).status_code == 200


@pytest.mark.parametrize(
    ("version", "message", "status", "code"),
    [
        ("2026-07-28", {"method": "resources/list"}, 404, -32601),
        ("2025-06-18", {"method": "resources/list"}, 200, -32601),
        ("2026-07-28", {"method": "tools/list", "params": {}}, 400, -32602),
        ("2025-06-18", {"method": "tools/call", "params": {}}, 200, -32602),
        ("2099-01-01", {"method": "tools/list"}, 400, -32022),
        ("2025-06-18", {"method": "tools/list", "id": None}, 400, -32600),
    ],
)
def test_protocol_errors_have_their_revisions_status(server, log_records, version, message, status, code):
    meta = {
        "io.modelcontextprotocol/protocolVersion": version,
        "io.modelcontextprotocol/clientCapabilities": {},
    }
    body = {"jsonrpc": "2.0", "id": 1, "params": {"_meta": meta}} | message
    headers = {"mcp-protocol-version": version, "mcp-method": message["method"]}
    response = server.client.post(f"{server.url}/mcp", json=body, headers=headers)
    assert (response.status_code, response.json()["error"]["code"]) == (status, code)
    assert [record["outcome"] for record in log_records if "outcome" in record] == ["INVALID_REQUEST"]


@pytest.mark.parametrize("version", ["2025-03-26", "2025-06-18", "2025-11-25"])
def test_the_handshake_needs_no_session(server, version):
    def post_message(**message):
        return server.client.post(f"{server.url}/mcp", json={"jsonrpc": "2.0"} | message)

    params = {"protocolVersion": version, "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    response = post_message(id=1, method="initialize", params=params)
    assert (
        response.json()["result"]["protocolVersion"] == version and "mcp-session-id" not in response.headers
    )
    assert post_message(method="notifications/initialized").status_code == 202
    assert len(post_message(id=2, method="tools/list").json()["result"]["tools"]) == 5


def test_a_client_that_accepts_no_stream_gets_json_despite_a_progress_token(server):
    headers, meta = {"accept": "application/json"}, {"progressToken": 1}
    response = post_tool_call(server.client, server.url, "send", SEND, headers, meta=meta)
    assert parse_result(response.json()["result"])["state"] == "completed"


def test_the_rate_limit_is_an_http_error(server):
    server.update_config("rate_limit", enabled=True, requests_per_sec=0.01, burst=1)
    first, second = (post_tool_call(server.client, server.url, "send", SEND) for _ in range(2))
    assert (first.status_code, second.status_code, "retry-after" in second.headers) == (200, 429, True)


@pytest.mark.parametrize(
    ("scheme", "headers", "caller_id"),
    [
        ("apiKey", {"x-api-key": KEY}, "key:alice"),
        ("bearer", {"authorization": f"Bearer {KEY}"}, "key:alice"),
        ("hubUAT", {"authorization": "Bearer scion_pat_1"}, "hub:1"),
        ("hubJWT", {"authorization": f"Bearer {create_hub_jwt(Clock(), exp=2**40)}"}, "hub:u1"),
        ("hubBearer", {"authorization": "Bearer opaque"}, "hub:1"),
    ],
)
def test_each_scheme_identifies_the_caller(server, monkeypatch, scheme, headers, caller_id):
    async def look_up_user(token):
        return HubUser("user@example.com", "1")

    server.hub_lookup = look_up_user
    monkeypatch.setattr(server.authenticator, "_hub_signing_key", lambda: SIGNING_KEY)
    server.update_config("auth", scheme=scheme)
    del server.client.headers["x-api-key"]
    rejected = post_tool_call(server.client, server.url, "send", SEND)
    assert rejected.status_code == 401 and "resource_metadata" not in rejected.headers["www-authenticate"]
    read_result(post_tool_call(server.client, server.url, "send", SEND, headers))
    assert [turn.caller.id for turn in server.backend.turns] == [caller_id]


def test_a_server_without_authentication_serves_programs_but_not_web_pages(server):
    server.update_config("auth", scheme="none", api_keys=())
    del server.client.headers["x-api-key"]
    statuses = [
        post_tool_call(server.client, server.url, "send", SEND, headers).status_code
        for headers in ({}, {"origin": "https://page.invalid"}, {"host": "page.invalid"})
    ]
    assert statuses == [200, 403, 403]


def test_other_requests_are_served_while_the_library_is_imported(server, monkeypatch):
    import_module, statuses = binding.import_module, []

    def import_after_a_request(name):
        assert threading.current_thread().name != "reactor"
        statuses.append(server.client.get(f"{server.url}/healthz").status_code)
        return import_module(name)

    monkeypatch.setattr(binding, "import_module", import_after_a_request)
    headers, body = build_tool_call("list_agents", {})
    for key, status in (("wrong", 401), (KEY, 200), (KEY, 200)):
        response = server.client.post(f"{server.url}/mcp", json=body, headers=headers | {"x-api-key": key})
        assert (response.status_code, statuses) == (status, [200] if key == KEY else [])


def test_discovery_does_not_wait_for_the_import_and_has_the_librarys_result(server, monkeypatch):
    import_module, is_released = binding.import_module, threading.Event()
    monkeypatch.setattr(binding, "import_module", lambda name: is_released.wait(60) and import_module(name))
    headers, body = build_tool_call("", {})
    body |= {"method": "server/discover", "params": {"_meta": body["params"]["_meta"]}}
    post_discover = partial(
        server.client.post,
        f"{server.url}/mcp",
        json=body,
        headers=headers | {"mcp-method": "server/discover"},
    )
    try:
        early_result = read_result(post_discover())
    finally:
        is_released.set()
    read_result(post_tool_call(server.client, server.url, "list_agents", {}))
    assert read_result(post_discover()) == early_result


@pytest.mark.slow
def test_the_server_starts_without_the_library():
    script = "import sys, bridge.app.application; print({'mcp', 'bridge.tools.results'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
