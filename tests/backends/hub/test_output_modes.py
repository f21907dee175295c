"""`acceptedOutputModes` is a hint in the prompt."""

from tests.support.core import ALICE, build_send_request
from tests.support.hub_environment import HELPER


def test_hint_is_sent_unless_it_exceeds_the_size_limit(environment):
    service, snapshot = environment.core.service, environment.core.config.current
    limits = dict(environment.run_coroutine(service.backends.describe_agent(snapshot, ALICE, HELPER)).limits)
    for size in (1, limits.get("message_characters") or limits["message_bytes"]):
        request = build_send_request("x" * size)
        request.configuration.accepted_output_modes = ("image/png",)
        task = environment.run_coroutine(service.send_message(snapshot, ALICE, HELPER, request, "1.0"))
        assert task.artifacts and environment.agent.prompts[-1].text.startswith("x" * size)
    assert ["image/png" in prompt.text for prompt in environment.agent.prompts] == [True, False]
