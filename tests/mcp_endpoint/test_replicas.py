"""`/mcp` on two live replicas that share one PostgreSQL database."""

import pytest

from bridge.hubsim.scripts import run_demo_turn
from tests.support.mcp_client import parse_result, post_tool_call, read_result

pytestmark = pytest.mark.slow


def test_another_replica_accepts_the_response_to_a_form_once(new_hub, new_bridge, postgres):
    hub, state = new_hub(script=run_demo_turn), {"database": postgres.create_database()}
    first, second = (new_bridge(hub, state=state) for _ in range(2))

    def send_message(bridge, **params):
        arguments = {"agent": "demo/helper", "message": "ask me"}
        return read_result(
            post_tool_call(bridge.http, bridge.url, "send", arguments, can_elicit=True, **params)
        )

    params = {
        "requestState": send_message(first)["requestState"],
        "inputResponses": {"input": {"action": "accept", "content": {"answer": "blue"}}},
    }
    answered, repeated = (parse_result(send_message(bridge, **params)) for bridge in (second, first))
    assert answered["state"] == "completed" and "blue" in answered["artifacts"][0]["text"]
    assert repeated == answered and hub.agent.prompt_count == 2
