"""Agents that the bridge creates on demand."""

import json

import pytest
from twisted.internet.defer import Deferred, DeferredList

from bridge.backends.hub import provisions
from bridge.backends.hub.max_turns import UNLIMITED_TURNS
from bridge.backends.hub.records import PROVISIONED_LABEL
from bridge.config.snapshot import Project, Provisioning
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import AgentNotFound, LimitExceeded
from bridge.protocol.model import TaskState as State
from bridge.store.errors import StoreUnavailable
from tests.support.core import ALICE, BOB, build_send_request, get_result, get_text
from tests.support.hub_environment import HELPER, get_artifact_texts, get_status_text, make_token_caller
from tests.support.hub_scenarios import (
    answer_with_slug,
    configure_provisioning,
    get_responding_agent,
)

pytestmark = pytest.mark.slow


NEW_AGENT = AgentRef("demo", "fresh")


@pytest.fixture
def environment(environment):
    return configure_provisioning(environment)


@pytest.fixture
def newer_environment(newer_environment):
    return configure_provisioning(newer_environment)


def test_each_new_context_of_each_caller_has_its_own_agent(environment):
    first = get_responding_agent(environment, ALICE, context_id="c1")
    others = {
        get_responding_agent(environment, ALICE, context_id="c2"),
        get_responding_agent(environment, BOB, context_id="c1"),
    }
    assert len({first, environment.agent, *others}) == 4
    assert (first.template, first.labels) == ("dev", {"a2a-bridge/auto-provisioned": "true"})
    environment.kill_bridge()
    assert get_responding_agent(environment, ALICE, context_id="c1") is first
    assert environment.hub.traffic.counts["create"] == 3


def test_generated_context_is_routed_to_the_agent_in_the_url(environment):
    context_id = environment.send_and_wait("hi").context_id
    assert get_responding_agent(environment, context_id=context_id) is environment.agent
    assert len(environment.hub.agents) == 1


def test_a_contexts_agent_has_no_url(environment):
    private = AgentRef("demo", get_responding_agent(environment, context_id="c1").slug)
    backends, snapshot = environment.core.service.backends, environment.core.config.current
    assert [info.ref.slug for info in environment.run_coroutine(backends.list_agents(snapshot, ALICE))] == [
        "helper"
    ]
    with pytest.raises(AgentNotFound):
        environment.run_coroutine(backends.describe_agent(snapshot, ALICE, private))
    with pytest.raises(AgentNotFound):
        environment.submit_task("hi", agent=private)


def test_a_contexts_agent_is_not_reported_as_exposed(environment):
    assert get_responding_agent(environment, context_id="mine") is not environment.agent
    assert environment.run_coroutine(environment.core.backend.check_project("demo")) == ["helper"]


def test_missing_agent_is_created_once(environment):
    assert (
        environment.run_coroutine(
            environment.core.service.backends.describe_agent(
                environment.core.config.current, ALICE, NEW_AGENT
            )
        ).name
        == "fresh"
    )
    assert len(environment.hub.agents) == 1
    handles = [environment.submit_task("hi", caller, NEW_AGENT) for caller in (ALICE, BOB, ALICE)]
    assert [get_artifact_texts(handle.wait_for_result()) for handle in handles] == [["fresh"]] * 3
    assert environment.hub.traffic.counts["create"] == 1


@pytest.mark.parametrize("slug", ["helper-", "hel--per", "a2a-ctx-mine"])
def test_slug_that_could_collide_is_not_provisioned(environment, slug):
    with pytest.raises(AgentNotFound):
        environment.submit_task("hi", agent=AgentRef("demo", slug))


def test_no_agent_is_created_without_auto_provision(environment):
    environment.sections["projects"] = (Project(slug="demo", default_template="dev"),)
    assert get_responding_agent(environment, context_id="c1") is environment.agent
    with pytest.raises(AgentNotFound):
        environment.submit_task("hi", agent=NEW_AGENT)


def test_launch_progress_is_reported(newer_environment):
    steps = [
        get_text(message) for message in newer_environment.send_and_wait("hi", agent=NEW_AGENT).history[1:-1]
    ]
    launch = [f"Launching the agent: {step}" for step in ("provisioning", "cloning", "starting")]
    assert steps == ["Creating an agent from the template dev", *launch, "The message was sent"]


def test_failed_launch_reports_its_error(environment):
    environment.hub.templates["dev"].launch_error = "no such image"
    assert "no such image" in get_status_text(
        environment.submit_task("hi", agent=NEW_AGENT).wait_for_result(15)
    )
    assert environment.hub.traffic.counts["create"] == 1


def test_hub_quota_error_is_not_retried(newer_environment):
    newer_environment.hub.agent_quota = 1
    assert "quota is exceeded" in get_status_text(
        newer_environment.submit_task("hi", agent=NEW_AGENT).wait_for_result(5)
    )
    assert newer_environment.hub.traffic.counts["create"] == 1


