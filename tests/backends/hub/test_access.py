"""The identity used for Hub requests, the data visible to it, and authorization errors."""

import pytest
from twisted.internet.task import deferLater

from bridge.config.snapshot import Auth, Project
from bridge.config.snapshot import Hub as HubSettings
from bridge.hubsim import scripts
from bridge.hubsim.profile import OLDER
from bridge.protocol.caller import AgentRef, Caller, HubUser
from bridge.protocol.errors import AgentNotFound, PermissionDenied, Unavailable
from bridge.protocol.model import Part
from tests.support.core import ALICE
from tests.support.hub_environment import (
    HELPER,
    get_artifact_texts,
    get_status_text,
    make_jwt_caller,
    make_token_caller,
)


@pytest.fixture
def carol(environment):
    return environment.hub.add_user("carol@example.com")


def get_request_user_ids(environment):
    return {request.user_id for request in environment.hub.traffic.log}


def describe_agent(environment, caller, agent=HELPER):
    return environment.run_coroutine(
        environment.core.service.backends.describe_agent(environment.core.config.current, caller, agent)
    )


def test_token_callers_need_no_signing_key(environment, carol):
    environment.key = None
    environment.sections["hub"] = HubSettings(endpoint="http://hub.test")
    environment.push_project_ids()
    assert get_artifact_texts(
        environment.send_and_wait("hi", make_token_caller(environment.hub, carol, environment.project))
    ) == ["echo: hi"]
    assert get_request_user_ids(environment) == {carol.id}


def test_hub_requests_use_the_jwt_callers_identity(environment, carol):
    assert get_artifact_texts(environment.send_and_wait("hi", make_jwt_caller(carol))) == ["echo: hi"]
    assert get_request_user_ids(environment) == {carol.id}
    assert environment.agent.prompts[0].sender == "user:carol@example.com"


def test_a_key_acts_as_the_user_that_its_email_names(environment, carol):
    caller = Caller("key:partner", "partner", HubUser("Carol@Example.com"))
    assert get_artifact_texts(environment.send_and_wait("hi", caller)) == ["echo: hi"]
    assert {request.user_id for request in environment.hub.traffic.log if request.route == "send"} == {
        carol.id
    }
    with pytest.raises(Unavailable, match="no user nobody@"):
        environment.submit_task("hi", Caller("key:x", "x", HubUser("nobody@example.com")))


def test_token_for_another_project_is_denied(environment, carol):
    environment.push_project_ids()
    describe_agent(environment, ALICE)
    environment.hub.traffic.clear()
    caller = make_token_caller(environment.hub, carol, environment.hub.add_project("other"))
    with pytest.raises(PermissionDenied, match="for this project, with the scope agent:read"):
        describe_agent(environment, caller)
    with pytest.raises(PermissionDenied):
        environment.submit_task("hi", caller)
    assert get_request_user_ids(environment) == {carol.id}


def test_scoped_token_on_a_newer_hub_needs_the_project_id(newer_environment):
    carol = newer_environment.hub.add_user("carol@example.com")
    with pytest.raises(PermissionDenied, match="project:read"):
        newer_environment.submit_task("hi", make_token_caller(newer_environment.hub, carol))
    for scope in ("project:read", "agent:list"):
        caller = make_token_caller(
            newer_environment.hub, carol, newer_environment.project, ["agent:read", "agent:message", scope]
        )
        assert get_artifact_texts(newer_environment.send_and_wait("hi", caller)) == ["echo: hi"]


def test_project_ids_are_resolved_before_the_first_request(newer_environment):
    newer_environment.sections["auth"] = Auth(scheme="hubUAT")
    carol = newer_environment.hub.add_user("carol@example.com")
    newer_environment.start_bridge()
    newer_environment.clock.advance(1)
    newer_environment.hub.traffic.clear()
    assert get_artifact_texts(
        newer_environment.send_and_wait("hi", make_token_caller(newer_environment.hub, carol))
    ) == ["echo: hi"]
    assert get_request_user_ids(newer_environment) == {carol.id}


