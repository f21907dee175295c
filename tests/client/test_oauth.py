"""Each OAuth flow against a local issuer, on a fake clock."""

import socket
import stat
from urllib.parse import parse_qsl, urlsplit

import httpx
import pytest

from bridge.client.errors import SignInFailed
from bridge.client.oauth import SIGN_IN_TIMEOUT
from bridge.protocol.errors import LimitExceeded, Unauthenticated
from tests.support.blocking_client import send_greeting, start_on_reactor
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import Issuer
from tests.support.waiting import wait_until

CONFIDENTIAL = {"oauth_client_secret": Issuer.SECRET}


@pytest.fixture
def make_oauth_client(stub, issuer, make_client, clock):
    def create_client(scheme, origins=None, **options):
        stub.serve_agent(scheme, accepts=issuer.is_authorized, scopes=["read"])
        allowed = origins or (stub.url, issuer.url)
        return make_client(*allowed, clock=clock, oauth_client_id=Issuer.CLIENT_ID, **options)

    return create_client


def get_grant_types(issuer):
    return [grant for grant, _ in issuer.grants]


def start_and_wait_for_prompt(client, url):
    notices = []
    call = start_on_reactor(send_greeting, client, url, on_sign_in=notices.append)
    return call, wait_until(lambda: notices)[0]


def sign_in_by_browser(client, url):
    call, notice = start_and_wait_for_prompt(client, url)
    assert httpx.get(notice.url, follow_redirects=True).status_code == 200
    return call.result(15)


def advance_poll_interval(clock, seconds):
    wait_until(
        lambda: call_in_reactor(lambda: clock.seconds() + seconds in [c.getTime() for c in clock.calls])
    )
    call_in_reactor(clock.advance, seconds)


@pytest.mark.parametrize("supports_basic", [True, False])
def test_client_credentials_are_fetched_once_and_renewed_in_time(
    make_oauth_client, issuer, stub, clock, supports_basic
):
    issuer.supports_basic = supports_basic
    client = make_oauth_client(
        issuer.build_scheme("clientCredentials"),
        **CONFIDENTIAL,
        oauth_scope="write read",
        oauth_audience="aud",
    )
    calls = [start_on_reactor(send_greeting, client, stub.url) for _ in range(5)]
    assert [call.result(15) for call in calls] == ["ok"] * 5
    [(_, form)] = issuer.grants
    assert (form["scope"], form["audience"]) == ("read write", "aud")

    call_in_reactor(clock.advance, 3500)
    call_in_reactor(send_greeting, client, stub.url)
    assert len(issuer.grants) == 1
    call_in_reactor(clock.advance, 50)
    call_in_reactor(send_greeting, client, stub.url)
    assert len(issuer.grants) == 2


def test_a_revoked_token_is_replaced_once(make_oauth_client, issuer, stub):
    client = make_oauth_client(issuer.build_scheme("clientCredentials"), **CONFIDENTIAL)
    call_in_reactor(send_greeting, client, stub.url)
    issuer.valid_tokens.clear()
    assert call_in_reactor(send_greeting, client, stub.url) == "ok"
    stub.routes["/rpc"] = (401, b"", {})
    with pytest.raises(Unauthenticated):
        call_in_reactor(send_greeting, client, stub.url)
    assert len(issuer.grants) == 3


def test_a_wrong_secret_is_reported(make_oauth_client, issuer, stub):
    with pytest.raises(SignInFailed, match="invalid_client"):
        call_in_reactor(
            send_greeting,
            make_oauth_client(issuer.build_scheme("clientCredentials"), oauth_client_secret="no"),
            stub.url,
        )


@pytest.mark.parametrize("flow", ["clientCredentials", "deviceCode", "authorizationCode"])
@pytest.mark.parametrize("unlisted", ["issuer", "agent"])
def test_the_issuer_and_the_agent_must_both_be_listed(make_oauth_client, issuer, stub, flow, unlisted):
    allowed, missing = (stub, issuer) if unlisted == "issuer" else (issuer, stub)
    with pytest.raises(SignInFailed, match=f"add oauth={missing.url} to credentialOrigins"):
        call_in_reactor(
            send_greeting,
            make_oauth_client(issuer.build_scheme(flow), [allowed.url], **CONFIDENTIAL),
            stub.url,
        )
    assert issuer.requests == []


