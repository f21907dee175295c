"""No caller's credential, other origin or lesser role gets into the admin listener."""

import base64
import json
import stat
from hashlib import sha256
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest

from bridge.admin.api import ROUTES
from bridge.admin.sessions import SESSION_KEY_HEADER
from bridge.admin.site import MAX_BODY_BYTES
from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from tests.support.bridge import API_KEY
from tests.support.certificates import CertificateAuthority
from tests.support.issuer import AUDIENCE, LocalIssuer

# A valid request for each route that needs more than the viewer role.
CONTENT_REQUESTS = {path: {"id": "none"} for path in ("task/content", "approval/content", "approval/allow")}
OPERATOR_REQUESTS = {
    "approval/allow": {"id": "none"},
    "approval/deny": {"id": "none"},
    "task/cancel": {"id": "none"},
    "tasks/cancel": {"state": "open"},
    "tasks/erase": {"caller": "none"},
    "agent/pause": {"name": "demo/helper"},
    "agent/resume": {"name": "demo/helper"},
    "webhooks/redeliver": {"since": 0},
    "keys/create": {"name": "new"},
    "keys/enable": {"all": True},
    "keys/revoke": {"key": "new"},
}
PAUSE = {"url": "/api/agent/pause", "json": OPERATOR_REQUESTS["agent/pause"]}


def list_forbidden_routes(browser):
    requests = CONTENT_REQUESTS | OPERATOR_REQUESTS
    assert set(requests) == {path for method, path in ROUTES if method == "POST"}
    return {
        path for path, body in requests.items() if browser.post(f"/api/{path}", json=body).status_code == 403
    }