def test_rejected_send_names_the_scope(environment, carol):
    environment.push_project_ids()
    task = environment.send_and_wait("hi", make_token_caller(environment.hub, carol, scopes=["agent:read"]))
    assert environment.hub.profile.send_scope in get_status_text(task)


def test_token_revoked_in_mid_turn_fails_the_task(environment, carol):
    environment.push_project_ids()
    environment.agent.script = scripts.ignore_prompt
    caller = make_token_caller(environment.hub, carol)
    handle = environment.submit_task("hi", caller)
    environment.clock.advance(1)
    environment.hub.accounts.revoke_token(caller.forwarded_token)
    assert "no longer accepts this token" in get_status_text(handle.wait_for_result(5))


def test_introspection_distinguishes_an_invalid_token_from_an_outage(environment, carol):
    introspect, token = environment.core.backend.introspect_token, environment.hub.accounts.issue_token(carol)
    assert environment.run_coroutine(introspect(token)) == HubUser(carol.email, carol.id, "member")
    assert environment.run_coroutine(introspect("scion_pat_unknown")) is None
    environment.hub.faults.inject_error("me", 500)
    with pytest.raises(Unavailable):
        environment.run_coroutine(introspect(token))


def test_endpoint_only_config_rejects_tasks_and_names_the_missing_settings(environment):
    environment.key = None
    environment.sections["hub"] = HubSettings(endpoint="http://hub.test")
    with pytest.raises(Unavailable, match=r"until hub\.user and hub\.signing_key are set"):
        environment.submit_task("hi")
    assert environment.core.backend.list_missing_settings() == ["hub.user", "hub.signing_key"]
    assert environment.run_coroutine(environment.core.backend.probe_hub()) == ""


def test_wrong_key_names_the_setting(environment):
    environment.key = b"w" * 32
    with pytest.raises(Unavailable, match=r"hub\.signing_key must hold"):
        environment.run_coroutine(environment.core.backend.check_authentication())


def test_tasks_complete_after_a_signing_key_rotation(environment):
    async def echo_after_delay(turn):
        await deferLater(environment.clock, 20)
        await scripts.echo_prompt(turn)

    environment.hub.publish_enabled = False
    environment.agent.script = echo_after_delay
    handles = [environment.submit_task("running"), environment.submit_task("queued")]
    environment.clock.advance(5)
    environment.key = environment.hub.accounts.signing_key = b"n" * 32
    environment.clock.advance(120)
    assert 401 in {request.status for request in environment.hub.traffic.log}
    environment.stop_bridge()
    assert [get_artifact_texts(handle.wait_for_result()) for handle in handles] == [
        ["echo: running"],
        ["echo: queued"],
    ]


def test_user_id_is_looked_up_where_the_hub_allows_it(environment):
    environment.sections["hub"] = HubSettings(endpoint="http://hub.test", user="admin@example.com")
    if environment.hub.profile.verifies_users:
        with pytest.raises(Unavailable, match=r"hub\.user_id"):
            environment.submit_task("hi")
    else:
        environment.hub.publish_enabled = False
        assert get_artifact_texts(environment.send_and_wait("hi")) == ["echo: hi"]


def test_id_of_another_user_is_rejected_before_any_prompt(make_environment):
    environment = make_environment(OLDER)
    other = environment.hub.add_user("carol@example.com")
    environment.sections["hub"] = HubSettings(
        endpoint="http://hub.test", user=other.email, user_id=environment.hub.admin.id
    )
    with pytest.raises(Unavailable, match=f"hub.user_id is not the id of carol.*Set it to {other.id}"):
        environment.submit_task("hi")


