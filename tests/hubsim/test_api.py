"""The REST interface. Expected responses for the older and middle profiles come from running Hubs."""

import pytest

from bridge.hubsim.agent import Template
from bridge.hubsim.faults import ResponseWithheld
from bridge.hubsim.message_index import MAX_RETAINED_ROWS
from bridge.hubsim.scripts import ignore_prompt


def get_status_and_code(response):
    return response.status, response.body["error"]["code"]


def test_project_path_segment_depends_on_profile(environment):
    supported_terms = [
        term for term in ("groves", "projects") if environment.send_get(term, slug="demo").status == 200
    ]
    expected = {"older": ["groves"], "middle": ["groves", "projects"], "newer": ["projects"]}
    assert supported_terms == expected[environment.name]
    assert (
        environment.send_get(supported_terms[0], slug="demo").body[supported_terms[0]][0]["id"]
        == environment.project.id
    )
    assert (
        environment.send_get(f"{supported_terms[0]}/{environment.project.id}/agents/helper").body["id"]
        == environment.agent.id
    )
    assert environment.send_get(f"{supported_terms[0]}/demo/agents/helper").status == 404


def test_project_filter_of_another_profile_is_ignored(environment):
    other = environment.hub.add_project("other")
    counts = [
        len(environment.send_get("agents", **{key: other.id}).body["agents"])
        for key in ("groveId", "projectId")
    ]
    assert counts == ([0, 1] if environment.name == "older" else [1, 0])


def test_only_newer_hub_applies_cursor_parameter(environment):
    environment.send_prompt("hi")
    environment.hub.add_agent(environment.project, "second")
    for path, key in (("agents", "agents"), (f"agents/{environment.agent.id}/messages", "items")):
        first = environment.send_get(path, user=environment.alice, limit="1").body
        second = environment.send_get(
            path, user=environment.alice, limit="1", cursor=first["nextCursor"]
        ).body
        assert (second[key] != first[key]) == (environment.name == "newer")


def test_pagination_returns_each_row_once_during_inserts(newer):
    for number in range(7):
        newer.agent.send_message(newer.alice, str(number))
    seen, cursor, path = [], "", f"agents/{newer.agent.id}/messages"
    while cursor is not None:
        page = newer.send_get(path, user=newer.alice, limit="3", cursor=cursor).body
        seen += [row["msg"] for row in page["items"]]
        cursor = page.get("nextCursor")
        newer.agent.send_message(newer.alice, "late")
    assert "".join(seen) == "6543210"
    assert get_status_and_code(newer.send_get(path, cursor="zz")) == (400, "invalid_cursor")


def test_oldest_rows_are_evicted(newer):
    for number in range(3 * MAX_RETAINED_ROWS):
        newer.agent.send_message(newer.alice, str(number))
    assert MAX_RETAINED_ROWS <= len(newer.agent.history.all_users.rows) < 2 * MAX_RETAINED_ROWS
    assert newer.list_texts()[-1] == str(3 * MAX_RETAINED_ROWS - 1)


@pytest.mark.parametrize("claims", [{"iss": "x"}, {"aud": "x"}, {"exp": 5}, {"nbf": 2**32}])
def test_jwt_with_invalid_claim_is_rejected(environment, claims):
    assert (
        environment.send_get(
            "auth/me", token=environment.hub.accounts.mint_jwt(environment.alice, **claims)
        ).status
        == 401
    )


def test_a_jwt_expires_on_the_hubs_clock(environment):
    token = environment.hub.accounts.mint_jwt(environment.alice, lifetime=100)
    assert environment.send_get("auth/me", token=token).body["email"] == "alice@example.com"
    environment.clock.advance(161)
    assert environment.send_get("auth/me", token=token).status == 401


def test_only_newer_hub_verifies_the_user(environment):
    unknown_user_token = environment.hub.accounts.mint_jwt(environment.alice, uid="nobody")
    environment.alice.suspended = True
    statuses = [
        environment.send_get("auth/me", token=unknown_user_token).status,
        environment.send_get("auth/me", user=environment.alice).status,
    ]
    assert statuses == ([401, 403] if environment.name == "newer" else [200, 200])


