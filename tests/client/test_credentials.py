"""Tests of credential selection, encoding and the origin allowlist."""

import base64

import pytest

from bridge.client.errors import BadInput, SignInFailed
from bridge.client.options import ClientOptions
from bridge.client.origins import CredentialOrigins, Origin
from bridge.protocol.errors import InvalidAgentResponse, Unauthenticated
from tests.support.blocking_client import send_greeting
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import CARD_PATH

SAVED = {
    "client_api_key": "KEY",
    "client_token": "TOKEN",
    "client_username": "zoë",
    "client_password": "p:w",
}
BASIC_VALUE = "Basic " + base64.b64encode("zoë:p:w".encode()).decode()
BEARER = {"httpAuthSecurityScheme": {"scheme": "Bearer"}}
BASIC = {"httpAuthSecurityScheme": {"scheme": "basic"}}
OPENID = {"openIdConnectSecurityScheme": {"openIdConnectUrl": "http://issuer.invalid/"}}


def build_api_key_scheme(location="header", name="X-Key"):
    return {"apiKeySecurityScheme": {"location": location, "name": name}}


def extract_credentials(request):
    names = ("x-key", "x-api-key", "cookie", "authorization")
    return {name: request.headers[name] for name in names if name in request.headers} | request.query


SCHEMES = [
    (build_api_key_scheme(), {"x-key": "KEY"}),
    (build_api_key_scheme("cookie", "sid"), {"cookie": "sid=KEY"}),
    (build_api_key_scheme("query", "key"), {"key": "KEY"}),
    (BEARER, {"authorization": "Bearer TOKEN"}),
    (BASIC, {"authorization": BASIC_VALUE}),
    (OPENID, {"authorization": "Bearer TOKEN"}),
    ({"type": "apiKey", "in": "query", "name": "key"}, {"key": "KEY"}),
    ({"type": "http", "scheme": "bearer"}, {"authorization": "Bearer TOKEN"}),
]


@pytest.mark.parametrize(("scheme", "expected"), SCHEMES)
def test_only_the_required_credential_is_sent(stub, make_client, scheme, expected):
    stub.serve_agent(scheme)
    assert call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url) == "ok"
    assert [extract_credentials(request) for request in stub.requests] == [{}, expected]


@pytest.mark.parametrize("scheme", [scheme for scheme, _ in SCHEMES])
def test_credentials_are_not_sent_to_an_unlisted_endpoint(stub, other_stub, make_client, scheme):
    stub.serve_agent(scheme, endpoint=f"{other_stub.url}/rpc")
    with pytest.raises(
        SignInFailed, match=rf"={other_stub.url} to credentialOrigins \(\$A2A_CREDENTIAL_ORIGINS"
    ):
        call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url)
    assert other_stub.requests == []


def test_an_origin_listed_for_one_credential_gets_no_other(stub, make_client):
    stub.serve_agent(build_api_key_scheme(), BASIC, BEARER)
    call_in_reactor(send_greeting, make_client(f"token={stub.url}", **SAVED), stub.url)
    assert extract_credentials(stub.requests[-1]) == {"authorization": "Bearer TOKEN"}


def test_no_credential_is_sent_without_a_requirement(stub, make_client):
    stub.serve_agent(BEARER, securityRequirements=[])
    call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url, token="GIVEN")
    assert [extract_credentials(request) for request in stub.requests] == [{}, {}]


@pytest.mark.parametrize("declared", [[BEARER], []])
def test_undeclared_401_is_retried_with_credentials_for_a_listed_origin(stub, make_client, declared):
    stub.serve_agent(
        *declared, securityRequirements=[], accepts=lambda request: "authorization" in request.headers
    )
    with pytest.raises(SignInFailed, match="credentialOrigins"):
        call_in_reactor(send_greeting, make_client(**SAVED), stub.url)
    assert not any(map(extract_credentials, stub.requests))
    assert call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url) == "ok"


@pytest.mark.parametrize(
    "requirements",
    [
        {"securityRequirements": [{"schemes": {"s0": {}, "s1": {"list": []}}}]},
        {"securityRequirements": [{"schemes": {"s0": [], "s1": []}}]},
        {"securityRequirements": None, "security": [{"s0": [], "s1": []}]},
    ],
)
def test_every_scheme_of_a_requirement_is_met(stub, make_client, requirements):
    stub.serve_agent(build_api_key_scheme(), BEARER, **requirements)
    call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url)
    assert extract_credentials(stub.requests[-1]) == {"x-key": "KEY", "authorization": "Bearer TOKEN"}


