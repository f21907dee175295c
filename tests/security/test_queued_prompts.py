"""A queued prompt is sent only while the configuration accepts the credential that submitted it."""

import signal

import pytest
from twisted.internet.defer import Deferred

from tests.support.bridge import API_KEY, get_answer_text
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


PARTNER_KEY = "partner-key-0123456789-0123456789-0123456789"
PARTNER = {"name": "partner", "key": PARTNER_KEY}
PARTNER_HEADERS = {"X-API-Key": PARTNER_KEY}


class BlockedAgent:
    """A script that replies to no prompt until `unblock_replies` is called."""

    def __init__(self):
        self._unblocked = Deferred()

    async def __call__(self, turn):
        if not self._unblocked.called:
            await self._unblocked
        turn.send_reply(turn.text)

    def unblock_replies(self):
        call_in_reactor(self._unblocked.callback, None)


@pytest.fixture
def hub(new_hub):
    return new_hub(script=BlockedAgent())


def reload_config(bridge, **changes):
    reload_count = bridge.log.count("Reloaded the settings")
    bridge.write_config(**changes)
    bridge.process.send_signal(signal.SIGHUP)
    wait_until(lambda: bridge.log.count("Reloaded the settings") > reload_count)


def get_prompts(hub):
    return [prompt.text for prompt in hub.agent.prompts]


def queue_prompt(hub, bridge, headers):
    bridge.send_message("running", wait=False)
    wait_until(lambda: hub.agent.prompt_count)
    return bridge.send_message("queued", wait=False, headers=headers)


def assert_prompt_waits(hub, bridge):
    """The unsent prompt must not delay a later one from another caller."""
    hub.agent.script.unblock_replies()
    assert get_answer_text(bridge.send_message("later")) == "later"
    assert get_prompts(hub) == ["running", "later"]


@pytest.mark.parametrize(
    "api_keys", [[], [PARTNER | {"agents": ["demo/other"]}]], ids=["removed", "narrowed"]
)
def test_prompt_waits_until_its_key_is_restored(hub, new_bridge, api_keys):
    bridge = new_bridge(hub, auth={"api_keys": [PARTNER]})
    queue_prompt(hub, bridge, PARTNER_HEADERS)
    reload_config(bridge, auth={"api_keys": api_keys})
    assert_prompt_waits(hub, bridge)
    reload_config(bridge, auth={"api_keys": [PARTNER]})
    wait_until(lambda: get_prompts(hub)[-1] == "queued")


def test_prompt_of_a_replaced_key_reports_the_reason_and_can_be_canceled(hub, new_bridge):
    bridge = new_bridge(hub)
    task = queue_prompt(hub, bridge, None)
    reload_config(bridge, auth={"api_key": PARTNER_KEY})
    bridge.http.headers.update(PARTNER_HEADERS)
    assert_prompt_waits(hub, bridge)
    status = bridge.get_task(task["id"])["status"]
    assert status["state"] == "TASK_STATE_SUBMITTED"
    assert "the API key that submitted it was removed" in status["message"]["parts"][0]["text"]
    assert "result" in bridge.call_rpc("CancelTask", {"id": task["id"]}).json()
    reload_config(bridge, auth={"api_key": API_KEY})
    bridge.send_message("last", headers={"X-API-Key": API_KEY})
    assert get_prompts(hub) == ["running", "later", "last"]


def test_prompt_is_sent_as_the_current_hub_user_of_its_key(hub, new_bridge):
    call_in_reactor(hub.hub.add_user, "carol@example.com")
    bridge = new_bridge(hub, auth={"api_keys": [PARTNER]})
    queue_prompt(hub, bridge, PARTNER_HEADERS)
    reload_config(bridge, auth={"api_keys": [PARTNER | {"hub_user": "carol@example.com"}]})
    hub.agent.script.unblock_replies()
    wait_until(lambda: hub.agent.prompt_count == 2)
    assert hub.agent.prompts[1].sender == "user:carol@example.com"


def test_prompt_of_an_oidc_caller_waits_once_its_claims_are_rejected(hub, new_bridge):
    with LocalIssuer() as issuer:
        oidc = {"issuer": issuer.url, "audience": AUDIENCE}
        bridge = new_bridge(hub, auth={"oidc": oidc})
        queue_prompt(hub, bridge, {"Authorization": f"Bearer {issuer.issue_token()}"})
        reload_config(bridge, auth={"oidc": oidc | {"required_scopes": ["send"]}})
        assert_prompt_waits(hub, bridge)