def test_refresh_and_metadata_endpoints_are_checked_against_the_allowlist(
    make_oauth_client, issuer, stub, other_stub
):
    unlisted_refresh_scheme = issuer.build_scheme("authorizationCode")
    unlisted_refresh_scheme["oauth2SecurityScheme"]["flows"]["authorizationCode"]["refreshUrl"] = (
        other_stub.url
    )
    issuer.metadata["token_endpoint"] = other_stub.url
    for scheme in (
        unlisted_refresh_scheme,
        {"type": "openIdConnect", "openIdConnectUrl": issuer.metadata_url},
    ):
        with pytest.raises(SignInFailed, match=f"not sent to {other_stub.url}"):
            call_in_reactor(send_greeting, make_oauth_client(scheme, **CONFIDENTIAL), stub.url)
    assert other_stub.requests == []


def test_the_secret_follows_no_redirect(make_oauth_client, issuer, stub, other_stub):
    issuer.routes["/token"] = (307, b"", {"Location": other_stub.url})
    with pytest.raises(SignInFailed, match="HTTP 307"):
        call_in_reactor(
            send_greeting,
            make_oauth_client(issuer.build_scheme("clientCredentials"), **CONFIDENTIAL),
            stub.url,
        )
    assert other_stub.requests == []


@pytest.mark.parametrize(
    ("kind", "field"), [("oauth2", "oauth2MetadataUrl"), ("openIdConnect", "openIdConnectUrl")]
)
def test_endpoints_come_from_the_issuers_metadata(make_oauth_client, issuer, stub, kind, field):
    scheme = {"type": kind, field: issuer.metadata_url}
    assert call_in_reactor(send_greeting, make_oauth_client(scheme, **CONFIDENTIAL), stub.url) == "ok"
    assert sign_in_by_browser(make_oauth_client(scheme), stub.url) == "ok"
    assert get_grant_types(issuer) == ["client_credentials", "authorization_code"]
    assert issuer.get_requests("/authorize")[0].query["scope"] == (
        "read" if kind == "oauth2" else "openid read"
    )


def test_the_device_flow_polls_at_the_issuers_interval(make_oauth_client, issuer, stub, clock):
    issuer.device_poll_errors = ["authorization_pending", "slow_down", None]
    call, notice = start_and_wait_for_prompt(make_oauth_client(issuer.build_scheme("deviceCode")), stub.url)
    assert notice == (f"{issuer.url}/activate", "WXYZ")
    for seconds in (1, 1, 6):
        advance_poll_interval(clock, seconds)
    assert call.result(15) == "ok"
    assert len(issuer.get_requests("/token")) == 3


def test_denied_device_authorization_raises_sign_in_failed(make_oauth_client, issuer, stub, clock):
    issuer.device_poll_errors = ["access_denied"]
    call, _ = start_and_wait_for_prompt(make_oauth_client(issuer.build_scheme("deviceCode")), stub.url)
    advance_poll_interval(clock, 1)
    with pytest.raises(SignInFailed, match="access_denied"):
        call.result(15)


def test_interactive_sign_in_repeats_only_when_refresh_fails(make_oauth_client, issuer, stub, clock):
    client = make_oauth_client(issuer.build_scheme("authorizationCode"))
    assert sign_in_by_browser(client, stub.url) == "ok"
    for _ in range(2):
        call_in_reactor(clock.advance, 3600)
        assert call_in_reactor(send_greeting, client, stub.url) == "ok"
    issuer.revoke_refresh_tokens()
    call_in_reactor(clock.advance, 3600)
    assert sign_in_by_browser(client, stub.url) == "ok"
    assert get_grant_types(issuer) == [
        "authorization_code",
        "refresh_token",
        "refresh_token",
        "authorization_code",
    ]


