import base64
import json
import random

import jwt
import pytest

from bridge.auth import discovery
from bridge.auth.authenticator import Authenticator
from bridge.auth.oidc import KEYS_TTL, REFETCH_INTERVAL
from bridge.config.snapshot import Limits, Oidc
from bridge.http.treq_client import MAX_DOCUMENT_BYTES
from bridge.protocol.errors import A2AError, PermissionDenied
from tests.support.auth import build_credentials, build_snapshot
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.reactor import ClockedReactor, call_in_reactor
from tests.support.sockets import serve_stalled_response
from tests.support.waiting import wait_until


class AuthHarness:
    def __init__(self, issuer, scopes=()):
        self.clock = ClockedReactor()
        self.auth = Authenticator(self.clock)
        self.snapshot = build_snapshot(
            api_key="key",
            oidc=Oidc(issuer.url, AUDIENCE, scopes),
            sections={"limits": Limits(auth_failures_per_minute=0)},
        )

    def authenticate_token(self, token):
        return call_in_reactor(self.auth.authenticate, self.snapshot, build_credentials(bearer=token))

    def get_status(self, token):
        try:
            self.authenticate_token(token)
        except A2AError as error:
            return error.http_status
        return 200

    def prefetch_issuers(self):
        return call_in_reactor(self.auth.prefetch_issuers, self.snapshot)


@pytest.fixture
def issuer():
    with LocalIssuer() as issuer:
        yield issuer


@pytest.mark.parametrize("algorithm", ["ES256", "EdDSA", "RS256", "PS256"])
def test_asymmetric_tokens_and_api_keys_are_accepted(algorithm):
    with LocalIssuer(algorithm=algorithm) as issuer:
        harness = AuthHarness(issuer)
        assert harness.authenticate_token(issuer.issue_token()).name == "alice"
        assert harness.authenticate_token("key").id == "api-key"


@pytest.mark.parametrize(("openid", "scheme"), [(True, "oidc"), (False, "oauth2")])
def test_openid_and_oauth_metadata_are_discovered_and_advertised(openid, scheme):
    with LocalIssuer(openid=openid, path="/realms/a") as issuer:
        harness = AuthHarness(issuer)
        assert harness.prefetch_issuers() == ""
        assert [each.name for each in harness.auth.build_security(harness.snapshot).schemes] == [
            "apiKey",
            scheme,
        ]
        assert harness.get_status(issuer.issue_token()) == 200


def test_either_valid_token_or_valid_key_authenticates(issuer):
    harness = AuthHarness(issuer)

    def get_caller_name(key, token):
        return call_in_reactor(
            harness.auth.authenticate, harness.snapshot, build_credentials(key=key, bearer=token)
        ).name

    assert (
        get_caller_name("guess", issuer.issue_token())
        == get_caller_name("key", issuer.issue_token())
        == "alice"
    )
    assert get_caller_name("key", issuer.issue_token(exp=1)) == "api-key"


def test_caller_name_and_id_are_derived_from_claims(issuer):
    tokens = [
        issuer.issue_token(azp="app"),
        issuer.issue_token(act={"sub": "agent"}),
        issuer.issue_token(sub=None, azp="alice"),
        issuer.issue_token(sub=None, client_id="alice"),
    ]
    user, exchanged, machine, same_machine = map(AuthHarness(issuer).authenticate_token, tokens)
    assert (user.name, user.client_id, exchanged.name) == ("alice", "app", "alice via agent")
    assert machine.name == "alice"
    assert user.id == exchanged.id != machine.id == same_machine.id


@pytest.mark.parametrize(
    "overrides",
    [
        {"iss": "https://other.invalid"},
        {"aud": "other"},
        {"aud": None},
        {"exp": None},
        {"exp": 1},
        {"exp": float("nan")},
        {"nbf": 2**40},
        {"sub": None},
        {"sub": "a\nb", "azp": "app"},
    ],
)
def test_token_with_invalid_claims_is_rejected(issuer, overrides):
    assert AuthHarness(issuer).get_status(issuer.issue_token(**overrides)) == 401


def test_forged_tokens_are_rejected(issuer):
    secret = b"s" * 32
    issuer.keys.append({"kty": "oct", "kid": "oct", "k": base64.urlsafe_b64encode(secret).decode()})
    harness, claims = AuthHarness(issuer), issuer.build_claims()
    with LocalIssuer() as other:
        forged = [
            jwt.encode(claims, None, "none"),
            jwt.encode(claims, jwt.Key.from_secret(secret), headers={"kid": "oct"}),
            jwt.encode(claims, jwt.Key.load(other.key, "ES256"), headers={"kid": issuer.key_id}),
            jwt.encode(
                claims,
                jwt.Key.load(other.key, "ES256"),
                headers={"jwk": other.keys[0], "jku": f"{other.url}/jwks"},
            ),
        ]
        assert [harness.get_status(token) for token in forged] == [401] * 4
        assert other.requests == []


def test_missing_scope_returns_403_with_scope_name(issuer):
    harness = AuthHarness(issuer, ("read", "send"))
    assert harness.get_status(issuer.issue_token(scope="send x read")) == 200
    assert harness.get_status(issuer.issue_token(scp=["read", "send"])) == 200
    with pytest.raises(A2AError, match="lacks the scope send") as error:
        harness.authenticate_token(issuer.issue_token(scope="read sender"))
    assert error.value.http_status == 403
    [challenge] = harness.auth.build_challenges(harness.snapshot, build_credentials(), error.value)
    assert challenge.endswith('error="insufficient_scope", scope="read send"')
    assert (
        harness.auth.build_challenges(
            harness.snapshot, build_credentials(), PermissionDenied("The Hub refused")
        )
        == []
    )


