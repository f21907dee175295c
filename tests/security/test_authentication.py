"""Every binding returns the same authentication results and discloses no secrets."""

import pytest
from msgspec.structs import replace
from twisted.internet.task import Clock

from bridge.config.snapshot import ApiKey, Oidc, Project
from bridge.protocol import operations as ops
from bridge.protocol.extensions import SECURE_PASSPORT
from bridge.protocol.model import PushConfig
from bridge.protocol.requests import PushConfigRequest, TaskRequest
from tests.support.binding_clients import (
    ALICE,
    TASK_REQUEST_FACTORIES,
    build_send_request,
    serve_http_and_grpc,
)
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY, OTHER_KEY, SNAPSHOT


@pytest.fixture
def clients(tmp_path):
    with serve_http_and_grpc(tmp_path) as clients:
        yield clients


@pytest.fixture
def issuer(clients):
    with LocalIssuer() as issuer:
        clients.server.update_config("auth", oidc=Oidc(issuer.url, AUDIENCE, ("send",)))
        yield issuer


def build_bearer_headers(token):
    return {"authorization": f"Bearer {token}"}


def test_no_operation_runs_without_a_credential(clients, binding_client):
    for operation in binding_client.operations:
        build_request = TASK_REQUEST_FACTORIES.get(
            operation.request, lambda _, kind=operation.request: kind and kind()
        )
        response = binding_client.call_operation(clients, operation, build_request("task"), {})
        assert response.status == 401, operation
        assert "realm=" in response.headers["www-authenticate"]
    assert clients.server.backend.turns == []


def test_oidc_tokens_authenticate_callers(clients, issuer, binding_client):
    task = binding_client.fetch_result(
        clients, ops.SEND, build_send_request("hi"), build_bearer_headers(issuer.issue_token(scope="send"))
    )
    assert clients.server.backend.turns[0].caller.name == "alice"

    def get_task(headers):
        return binding_client.call_operation(clients, ops.GET, TaskRequest(task.id), headers)

    assert not get_task(build_bearer_headers(issuer.issue_token(scope="send", jti="renewed"))).failed
    for other in (build_bearer_headers(issuer.issue_token(scope="send", sub="bob")), ALICE):
        assert "There is no task" in str(get_task(other).body)
    assert get_task(build_bearer_headers(issuer.issue_token(scope="send", exp=1))).status == 401
    forbidden = get_task(build_bearer_headers(issuer.issue_token()))
    assert (forbidden.status, "insufficient_scope" in forbidden.headers["www-authenticate"]) == (403, True)


@pytest.mark.parametrize("claim_bytes", [8_000, 11_500])
def test_a_large_token_authenticates_every_time(clients, issuer, binding_client, claim_bytes):
    headers = build_bearer_headers(issuer.issue_token(scope="send", groups="g" * claim_bytes))
    for _ in range(20):
        assert not binding_client.call_operation(clients, ops.EXTENDED_CARD, None, headers).failed


def test_public_card_lists_security_schemes(clients, issuer):
    card = clients.http.get("/.well-known/agent-card.json").json()
    assert card["security"] == [{"apiKey": []}, {"oidc": ["send"]}]
    assert card["securitySchemes"]["oidc"]["openIdConnectUrl"].startswith(issuer.url)
    assert SECURE_PASSPORT in [extension["uri"] for extension in card["capabilities"]["extensions"]]


@pytest.mark.parametrize(("client", "name"), [("gateway", "dana via gateway"), ("another", "gateway")])
def test_passport_applies_only_when_client_id_matches(clients, issuer, binding_client, client, name):
    passport = {"clientId": client, "state": {"onBehalfOf": {"sub": "dana", "verified": True}}}
    headers = build_bearer_headers(issuer.issue_token(sub=None, azp="gateway", scope="send"))
    response = binding_client.call_operation(
        clients, ops.SEND, build_send_request("hi", metadata={SECURE_PASSPORT: passport}), headers
    )
    assert clients.server.backend.turns[0].caller.name == name
    assert (SECURE_PASSPORT in response.headers.get("a2a-extensions", "")) == (client == "gateway")


