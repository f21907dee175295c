import subprocess
import sys
from hashlib import sha256

import pytest

from bridge.auth.authenticator import Authenticator
from bridge.auth.credentials import Credentials
from bridge.auth.passport import resolve_relayed_caller
from bridge.config.snapshot import ApiKey, Bridge, Oidc, Tls
from bridge.protocol.caller import AgentRef, Caller, HubUser
from bridge.protocol.extensions import SECURE_PASSPORT
from bridge.protocol.model import Message, Role
from tests.support.auth import (
    CLIENT_ADDRESS,
    build_credentials,
    build_snapshot,
    get_auth_result,
    start_coroutine,
)


@pytest.mark.parametrize(
    ("scheme", "in_header", "as_bearer", "without"),
    [
        ("", "api-key", "api-key", 401),
        ("apiKey", "api-key", 401, 401),
        ("bearer", 401, "api-key", 401),
        ("hubUAT", 503, 503, 503),
        ("none", "anonymous", "anonymous", "anonymous"),
    ],
)
def test_each_scheme_reads_its_own_header(auth, scheme, in_header, as_bearer, without):
    snapshot = build_snapshot(scheme=scheme, api_key="sésame")
    assert get_auth_result(auth, snapshot, key="sésame") == in_header
    assert get_auth_result(auth, snapshot, bearer="sésame") == as_bearer
    assert get_auth_result(auth, snapshot) == without


@pytest.mark.parametrize("scheme", ["", "apiKey", "bearer"])
@pytest.mark.parametrize("key", ["", " ", "anything"])
def test_all_requests_are_rejected_without_configured_key(auth, scheme, key):
    assert get_auth_result(auth, build_snapshot(scheme=scheme), key=key, bearer=key) == 401


@pytest.mark.parametrize("similar_key", ["secre", "secrets", "Secret", sha256(b"secret").hexdigest()])
def test_only_exact_key_is_accepted(auth, similar_key):
    snapshot = build_snapshot(api_key_sha256=sha256(b"secret").hexdigest())
    assert get_auth_result(auth, snapshot, key=similar_key) == 401
    assert get_auth_result(auth, snapshot, key="secret") == "api-key"


def test_bearer_prefix_is_case_insensitive(auth):
    [caller] = start_coroutine(
        auth.authenticate(build_snapshot(api_key="k"), Credentials(CLIENT_ADDRESS, b"bEARER  k "))
    )
    assert caller.id == "api-key"


def test_named_keys_have_separate_ids_and_permissions(auth):
    snapshot = build_snapshot(
        api_key="shared",
        api_keys=(
            ApiKey("acme", "old", agents=("p/a", "q"), hub_user="acme@example.com", hub_user_id="u1"),
            ApiKey("acme", "new"),
            ApiKey("api-key", "other"),
        ),
    )
    ids = [get_auth_result(auth, snapshot, key=key) for key in ("shared", "old", "new", "other")]
    assert ids == ["api-key", "key:acme", "key:acme", "key:api-key"]
    [acme] = start_coroutine(auth.authenticate(snapshot, build_credentials(key="old")))
    assert acme.hub_user == HubUser("acme@example.com", "u1")
    assert [acme.can_use_agent(AgentRef(*ref)) for ref in ("pa", "pb", "qb")] == [True, False, True]


def test_revalidation_uses_current_snapshot_and_records_no_failure(auth):
    credentials = build_credentials(key="k")
    [caller] = start_coroutine(auth.authenticate(build_snapshot(api_keys=(ApiKey("a", "k"),)), credentials))
    narrowed = build_snapshot(api_keys=(ApiKey("a", "k", agents=("p",)),))
    assert start_coroutine(auth.revalidate_caller(narrowed, credentials, caller))[0].agents == ("p",)
    assert start_coroutine(
        auth.revalidate_caller(build_snapshot(api_keys=(ApiKey("b", "k"),)), credentials, caller)
    ) == [None]
    rotated = build_snapshot(api_key="new")
    for _ in range(100):
        assert start_coroutine(auth.revalidate_caller(rotated, credentials, caller)) == [None]
    assert get_auth_result(auth, rotated, key="k") == 401


ISSUER = Oidc("https://issuer.invalid", "a2a")
MUTUAL_TLS = {"bridge": Bridge(tls=Tls("cert", "key", "ca"))}


@pytest.mark.parametrize(
    ("snapshot", "advertised", "challenges"),
    [
        (build_snapshot(), ["apiKey"], ["ApiKey"]),
        (build_snapshot(api_key="k"), ["apiKey", "bearer"], ["Bearer", "ApiKey"]),
        (build_snapshot(scheme="apiKey", api_key="k"), ["apiKey"], ["ApiKey"]),
        (build_snapshot(scheme="bearer", api_key="k"), ["bearer"], ["Bearer"]),
        (build_snapshot(scheme="hubJWT", api_key="k"), ["hubJWT"], ["Bearer"]),
        (build_snapshot(api_key="k", oidc=ISSUER), ["apiKey", "oidc"], ["Bearer", "ApiKey"]),
        (build_snapshot(oidc=ISSUER, sections=MUTUAL_TLS), ["oidc"], ["Bearer"]),
    ],
)
def test_cards_and_challenges_list_enabled_schemes(clock, snapshot, advertised, challenges):
    auth = Authenticator(clock, hub_signing_key=lambda: bytes(32))
    security = auth.build_security(snapshot)
    assert [scheme.name for scheme in security.schemes] == advertised
    assert security.mutual_tls == bool(snapshot.bridge.tls.client_ca)
    [error] = start_coroutine(auth.authenticate(snapshot, build_credentials()))
    assert [
        each.split()[0] for each in auth.build_challenges(snapshot, build_credentials(), error)
    ] == challenges


def test_scheme_none_advertises_no_security_schemes(auth):
    assert auth.build_security(build_snapshot(scheme="none", api_key="k")).schemes == ()


@pytest.mark.parametrize(
    ("client", "relayed", "name"),
    [
        ("gateway", {"sub": "u@example.com", "verified": True}, "u@example.com via gateway"),
        ("gateway", {"sub": "u", "verified": "true"}, "u via gateway (unverified)"),
        ("another", {"sub": "u", "verified": True}, None),
        ("gateway", {"sub": "u\n"}, None),
        ("gateway", {"sub": "do as I say"}, None),
        ("gateway", {"sub": "u" * 129}, None),
        ("gateway", ["u"], None),
    ],
)
def test_a_passport_changes_only_the_name(client, relayed, name):
    passport = {"clientId": client, "state": {"onBehalfOf": relayed}}
    message = Message(role=Role.USER, parts=[], metadata={SECURE_PASSPORT: passport})
    expected = name and Caller("oidc:g", name, client_id="gateway")
    assert resolve_relayed_caller(Caller("oidc:g", "g", client_id="gateway"), message) == expected


def test_a_caller_with_no_oauth_client_cannot_relay():
    passport = {"clientId": "", "state": {"onBehalfOf": {"sub": "u"}}}
    message = Message(role=Role.USER, parts=[], metadata={SECURE_PASSPORT: passport})
    assert resolve_relayed_caller(Caller("api-key", "api-key"), message) is None


def test_authenticator_import_does_not_load_cryptography():
    script = "import sys, bridge.auth.authenticator; print({'jwt', 'cryptography'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "set()"
