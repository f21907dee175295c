"""Cards and URLs that deviate from the specification, and rate limits."""

import json

import pytest
from twisted.internet.defer import Deferred, gatherResults

from bridge.client.agent import user_message
from bridge.client.card import Card
from bridge.client.errors import SignInFailed
from bridge.client.origins import Origin
from bridge.protocol.error_details import write_rest_error
from bridge.protocol.errors import AgentNotFound, InvalidAgentResponse, LimitExceeded, TaskNotFound
from tests.support.blocking_client import send_greeting, send_message, start_on_reactor
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import CARD_PATH, OK, build_rpc_result, build_task
from tests.support.waiting import wait_until

SOURCE = Origin.from_url("https://agent.test")
BEARER = {"type": "http", "scheme": "bearer"}
OK_0_3 = {"kind": "message", "role": "agent", "parts": [{"kind": "text", "text": "ok"}]}
REST_OK_0_3 = {"message": {"role": "ROLE_AGENT", "messageId": "m", "content": [{"text": "ok"}]}}


@pytest.mark.parametrize(
    ("url_path", "card_path"),
    [
        ("/a/agentCard/v1.0", "/a/agentCard/v1.0"),
        ("/a/v1/card?api-version=1", "/a/v1/card"),
        ("/agents/a", "/agents/a"),
        ("/rpc", CARD_PATH),
        ("/.well-known/agent.json", CARD_PATH),
        ("/.well-known/", CARD_PATH),
    ],
)
def test_a_card_is_found_from_a_pasted_url(stub, make_client, url_path, card_path):
    card = stub.serve_agent()
    del stub.routes[CARD_PATH]
    stub.routes[card_path] = card
    url = stub.url.removeprefix("http://") + url_path
    assert call_in_reactor(send_greeting, make_client(), url) == "ok"


@pytest.mark.parametrize("reply", [b"<html>", (403, b"", {}), (405, b"", {}), {"detail": "Not found"}])
def test_discovery_continues_after_a_catch_all_route(stub, make_client, reply):
    stub.routes["/.well-known/agent.json"] = stub.serve_agent()
    stub.routes[CARD_PATH] = reply
    assert call_in_reactor(send_greeting, make_client(), stub.url) == "ok"


def test_the_root_card_is_not_used_for_a_missing_agent(stub, make_client):
    stub.serve_agent()
    with pytest.raises(AgentNotFound):
        call_in_reactor(make_client().connect, f"{stub.url}/agents/missing")


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"url": "https://agent.test/a", "preferredTransport": "REST"}, "rest 0.3 https://agent.test/a"),
        ({"url": "https://b.test", "preferred_transport": "json-rpc 2.0"}, "jsonrpc 0.3 https://b.test"),
        ({"url": "https://b.test", "capabilities": ["chat"]}, "jsonrpc 0.3 https://b.test"),
        ({"supportedInterfaces": [{"url": "https://b.test"}, 1]}, "jsonrpc 1.0 https://b.test"),
        (
            {"supportedInterfaces": [{"url": "/a", "protocolVersion": 0.2}]},
            "jsonrpc 0.3 https://agent.test/a",
        ),
        ({"url": "agent.test/a"}, "jsonrpc 0.3 https://agent.test/a"),
        ({"url": "http://agent.test/a"}, "jsonrpc 0.3 https://agent.test/a"),
        ({"url": "0.0.0.0:9", "preferredTransport": "GRPC"}, "grpc 0.3 https://agent.test:9"),
        *(
            ({"url": f"http://{host}:8000/a?b"}, "jsonrpc 0.3 https://agent.test/a?b")
            for host in ("0.0.0.0", "[::]", "0", "localhost", "127.1", "[::ffff:127.0.0.1]")
        ),
    ],
)
def test_a_nonstandard_endpoint_is_corrected_and_reported(fields, expected):
    card = Card({"name": "n", **fields}, SOURCE, "unsigned")
    assert " ".join(card.select_endpoint(None, None)).strip() == expected
    assert card.assumptions


@pytest.mark.parametrize("name_field", [{"name": None}, {}])
def test_a_card_without_a_name_is_named_after_its_host(name_field):
    card = Card({"url": "https://agent.test", "skills": [], **name_field}, SOURCE, "unsigned")
    assert (card.name, len(card.assumptions)) == ("agent.test", 1)
    with pytest.raises(InvalidAgentResponse, match="not an agent card"):
        Card({"url": "https://agent.test", **name_field}, SOURCE, "unsigned")