@pytest.mark.slow
@pytest.mark.parametrize("misconfiguration", ["no endpoint", "another's id"])
def test_periodic_jobs_skip_work_while_hub_settings_are_invalid(make_environment, misconfiguration):
    environment = make_environment(OLDER)
    environment.sections["projects"] = (
        Project(slug="demo", auto_provision=True, default_template="default"),
    )
    environment.send_and_wait("hi", context_id="idle from here on")
    environment.kill_bridge()
    environment.sections["auth"] = Auth(scheme="hubUAT")
    environment.sections["hub"] = HubSettings(
        endpoint="" if misconfiguration == "no endpoint" else "http://hub.test",
        user=environment.hub.add_user("carol@example.com").email,
        user_id=environment.hub.admin.id,
    )
    environment.hub.traffic.clear()
    environment.start_bridge()
    environment.clock.advance(3600)
    assert set(environment.hub.traffic.counts) == (set() if misconfiguration == "no endpoint" else {"users"})


def test_authentication_check_detects_an_unregistered_user_with_an_id(environment):
    environment.sections["hub"] = HubSettings(
        endpoint="http://hub.test", user="ghost@example.com", user_id="u1"
    )
    with pytest.raises(Unavailable, match=r"has no user ghost@|hub\.user_id the UUID"):
        environment.run_coroutine(environment.core.backend.check_authentication())


def test_unregistered_user_on_an_older_hub_receives_replies_through_publish(make_environment):
    environment = make_environment(OLDER)
    environment.sections["hub"] = HubSettings(endpoint="http://hub.test", user="ghost@example.com")
    assert get_artifact_texts(environment.send_and_wait("tagged")) == ["echo: tagged"]
    environment.agent.script = scripts.echo_without_tag
    assert get_artifact_texts(environment.send_and_wait("plain")) == ["echo: plain"]
    with pytest.raises(Unavailable, match="has no user ghost@"):
        environment.run_coroutine(environment.core.backend.check_authentication())


@pytest.mark.slow
def test_minted_token_is_renewed_before_it_expires(environment):
    for _ in range(4):
        environment.send_and_wait("hi")
        environment.clock.advance(200)
    assert 401 not in {request.status for request in environment.hub.traffic.log}


def test_health_and_project_checks_report_errors(environment):
    backend = environment.core.backend
    assert environment.run_coroutine(backend.check_authentication()) == "admin@example.com"
    assert environment.run_coroutine(backend.check_project("demo")) == ["helper"]
    with pytest.raises(Unavailable, match="no project other"):
        environment.run_coroutine(backend.check_project("other"))
    environment.is_hub_down = True
    assert "cannot be reached" in environment.run_coroutine(backend.probe_hub())


def test_card_has_skills_but_no_task_summary(environment):
    environment.agent.labels = {"skill/review": "Reviews code", "team": "x"}
    environment.agent.task_summary = "a secret merger"
    info = describe_agent(environment, ALICE)
    assert [(skill.id, skill.description) for skill in info.skills] == [("review", "Reviews code")]
    assert "secret" not in repr(info)


def test_agent_listing_paginates_and_filters_by_project(environment):
    other = environment.hub.add_project("other")
    for n in range(250):
        environment.hub.add_agent(environment.project, f"a{n}")
        environment.hub.add_agent(other, f"b{n}")
    slugs = {
        info.ref.slug
        for info in environment.run_coroutine(
            environment.core.service.backends.list_agents(environment.core.config.current, ALICE)
        )
    }
    assert len(slugs) == (251 if environment.hub.profile.pages_with_cursors else 200)
    assert not any(slug.startswith("b") for slug in slugs)
    assert environment.hub.traffic.counts["agents"] == 2


def test_missing_and_unexposed_agents_raise_the_same_error_for_any_parts(environment):
    environment.sections["projects"] = (
        Project(slug="demo", exposed_agents=("absent", environment.agent.id)),
    )
    for slug in ("absent", "helper", environment.agent.id):
        with pytest.raises(AgentNotFound, match=f"^There is no agent demo/{slug}$"):
            environment.submit_task("x" * 100_000, agent=AgentRef("demo", slug), parts=[Part(url="nonsense")])
