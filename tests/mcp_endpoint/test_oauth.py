"""`/mcp` as an OAuth resource server, with a local issuer."""

import asyncio
import base64
import hashlib
import time
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest
from mcp.client.oauth import BrowserAuth

from bridge.config.snapshot import Oidc
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.mcp_client import post_tool_call, run_with_official_client

METADATA_PATH = "/.well-known/oauth-protected-resource/mcp"


@pytest.fixture
def issuer(server):
    with LocalIssuer() as issuer:
        mcp_section = Oidc(issuer=issuer.url, audience=f"{server.url}/mcp", required_scopes=("agents",))
        server.update_config(
            "auth", oidc=Oidc(issuer=issuer.url, audience=AUDIENCE), oidc_issuers=(mcp_section,)
        )
        del server.client.headers["x-api-key"]
        yield issuer


def post_token(server, token, **headers):
    headers["authorization"] = f"Bearer {token}"
    return post_tool_call(server.client, server.url, "list_agents", {}, headers)


def test_the_metadata_is_public_and_exists_only_with_an_issuer(server, issuer):
    assert server.client.get(server.url + METADATA_PATH).json() == {
        "resource": f"{server.url}/mcp",
        "resource_name": "scion-a2a-bridge",
        "authorization_servers": [issuer.url],
        "bearer_methods_supported": ["header"],
        "scopes_supported": ["agents"],
    }
    server.update_config("auth", oidc=Oidc(), oidc_issuers=())
    assert server.client.get(server.url + METADATA_PATH).status_code == 404


def test_challenges_name_the_metadata_and_the_scope(server, issuer):
    token = issuer.issue_token(aud=f"{server.url}/mcp", scope="agents")
    assert post_token(server, token).status_code == 200
    for response, status, error in (
        (server.client.post(f"{server.url}/mcp", params={"access_token": token}), 401, None),
        (post_token(server, issuer.issue_token(aud="another-service", scope="agents")), 401, "invalid_token"),
        (post_token(server, issuer.issue_token(exp=1)), 401, "invalid_token"),
        (post_token(server, issuer.issue_token(aud=f"{server.url}/mcp")), 403, "insufficient_scope"),
    ):
        error_parameter = f'error="{error}", ' if error else ""
        assert response.status_code == status
        assert response.headers["www-authenticate"].startswith(
            f'Bearer realm="a2a", {error_parameter}scope="agents", '
            f'resource_metadata="{server.url}{METADATA_PATH}"'
        )


def test_expired_tokens_are_exempt_from_the_failure_limit_only_if_correctly_signed(server, issuer):
    server.update_config("limits", auth_failures_per_minute=2)
    expired = [issuer.issue_token(exp=int(time.time()) - 100 - index) for index in range(4)]
    assert [post_token(server, token).status_code for token in expired] == [401] * 4
    # A key guess is counted although an expired token accompanies it.
    assert post_token(server, expired[0], **{"x-api-key": "guess"}).status_code == 401
    forged = expired[0].rpartition(".")[0] + "." + expired[1].rpartition(".")[2]
    assert [post_token(server, forged).status_code for _ in range(2)] == [401, 429]
    assert post_token(server, expired[0]).status_code == 401


def test_the_official_client_registers_and_logs_in_given_only_the_url(server, issuer):
    authorization = {}

    def exchange_code(form, headers):
        digest = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        assert (form["code"], digest.decode().rstrip("=")) == ("code", authorization["code_challenge"])
        token = issuer.issue_token(aud=form["resource"], scope=authorization["scope"])
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": 3600}

    issuer.metadata |= {
        "authorization_endpoint": f"{issuer.url}/authorize",
        "registration_endpoint": f"{issuer.url}/register",
        "response_types_supported": ["code"],
        "code_challenge_methods_supported": ["S256"],
    }
    issuer.routes["/token"] = exchange_code
    issuer.routes["/register"] = lambda form, headers: (
        201,
        {"client_id": "host", "token_endpoint_auth_method": "none"},
    )

    def approve_in_browser(url):
        location = httpx.get(url, trust_env=False).headers["location"]
        authorization.update(parse_qsl(urlsplit(location).query))
        redirect_query = {"code": "code", "state": authorization["state"]}
        httpx.get(authorization["redirect_uri"], params=redirect_query, trust_env=False)

    async def open_url(url):
        asyncio.get_running_loop().run_in_executor(None, approve_in_browser, url)

    async def run_scenario(host, call_tool):
        return await call_tool("send", agent="demo/echo", message="hi")

    sent = run_with_official_client(server.url, run_scenario, auth=BrowserAuth("test", open_url=open_url))
    assert server.backend.turns[0].caller.id == f"oidc:{issuer.url}#sub:alice"
    assert server.backend.turns[0].caller.forwarded_token is None
    a2a_headers = {"authorization": f"Bearer {issuer.issue_token()}"}
    assert server.call_method("GetTask", {"id": sent["taskId"]}, headers=a2a_headers)["id"] == sent["taskId"]
