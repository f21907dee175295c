"""Tests of card discovery, endpoint selection, signature verification and response limits."""

import itertools
import json
import threading

import pytest
from a2a.types import AgentCard
from a2a.utils.signing import create_agent_card_signer
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec
from google.protobuf.json_format import MessageToDict, ParseDict
from jwt.algorithms import ECAlgorithm

from bridge.client import http
from bridge.client.agent import OUTAGE_TIMEOUT, RETRY_BACKOFF, user_message
from bridge.client.card import Card
from bridge.client.errors import BadInput, Dropped, Unreachable, UntrustedCard
from bridge.client.origins import Origin
from bridge.protocol.errors import AgentNotFound, InvalidAgentResponse
from tests.support.blocking_client import send_greeting, send_message, start_on_reactor
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import CARD_PATH, OK, build_rpc_result, build_sse_response, build_task
from tests.support.waiting import wait_until

STREAMING = {"capabilities": {"streaming": True}}


def build_card_json(*entries):
    names = ("protocolBinding", "protocolVersion", "url")
    return {"name": "n", "supportedInterfaces": [dict(zip(names, entry, strict=True)) for entry in entries]}


def test_endpoint_is_selected_by_card_order_then_newest_version():
    fields = build_card_json(
        ("SMTP", "1.0", "x"),
        ("JSONRPC", "2.0", "https://a/next"),
        ("HTTP+JSON", "0.3.0", "https://a/old"),
        ("JSONRPC", "1.0", "https://a/rpc"),
        ("HTTP+JSON", "1.0.1", "https://a/rest"),
    )
    card = Card(fields, Origin.from_url("https://a"), "unsigned")
    assert card.select_endpoint(None, None).url == "https://a/rest"
    assert card.select_endpoint(None, "0.3").url == "https://a/old"
    assert card.select_endpoint("jsonrpc", None).url == "https://a/rpc"
    with pytest.raises(BadInput, match=r"does not offer grpc\. It offers rest 1\.0, rest 0\.3, jsonrpc 1\.0"):
        card.select_endpoint("grpc", None)


@pytest.mark.parametrize(
    ("source", "address", "origin"),
    [
        ("https://a", "a:9", "https://a:9"),
        ("http://a", "dns:///a:9", "http://a:9"),
        ("http://a", "grpcs://a:9", "https://a:9"),
        ("https://localhost", "http://[::1]:9", "http://[::1]:9"),
    ],
)
def test_a_grpc_address_takes_tls_from_its_scheme_or_else_from_the_card(source, address, origin):
    card = Card(build_card_json(("GRPC", "1.0", address)), Origin.from_url(source), "unsigned")
    assert str(card.select_endpoint(None, None).origin) == origin


@pytest.mark.parametrize("address", ["unix:///no/such", "unix:no-such", "http://a@b", "http://a:b"])
def test_an_endpoint_must_be_a_host_and_port(address):
    card = Card(build_card_json(("GRPC", "1.0", address)), Origin.from_url("http://a"), "unsigned")
    with pytest.raises(InvalidAgentResponse, match="cannot be used"):
        _ = card.select_endpoint(None, None).origin


@pytest.mark.parametrize(
    ("url_path", "card_path"),
    [("/a/", "/a" + CARD_PATH), ("/a", "/a/.well-known/agent.json"), ("/a/card.json#top", "/a/card.json")],
)
def test_a_card_is_found_from_a_base_or_its_own_url(stub, make_client, url_path, card_path):
    stub.routes[card_path] = b"\xef\xbb\xbf" + json.dumps(stub.serve_agent()).encode()
    del stub.routes[CARD_PATH]
    assert call_in_reactor(send_greeting, make_client(), f" {stub.url}{url_path}\n") == "ok"