def test_only_an_admin_can_search_users(environment):
    assert [user["id"] for user in environment.send_get("users", search="ALICE@").body["users"]] == [
        environment.alice.id
    ]
    assert environment.send_get("users", user=environment.alice, search="alice").body["users"] == []


def test_access_token_requires_send_scope_and_can_be_revoked(environment):
    issue_token = environment.hub.accounts.issue_token
    statuses = [
        environment.send_prompt(
            "hi", token=issue_token(environment.alice, environment.project, [scope])
        ).status
        for scope in ("agent:attach", "agent:message")
    ]
    assert statuses == ([403, 200] if environment.name == "newer" else [200, 403])
    token = issue_token(environment.alice, environment.project)
    assert environment.send_prompt("hi", token=token).status == 200
    assert environment.send_get("conversations", token=token).status == (
        403 if environment.name == "newer" else 404
    )
    environment.hub.accounts.revoke_token(token)
    assert environment.send_get("auth/me", token=token).status == 401


def test_only_get_agent_by_id_is_authorized_in_every_profile(environment):
    token = environment.hub.accounts.issue_token(environment.alice, environment.hub.add_project("other"))
    by_slug = f"{environment.hub.profile.project_term}s/{environment.project.id}/agents/helper"
    assert environment.send_get("auth/me", token=token).status == 200
    assert environment.send_get(by_slug, token=token).status == (403 if environment.name == "newer" else 200)
    assert environment.send_get(f"agents/{environment.agent.id}", token=token).status == 403


def test_private_project_rejects_non_members(environment):
    environment.project.members = set()
    assert environment.send_get("agents", user=environment.alice).body["agents"] == []
    assert environment.send_prompt("hi").status == 403


def test_older_and_middle_hubs_reject_send_from_non_owner(environment):
    environment.agent.shared = False
    assert environment.send_prompt("hi").status == (200 if environment.name == "newer" else 403)


def test_send_returns_empty_body_or_receipt(environment):
    response = environment.send_prompt("hi")
    if environment.name == "older":
        assert (response.status, response.body) == (200, None)
    else:
        assert response.body["message_id"] == environment.list_rows()[0]["id"]
        assert ("conversation_id" in response.body) == (environment.name == "newer")


def test_a_send_without_a_sender_id_is_missing_from_older_history(environment):
    environment.send_prompt("hi", envelope={"sender_id": ""})
    assert environment.list_texts() == (["hi", "echo: hi"] if environment.name == "newer" else ["echo: hi"])


@pytest.mark.parametrize(
    ("envelope", "status"),
    [
        ({"msg": "é" * 16_000}, 200),
        ({"msg": "x" * 16_001}, 400),
        ({"attachments": ["a"] * 11}, 400),
        ({"metadata": {"k": "v" * 4097}}, 400),
        ({"raw": None}, 422),
    ],
)
def test_only_newer_hubs_check_the_content(environment, envelope, status):
    assert environment.send_prompt("hi", envelope=envelope).status == (
        status if environment.name == "newer" else 200
    )


def test_an_older_hub_accepts_a_send_that_it_cannot_deliver(environment):
    environment.agent.stop()
    assert environment.send_prompt("hi").status == (200 if environment.name == "older" else 409)
    assert environment.agent.prompt_count == 0


def test_wake_flag_resumes_only_suspended_agent(newer):
    admin, path = newer.hub.admin, f"agents/{newer.agent.id}"
    assert newer.send_request("POST", f"{path}/suspend").body["phase"] == "suspended"
    assert get_status_and_code(newer.send_prompt("hi", admin)) == (409, "agent_not_running")
    assert newer.send_prompt("hi", token=newer.hub.accounts.issue_token(admin), wake=True).status == 403
    assert newer.send_prompt("hi", admin, wake=True).body["agent_phase"] == "running"
    newer.agent.stop()
    assert get_status_and_code(newer.send_prompt("hi", admin, wake=True)) == (400, "validation_error")
    assert newer.send_request("POST", f"{path}/start").body["phase"] == "running"