@pytest.mark.parametrize("url_field", [{"url": None}, {"url": ""}, {}])
@pytest.mark.parametrize(
    ("card_path", "endpoint_path"),
    [(CARD_PATH, "/"), (f"/a{CARD_PATH}", "/a"), ("/a/card.json", "/a"), ("/a/agentCard/v1.0", "/a")],
)
def test_a_card_without_a_url_is_called_at_its_base_url(
    stub, make_client, url_field, card_path, endpoint_path
):
    stub.routes = {
        card_path: {"name": "n", "skills": [], **url_field},
        endpoint_path: build_rpc_result(OK_0_3),
    }
    assumptions = []
    url = stub.url + card_path
    assert call_in_reactor(send_greeting, make_client(), url, on_assumption=assumptions.append) == "ok"
    assert assumptions == [f"The card has no url: using {stub.url}{endpoint_path}"]


@pytest.mark.parametrize(
    ("interfaces", "signature"), [([], "verified"), ([{"url": "/a", "protocolBinding": "MQTT"}], "unsigned")]
)
def test_no_endpoint_is_assumed_for_a_verified_card_or_an_unknown_binding(interfaces, signature):
    card = Card({"name": "n", "supportedInterfaces": interfaces}, SOURCE, signature)
    card.assume_missing_endpoint(str(SOURCE))
    assert card.endpoints == []


@pytest.mark.parametrize("url", ["/rpc", "http://0.0.0.0:8000", "http://localhost:8000"])
def test_a_verified_endpoint_is_not_moved_to_the_host_that_served_the_card(url):
    card = Card({"name": "n", "url": url}, SOURCE, "verified")
    with pytest.raises(InvalidAgentResponse, match=r"signed endpoint .* is ignored"):
        card.select_endpoint(None, None)


@pytest.mark.parametrize(
    "fields",
    [
        {"securitySchemes": {"b": BEARER}, "securityRequirements": [{"b": []}]},
        {"security_schemes": {"b_1": BEARER}, "security_requirements": [{"b_1": None}]},
        {"securitySchemes": {"b": {"type": "Bearer"}}, "security": {"b": []}},
        {"securitySchemes": [BEARER | {"id": "b"}], "security": ["b"]},
        {"security": [{"bearerAuth": []}]},
    ],
)
def test_nonstandard_security_is_applied_only_to_allowed_origins(stub, make_client, fields):
    stub.routes["/rpc"], assumptions = build_rpc_result(OK), []
    stub.serve_card(**fields)
    with pytest.raises(SignInFailed, match="credentialOrigins"):
        call_in_reactor(send_greeting, make_client(client_token="t"), stub.url)
    client = make_client(stub.url, client_token="t")
    call_in_reactor(send_greeting, client, stub.url, on_assumption=assumptions.append)
    assert [request.headers["authorization"] for request in stub.get_requests("/rpc")] == ["Bearer t"]
    assert assumptions


def test_an_endpoint_override_is_subject_to_the_credential_origins(stub, other_stub, make_client):
    stub.serve_agent(BEARER)
    other_stub.serve_agent()
    override = {"endpoint_url": f"{other_stub.url}/rpc"}
    with pytest.raises(SignInFailed, match="credentialOrigins"):
        call_in_reactor(send_greeting, make_client(stub.url, client_token="t"), stub.url, **override)
    assert call_in_reactor(send_greeting, make_client(other_stub.url, client_token="t"), stub.url, **override)
    assert (len(stub.get_requests("/rpc")), len(other_stub.requests)) == (0, 1)


@pytest.mark.parametrize(("version", "rejected_methods"), [("0.3", []), (None, ["SendMessage"])])
def test_a_1_0_card_on_a_0_3_server(stub, make_client, version, rejected_methods):
    stub.serve_card()
    stub.routes["/rpc"] = lambda request: (
        build_rpc_result(OK_0_3) if b"message/send" in request.body else {"error": {"code": -32601}}
    )
    assumptions = []
    agent = call_in_reactor(
        make_client().connect, stub.url, version=version, on_assumption=assumptions.append
    )
    assert [send_message(agent, "hi").parts[0].text for _ in range(2)] == ["ok", "ok"]
    methods = [json.loads(request.body)["method"] for request in stub.get_requests("/rpc")]
    assert methods == [*rejected_methods, "message/send", "message/send"]
    assert len(assumptions) == 1