def test_agent_outside_key_scope_is_reported_as_not_found(clients, binding_client):
    clients.server.update_config(
        "auth", api_keys=(ApiKey("alice", KEY, agents=("demo/echo", "demo/missing")),)
    )
    assert not binding_client.call_operation(clients, ops.SEND, build_send_request("hi")).failed
    for operation, request in ((ops.SEND, build_send_request("hi")), (ops.EXTENDED_CARD, None)):
        absent, forbidden = (
            binding_client.call_operation(clients, operation, request, agent=f"demo/{a}")
            for a in ("missing", "barred")
        )
        assert absent.failed
        assert str(forbidden[:2]).replace("barred", "missing") == str(absent[:2])


def test_lockout_applies_to_forwarded_address(clients, binding_client):
    clients.server.update_config("auth", api_key="short")
    clients.server.update_config("limits", auth_failures_per_minute=2)
    clients.server.update_config("rate_limit", trust_proxy=1)

    def send_request(key, address):
        return binding_client.call_operation(
            clients, ops.EXTENDED_CARD, None, {"x-api-key": key, "x-forwarded-for": address}
        )

    responses = [send_request(f"guess{n}", f"198.51.100.{n}, 192.0.2.1") for n in range(3)]
    assert [response.status for response in responses] == [401, 401, 429]
    assert 0 < int(responses[-1].headers["retry-after"]) <= 60
    assert [send_request("short", address).status for address in ("192.0.2.1", "192.0.2.2")] == [429, 200]


def test_rate_limit_is_per_caller(clients, binding_client):
    clients.server.update_config("rate_limit", enabled=True, requests_per_sec=0.001, burst=2)
    responses = [
        binding_client.call_operation(clients, ops.EXTENDED_CARD, None, {"x-api-key": key})
        for key in (*[KEY] * 3, OTHER_KEY)
    ]
    assert [response.status for response in responses] == [200, 200, 429, 200]
    assert int(responses[2].headers["retry-after"]) > 900


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"auth": replace(SNAPSHOT.auth, api_keys=(ApiKey("alice", "rotated"),))}, "no longer accepted"),
        ({"auth": replace(SNAPSHOT.auth, api_keys=(ApiKey("alice", KEY, agents=()),))}, "no agent"),
        ({"projects": (Project("demo", exposed_agents=("other",)),)}, "no agent"),
    ],
    ids=["revoked", "narrowed", "unexposed"],
)
def test_revoked_access_closes_stream_within_cache_ttl(tmp_path, binding_client, change, reason):
    clock = Clock()
    with serve_http_and_grpc(tmp_path, clock=clock) as clients:
        server, task_id = clients.server, clients.server.start_blocked_task()
        with binding_client.stream_responses(clients, ops.SUBSCRIBE, TaskRequest(task_id)) as responses:
            assert not next(responses).failed
            call_in_reactor(clock.pump, [1] * 120)
            server.emit_chunks(task_id, "still allowed")
            assert "still allowed" in str(next(responses).body)
            call_in_reactor(server.config.set_snapshot, replace(server.config.current, **change))
            call_in_reactor(clock.pump, [1] * int(SNAPSHOT.auth.uat_cache_ttl))
            server.emit_chunks(task_id, "private")
            [last] = responses
    assert last.failed
    assert reason in str(last.body)


def test_logs_metrics_responses_and_state_files_contain_no_secrets(
    clients, issuer, binding_client, log_records, tmp_path
):
    tokens = [
        issuer.issue_token(scope="send"),
        issuer.issue_token(),
        issuer.issue_token(exp=1),
        "wrong-bearer-token",
    ]
    secrets = [KEY, "wrong-api-key", "webhook-token", "webhook-query", *tokens]
    webhook = PushConfig(url="https://owner.invalid/?webhook-query", token="webhook-token")
    responses = []
    for headers in (ALICE, {"x-api-key": "wrong-api-key"}, *map(build_bearer_headers, tokens)):
        responses.append(
            binding_client.call_operation(
                clients, ops.SEND, build_send_request("private words", webhook=webhook), headers
            )
        )
    webhooks = binding_client.fetch_result(
        clients, ops.LIST_WEBHOOKS, PushConfigRequest(clients.server.backend.turns[0].task_id)
    )
    assert [each.token for each in webhooks] == [""]
    observed = repr(log_records) + clients.http.get("/metrics", headers=ALICE).text
    assert "UNAUTHENTICATED" in observed
    assert "private words" not in observed
    stored = b"".join(path.read_bytes() for path in tmp_path.iterdir()).decode("latin-1")
    assert "private words" in stored
    assert [secret for secret in secrets if secret in observed + repr(responses) + stored] == []
