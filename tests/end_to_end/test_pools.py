"""A pool has an agent's bindings, key scope and card."""

import pytest

from bridge.protocol import operations
from tests.support.binding_clients import BINDING_CLIENTS, ServerClients, build_send_request
from tests.support.bridge import API_KEY

pytestmark = pytest.mark.slow

POOL_HEADERS, MEMBER_HEADERS = {"x-api-key": f"pool{API_KEY}"}, {"x-api-key": f"member{API_KEY}"}


def test_pool_has_every_binding_and_its_own_key_scope_and_card(new_hub, new_bridge):
    api_keys = [
        {"name": "pool", "key": POOL_HEADERS["x-api-key"], "agents": ["demo/team"]},
        {"name": "member", "key": MEMBER_HEADERS["x-api-key"], "agents": ["demo/helper"]},
    ]
    bridge = new_bridge(
        new_hub(),
        bridge={"grpc_listen_address": "127.0.0.1:0"},
        auth={"api_keys": api_keys},
        projects=[{"slug": "demo", "pools": [{"name": "team", "agents": ["helper"]}]}],
        cards={"agents": [{"agent": "demo/team", "description": "Answers questions", "public": True}]},
    )
    with ServerClients(bridge, bridge.grpc_port) as clients:
        for client in BINDING_CLIENTS:
            request = build_send_request(str(client))
            task = client.fetch_result(clients, operations.SEND, request, POOL_HEADERS, "demo/team")
            assert task.artifacts[0].parts[0].text == f"echo: {client}"
            for headers, agent in ((POOL_HEADERS, "demo/helper"), (MEMBER_HEADERS, "demo/team")):
                response = client.call_operation(clients, operations.SEND, request, headers, agent)
                assert response.failed, (client, agent)
                assert f"There is no agent {agent}" in str(response.body)

        card = clients.http.get("/projects/demo/agents/team/.well-known/agent-card.json").json()
        assert (card["name"], card["description"]) == ("team", "Answers questions")
        assert card["supportedInterfaces"][0]["url"].endswith("/projects/demo/agents/team")
        listing = clients.http.get("/agents", headers=POOL_HEADERS).text
        assert ("/agents/team" in listing, "helper" in listing) == (True, False)
