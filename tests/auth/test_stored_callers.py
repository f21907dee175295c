"""Which configuration changes invalidate a stored caller, for each kind of credential."""

import time
from pathlib import Path

import msgspec
import pytest
from msgspec.structs import replace

from bridge.auth.authenticator import Authenticator
from bridge.auth.oidc import authorize_claims
from bridge.backends.hub.identity import Identity
from bridge.config.snapshot import ApiKey, Oidc
from bridge.protocol.caller import Caller
from bridge.protocol.errors import Unauthenticated
from tests.support.auth import MUTUAL_TLS, build_credentials, build_snapshot, start_coroutine
from tests.support.certificates import CertificateAuthority
from tests.support.hub_tokens import SIGNING_KEY, TOKEN, FakeHub

OLD_KEY, NEW_KEY = ApiKey("ann", "old"), ApiKey("ann", "new")
OIDC = Oidc("https://issuer.invalid", "bridge")
CLAIMS = {"iss": OIDC.issuer, "aud": ["bridge", "api"], "sub": "ann", "scope": "send", "team": "a", "exp": 1}


@pytest.fixture
def auth(clock):
    return Authenticator(clock, hub_lookup=FakeHub().look_up_user, hub_signing_key=lambda: SIGNING_KEY)


def authenticate_caller(auth, snapshot, **credential_fields):
    [caller] = start_coroutine(auth.authenticate(snapshot, build_credentials(**credential_fields)))
    return caller


def is_accepted(auth, caller, snapshot):
    stored = msgspec.json.decode(msgspec.json.encode(replace(caller, forwarded_token=None)), type=Caller)
    try:
        return auth.refresh_caller(snapshot, stored).id == caller.id
    except Unauthenticated:
        return False


def test_named_key_must_still_be_listed_under_its_name(auth):
    caller = authenticate_caller(auth, build_snapshot(api_keys=(OLD_KEY,)), key="old")
    assert is_accepted(auth, caller, build_snapshot(api_keys=(OLD_KEY, NEW_KEY)))
    assert not is_accepted(auth, caller, build_snapshot(api_keys=(NEW_KEY,)))
    assert not is_accepted(auth, caller, build_snapshot(api_keys=(ApiKey("bob", "old"),)))


def test_shared_key_must_still_be_in_effect(auth):
    caller = authenticate_caller(auth, build_snapshot(api_key="old"), key="old")
    assert is_accepted(auth, caller, build_snapshot(api_key="old", scheme="bearer"))
    assert not is_accepted(auth, caller, build_snapshot(api_key="new"))
    assert not is_accepted(auth, caller, build_snapshot(api_key="old", scheme="hubUAT"))


@pytest.mark.parametrize(
    ("caller_id", "snapshot"),
    [
        ("key:ann", build_snapshot(api_keys=(NEW_KEY,))),
        ("api-key", build_snapshot(api_key="new")),
        ("hub:u1", build_snapshot(scheme="hubJWT")),
        (f"oidc:{OIDC.issuer}#sub:ann", build_snapshot(oidc=OIDC)),
    ],
)
def test_caller_stored_in_format_1_is_checked_by_its_id(auth, caller_id, snapshot):
    assert is_accepted(auth, Caller(caller_id, "ann"), snapshot)
    assert not is_accepted(auth, Caller(caller_id, "ann"), build_snapshot())


@pytest.mark.parametrize(
    ("token", "expected_schemes"),
    [
        (TOKEN, ["hubUAT", "hubBearer"]),
        ("ya29.other", ["hubBearer"]),
        (Identity("ann@example.com", "u1", key=SIGNING_KEY).get_bearer_token(time.time()), ["hubJWT"]),
    ],
    ids=["access-token", "bearer", "jwt"],
)
def test_hub_token_needs_a_scheme_that_accepts_it(auth, token, expected_schemes):
    caller = authenticate_caller(auth, build_snapshot(scheme=expected_schemes[0]), bearer=token)
    schemes = ["hubUAT", "hubBearer", "hubJWT", "apiKey"]
    assert [
        name for name in schemes if is_accepted(auth, caller, build_snapshot(scheme=name))
    ] == expected_schemes


@pytest.mark.parametrize(
    ("name", "accepting_value", "rejecting_value"),
    [
        ("issuer", OIDC.issuer + "/", "https://other.invalid"),
        ("audience", "api", "other"),
        ("required_scopes", ("send",), ("admin",)),
        ("allowed_subjects", ("ann",), ("bob",)),
        ("required_claims", {"team": ("a",)}, {"team": ("b",)}),
    ],
)
def test_oidc_claims_must_satisfy_the_current_settings(auth, name, accepting_value, rejecting_value):
    caller = authorize_claims(CLAIMS, [OIDC])
    assert is_accepted(auth, caller, build_snapshot(oidc=replace(OIDC, **{name: accepting_value})))
    assert not is_accepted(auth, caller, build_snapshot(oidc=replace(OIDC, **{name: rejecting_value})))


def test_certificate_must_still_be_sufficient(auth, tmp_path):
    certificate = Path(CertificateAuthority(tmp_path).issue_certificate("billing").cert).read_bytes()
    caller = authenticate_caller(auth, build_snapshot(sections=MUTUAL_TLS), certificate=certificate)
    assert is_accepted(auth, caller, build_snapshot(sections=MUTUAL_TLS))
    assert not is_accepted(auth, caller, build_snapshot(sections=MUTUAL_TLS, api_key="key"))
    assert not is_accepted(auth, caller, build_snapshot())


def test_anonymous_caller_requires_scheme_none(auth):
    caller = authenticate_caller(auth, build_snapshot(scheme="none"))
    assert is_accepted(auth, caller, build_snapshot(scheme="none"))
    assert not is_accepted(auth, caller, build_snapshot(api_key="key"))
    assert not is_accepted(auth, caller, build_snapshot(scheme="none", sections=MUTUAL_TLS))


def test_oidc_caller_is_checked_against_the_sections_of_its_own_issuer(auth):
    issuer = replace(OIDC, audience_claim="client_id")
    caller = authorize_claims({"iss": OIDC.issuer, "client_id": "bridge", "sub": "ann"}, [issuer])
    other = replace(issuer, issuer="https://other.invalid")
    assert is_accepted(auth, caller, build_snapshot(oidc=other, oidc_issuers=(issuer,)))
    assert not is_accepted(auth, caller, build_snapshot(oidc=other, oidc_issuers=(OIDC,)))
