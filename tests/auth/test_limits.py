import random

import pytest

from bridge.auth import cache
from bridge.auth.credentials import Credentials
from bridge.config.snapshot import ApiKey, Limits, RateLimit
from tests.support.auth import build_credentials, build_snapshot, get_auth_result, start_coroutine

LONG_KEY = "0123456789abcdef" * 2
KEYS = {"api_key": "short", "api_keys": (ApiKey("long", LONG_KEY),)}


def build_rate_limited_snapshot(scheme="", **rate):
    return build_snapshot(scheme=scheme, **KEYS, sections={"rate_limit": RateLimit(enabled=True, **rate)})


def test_each_caller_has_a_bucket_that_refills(auth, clock):
    snapshot = build_rate_limited_snapshot(requests_per_sec=0.5, burst=2)
    assert [get_auth_result(auth, snapshot, key="short") for _ in range(3)] == ["api-key", "api-key", 429]
    assert get_auth_result(auth, snapshot, key="short", peer="192.0.2.2") == 429
    assert get_auth_result(auth, snapshot, key=LONG_KEY) == "key:long"
    assert start_coroutine(auth.authenticate(snapshot, build_credentials(key="short")))[0].retry_after == 2
    clock.advance(2)
    assert [get_auth_result(auth, snapshot, key="short") for _ in range(2)] == ["api-key", 429]


def test_unauthenticated_requests_use_address_bucket(auth):
    snapshot = build_rate_limited_snapshot(burst=1)
    assert [get_auth_result(auth, snapshot, key="wrong") for _ in range(2)] == [401, 429]
    assert get_auth_result(auth, snapshot, key="short") == "api-key"
    anonymous_snapshot = build_rate_limited_snapshot("none", burst=1)
    assert [get_auth_result(auth, anonymous_snapshot, peer=f"192.0.2.{n}") for n in (7, 7, 8)] == [
        "anonymous",
        429,
        "anonymous",
    ]


def test_reload_applies_immediately_without_refilling_buckets(auth):
    assert get_auth_result(auth, build_rate_limited_snapshot(burst=100), key="short") == "api-key"
    assert [get_auth_result(auth, build_rate_limited_snapshot(burst=1), key="short") for _ in range(2)] == [
        "api-key",
        429,
    ]
    assert get_auth_result(auth, build_snapshot(**KEYS), key="short") == "api-key"


def test_accepted_requests_never_exceed_rate_and_burst(auth, clock):
    rng, snapshot, accepted_times = (
        random.Random(1),
        build_rate_limited_snapshot(requests_per_sec=5, burst=3),
        [],
    )
    for _ in range(500):
        clock.advance(rng.choice([0, 0, 0.0625, 0.125, 1]))
        if get_auth_result(auth, snapshot, key="short") == "api-key":
            accepted_times.append(clock.seconds())
    assert 200 < len(accepted_times) < 500
    for start_index, started_at in enumerate(accepted_times):
        assert all(
            n + 1 <= 3 + 5 * (ended_at - started_at)
            for n, ended_at in enumerate(accepted_times[start_index:])
        )


def test_lockout_rejects_short_keys_from_address_until_window_ends(auth, clock):
    snapshot = build_snapshot(**KEYS)
    assert [get_auth_result(auth, snapshot, key=f"guess{n}") for n in range(21)] == [401] * 20 + [429]
    clock.advance(59)
    [valid_key_error], [invalid_key_error] = (
        start_coroutine(auth.authenticate(snapshot, build_credentials(key=key))) for key in ("short", "x")
    )
    assert (valid_key_error.http_status, valid_key_error.message, valid_key_error.retry_after) == (
        429,
        invalid_key_error.message,
        1,
    )
    assert get_auth_result(auth, snapshot, key=LONG_KEY) == "key:long"
    assert get_auth_result(auth, snapshot, key="short", peer="192.0.2.2") == "api-key"
    clock.advance(1)
    assert get_auth_result(auth, snapshot, key="short") == "api-key"


def test_repeated_invalid_key_does_not_lock_out_address(auth):
    snapshot = build_snapshot(**KEYS)
    assert [get_auth_result(auth, snapshot, key="rotated-away") for _ in range(50)] == [401] * 20 + [429] * 30
    assert get_auth_result(auth, snapshot, key="short") == "api-key"


def test_request_without_credential_returns_401_and_records_no_failure(auth):
    snapshot = build_snapshot(**KEYS)
    assert {get_auth_result(auth, snapshot) for _ in range(50)} == {401}
    assert [get_auth_result(auth, snapshot, key=f"guess{n}") for n in range(21)] == [401] * 20 + [429]
    assert get_auth_result(auth, snapshot) == 401
    assert [get_auth_result(auth, build_rate_limited_snapshot(burst=1)) for _ in range(2)] == [401, 429]


def test_valid_key_in_one_header_does_not_allow_brute_force_in_the_other(auth):
    snapshot = build_snapshot(**KEYS)
    assert get_auth_result(auth, snapshot, key="guess", bearer=LONG_KEY) == 401
    assert {get_auth_result(auth, snapshot, key=LONG_KEY, bearer=guess) for guess in ("x", "short")} == {
        "key:long"
    }


def test_zero_disables_failure_limit(auth):
    snapshot = build_snapshot(**KEYS, sections={"limits": Limits(auth_failures_per_minute=0)})
    assert {get_auth_result(auth, snapshot, key=f"guess{n}") for n in range(50)} == {401}


def test_oldest_address_is_evicted_when_cache_is_full(request, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 3)
    auth = request.getfixturevalue("auth")  # a cache reads its size limit when it is created
    snapshot = build_rate_limited_snapshot("none", burst=1)
    results = [get_auth_result(auth, snapshot, peer=f"192.0.2.{n}") for n in (1, 2, 3, 1, 4, 1, 2)]
    assert [each == 429 for each in results] == [False, False, False, True, False, True, False]


@pytest.mark.parametrize(
    ("peer", "header", "hops", "address"),
    [
        ("10.0.0.1", b"192.0.2.1", 0, "10.0.0.1"),
        ("10.0.0.1", b"198.51.100.9, 192.0.2.1", 1, "192.0.2.1"),
        ("10.0.0.1", b"198.51.100.9,192.0.2.1:4711, 10.0.0.2", 2, "192.0.2.1"),
        ("10.0.0.1", b"192.0.2.1", 2, "10.0.0.1"),
        ("10.0.0.1", b"192.0.2.1, \xff", 1, "10.0.0.1"),
        ("10.0.0.1", b"[2001:db8::7]:80", 1, "2001:db8::/64"),
        ("::ffff:10.0.0.1", b"", 1, "10.0.0.1"),
        ("[::1]:5000", b"", 0, "::1"),
    ],
)
def test_client_address_is_resolved_from_peer_and_trusted_hops(peer, header, hops, address):
    assert Credentials(peer, forwarded_for=header).get_client_address(hops) == address