@pytest.mark.parametrize("fault", ["inject_disconnect", "inject_hang"])
def test_create_of_unknown_outcome_is_looked_up_not_repeated(environment, fault):
    getattr(environment.hub.faults, fault)("create", handled=True)
    assert get_responding_agent(environment, agent=NEW_AGENT).slug == "fresh"
    assert environment.hub.traffic.counts["create"] == 1


def test_new_agent_has_max_turns(environment):
    assert get_responding_agent(environment, agent=NEW_AGENT).max_turns == UNLIMITED_TURNS


@pytest.mark.parametrize("source", ["project", "dev", "default", "hub"])
def test_operators_max_turns_is_not_overridden(newer_environment, source):
    hub = newer_environment.hub
    if source == "hub":
        hub.default_max_turns = 50
    else:
        hub.templates.get(source, newer_environment.project).max_turns = 50
    newer_environment.push_project_ids()
    caller = make_token_caller(hub, hub.add_user("member@example.com"), newer_environment.project)
    assert get_responding_agent(newer_environment, caller, context_id="c1").max_turns == 50


@pytest.mark.parametrize("text", [None, "<html>Forbidden</html>"], ids=["hub", "proxy"])
def test_unreadable_defaults_do_not_prevent_a_create(newer_environment, text):
    for route in ("project_settings", "template_file", "server_config"):
        newer_environment.hub.faults.inject_error(route, 403, times=None, text=text)
    assert get_responding_agent(newer_environment, agent=NEW_AGENT).max_turns == UNLIMITED_TURNS


def test_outage_does_not_override_max_turns(newer_environment):
    newer_environment.hub.templates["dev"].max_turns = 50
    newer_environment.hub.faults.inject_error("template_file", 503, times=2)
    assert get_responding_agent(newer_environment, agent=NEW_AGENT).max_turns == 50


def add_agent_before_create(environment, **settings):
    """Simulate another client, whose create arrives between the bridge's lookup and its create."""
    hub, handle_request = environment.hub, environment.api.handle_request

    def intercept_request(method, path, query, token, body):
        if (method, path) == ("POST", "/api/v1/agents"):
            hub.add_agent(environment.project, json.loads(body)["name"], answer_with_slug, **settings)
        return handle_request(method, path, query, token, body)

    environment.api.handle_request = intercept_request


@pytest.mark.parametrize("phase", ["stopped", "halted", "suspended"])
def test_resumable_agent_is_started_after_a_create_conflict(newer_environment, phase):
    add_agent_before_create(newer_environment, phase=phase, labels={PROVISIONED_LABEL: "true"})
    assert get_responding_agent(newer_environment, agent=NEW_AGENT).slug == "fresh"
    counts = newer_environment.hub.traffic.counts
    assert (counts["create"], counts["start"]) == (1, 1)


def test_another_clients_stopped_agent_is_awaited_after_a_create_conflict(newer_environment):
    add_agent_before_create(newer_environment, phase="stopped")
    handle = newer_environment.submit_task("hi", agent=NEW_AGENT)
    newer_environment.clock.advance(10)
    assert newer_environment.hub.traffic.counts["start"] == 0
    newer_environment.hub.find_agent(newer_environment.project, "fresh").start()
    assert get_artifact_texts(handle.wait_for_result()) == ["fresh"]


def test_context_never_uses_another_clients_agent_after_a_create_conflict(newer_environment):
    add_agent_before_create(newer_environment)
    assert "not auto-provisioned" in get_status_text(newer_environment.send_and_wait("hi", context_id="c1"))


def test_create_that_times_out_in_the_hub_is_awaited(newer_environment):
    hub = newer_environment.hub
    hub.faults.inject_error("create", 504, code="start_outcome_unknown")
    newer_environment.clock.callLater(10, hub.add_agent, newer_environment.project, "fresh", answer_with_slug)
    assert get_responding_agent(newer_environment, agent=NEW_AGENT).slug == "fresh"
    assert hub.traffic.counts["create"] == 1


@pytest.mark.parametrize("takes_effect", [True, False])
def test_start_that_times_out_in_the_hub_is_awaited(newer_environment, takes_effect):
    agent = get_responding_agent(newer_environment, agent=NEW_AGENT)
    agent.stop("halted")
    newer_environment.clock.advance(60)
    newer_environment.hub.faults.inject_error("start", 504, code="start_outcome_unknown")
    if takes_effect:
        newer_environment.clock.callLater(10, agent.start)
    task = newer_environment.send_and_wait("hi", agent=NEW_AGENT)
    assert task.status.state is (State.COMPLETED if takes_effect else State.FAILED)
    assert takes_effect or "could not start the agent (HTTP 504" in get_status_text(task)
    assert newer_environment.hub.traffic.counts["start"] == 1


def test_task_resumes_after_a_kill_during_a_launch(newer_environment):
    handle = newer_environment.submit_task("hi", agent=NEW_AGENT)
    newer_environment.clock.advance(3)
    newer_environment.kill_bridge()
    assert get_artifact_texts(handle.wait_for_result()) == ["fresh"]
    assert newer_environment.hub.traffic.counts["create"] == 1


