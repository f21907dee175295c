"""Runs the recipes of docs/identity-providers.md against loopback issuers. No provider is contacted."""

import re
from contextlib import ExitStack
from urllib.parse import urlsplit

import pytest
import yaml

from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from tests.support.issuer import LocalIssuer
from tests.support.server_harness import build_send_params, serve_http
from tests.support.tools import ROOT

PAGE = (ROOT / "docs" / "identity-providers.md").read_text()
RECIPES = dict(re.findall(r"^##+ ([^\n]+)\n(?:(?!^#).)*?```yaml\n(.*?)```", PAGE, re.M | re.S))

TENANT, API, CLIENT, PROJECT = ("-".join(digit * count for count in (8, 4, 4, 4, 12)) for digit in "1234")
URL = "https://a2a.example.com"
SERVICE_ACCOUNT = "caller@example-project.iam.gserviceaccount.com"
OPENID = "/.well-known/openid-configuration"
ENTRA_USER = {"tid": TENANT, "sub": "pairwise", "oid": "user", "scp": "Files.Read Agents.Call"}
ENTRA_DAEMON = {"sub": "principal", "oid": "principal", "scp": None, "roles": ["Agents.Call"]}

# By recipe: the paths of the issuer, the discovery document and the key set, and an accepted token's claims.
PROVIDERS = {
    "Entra ID": (
        (f"/{TENANT}/v2.0", f"/{TENANT}/v2.0{OPENID}", f"/{TENANT}/discovery/v2.0/keys"),
        ENTRA_USER | {"aud": API, "azp": CLIENT, "ver": "2.0"},
    ),
    "Entra ID version 1 tokens": (
        (f"/{TENANT}/", f"/login/{TENANT}{OPENID}", "/common/discovery/keys"),
        ENTRA_USER | {"aud": "api://api-1", "appid": CLIENT, "ver": "1.0"},
    ),
    "Okta": (
        ("/oauth2/default", f"/oauth2/default{OPENID}", "/oauth2/default/v1/keys"),
        {"aud": "api://default", "sub": "dana@example.com", "cid": "0oaexampleclient", "scp": ["a2a.send"]},
    ),
    "Auth0": (
        ("/", OPENID, "/.well-known/jwks.json"),
        {"aud": [URL, "/userinfo"], "sub": "auth0|1", "azp": "exampleclient", "scope": "openid a2a:send"},
    ),
    "Keycloak": (
        ("/realms/example", f"/realms/example{OPENID}", "/realms/example/protocol/openid-connect/certs"),
        {"aud": ["a2a-bridge", "account"], "typ": "Bearer", "azp": "example-client", "scope": "email a2a"},
    ),
    "Cognito": (
        ("/us-east-1_EXAMPLE", f"/us-east-1_EXAMPLE{OPENID}", "/us-east-1_EXAMPLE/.well-known/jwks.json"),
        {"aud": None, "client_id": "exampleappclient", "token_use": "access", "scope": "openid a2a/send"},
    ),
    "Google": (
        ("", OPENID, "/oauth2/v3/certs"),
        {"aud": URL, "sub": "1081", "azp": "1081", "email": SERVICE_ACCOUNT, "email_verified": True},
    ),
    "Scion Hub": (
        ("", OPENID, "/.well-known/jwks.json"),
        {"aud": URL, "sub": "agent-id", "project_id": PROJECT, "agent_name": "coder", "ancestry": ["user"]},
    ),
}
# By recipe and case: the changes to the accepted token's claims, and the expected HTTP status.
CASES = {
    "Entra ID": {
        "daemon": (ENTRA_DAEMON, 200),
        "daemon with no grant": (ENTRA_DAEMON | {"roles": None}, 403),
        "daemon with another role": (ENTRA_DAEMON | {"roles": ["Agents.Read"]}, 403),
        "user with the role but not the scope": ({"scp": "Files.Read", "roles": ["Agents.Call"]}, 403),
        "another client": ({"azp": "other"}, 403),
        "another API": ({"aud": "other"}, 401),
        "client's ID token": ({"aud": CLIENT, "azp": None, "scp": None}, 401),
        "API's ID token": ({"azp": None, "scp": None, "roles": ["Agents.Call"]}, 403),
    },
    "Entra ID version 1 tokens": {
        "daemon": (ENTRA_DAEMON, 200),
        "another client": ({"appid": "other"}, 403),
        "ID token": ({"aud": CLIENT, "appid": None, "scp": None}, 401),
    },
    "Okta": {
        "client credentials": ({"sub": "0oaexampleclient"}, 200),
        "another scope": ({"scp": ["openid"]}, 403),
        "another client": ({"cid": "other"}, 403),
        "ID token": ({"aud": "0oaexampleclient", "cid": None, "scp": None}, 401),
    },
    "Auth0": {
        "client credentials": ({"aud": URL, "sub": "exampleclient@clients", "scope": "a2a:send"}, 200),
        "another client": ({"azp": "other"}, 403),
        "another API": ({"aud": ["https://other.example.com", "/userinfo"]}, 401),
        "ID token": ({"aud": "exampleclient", "azp": None, "scope": None}, 401),
    },
    "Keycloak": {
        "no audience mapper": ({"aud": "account"}, 401),
        "another client": ({"azp": "other"}, 403),
        "ID token": ({"aud": "example-client", "typ": "ID", "scope": None}, 401),
        "ID token with mapped claims": ({"typ": "ID", "scope": None, "roles": ["a2a"]}, 403),
    },
    "Cognito": {
        "client credentials": ({"sub": "exampleappclient", "scope": "a2a/send"}, 200),
        "another client": ({"client_id": "other"}, 401),
        "bound to another resource": ({"aud": "https://other.example.com"}, 401),
        "another resource server": ({"scope": "other/send send"}, 403),
        "ID token": ({"aud": "exampleappclient", "client_id": None, "token_use": "id", "scope": None}, 401),
    },
    "Google": {
        "another account": ({"sub": "7", "email": "caller@other.iam.gserviceaccount.com"}, 403),
        "unverified email": ({"email_verified": False}, 403),
        "another client's ID token": ({"aud": "7.apps.googleusercontent.com"}, 401),
    },
    "Scion Hub": {
        "another project": ({"project_id": "other"}, 403),
        "another service": ({"aud": "https://vault.example.com"}, 401),
    },
}