def test_the_callback_ignores_a_wrong_state_and_closes_after_five_minutes(
    make_oauth_client, issuer, stub, clock
):
    call, notice = start_and_wait_for_prompt(
        make_oauth_client(issuer.build_scheme("authorizationCode")), stub.url
    )
    callback = dict(parse_qsl(urlsplit(notice.url).query))["redirect_uri"]
    assert httpx.get(callback, params={"code": "c", "state": "guess"}).status_code == 400
    call_in_reactor(clock.advance, SIGN_IN_TIMEOUT)
    with pytest.raises(SignInFailed, match="within 5 minutes"):
        call.result(15)
    assert issuer.requests == []

    port = urlsplit(callback).port

    def is_port_closed():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port))

    wait_until(is_port_closed)
    client = make_oauth_client(issuer.build_scheme("authorizationCode"), oauth_redirect_port=port)
    assert sign_in_by_browser(client, stub.url) == "ok"
    assert issuer.get_requests("/authorize")[0].query["redirect_uri"] == callback


def test_a_non_interactive_grant_is_preferred(stub, issuer, make_client):
    stub.serve_agent(
        issuer.build_scheme("deviceCode"),
        issuer.build_scheme("clientCredentials"),
        accepts=issuer.is_authorized,
    )
    client = make_client(stub.url, issuer.url, oauth_client_id=Issuer.CLIENT_ID, **CONFIDENTIAL)
    assert call_in_reactor(send_greeting, client, stub.url) == "ok"
    assert issuer.get_requests("/device") == []


def test_best_card_does_not_prompt(make_oauth_client, issuer, stub):
    client = make_oauth_client(issuer.build_scheme("deviceCode"))
    stub.serve_agent(issuer.build_scheme("deviceCode"), capabilities={"extendedAgentCard": True})
    assert not call_in_reactor(call_in_reactor(client.connect, stub.url).best_card).extended
    assert issuer.requests == []


@pytest.mark.parametrize("token_state", ["expired", "revoked"])
def test_best_card_does_not_prompt_after_token_expiry_or_revocation(
    make_oauth_client, issuer, stub, clock, token_state
):
    scheme, notices = issuer.build_scheme("authorizationCode"), []
    client = make_oauth_client(scheme)
    stub.serve_agent(scheme, accepts=issuer.is_authorized, capabilities={"extendedAgentCard": True})
    sign_in_by_browser(client, stub.url)
    issuer.revoke_refresh_tokens()
    issuer.valid_tokens.clear()
    if token_state == "expired":
        call_in_reactor(clock.advance, 3600)
    card_future = start_on_reactor(
        call_in_reactor(client.connect, stub.url, on_sign_in=notices.append).best_card
    )
    wait_until(lambda: notices or card_future.done())
    assert not notices and not card_future.result().extended
    assert sign_in_by_browser(client, stub.url) == "ok"


def test_calls_share_one_refresh(make_oauth_client, issuer, stub, clock):
    """The issuer's refresh tokens are single-use."""
    client = make_oauth_client(issuer.build_scheme("authorizationCode"))
    sign_in_by_browser(client, stub.url)
    call_in_reactor(clock.advance, 3600)
    calls = [start_on_reactor(send_greeting, client, stub.url) for _ in range(5)]
    assert [call.result(15) for call in calls] == ["ok"] * 5
    assert len(issuer.get_requests("/token")) == 2


def test_the_token_cache_persists_tokens_across_clients(make_oauth_client, issuer, stub, clock, tmp_path):
    cache, scheme = tmp_path / "new" / "tokens.json", issuer.build_scheme("authorizationCode")
    sign_in_by_browser(make_oauth_client(scheme, oauth_token_cache=str(cache)), stub.url)
    assert stat.S_IMODE(cache.stat().st_mode) == 0o600
    call_in_reactor(clock.advance, 3600)
    assert (
        call_in_reactor(send_greeting, make_oauth_client(scheme, oauth_token_cache=str(cache)), stub.url)
        == "ok"
    )
    assert get_grant_types(issuer) == ["authorization_code", "refresh_token"]