def test_each_requirement_is_tried_once(stub, make_client):
    stub.serve_agent(build_api_key_scheme(), BEARER, BASIC, accepts=lambda request: False)
    with pytest.raises(Unauthenticated):
        call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url)
    assert [extract_credentials(request) for request in stub.get_requests("/rpc")] == [
        SCHEMES[index][1] for index in (0, 3, 4)
    ]


def test_missing_credential_error_lists_every_applicable_option(stub, make_client):
    stub.serve_agent(build_api_key_scheme(), BASIC, OPENID)
    with pytest.raises(SignInFailed, match=r"(?s)A2A_API_KEY.*A2A_HTTP_USERNAME.*A2A_OAUTH_CLIENT_ID"):
        call_in_reactor(send_greeting, make_client(), stub.url)


def test_explicit_credential_takes_precedence_and_is_limited_to_its_host(stub, other_stub, make_client):
    stub.serve_agent(build_api_key_scheme(), BEARER)
    call_in_reactor(send_greeting, make_client(f"apiKey={stub.url}", **SAVED), stub.url, token="GIVEN")
    assert extract_credentials(stub.requests[-1]) == {"authorization": "Bearer GIVEN"}

    stub.serve_agent(BEARER, endpoint=other_stub.url.replace("127.0.0.1", "localhost"))
    with pytest.raises(SignInFailed, match="was not sent to http://localhost"):
        call_in_reactor(send_greeting, make_client(), stub.url, token="GIVEN")
    assert other_stub.requests == []


@pytest.mark.parametrize("name", ["Host", "X\r\nInjected", ""])
def test_reserved_or_invalid_api_key_header_names_are_rejected(stub, make_client, name):
    stub.serve_agent(build_api_key_scheme(name=name))
    with pytest.raises(SignInFailed, match="cannot be sent in the header"):
        call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url)


def test_a_call_follows_no_redirect_even_to_a_listed_origin(stub, other_stub, make_client):
    stub.serve_agent(build_api_key_scheme("query", "key"))
    stub.routes["/rpc"] = (307, b"", {"Location": f"{other_stub.url}/rpc?key=KEY"})
    with pytest.raises(InvalidAgentResponse, match="only for a final slash") as error:
        call_in_reactor(send_greeting, make_client(stub.url, other_stub.url, **SAVED), stub.url)
    assert other_stub.requests == []
    assert "KEY" not in error.value.message


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("status", "path", "location"),
    [(307, "/a", "http://{host}/a/?key=KEY"), (308, "/a/", "/a"), (307, "/a", "https://{host}/a/")],
)
def test_a_call_follows_a_final_slash_redirect(stub, make_client, streaming, status, path, location):
    card = stub.serve_agent(build_api_key_scheme("query", "key"), capabilities={"streaming": streaming})
    card["supportedInterfaces"][0]["url"] = stub.url + path
    stub.routes["/a"] = stub.routes["/a/"] = stub.routes["/rpc"]
    stub.routes[path] = (status, b"", {"Location": location.format(host=stub.url.removeprefix("http://"))})
    assert call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url) == "ok"
    redirected, accepted = stub.requests[1:]
    assert (accepted.body, accepted.query) == (redirected.body, {"key": "KEY"})


@pytest.mark.parametrize(
    ("status", "location", "request_count"),
    [(303, "/rpc/", 1), (307, "/v2/rpc/", 1), (307, "{other}/rpc/", 1), (307, "//[", 1), (307, "/rpc/", 2)],
)
def test_a_call_follows_no_other_or_second_redirect(
    stub, other_stub, make_client, status, location, request_count
):
    stub.serve_agent()
    stub.routes["/rpc"] = (status, b"", {"Location": location.format(other=other_stub.url)})
    stub.routes["/rpc/"] = (307, b"", {"Location": "/rpc"})
    with pytest.raises(InvalidAgentResponse, match="redirects to"):
        call_in_reactor(send_greeting, make_client(), stub.url)
    assert (len(stub.requests[1:]), other_stub.requests) == (request_count, [])


def add_protected_route(stub, path, is_authorized, reply, challenge=""):
    error = (401, b"", {"WWW-Authenticate": challenge})
    stub.routes[path] = lambda request: reply if is_authorized(request) else error