@pytest.fixture
def server(tmp_path):
    with serve_http(tmp_path) as server:
        yield server


@pytest.fixture
def start_provider():
    def start_provider(name):
        issuer_path, discovery_path, keys_path = PROVIDERS[name][0]
        issuer = stack.enter_context(LocalIssuer(path=issuer_path, algorithm="RS256"))
        issuer.origin = issuer.url.removesuffix(issuer_path)
        issuer.metadata["jwks_uri"] = issuer.origin + keys_path
        if name == "Scion Hub":
            del issuer.metadata["token_endpoint"]
        issuer.routes = {
            discovery_path: lambda form, headers: (200, issuer.metadata),
            keys_path: issuer.routes["/jwks"],
        }
        return issuer

    with ExitStack() as stack:
        yield start_provider


@pytest.fixture
def load_auth(tmp_path):
    def load_auth(text):
        (tmp_path / "bridge.yaml").write_text(text)
        snapshot, warnings, _ = load_config(tmp_path / "bridge.yaml", {})
        assert warnings == []
        return snapshot.auth

    return load_auth


@pytest.fixture
def apply_recipe(server, load_auth):
    def apply_recipe(text, *issuers):
        """Validate `text` as it is written, then serve it with only the hosts replaced by `issuers`."""
        load_auth(text)
        document = yaml.safe_load(text)
        sections = [document["auth"]["oidc"], *document["auth"].get("oidc_issuers", ())]
        for section, issuer in zip(sections, issuers, strict=True):
            section["issuer"] = issuer.origin + urlsplit(section["issuer"]).path
            if "discovery_url" in section:
                section["discovery_url"] = f"{issuer.origin}/login{urlsplit(section['discovery_url']).path}"
        auth = load_auth(yaml.safe_dump(document))
        server.update_config("auth", api_keys=(), oidc=auth.oidc, oidc_issuers=auth.oidc_issuers)

    return apply_recipe


def build_headers(issuer, name, **changes):
    return {"Authorization": f"Bearer {issuer.issue_token(**PROVIDERS[name][1] | changes)}"}


def test_every_recipe_is_tested():
    assert RECIPES.keys() == PROVIDERS.keys() | {"Several issuers"} == CASES.keys() | {"Several issuers"}


@pytest.mark.parametrize("name", PROVIDERS)
def test_recipe_accepts_only_the_intended_tokens(server, start_provider, apply_recipe, name):
    issuer = start_provider(name)
    apply_recipe(RECIPES[name], issuer)
    # Tenants of one provider can share signing keys.
    other_tenant = {"iss": f"{issuer.origin}/other-tenant"}
    cases = {"accepted": ({}, 200), "another tenant": (other_tenant, 401), **CASES[name]}
    statuses = {
        case: server.post_rpc("ListTasks", headers=build_headers(issuer, name, **changes)).status_code
        for case, (changes, _) in cases.items()
    }
    assert statuses == {case: status for case, (_, status) in cases.items()}