def test_an_older_hub_cannot_suspend(older):
    assert older.send_request("POST", f"agents/{older.agent.id}/suspend").status == 404


def test_name_conflict_replaces_agent_on_older_hub(environment):
    assert environment.create_agent("Helper").status == (201 if environment.name == "older" else 409)
    assert environment.send_get(f"agents/{environment.agent.id}").status == (
        404 if environment.name == "older" else 200
    )


@pytest.mark.parametrize(("error", "phase"), [("", "running"), ("no image", "error")])
def test_an_asynchronous_launch_reports_its_steps(newer, error, phase):
    newer.hub.templates["slow"] = Template(launch_seconds=3, launch_error=error)
    agent = newer.create_agent("new", template="slow", acceptAsyncLaunch=True).body["agent"]
    phases = [agent["phase"]]
    while agent["launch"]["active"]:
        newer.clock.advance(1)
        agent = newer.send_get(f"agents/{agent['id']}").body
        phases.append(agent["phase"])
    assert phases == ["provisioning", "cloning", "starting", phase]
    assert agent["launch"].get("error", "") == error


def test_deleted_agent_returns_404(environment):
    assert [
        environment.send_request("DELETE", f"agents/{environment.agent.id}").status for _ in range(2)
    ] == [204, 404]
    assert environment.send_prompt("hi").status == 404


def test_only_managers_on_middle_and_newer_hubs_can_list_other_users_rows(environment):
    environment.agent.sends_end_of_turn = False
    environment.send_prompt("hi")
    assert environment.list_texts(environment.hub.add_user("bob@example.com")) == []
    assert environment.list_texts(environment.hub.admin) == (
        [] if environment.name == "older" else ["hi", "echo: hi"]
    )


def test_a_conversation_belongs_to_one_user(newer):
    receipt = newer.send_prompt("hi").body
    (conversation,) = newer.send_get("conversations", user=newer.alice).body["conversations"]
    assert (conversation["id"], conversation["dmPeer"]["id"]) == (receipt["conversation_id"], newer.agent.id)
    path = f"conversations/{conversation['id']}/messages"
    reply, sent = newer.send_get(path, user=newer.alice).body["items"]
    assert sent["id"] == receipt["message_id"]
    assert (reply["msg"], reply["channel"]) == ("echo: hi", "web")
    assert newer.send_get(path).status == 404


def test_stream_emits_caller_rows_heartbeats_and_timeout(environment):
    events = []
    stream = environment.send_get(
        f"agents/{environment.agent.id}/messages/stream", user=environment.alice
    ).body
    stream.open(lambda event, data: events.append(data.get("msg", event)), lambda: events.append("end"))
    environment.send_prompt("mine")
    environment.send_prompt("another's", environment.hub.admin)
    environment.hub.streams_lose_rows = True
    environment.send_prompt("lost")
    environment.clock.pump([30] * 20)
    assert events == ["mine", "echo: mine", *["heartbeat"] * 19, "timeout", "end"]
    assert not environment.clock.getDelayedCalls()
    environment.hub.streams_enabled = False
    assert environment.send_get(f"agents/{environment.agent.id}/messages/stream").status == 501


def test_fault_applies_to_its_route_for_configured_request_count(newer):
    newer.agent.script = ignore_prompt
    newer.hub.faults.inject_error("send", 503, times=2, handled=True)
    assert newer.send_get("auth/me").status == 200
    assert [newer.send_prompt("hi").status for _ in range(3)] == [503, 503, 200]
    assert (newer.agent.prompt_count, newer.hub.traffic.counts) == (3, {"me": 1, "send": 3})
    newer.hub.faults.inject_delay(None, 5)
    with pytest.raises(ResponseWithheld) as withheld:
        newer.send_get("auth/me")
    assert (withheld.value.seconds, withheld.value.response.status) == (5, 200)