def test_a_protected_card_is_fetched_with_the_root_card_scheme(stub, make_client):
    add_protected_route(
        stub,
        "/agents/a" + CARD_PATH,
        extract_credentials,
        stub.serve_agent(build_api_key_scheme("cookie", "sid")),
    )
    assert call_in_reactor(send_greeting, make_client(stub.url, **SAVED), f"{stub.url}/agents/a/") == "ok"
    assert [extract_credentials(request) for request in stub.requests] == [
        {},
        {},
        *[{"cookie": "sid=KEY"}] * 2,
    ]


@pytest.mark.parametrize(
    "expected", [{"x-api-key": "KEY"}, {"authorization": "Bearer TOKEN"}, {"authorization": BASIC_VALUE}]
)
def test_card_credential_is_reused_when_no_requirement_is_declared(stub, make_client, expected):
    def is_authorized(request):
        return extract_credentials(request) == expected

    add_protected_route(
        stub, CARD_PATH, is_authorized, stub.serve_agent(accepts=is_authorized), 'Basic realm="a"'
    )
    assert call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url) == "ok"


def test_a_card_follows_a_redirect_without_its_credential(stub, other_stub, make_client):
    other_stub.serve_agent()
    add_protected_route(
        stub, CARD_PATH, extract_credentials, (302, b"", {"Location": other_stub.url + CARD_PATH})
    )
    call_in_reactor(make_client(stub.url, other_stub.url, **SAVED).connect, stub.url)
    assert [extract_credentials(request) for request in other_stub.requests] == [{}]

    add_protected_route(other_stub, CARD_PATH, extract_credentials, {})
    with pytest.raises(SignInFailed, match="Credentials never follow a redirect"):
        call_in_reactor(make_client(stub.url, other_stub.url, **SAVED).connect, stub.url)
    assert not any(map(extract_credentials, other_stub.requests))


def test_api_key_is_removed_from_a_redirect_query(stub, other_stub, make_client):
    stub.serve_agent(build_api_key_scheme("query", "key"))
    redirect = (301, b"", {"Location": f"{other_stub.url}{CARD_PATH}?page=2&key=KEY"})
    add_protected_route(stub, "/a" + CARD_PATH, lambda request: request.query, redirect)
    add_protected_route(other_stub, CARD_PATH, lambda request: False, {})
    with pytest.raises(SignInFailed) as error:
        call_in_reactor(make_client(stub.url, **SAVED).connect, f"{stub.url}/a")
    assert [request.query for request in other_stub.requests] == [{"page": "2"}]
    assert "KEY" not in error.value.message


@pytest.mark.parametrize("name", ["x-key-bin", "X-Key-BIN"])
def test_binary_grpc_metadata_names_are_rejected(stub, make_client, name):
    stub.serve_agent(build_api_key_scheme(name=name), endpoint=stub.url, binding="GRPC")
    with pytest.raises(SignInFailed, match="cannot be sent in the header"):
        call_in_reactor(send_greeting, make_client(stub.url, **SAVED), stub.url)


@pytest.mark.parametrize(
    ("entries", "url", "allowed"),
    [
        ("HTTPS://A.example/ ,http://b.example", "https://a.example:443/x", True),
        ("https://a.example", "http://a.example", False),
        ("https://a.example", "https://a.example:8443", False),
        ("https://a.example", "https://a.example.b.example", False),
        ("https://a.example:*", "https://a.example:8443", True),
        ("https://a.example:*", "http://a.example:443", False),
        ("APIKEY=http://[::1]:8", "http://[::1]:8/", True),
        ("token=https://a.example", "https://a.example", False),
        ("", "http://127.0.0.1", False),
    ],
)
def test_origins_match_exactly(entries, url, allowed):
    assert CredentialOrigins(entries).is_allowed("apiKey", Origin.from_url(url)) is allowed


@pytest.mark.parametrize(
    "entries", ["a.example", "*", "https://*.example", "key=https://a", "https://a/path"]
)
def test_a_malformed_origin_is_rejected(entries):
    with pytest.raises(BadInput, match="credentialOrigins"):
        CredentialOrigins(entries)


def test_saved_options_override_the_environment_unless_empty():
    environ = {"A2A_API_KEY": "env", "A2A_TOKEN": "\ufeff t\r\n", "A2A_REQUIRE_SIGNED_CARDS": "TRUE"}
    saved = {"clientApiKey": "saved", "clientToken": "", "requireSignedCards": False, "port": 1}
    options = ClientOptions.load(environ, saved)
    assert options == ClientOptions(client_api_key="saved", client_token="t", require_signed_cards=True)
    assert "saved" not in repr(options)
    with pytest.raises(BadInput, match="oauthRedirectPort"):
        ClientOptions.load({"A2A_OAUTH_REDIRECT_PORT": "70000"})