def test_database_outage_does_not_fail_a_task_that_needs_its_agent(environment, monkeypatch):
    def fail_once(*_):
        monkeypatch.undo()
        raise StoreUnavailable("the disk is full")

    monkeypatch.setattr(provisions, "reserve_agent", fail_once)
    assert get_responding_agent(environment, agent=NEW_AGENT).slug == "fresh"


def test_cancel_during_a_launch_sends_nothing(newer_environment):
    handle = newer_environment.submit_task("hi", agent=NEW_AGENT)
    newer_environment.clock.advance(3)
    handle.cancel_task()
    assert get_responding_agent(newer_environment, agent=NEW_AGENT).prompt_count == 1


def test_quotas_are_enforced_and_released_on_deletion(environment):
    environment.sections["provisioning"] = Provisioning(
        agents_per_caller=2, agents_per_project=3, suspend_after=0
    )
    first = get_responding_agent(environment, context_id="c1")
    get_responding_agent(environment, context_id="c2")
    with pytest.raises(LimitExceeded, match="agents_per_caller"):
        environment.submit_task("hi", context_id="c3")
    get_responding_agent(environment, BOB, context_id="c1")
    with pytest.raises(LimitExceeded, match="agents_per_project"):
        environment.submit_task("hi", BOB, context_id="c2")
    assert get_responding_agent(environment, context_id="c1") is first
    environment.hub.delete_agent(first)
    environment.clock.advance(31)
    get_responding_agent(environment, context_id="c3")


def test_quota_is_enforced_for_concurrent_requests(environment):
    environment.sections["provisioning"] = Provisioning(agents_per_caller=2, suspend_after=0)
    requests = [build_send_request("hi", context_id=f"c{n}") for n in range(5)]
    sends = [
        Deferred.fromCoroutine(
            environment.core.service.send_message(environment.core.config.current, ALICE, HELPER, r, "1.0")
        )
        for r in requests
    ]
    environment.clock.advance(60)
    outcomes = get_result(environment.clock, DeferredList(sends, consumeErrors=True))
    assert sum(ok and task.status.state is State.COMPLETED for ok, task in outcomes) == 2
    assert len(environment.hub.agents) == 3


def test_idle_agent_is_suspended_if_supported_and_then_reused(environment):
    agent = get_responding_agent(environment, context_id="c1")
    environment.clock.advance(29 * 60)
    assert agent.phase == "running"
    environment.clock.advance(3600)
    assert agent.phase == ("suspended" if environment.hub.profile.suspends else "running")
    assert environment.agent.phase == "running"
    assert get_responding_agent(environment, context_id="c1") is agent


@pytest.mark.parametrize("status", [403, 503])
def test_failed_suspend_unlocks_the_agent(newer_environment, status):
    agent = get_responding_agent(newer_environment, context_id="c1")
    newer_environment.hub.faults.inject_error("suspend", status, times=None)
    newer_environment.wait_until(
        lambda: any(request.route == "suspend" for request in newer_environment.hub.traffic.log), 3600, 5
    )
    assert get_artifact_texts(newer_environment.submit_task("hi", context_id="c1").wait_for_result(60)) == [
        agent.slug
    ]


def test_agent_with_an_open_turn_is_not_suspended(newer_environment):
    async def answer_without_activity(turn):
        turn.report_activity("")
        await turn.sleep(1000)
        turn.send_reply("done")

    newer_environment.sections["provisioning"] = Provisioning(suspend_after=60)
    newer_environment.hub.templates["dev"].script = answer_without_activity
    assert get_artifact_texts(newer_environment.submit_task("hi", agent=NEW_AGENT).wait_for_result(1100)) == [
        "done"
    ]


def test_provisioned_agent_is_deleted_if_delete_after_is_set(environment):
    environment.sections["provisioning"] = Provisioning(delete_after=3600)
    get_responding_agent(environment, context_id="c1")
    environment.clock.advance(4000)
    assert list(environment.hub.agents.values()) == [environment.agent]


def test_caller_who_may_create_owns_the_agent(environment):
    carol = environment.hub.add_user("carol@example.com")
    scopes = ["agent:read", "agent:create", "project:read", environment.hub.profile.send_scope]
    assert (
        get_responding_agent(
            environment, make_token_caller(environment.hub, carol, scopes=scopes), context_id="c1"
        ).owner.id
        == carol.id
    )


def test_service_user_fallback_requires_project_access(newer_environment):
    newer_environment.push_project_ids()
    carol = newer_environment.hub.add_user("carol@example.com")
    other_project_caller = make_token_caller(
        newer_environment.hub, carol, newer_environment.hub.add_project("other")
    )
    assert "agent:create" in get_status_text(
        newer_environment.send_and_wait("hi", other_project_caller, NEW_AGENT)
    )
    assert {request.user_id for request in newer_environment.hub.traffic.log} == {carol.id}
    member = make_token_caller(newer_environment.hub, carol, newer_environment.project)
    agent = get_responding_agent(newer_environment, member, context_id="c1")
    assert agent.owner is newer_environment.hub.admin
    agent.stop("suspended")
    assert get_responding_agent(newer_environment, member, context_id="c1") is agent