@pytest.mark.parametrize(
    ("required_scope", "claims", "expected_status"),
    [
        ("send", {"sub": "app", "azp": "app", "roles": ["send"]}, 200),
        ("send", {"azp": "app", "idtyp": "app", "roles": ["send"]}, 200),
        ("send", {"azp": "app", "roles": ["send"]}, 403),
        ("send", {"oid": "alice", "roles": ["send"]}, 403),
        (f"api://{AUDIENCE}/send", {"scp": "send"}, 200),
        (f"api://{AUDIENCE}/send", {"scp": f"api://{AUDIENCE}/send"}, 200),
        (f"api://{AUDIENCE}/send", {"scope": "send"}, 403),
        (f"api://{AUDIENCE}/send", {"scp": "api://other/send"}, 403),
        ("https://example.com/admin/send", {"scp": ["send"]}, 403),
        ("admin/send", {"scp": "send", "tid": "tenant"}, 403),
    ],
)
def test_roles_and_short_scope_names_count_only_where_they_are_grants(
    issuer, required_scope, claims, expected_status
):
    assert AuthHarness(issuer, (required_scope,)).get_status(issuer.issue_token(**claims)) == expected_status


def test_a_cached_token_still_expires(issuer):
    harness = AuthHarness(issuer)
    token = issuer.issue_token(exp=int(harness.clock.seconds()) + 100)
    assert harness.get_status(token) == 200
    harness.clock.advance(131)
    assert harness.get_status(token) == 401


def test_keys_rotate_with_bounded_refetching(issuer):
    harness, old = AuthHarness(issuer), issuer.issue_token()
    assert harness.get_status(old) == 200
    issuer.rotate_key()
    harness.clock.advance(REFETCH_INTERVAL)
    assert harness.get_status(issuer.issue_token()) == 200
    for n in range(20):
        assert (
            harness.get_status(
                jwt.encode(issuer.build_claims(), jwt.Key.load(issuer.key, "ES256"), headers={"kid": str(n)})
            )
            == 401
        )
    assert issuer.requests.count("/jwks") == 2
    issuer.rotate_key(revoke_previous=True)
    harness.clock.advance(KEYS_TTL)
    assert harness.get_status(old) == 401


def test_issuer_outage_uses_cached_keys_or_returns_503(issuer):
    harness, token = AuthHarness(issuer), issuer.issue_token()
    issuer.is_down = True
    assert harness.get_status(token) == 503
    issuer.is_down = False
    harness.clock.advance(REFETCH_INTERVAL)
    assert harness.get_status(token) == 200
    issuer.is_down = True
    harness.clock.advance(KEYS_TTL)
    assert harness.get_status(token) == 200
    issuer.rotate_key(revoke_previous=True)
    issuer.is_down = False
    harness.clock.advance(REFETCH_INTERVAL)
    wait_until(lambda: harness.get_status(token) == 401)


@pytest.mark.parametrize(
    ("metadata", "expected_error"),
    [
        ({"issuer": "https://other.invalid"}, "describes another issuer"),
        ({"jwks_uri": "file:///keys"}, "not an https URL"),
        ({"jwks_uri": None}, "jwks_uri"),
        ({"padding": "x" * MAX_DOCUMENT_BYTES}, "is over"),
    ],
)
def test_invalid_metadata_error_states_the_cause(issuer, metadata, expected_error):
    issuer.metadata |= metadata
    assert expected_error in AuthHarness(issuer).prefetch_issuers()


def test_stalled_issuer_response_times_out_and_disconnects():
    with serve_stalled_response(b"{") as server:
        clock, url = ClockedReactor(), f"http://127.0.0.1:{server.server_port}/jwks"
        with pytest.raises(discovery.DiscoveryError, match="timed out"):
            clock.run_past_timeout(
                server.request_received, discovery.FETCH_TIMEOUT, discovery.fetch_keys, clock, url
            )
        assert server.disconnected.wait(10)


def test_fuzzed_headers_claims_and_keys_return_200_401_or_403(issuer):
    rng, harness = random.Random(5), AuthHarness(issuer, ("send",))
    issuer.keys += [{}, {"kty": "RSA"}, {"kty": "EC", "crv": [], "x": 1}, {"kty": "OKP", "crv": "X25519"}]
    malformed_values = [
        None,
        True,
        -1,
        1e308,
        10**400,
        "",
        "\ud800",
        "RS256",
        "EdDSA",
        "ES384",
        [],
        [[]],
        {},
        {"sub": []},
    ]
    names = ["alg", "kid", "crit", "b64", "iss", "aud", "exp", "nbf", "sub", "azp", "act", "scope", "scp"]
    names += ["client_id", "roles", "oid"]
    signer, statuses = jwt.get_algorithm_by_name("ES256"), set()
    for _ in range(600):
        header, claims = {"alg": "ES256"}, issuer.build_claims(scope="send")
        name = rng.choice(names)
        (header if name in names[:4] else claims)[name] = rng.choice(malformed_values)
        signed = b".".join(jwt.utils.base64url_encode(json.dumps(part).encode()) for part in (header, claims))
        signature = jwt.utils.base64url_encode(signer.sign(signed, issuer.key))
        statuses.add(harness.get_status((signed + b"." + signature).decode()))
    assert statuses == {200, 401, 403}