def test_card_advertises_the_full_scope_and_the_discovery_url(server, start_provider, apply_recipe):
    name = "Entra ID version 1 tokens"
    issuer = start_provider(name)
    apply_recipe(RECIPES[name], issuer)
    card = server.client.get(server.agent_url, headers=build_headers(issuer, name)).json()
    assert card["security"] == [{"oidc": ["api://api-1/Agents.Call"]}]
    assert card["securitySchemes"]["oidc"]["openIdConnectUrl"] == issuer.origin + PROVIDERS[name][0][1]


def test_second_issuer_keeps_ownership_and_shares_no_subject_or_key(server, start_provider, apply_recipe):
    okta, google = start_provider("Okta"), start_provider("Google")
    okta_headers = build_headers(okta, "Okta", sub="1081")
    apply_recipe(RECIPES["Okta"], okta)
    task = server.call_method("SendMessage", build_send_params("hi"), headers=okta_headers)["task"]

    apply_recipe(RECIPES["Several issuers"], okta, google)
    assert server.call_method("GetTask", {"id": task["id"]}, headers=okta_headers)["id"] == task["id"]
    assert server.call_method("ListTasks", headers=build_headers(google, "Google"))["tasks"] == []
    for headers in (build_headers(google, "Okta", iss=okta.url), build_headers(google, "Okta")):
        assert server.post_rpc("ListTasks", headers=headers).status_code == 401
    card = server.client.get(server.agent_url, headers=okta_headers).json()
    assert card["security"] == [{"oidc": ["a2a.send"]}, {"oidc_2": []}]


def test_one_issuer_with_two_audiences_applies_the_rules_of_each(server, start_provider, apply_recipe):
    issuer, document = start_provider("Cognito"), yaml.safe_load(RECIPES["Cognito"])
    second = document["auth"]["oidc"] | {"audience": "second", "required_scopes": ["a2a/batch"]}
    apply_recipe(yaml.safe_dump({"auth": document["auth"] | {"oidc_issuers": [second]}}), issuer, issuer)
    first_client, second_client, first_scope = (
        server.post_rpc("ListTasks", headers=build_headers(issuer, "Cognito", **changes))
        for changes in ({}, {"client_id": "second", "scope": "a2a/batch"}, {"client_id": "second"})
    )
    assert (first_client.status_code, second_client.status_code, first_scope.status_code) == (200, 200, 403)
    assert first_scope.headers["www-authenticate"].endswith('scope="a2a/batch"')
    assert len(issuer.requests) == 2


def test_entra_users_and_daemons_can_have_different_grants(server, start_provider, apply_recipe):
    issuer, document = start_provider("Entra ID"), yaml.safe_load(RECIPES["Entra ID"])
    second = document["auth"]["oidc"] | {"required_scopes": ["api://api-1/Agents.Call.All"]}
    apply_recipe(yaml.safe_dump({"auth": document["auth"] | {"oidc_issuers": [second]}}), issuer, issuer)
    statuses = [
        server.post_rpc("ListTasks", headers=build_headers(issuer, "Entra ID", **changes)).status_code
        for changes in ({}, ENTRA_DAEMON | {"roles": ["Agents.Call.All"]}, ENTRA_DAEMON | {"roles": None})
    ]
    assert statuses == [200, 200, 403]


@pytest.mark.parametrize(
    ("auth", "expected_error"),
    [
        ("scheme: federation", r"auth\.scheme: .* auth\.oidc .* docs/identity-providers\.md"),
        ("oidc_issuers: [{}]", r"oidc_issuers\[0\]\.issuer: is required"),
        ("oidc_issuers: [{issuer: 'https://a.invalid'}]", r"oidc_issuers\[0\]\.audience: is required"),
        ("oidc_issuers: [{issuer: 'https://gitlab.com', audience: a}]", r"\[0\]\.allowed_subjects: is req"),
        ("oidc_issuers: [{ISSUER, allowed_subjects: }]", "would restrict nothing"),
        ("oidc_issuers: [{ISSUER, required_scope: a}]", "is not a setting"),
        ("scheme: none, oidc_issuers: [{ISSUER}]", "none would let callers skip"),
        ("oidc: {ISSUER, discovery_url: 'http://a.invalid/d'}", "discovery_url: must be https"),
        ("oidc: {ISSUER, audience_claim: sub}", "one of aud, client_id"),
        ("oidc: {ISSUER, required_scopes: ['api://a/.default']}", "no token carries"),
        ("oidc: {ISSUER}, oidc_issuers: [{ISSUER, discovery_url: 'https://b.invalid'}]", "must equal"),
    ],
)
def test_invalid_settings_are_an_error(load_auth, auth, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        load_auth("auth: {" + auth.replace("ISSUER", "issuer: 'https://a.invalid', audience: a") + "}")
