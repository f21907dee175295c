import pytest
from twisted.internet.defer import CancelledError, Deferred

from bridge.auth import hub_tokens
from bridge.auth.authenticator import Authenticator
from bridge.config.snapshot import ApiKey
from tests.support.auth import build_credentials, build_snapshot, get_auth_result, start_coroutine
from tests.support.hub_tokens import SIGNING_KEY, TOKEN, USER, FakeHub, create_hub_jwt

UAT = build_snapshot(scheme="hubUAT", api_key="shared")


@pytest.fixture
def hub():
    return FakeHub()


@pytest.fixture
def auth(clock, hub):
    return Authenticator(clock, hub_lookup=hub.look_up_user, hub_signing_key=lambda: SIGNING_KEY)


@pytest.mark.parametrize("header", ["key", "bearer"])
def test_hub_token_authenticates_as_its_hub_user(auth, header):
    [caller] = start_coroutine(auth.authenticate(UAT, build_credentials(**{header: TOKEN})))
    assert (caller.id, caller.name, caller.hub_user, caller.forwarded_token) == (
        "hub:u1",
        USER.email,
        USER,
        TOKEN,
    )
    assert TOKEN not in repr(caller) + repr(build_credentials(**{header: TOKEN}))


def test_only_hub_bearer_forwards_non_uat_tokens(auth, hub):
    for token in ("ya29.other", "shared", "scion_pat_\x7f", "scion_pat_" + "x" * 9000):
        assert get_auth_result(auth, UAT, bearer=token) == 401
    assert hub.requested_tokens == []
    assert get_auth_result(auth, build_snapshot(scheme="hubBearer"), bearer="ya29.other") == "hub:u1"
    assert get_auth_result(auth, build_snapshot(scheme="hubBearer")) == 401


def test_named_key_authenticates_without_hub_lookup(auth, hub):
    assert (
        get_auth_result(auth, build_snapshot(scheme="hubBearer", api_keys=(ApiKey("ci", "k"),)), bearer="k")
        == "key:ci"
    )
    assert hub.requested_tokens == []


@pytest.mark.parametrize("named", [(), (ApiKey("ci", "scion_pat_named"),)])
def test_hub_token_in_key_header_ignores_gateway_bearer_token(auth, hub, named):
    snapshot = build_snapshot(scheme="hubUAT", api_keys=named)
    assert get_auth_result(auth, snapshot, key=TOKEN, bearer="gateway") == "hub:u1"
    if named:
        assert get_auth_result(auth, snapshot, key="scion_pat_named", bearer="gateway") == "key:ci"
    assert hub.requested_tokens == [TOKEN]


def test_revoked_token_is_rejected_after_cache_ttl(auth, hub, clock):
    [caller] = start_coroutine(auth.authenticate(UAT, build_credentials(bearer=TOKEN)))
    hub.users.clear()
    clock.advance(59)
    assert get_auth_result(auth, UAT, bearer=TOKEN) == "hub:u1"
    assert len(hub.requested_tokens) == 1
    clock.advance(1)
    assert start_coroutine(auth.revalidate_caller(UAT, build_credentials(bearer=TOKEN), caller)) == [None]
    assert get_auth_result(auth, UAT, bearer=TOKEN) == 401
    assert len(hub.requested_tokens) == 2


def test_reduced_cache_ttl_applies_to_cached_tokens(auth, hub, clock):
    get_auth_result(auth, UAT, bearer=TOKEN)
    hub.users.clear()
    clock.advance(2)
    assert get_auth_result(auth, build_snapshot(scheme="hubUAT", uat_cache_ttl=1), bearer=TOKEN) == 401


def test_hub_outage_does_not_count_as_failure_or_invalidate_caller(auth, hub, clock):
    [caller] = start_coroutine(auth.authenticate(UAT, build_credentials(bearer=TOKEN)))
    clock.advance(61)
    hub.is_down = True
    assert {get_auth_result(auth, UAT, bearer=TOKEN) for _ in range(30)} == {503}
    assert start_coroutine(auth.revalidate_caller(UAT, build_credentials(bearer=TOKEN), caller)) == [caller]
    hub.is_down = False
    assert get_auth_result(auth, UAT, bearer=TOKEN) == "hub:u1"


def test_shared_lookup_continues_after_first_request_is_canceled(auth, hub):
    hub.delay = Deferred()
    first = Deferred.fromCoroutine(auth.authenticate(UAT, build_credentials(bearer=TOKEN)))
    others = [start_coroutine(auth.authenticate(UAT, build_credentials(bearer=TOKEN))) for _ in range(5)]
    first.addErrback(lambda failure: failure.trap(CancelledError)).cancel()
    hub.delay.callback(None)
    assert [caller.id for [caller] in others] == ["hub:u1"] * 5
    assert hub.requested_tokens == [TOKEN]


def test_lookups_in_flight_are_bounded(auth, hub, monkeypatch):
    monkeypatch.setattr(hub_tokens, "MAX_LOOKUPS", 1)
    hub.delay = Deferred()
    assert start_coroutine(auth.authenticate(UAT, build_credentials(bearer="scion_pat_1"))) == []
    assert get_auth_result(auth, UAT, bearer="scion_pat_2") == 503


def test_lockout_skips_hub_lookup_except_for_cached_tokens(auth, hub, clock):
    get_auth_result(auth, UAT, bearer=TOKEN)
    clock.advance(61)
    assert [get_auth_result(auth, UAT, bearer=f"scion_pat_{n}") for n in range(30)] == [401] * 20 + [429] * 10
    assert len(hub.requested_tokens) == 21
    assert get_auth_result(auth, UAT, bearer=TOKEN) == "hub:u1"


def test_a_hub_jwt_is_checked_locally_until_it_expires(auth, hub, clock):
    snapshot, token = build_snapshot(scheme="hubJWT"), create_hub_jwt(clock)
    [caller] = start_coroutine(auth.authenticate(snapshot, build_credentials(bearer=token)))
    assert (caller.id, caller.hub_user, caller.forwarded_token, hub.requested_tokens) == (
        "hub:u1",
        USER,
        None,
        [],
    )
    clock.advance(930)
    assert get_auth_result(auth, snapshot, bearer=token) == 401


@pytest.mark.parametrize(
    "overrides",
    [
        {"key": bytes(64)},
        {"algorithm": "HS512"},
        {"algorithm": "none", "key": None},
        {"iss": "scion"},
        {"aud": "scion-hub"},
        {"exp": None},
        {"exp": "never"},
        {"nbf": 2**40},
        {"uid": None},
        {"uid": 7},
        {"email": "a\nb"},
        {"type": "refresh"},
    ],
)
def test_invalid_hub_jwt_is_rejected(auth, clock, overrides):
    assert (
        get_auth_result(auth, build_snapshot(scheme="hubJWT"), bearer=create_hub_jwt(clock, **overrides))
        == 401
    )


def test_hub_jwt_without_signing_key_returns_503(clock):
    assert (
        get_auth_result(Authenticator(clock), build_snapshot(scheme="hubJWT"), bearer=create_hub_jwt(clock))
        == 503
    )


def test_cached_hub_jwt_is_rejected_after_signing_key_rotation(clock):
    keys = [SIGNING_KEY]
    auth, token = Authenticator(clock, hub_signing_key=lambda: keys[-1]), create_hub_jwt(clock)
    assert get_auth_result(auth, build_snapshot(scheme="hubJWT"), bearer=token) == "hub:u1"
    keys.append(bytes(64))
    assert get_auth_result(auth, build_snapshot(scheme="hubJWT"), bearer=token) == 401