@pytest.mark.parametrize("supports_basic", [True, False])
def test_a_token_request_uses_one_authentication_method(make_oauth_client, issuer, stub, supports_basic):
    issuer.supports_basic = supports_basic
    client = make_oauth_client(issuer.build_scheme("clientCredentials"), **CONFIDENTIAL)
    call_in_reactor(send_greeting, client, stub.url)
    for request in issuer.get_requests("/token"):
        assert ("authorization" in request.headers) != (b"client_id=" in request.body)


def test_a_default_scope_replaces_the_scopes_of_the_card(make_oauth_client, issuer, stub):
    scheme = issuer.build_scheme("clientCredentials")
    client = make_oauth_client(scheme, **CONFIDENTIAL, oauth_scope="api://api-1/.default")
    call_in_reactor(send_greeting, client, stub.url)
    assert issuer.grants[0][1]["scope"] == "api://api-1/.default"


def build_discovered_scheme(issuer):
    issuer.metadata["device_authorization_endpoint"] = f"{issuer.url}/device"
    return {"type": "openIdConnect", "openIdConnectUrl": issuer.metadata_url}


def test_pkce_replaces_a_device_flow_that_the_client_may_not_use(make_oauth_client, issuer, stub):
    issuer.routes["/device"] = (400, {"error": "unauthorized_client"}, {})
    client = make_oauth_client(build_discovered_scheme(issuer))
    assert sign_in_by_browser(client, stub.url) == call_in_reactor(send_greeting, client, stub.url) == "ok"
    assert get_grant_types(issuer) == ["authorization_code"]


def test_the_pkce_fallback_requires_an_allowed_origin(make_oauth_client, issuer, stub, other_stub):
    issuer.routes["/device"] = (400, {"error": "unauthorized_client"}, {})
    issuer.metadata["authorization_endpoint"] = other_stub.url
    with pytest.raises(SignInFailed, match=f"add oauth={other_stub.url}"):
        call_in_reactor(send_greeting, make_oauth_client(build_discovered_scheme(issuer)), stub.url)


def test_the_flow_option_selects_the_flow(make_oauth_client, issuer, stub):
    client = make_oauth_client(build_discovered_scheme(issuer), **CONFIDENTIAL, oauth_flow="pkce")
    assert sign_in_by_browser(client, stub.url) == "ok"
    assert (get_grant_types(issuer), issuer.get_requests("/device")) == (["authorization_code"], [])
    client = make_oauth_client(issuer.build_scheme("deviceCode"), oauth_flow="pkce")
    with pytest.raises(SignInFailed, match="is pkce, which the card does not offer"):
        call_in_reactor(send_greeting, client, stub.url)


def test_a_429_from_the_issuer_is_retried_after_its_delay(make_oauth_client, issuer, stub, clock):
    handle_token, replies = issuer.routes["/token"], iter([(429, b"", {"Retry-After": "7"})])
    issuer.routes["/token"] = lambda request: next(replies, None) or handle_token(request)
    client = make_oauth_client(issuer.build_scheme("clientCredentials"), **CONFIDENTIAL)
    sending = start_on_reactor(send_greeting, client, stub.url)
    advance_poll_interval(clock, 7)
    assert sending.result(15) == "ok"
    assert (len(issuer.get_requests("/token")), len(stub.get_requests("/rpc"))) == (2, 1)


def test_a_429_from_the_issuer_fails_at_once_if_its_delay_exceeds_the_timeout(
    make_oauth_client, issuer, stub
):
    issuer.routes["/token"] = (429, b"", {"Retry-After": "11"})
    client = make_oauth_client(issuer.build_scheme("clientCredentials"), **CONFIDENTIAL)
    with pytest.raises(LimitExceeded, match=r"issuer .* Retry after 11 s"):
        start_on_reactor(send_greeting, client, stub.url, retry_timeout=10).result(15)
    assert len(issuer.get_requests("/token")) == 1
