"""`auth.oidc.allowed_subjects` and `required_claims`. No test here contacts a public issuer."""

import json
import signal
from pathlib import Path

import pytest
import yaml

from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.settings import build_snapshot, translate_config_error
from bridge.config.errors import ConfigError
from bridge.config.loader import load_config
from tests.support.issuer import AUDIENCE, LocalIssuer

GOOGLE = "https://accounts.google.com"
GITHUB = "https://token.actions.githubusercontent.com"
ENTRA_TENANT = "https://login.microsoftonline.com/11111111-2222-3333-4444-555555555555/v2.0"
ENTRA_CONSUMERS = "https://login.microsoftonline.com/9188040d-6c67-4c5b-b112-36a304b66dad/v2.0"


@pytest.fixture
def load_oidc(tmp_path):
    def load_oidc(issuer, rules):
        oidc = {"issuer": issuer, "audience": AUDIENCE} if issuer else {}
        (tmp_path / "bridge.yaml").write_text(yaml.safe_dump({"auth": {"oidc": oidc | rules}}))
        return load_config(tmp_path / "bridge.yaml", {}).snapshot.auth.oidc

    return load_oidc


@pytest.mark.parametrize(
    ("issuer", "rules"),
    [
        (GOOGLE, {}),
        ("https://Accounts.Google.com.:443/", {}),
        (GOOGLE, {"required_scopes": ["openid"]}),
        (GOOGLE, {"required_claims": {}}),
        (GOOGLE, {"required_claims": {"email_verified": True}}),
        (GITHUB, {"required_claims": {"ref": "refs/heads/main"}}),
        ("https://gitlab.com", {}),
        ("https://oidc.codefresh.io", {}),
        ("https://identity.depot.dev", {}),
        ("https://codeberg.org/api/actions", {}),
        ("https://scalr.io", {}),
        ("https://token.builds.bitrise.io", {"required_claims": {"repository_owner": "example"}}),
        (ENTRA_TENANT, {}),
        ("https://sts.windows.net/11111111-2222-3333-4444-555555555555/", {}),
        (ENTRA_CONSUMERS, {"required_scopes": ["a"], "required_claims": {"tid": "b"}}),
    ],
)
def test_a_public_issuer_with_no_effective_restriction_is_an_error(load_oidc, issuer, rules):
    with pytest.raises(ConfigError, match=r"auth\.oidc\.allowed_subjects: is required"):
        load_oidc(issuer, rules)


@pytest.mark.parametrize(
    ("issuer", "rules"),
    [
        (GOOGLE, {"allowed_subjects": ["dana@example.com"]}),
        (GOOGLE, {"required_claims": {"hd": "example.com"}}),
        (GITHUB, {"required_claims": {"repository_owner_id": 65}}),
        (ENTRA_TENANT, {"required_scopes": ["Agents.Call"]}),
        ("https://oidc.codefresh.io", {"required_claims": {"account_id": "5f30"}}),
        ("https://token.builds.bitrise.io", {"required_claims": {"app_slug": "a1b2"}}),
        ("https://login.example.com", {}),
        ("https://mygitlab.com", {}),
    ],
)
def test_a_restricted_or_private_issuer_loads(load_oidc, issuer, rules):
    assert load_oidc(issuer, rules).issuer == issuer


@pytest.mark.parametrize(
    ("issuer", "rules", "expected_error"),
    [
        ("", {"allowed_subjects": ["dana"]}, "issuer: is required"),
        (GOOGLE, {"allowed_subjects": ["*@example.com"]}, "wildcards are not supported"),
        (GOOGLE, {"required_claims": {"hd": ""}}, "an exact value"),
        (GOOGLE, {"required_claims": {"hd": None}}, r"required_claims\.hd"),
        (GOOGLE, {"required_claims": {"hd": []}}, "needs a name and a value"),
        (GOOGLE, {"required_claims": ["hd"]}, "must hold `key: value` pairs"),
    ],
)
def test_malformed_rules_are_an_error(load_oidc, issuer, rules, expected_error):
    with pytest.raises(ConfigError, match=expected_error):
        load_oidc(issuer, rules)


def test_the_claude_options_set_the_same_rules():
    def load_options(**saved):
        options = ServerOptions.from_sources({}, {"oidcIssuer": GOOGLE, "oidcAudience": AUDIENCE} | saved, {})
        return build_snapshot(options, Path()).auth.oidc

    with pytest.raises(ConfigError) as caught:
        load_options()
    assert translate_config_error(caught.value).key == "allowedSubjects"
    oidc = load_options(allowedSubjects="a, b", requiredClaims="hd=a.example hd=b.example team='Site Ops'")
    assert oidc.allowed_subjects == ("a", "b")
    assert oidc.required_claims == {"hd": ("a.example", "b.example"), "team": ("Site Ops",)}
    with pytest.raises(ConfigError, match="NAME=VALUE"):
        load_options(requiredClaims="hd")


@pytest.mark.slow
def test_only_allowed_subjects_with_the_required_claims_are_accepted(new_hub, new_bridge):
    required_claims = {"hd": ["a.example", "b.example"], "realm.Roles": "Site Ops", "mfa": True, "org": 65}
    valid_claims = {"hd": "b.example", "realm": {"Roles": ["other", "Site Ops"]}, "mfa": True, "org": 65}
    cases = [
        ({}, 200),
        ({"org": "65"}, 200),
        ({"sub": None, "azp": "alice"}, 200),
        ({"sub": "7", "email": "dana@EXAMPLE.com", "email_verified": True}, 200),
        ({"sub": "7", "email": "dana@example.com", "email_verified": False}, 403),
        ({"sub": "7", "email": "dana@example.com"}, 403),
        ({"sub": "Alice"}, 403),
        ({"sub": "bob", "azp": "alice"}, 403),
        ({"hd": None}, 403),
        ({"hd": "b.example.org"}, 403),
        ({"hd": {"b.example": 1}}, 403),
        ({"realm": {"Roles": ["Site"]}}, 403),
        ({"realm": "Site Ops"}, 403),
        ({"mfa": False}, 403),
    ]
    with LocalIssuer() as issuer:
        oidc = {"issuer": issuer.url, "audience": AUDIENCE, "required_claims": required_claims}
        bridge = new_bridge(
            new_hub(), auth={"oidc": oidc | {"allowed_subjects": ["alice", "Dana@example.com"]}}
        )
        del bridge.http.headers["X-API-Key"]

        def list_agents(claims):
            token = issuer.issue_token(**valid_claims | claims)
            return bridge.http.get(f"{bridge.url}/agents", headers={"Authorization": f"Bearer {token}"})

        responses = [list_agents(claims) for claims, _ in cases]
        assert [response.status_code for response in responses] == [status for _, status in cases]
        card = bridge.http.get(f"{bridge.url}/.well-known/agent-card.json").json()
        assert "a.example" not in json.dumps(card) + "".join(response.text for response in responses)

        bridge.write_config(auth={"oidc": oidc | {"allowed_subjects": []}})
        bridge.process.send_signal(signal.SIGHUP)
        bridge.wait_for_log("Reloaded the settings")
        assert list_agents({}).status_code == 403
