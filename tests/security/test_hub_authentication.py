"""End-to-end tests of the Hub authentication schemes."""

import base64
import signal

import pytest

from bridge.hubsim.profile import NEWER, OLDER
from tests.support.bridge import API_KEY, HUB_KEY, get_answer_text
from tests.support.hub_users import add_user, issue_user_token
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


PROFILES = pytest.mark.parametrize("profile", [OLDER, NEWER], ids=["older", "newer"])


def build_bearer_headers(token):
    return {"X-API-Key": "", "Authorization": f"Bearer {token}"}


@PROFILES
@pytest.mark.parametrize("scheme", ["hubUAT", "hubBearer", "hubJWT"])
def test_agent_receives_authenticated_user_as_sender(new_hub, new_bridge, tmp_path, profile, scheme):
    hub = new_hub(profile)
    users = [add_user(hub, name) for name in ("ada", "ben")]
    accounts, unsigned = hub.hub.accounts, {} if scheme == "hubJWT" else {"signing_key": "", "user": ""}
    ada, ben = (
        issue_user_token(hub, u, hub.project) if scheme == "hubUAT" else accounts.mint_jwt(u) for u in users
    )
    bridge = new_bridge(hub, auth={"scheme": scheme}, hub=unsigned, logging={"level": "debug"})

    task = bridge.send_message("who am I?", "ada", headers=build_bearer_headers(ada))
    assert "ada@example.com" in get_answer_text(task)
    assert (
        "There is no task"
        in bridge.call_rpc("GetTask", {"id": task["id"]}, "ada", headers=build_bearer_headers(ben)).text
    )
    assert bridge.call_rpc("ListTasks", {}, "ada").status_code == 401

    output = (
        bridge.http.get(f"{bridge.url}/metrics", headers=build_bearer_headers(ada)).content
        + bridge.log.encode()
    )
    output += b"".join(path.read_bytes() for path in tmp_path.glob("state.db*"))
    assert b"a2a_bridge_tasks_created_total" in output
    secrets = [ada.encode(), ben.encode(), API_KEY.encode(), base64.b64encode(HUB_KEY)]
    assert [secret for secret in secrets if secret in output] == []


@PROFILES
def test_token_for_another_project_cannot_access_its_users_tasks(new_hub, new_bridge, profile):
    hub = new_hub(profile)
    user, bridge = add_user(hub, "ada"), new_bridge(hub, auth={"scheme": "hubUAT"})
    task = bridge.send_message(
        "private words", "ada", headers=build_bearer_headers(issue_user_token(hub, user, hub.project))
    )
    renewed = build_bearer_headers(issue_user_token(hub, user, hub.project))
    other_project_headers = build_bearer_headers(
        issue_user_token(hub, user, call_in_reactor(hub.hub.add_project, "elsewhere"))
    )
    by_id = {"id": task["id"]}
    assert bridge.get_task(task["id"], "ada", headers=renewed)["id"] == task["id"]
    for method, params in (("GetTask", by_id), ("ListTasks", {}), ("SubscribeToTask", by_id)):
        response = bridge.call_rpc(method, params, "ada", headers=other_project_headers)
        assert "error" in response.json()
        assert task["id"] not in response.text

    call_in_reactor(lambda: hub.hub.delete_agent(hub.hub.find_agent(hub.project, "ada")))
    assert bridge.get_task(task["id"], "ada", headers=renewed)["id"] == task["id"]


def test_a_revoked_token_is_401_and_a_hub_outage_503(new_hub, new_bridge):
    hub = new_hub()
    user, bridge = add_user(hub, "ada"), new_bridge(hub, auth={"scheme": "hubUAT", "uat_cache_ttl": "50ms"})
    revoked, valid = (issue_user_token(hub, user, hub.project) for _ in range(2))

    def get_status(token):
        return bridge.call_rpc("ListTasks", {}, "ada", headers=build_bearer_headers(token)).status_code

    assert (get_status(revoked), get_status(valid)) == (200, 200)
    call_in_reactor(hub.hub.accounts.revoke_token, revoked)
    wait_until(lambda: get_status(revoked) == 401)
    call_in_reactor(hub.server.stop)
    assert wait_until(lambda: (code := get_status(valid)) != 200 and code) == 503


def test_a_key_added_by_a_reload_acts_as_its_own_hub_user(new_hub, new_bridge):
    hub = new_hub()
    user, bridge = add_user(hub, "ada"), new_bridge(hub)
    bridge.write_config(auth={"api_keys": [{"name": "ada", "key": "hers", "hub_user": user.email}]})
    bridge.process.send_signal(signal.SIGHUP)
    bridge.wait_for_log("Reloaded")
    assert user.email in get_answer_text(
        bridge.send_message("who am I?", "ada", headers={"X-API-Key": "hers"})
    )