@pytest.mark.slow
def test_credentials_origins_and_roles(new_hub, new_admin, tmp_path):
    (tmp_path / "metrics-token").write_text("scrape\n")
    admin = new_admin(new_hub(), {"metrics_token_file": str(tmp_path / "metrics-token")})
    token_path = Path(f"{admin.bridge.settings['state']['database']}.admin-token")
    assert stat.S_IMODE(token_path.stat().st_mode) == 0o600
    partner_key = admin.get_json("keys", "create", "partner")["secret"]
    client = httpx.Client(base_url=admin.url, trust_env=False)
    routes = [(method, f"/api/{path}") for method, path in ROUTES] + [("POST", "/auth/link")]
    for secret in ("", API_KEY, partner_key, "scrape"):
        headers = {"X-API-Key": secret, "Authorization": f"Bearer {secret}".strip()}
        assert {client.request(*route, headers=headers).status_code for route in routes} == {401}
        assert client.get("/metrics", headers=headers).status_code == (200 if secret == "scrape" else 401)
    command_token = json.loads(token_path.read_text())["token"]
    assert admin.bridge.call_rpc("ListTasks", {}, headers={"X-API-Key": command_token}).status_code == 401

    link = admin.get_json("login")["url"]
    browser = admin.create_browser()
    cookie = browser.get(link).headers["Set-Cookie"]
    assert "HttpOnly" in cookie
    assert "SameSite=strict" in cookie
    assert client.get(link).status_code == 401
    cookie_name, unused_token = cookie.partition("=")[0], admin.get_json("login")["url"].partition("=")[2]
    assert client.get("/api/status", headers={"Cookie": f"{cookie_name}={unused_token}"}).status_code == 401
    assert link.partition("=")[2] not in admin.bridge.log

    # Another server on this host receives the cookie, but not the session key.
    client.cookies = browser.cookies
    other_key = admin.log_in().headers[SESSION_KEY_HEADER]
    for headers in ({}, {SESSION_KEY_HEADER: other_key}):
        headers["Sec-Fetch-Site"] = "same-origin"
        assert {client.request(*route, headers=headers).status_code for route in routes} == {401}
        assert "partner" not in client.get("/keys", headers=headers).text
    client.headers[SESSION_KEY_HEADER] = browser.headers[SESSION_KEY_HEADER]
    assert "partner" in client.get("/keys").text
    for headers in (
        {},
        {"Sec-Fetch-Site": "cross-site", "Origin": admin.url},
        {"Sec-Fetch-Site": "same-site"},
        {"Origin": "null"},
        {"Origin": admin.bridge.url},
        {"Sec-Fetch-Site": "same-origin", "Host": "rebound.example"},
    ):
        assert client.post(**PAUSE, headers=headers).status_code == 403, headers
    assert not admin.list_audit_records("pause_agent")
    assert client.get("/api/status", headers={"Host": "rebound.example"}).status_code == 403
    assert client.get("/api/status", headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
    assert client.get(PAUSE["url"], params=PAUSE["json"]).status_code == 404
    response = client.post(**PAUSE, headers={"Origin": admin.url})
    assert response.status_code == 200
    assert "default-src 'none'" in response.headers["Content-Security-Policy"]

    assert list_forbidden_routes(browser) == set()
    assert browser.post("/auth/link").status_code == 403
    assert list_forbidden_routes(admin.log_in("viewer")) == {*CONTENT_REQUESTS, *OPERATOR_REQUESTS}
    assert list_forbidden_routes(admin.log_in("content-reader")) == set(OPERATOR_REQUESTS)
    operator = admin.log_in("operator")
    assert operator.post("/api/keys/create", json={"name": "partner", "rotate": True}).status_code == 403
    assert list_forbidden_routes(operator) == set(CONTENT_REQUESTS)
    assert ("link:alice", "denied") in {
        (each["who"], each["outcome"]) for each in admin.list_audit_records("view_content")
    }

    for query in ("limit=0", "state=x", "cursor=x", "caller=%00", "since=9" + "9" * 30, "typo=1"):
        assert browser.get(f"/api/tasks?{query}").status_code == 400, query
    for body in (b"[", b'{"state": "open", "calller": "x"}', b'{"caller": "\\ud800"}'):
        assert browser.post("/api/tasks/cancel", content=body).status_code == 400, body
    assert browser.post("/api/tasks/cancel", content=bytes(MAX_BODY_BYTES + 1)).status_code == 413
    assert browser.post("/auth/logout").status_code == 200
    assert client.get("/api/status").status_code == 401


@pytest.mark.slow
def test_oidc_login_gives_the_roles_of_the_claims(new_hub, new_admin, tmp_path):
    (tmp_path / "client-secret").write_text("s3cret")
    with LocalIssuer() as issuer:
        issuer.metadata["authorization_endpoint"] = f"{issuer.url}/authorize"
        oidc = {
            "issuer": issuer.url,
            "client_id": "console",
            "client_secret_file": str(tmp_path / "client-secret"),
            "viewer": {"groups": "staff"},
            "operator": {"groups": "oncall"},
        }
        callers = {"oidc": {"issuer": issuer.url, "audience": AUDIENCE}}
        admin = new_admin(new_hub(), {"oidc": oidc}, auth=callers)

        def log_in(state=None, **claims):
            browser = admin.create_browser()
            request = dict(parse_qsl(urlsplit(browser.get("/auth/oidc").headers["Location"]).query))

            def redeem_code(form, headers):
                challenge = base64.urlsafe_b64encode(sha256(form["code_verifier"].encode()).digest())
                is_valid = (challenge.decode().rstrip("="), headers["Authorization"], form["code"]) == (
                    request["code_challenge"],
                    f"Basic {base64.b64encode(b'console:s3cret').decode()}",
                    "the-code",
                )
                token = issuer.issue_token(**{"aud": "console", "nonce": request["nonce"]} | claims)
                return (200, {"id_token": token}) if is_valid else (400, {})

            issuer.routes["/token"] = redeem_code
            query = {"code": "the-code", "state": state or request["state"]}
            return browser.get(request["redirect_uri"], params=query).status_code, browser

        for expected_status, options in (
            (403, {"groups": ["guests"]}),
            (401, {"groups": ["oncall"], "state": "other"}),
            (401, {"groups": ["oncall"], "nonce": "other"}),
            (401, {"groups": ["oncall"], "aud": AUDIENCE}),
            (401, {"groups": ["oncall"], "exp": 1}),
        ):
            status, browser = log_in(**options)
            assert (status, browser.get("/api/status").status_code) == (expected_status, 401), options
        headers = {
            "Authorization": f"Bearer {issuer.issue_token(groups=['oncall'], aud=[AUDIENCE, 'console'])}"
        }
        assert admin.create_browser().get("/api/status", headers=headers).status_code == 401
        assert list_forbidden_routes(log_in(groups=["staff"])[1]) == {*CONTENT_REQUESTS, *OPERATOR_REQUESTS}
        _, operator = log_in(groups=["oncall"])
        assert list_forbidden_routes(operator) == set(CONTENT_REQUESTS)
        assert admin.list_audit_records("pause_agent")[-1]["who"] == f"oidc:{issuer.url}#alice"

        admin.bridge.stop()
        admin.bridge.write_config(admin={"oidc": oidc | {"operator": {"groups": "admins"}}})
        operator.base_url = admin.bridge.start().wait_for_log("Serving A2A")["admin_url"]
        assert operator.get("/api/status").status_code == 401


@pytest.mark.slow
def test_with_tls_the_commands_pin_the_certificate_and_the_cookie_is_secure(new_hub, new_admin, tmp_path):
    authority = CertificateAuthority(tmp_path)
    admin = new_admin(new_hub(), {"tls": authority.issue_certificate()._asdict()})
    browser = admin.create_browser(verify=authority.create_client_context())
    assert "; Secure" in browser.get(admin.get_json("login")["url"]).headers["Set-Cookie"]
    assert browser.get(f"{admin.url}/api/status").status_code == 200
    token_path = tmp_path / "state.db.admin-token"
    other_certificate = {"certificate_path": authority.issue_certificate("other").cert}
    token_path.write_text(json.dumps(json.loads(token_path.read_text()) | other_certificate))
    assert "is not the one in" in admin.get_error("status")


@pytest.mark.parametrize(
    ("section", "key"),
    [
        ("{listen_address: ':8444'}", "admin.tls"),
        ("{listen_address: '10.0.0.1:8444'}", "admin.tls"),
        ("{external_url: 'http://console.example'}", "admin.external_url"),
        ("{oidc: {issuer: 'https://id.example', client_id: c}}", "admin.oidc.viewer"),
        (
            "{oidc: {issuer: 'https://id.example', client_id: c, operator: {groups: '*'}}}",
            "admin.oidc.operator",
        ),
        ("{oidc: {issuer: 'http://id.example', client_id: c, viewer: {groups: a}}}", "admin.oidc.issuer"),
    ],
)
def test_unsafe_settings_are_rejected(tmp_path, section, key):
    (tmp_path / "bridge.yaml").write_text(f"admin: {section}")
    with pytest.raises(ConfigError) as raised:
        load_config(tmp_path / "bridge.yaml", {})
    assert raised.value.key == key