@pytest.mark.parametrize(
    ("reply", "error", "pattern"),
    [
        ((404, b"", {}), AgentNotFound, "no agent card at"),
        (b"<html>", InvalidAgentResponse, "not valid JSON"),
        ([], InvalidAgentResponse, "Expected `object`"),
        ({"name": "n", "securitySchemes": 1}, InvalidAgentResponse, "securitySchemes"),
        ({"name": "n"}, InvalidAgentResponse, "names no JSON-RPC"),
        (b"[" * 9000 + b"]" * 9000, InvalidAgentResponse, "nested too deeply"),
        ((200, itertools.repeat(b" " * 65536), {}), InvalidAgentResponse, "larger than 1 MiB"),
        ((200, b"{", {"Content-Length": "9"}), Dropped, "broke mid-reply"),
        ((302, b"", {"Location": CARD_PATH}), InvalidAgentResponse, "HTTP 302"),
        ((302, b"", {"Location": "file:///card"}), InvalidAgentResponse, "must start with http"),
        ((502, b"<html>", {}), Unreachable, "HTTP 502"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_card_raises_a_specific_error(stub, make_client, reply, error, pattern):
    stub.routes[CARD_PATH] = reply
    with pytest.raises(error, match=pattern):
        call_in_reactor(make_client().connect, stub.url)


def test_each_request_includes_the_tenant_and_extensions(stub, make_client):
    stub.serve_agent()["supportedInterfaces"] = [
        {"url": f"{stub.url}/rpc", "protocolBinding": binding, "protocolVersion": "1.0", "tenant": "a/b"}
        for binding in ("JSONRPC", "HTTP+JSON")
    ]
    stub.routes["/rpc/a%2Fb/message:send"] = OK
    call_in_reactor(send_greeting, make_client(), stub.url, extensions=["urn:a", "urn:b"])
    request = stub.requests[-1]
    assert json.loads(request.body)["params"]["tenant"] == "a/b"
    assert (request.headers["a2a-version"], request.headers["a2a-extensions"]) == ("1.0", "urn:a,urn:b")
    assert call_in_reactor(send_greeting, make_client(), stub.url, transport="rest") == "ok"


@pytest.fixture
def signer(tmp_path):
    """A function that signs a card with the official SDK."""
    key = ec.generate_private_key(ec.SECP256R1())
    pem = key.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    sign = create_agent_card_signer(pem, {"alg": "ES256", "kid": "k", "typ": "JOSE"})

    def sign_card(card):
        return MessageToDict(sign(ParseDict(card, AgentCard())))

    sign_card.keys = {"keys": [ECAlgorithm.to_jwk(key.public_key(), as_dict=True) | {"kid": "k"}]}
    sign_card.path = tmp_path / "keys.json"
    sign_card.path.write_text(json.dumps(sign_card.keys) + "\r\n", "utf-8-sig")
    return sign_card


def test_signatures_are_checked_against_the_trusted_keys(stub, other_stub, make_client, signer):
    def get_signature_status(**options):
        return call_in_reactor(make_client(**options).connect, stub.url).card.signature

    trust_options = {"trusted_card_keys": str(signer.path)}
    card = stub.serve_agent()
    assert get_signature_status(**trust_options) == "unsigned"
    with pytest.raises(UntrustedCard, match="not signed, and requireSignedCards"):
        get_signature_status(**trust_options, require_signed_cards=True)

    stub.routes[CARD_PATH], other_stub.routes["/keys"] = signer(card), signer.keys
    assert get_signature_status(**trust_options, require_signed_cards=True) == "verified"
    assert get_signature_status(trusted_card_keys=f"{other_stub.url}/keys") == "verified"
    assert get_signature_status() == "unverified"
    with pytest.raises(UntrustedCard, match="names no keys"):
        get_signature_status(require_signed_cards=True)
    with pytest.raises(BadInput, match=r"trustedCardKeys.*HTTP 404"):
        get_signature_status(trusted_card_keys=f"{other_stub.url}/none")

    stub.routes[CARD_PATH]["supportedInterfaces"][0]["url"] = other_stub.url
    with pytest.raises(UntrustedCard, match="does not match trustedCardKeys"):
        get_signature_status(**trust_options)


def test_an_unusable_key_set_does_not_select_an_unsigned_card(stub, other_stub, make_client, signer):
    stub.routes["/.well-known/agent.json"] = card = stub.serve_agent()
    stub.routes[CARD_PATH] = signer(card)
    other_stub.routes["/keys"] = 302, b"", {"Location": "file:///keys"}
    with pytest.raises(BadInput, match=r"trustedCardKeys.*redirect"):
        call_in_reactor(make_client(trusted_card_keys=f"{other_stub.url}/keys").connect, stub.url)


def test_unsigned_fields_of_a_verified_card_are_ignored(stub, other_stub, make_client, signer):
    stub.routes[CARD_PATH] = signer(stub.serve_agent()) | {"url": other_stub.url}
    client = make_client(trusted_card_keys=str(signer.path))
    assert call_in_reactor(client.connect, stub.url, version="0.3").endpoint.url == f"{stub.url}/rpc"


def test_the_extended_card_is_verified_with_the_same_keys(stub, make_client, signer):
    card = stub.serve_card(capabilities={"extendedAgentCard": True})
    stub.routes[CARD_PATH] = signer(card)
    agent = call_in_reactor(make_client(trusted_card_keys=str(signer.path)).connect, stub.url)
    stub.routes["/rpc"] = build_rpc_result(signer(card))
    assert call_in_reactor(agent.best_card).extended
    stub.routes["/rpc"] = build_rpc_result(card)
    assert not call_in_reactor(agent.best_card).extended
    stub.routes["/rpc"] = build_rpc_result(signer(card) | {"name": "Changed"})
    with pytest.raises(UntrustedCard):
        call_in_reactor(agent.best_card)


def test_a_stream_is_aborted_at_the_size_limit(stub, make_client, monkeypatch):
    monkeypatch.setattr(http, "MAX_REPLY_BYTES", 2**21)
    stub.serve_card(**STREAMING)
    stub.routes["/rpc"] = (200, itertools.repeat(b"data: x" * 9999), {"Content-Type": "text/event-stream"})
    with pytest.raises(InvalidAgentResponse, match="larger than 2 MiB"):
        call_in_reactor(send_greeting, make_client(), stub.url)


@pytest.mark.parametrize("sends_headers", [False, True])
def test_a_stalled_response_times_out(stub, make_client, clock, cleanup, body_read_started, sends_headers):
    released = threading.Event()
    cleanup.callback(released.set)
    stub.routes[CARD_PATH] = lambda _: (
        (200, (b"" for _ in iter(released.wait, True)), {}) if sends_headers else released.wait() and b""
    )
    call = start_on_reactor(make_client(clock=clock).connect, stub.url)
    wait_until(lambda: stub.requests and body_read_started.is_set() == sends_headers)
    call_in_reactor(clock.advance, http.DOCUMENT_TIMEOUT)
    with pytest.raises(Unreachable, match="did not answer within 30 s"):
        call.result(15)
    assert clock.calls == []


@pytest.mark.parametrize("failure", [(400, b"", {}), (503, b"", {}), build_sse_response([])])
def test_a_message_is_not_resent_after_a_stream_failure(stub, make_client, failure):
    stub.serve_card(**STREAMING)
    replies = iter(
        [
            build_sse_response([{"task": build_task("WORKING")}]),
            build_rpc_result(build_task("WORKING")),
            failure,
        ]
    )
    stub.routes["/rpc"] = lambda _: next(replies, build_rpc_result(build_task("COMPLETED")))
    assert send_message(call_in_reactor(make_client().connect, stub.url), "hi").id == "t1"
    assert [b"SendStreaming" in request.body for request in stub.get_requests("/rpc")].count(True) == 1


def test_a_message_is_not_resent_when_a_credential_expires_mid_stream(stub, make_client):
    stub.serve_agent({"type": "http", "scheme": "bearer"}, {"type": "http", "scheme": "basic"}, **STREAMING)
    status, started, headers = build_sse_response([{"task": build_task("WORKING")}])
    error_event = b'data: {"error": {"code": -32600, "data": [{"reason": "UNAUTHENTICATED"}]}}\n\n'
    replies = iter([(status, itertools.chain(started, [error_event]), headers)])
    stub.routes["/rpc"] = lambda _: next(replies, build_rpc_result(build_task("COMPLETED")))
    client = make_client(stub.url, client_token="t", client_username="u")
    assert send_message(call_in_reactor(client.connect, stub.url), "hi").id == "t1"
    assert [json.loads(each.body)["method"] for each in stub.get_requests("/rpc")] == [
        "SendStreamingMessage",
        "GetTask",
    ]


def test_send_fails_after_the_outage_timeout(stub, make_client, clock):
    stub.serve_card(**STREAMING)
    replies = iter([build_sse_response([{"task": build_task("WORKING")}])])
    stub.routes["/rpc"] = lambda _: next(replies, (503, b"", {}))
    call = start_on_reactor(
        call_in_reactor(make_client(clock=clock).connect, stub.url).send, user_message("hi")
    )

    def advance_retry_delay():
        delay = min((each.getTime() for each in clock.calls), default=1e9) - clock.seconds()
        clock.advance(delay if delay <= RETRY_BACKOFF.maximum + 0.01 else 0)
        return call.done()

    wait_until(lambda: call_in_reactor(advance_retry_delay))
    assert "Gave up on the task" in call.exception().message
    assert OUTAGE_TIMEOUT <= clock.seconds() <= OUTAGE_TIMEOUT + 2 * RETRY_BACKOFF.maximum