def test_concurrent_sends_fall_back_to_the_same_version(stub, make_client):
    stub.serve_card()
    stub.routes["/rpc"] = lambda request: (
        build_rpc_result(OK_0_3) if b"message/send" in request.body else {"error": {"code": -32601}}
    )
    agent = call_in_reactor(make_client().connect, stub.url)
    replies = call_in_reactor(
        lambda: gatherResults([Deferred.fromCoroutine(agent.send(user_message(text))) for text in "ab"])
    )
    assert [reply.parts[0].text for reply in replies] == ["ok", "ok"]
    assert agent.endpoint.version == "0.3"


def test_a_1_0_card_on_a_0_3_rest_server(stub, make_client):
    stub.serve_card(binding="HTTP+JSON")
    stub.routes |= {"/rpc/v1/message:send": REST_OK_0_3, "/rpc/v1/tasks/t1": build_task("COMPLETED")}
    assert call_in_reactor(send_greeting, make_client(), stub.url) == "ok"
    assert [request.path for request in stub.requests[1:]] == ["/rpc/message:send", "/rpc/v1/message:send"]
    assert call_in_reactor(call_in_reactor(make_client().connect, stub.url).get, "t1").id == "t1"


def test_a_missing_rest_task_does_not_change_the_version(stub, make_client):
    stub.serve_card(binding="HTTP+JSON")
    assumptions = []
    agent = call_in_reactor(make_client().connect, stub.url, on_assumption=assumptions.append)
    with pytest.raises(TaskNotFound):
        call_in_reactor(agent.get, "t1")
    assert (agent.endpoint.version, assumptions) == ("1.0", [])


def test_a_rest_message_is_not_repeated_after_an_error_from_the_agent(stub, make_client):
    stub.serve_card(binding="HTTP+JSON")
    stub.routes["/rpc/message:send"] = 404, write_rest_error(TaskNotFound("The worker lost the task")), {}
    stub.routes["/rpc/v1/message:send"] = REST_OK_0_3
    with pytest.raises(TaskNotFound):
        call_in_reactor(send_greeting, make_client(), stub.url)
    assert stub.get_requests("/rpc/v1/message:send") == []


def test_a_rest_server_without_the_declared_stream_route_gets_a_blocking_send(stub, make_client):
    stub.serve_card(binding="HTTP+JSON", capabilities={"streaming": True})
    stub.routes["/rpc/message:send"] = OK
    assert call_in_reactor(send_greeting, make_client(), stub.url) == "ok"


def test_the_transport_argument_overrides_the_card(stub, make_client):
    stub.serve_card()
    stub.routes["/rpc/message:send"] = OK
    assert call_in_reactor(send_greeting, make_client(), stub.url, transport="rest") == "ok"


@pytest.mark.parametrize(("path", "streaming"), [(CARD_PATH, False), ("/rpc", False), ("/rpc", True)])
def test_a_429_is_retried_after_its_delay(stub, make_client, clock, path, streaming):
    stub.serve_agent(capabilities={"streaming": streaming})
    route, replies = stub.routes[path], iter([(429, b"", {"Retry-After": "7"})])
    stub.routes[path] = lambda request: next(replies, None) or (route(request) if callable(route) else route)
    sending = start_on_reactor(send_greeting, make_client(clock=clock), stub.url)
    wait_until(lambda: call_in_reactor(lambda: [call.getTime() for call in clock.calls] == [7]))
    assert len(stub.get_requests(path)) == 1
    call_in_reactor(clock.advance, 7)
    assert sending.result(15) == "ok"


@pytest.mark.parametrize("retry_after", ["11", "Fri, 01 Jan 2100 00:00:00 GMT", "soon"])
def test_a_429_fails_at_once_without_a_delay_within_the_timeout(stub, make_client, retry_after):
    stub.serve_card()
    stub.routes["/rpc"] = (429, b"", {"Retry-After": retry_after})
    with pytest.raises(LimitExceeded) as caught:
        call_in_reactor(send_greeting, make_client(), stub.url, retry_timeout=10)
    assert (caught.value.retry_after is None) == (retry_after == "soon")
    assert len(stub.get_requests("/rpc")) == 1
