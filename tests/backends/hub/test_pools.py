"""Pools of Hub agents, and the notice of a lost context."""

import pytest
from msgspec.structs import replace

from bridge.backends.hub.context_loss import CONTEXT_LOST
from bridge.config.checks import validate_snapshot
from bridge.config.errors import ConfigError
from bridge.config.overlay import Overlay, apply_overlay, parse_push
from bridge.config.snapshot import AgentPool, Project, Provisioning, Snapshot
from bridge.hubsim.scripts import make_slow_script
from bridge.protocol.caller import AgentRef
from bridge.protocol.errors import AgentNotFound
from bridge.protocol.model import TaskState
from tests.support.core import ALICE, BOB
from tests.support.hub_environment import HELPER, get_artifact_texts, get_progress_texts
from tests.support.hub_scenarios import answer_with_slug, configure_provisioning, get_responding_agent

TEAM = AgentRef("demo", "team")
STATIC = AgentPool(name="team", agents=("a0", "a1"))
ELASTIC = AgentPool(name="team", template="dev", max_agents=3)


def configure_pool(environment, pool, **settings):
    configure_provisioning(environment)
    environment.sections["projects"] = (Project(slug="demo", pools=(pool,), **settings),)
    return [environment.hub.add_agent(environment.project, slug, answer_with_slug) for slug in pool.agents]


def is_loss_reported(environment, agent=TEAM):
    task = environment.send_and_wait("hi", agent=agent, context_id="c1")
    assert task.artifacts
    return CONTEXT_LOST in get_progress_texts(task)


def test_pool_is_listed_and_keeps_a_context_on_its_member(environment):
    members = configure_pool(environment, STATIC, pools_only=True)
    listing = environment.core.service.backends.list_agents(environment.core.config.current, ALICE)
    assert [info.ref for info in environment.run_coroutine(listing)] == [TEAM]
    with pytest.raises(AgentNotFound):
        environment.submit_task("hi", agent=AgentRef("demo", "a0"))
    agents = [get_responding_agent(environment, agent=TEAM, context_id=name) for name in ("c1", "c2")]
    assert set(agents) == set(members)
    environment.kill_bridge()
    assert get_responding_agent(environment, agent=TEAM, context_id="c2") is agents[1]


def test_stopped_member_is_skipped(environment):
    stopped, running = configure_pool(environment, STATIC)
    stopped.stop("stopped")
    assert {get_responding_agent(environment, agent=TEAM) for _ in range(3)} == {running}


def test_status_of_a_stopped_member_does_not_say_that_the_pool_is_stopped(environment):
    configure_pool(environment, STATIC)
    get_responding_agent(environment, agent=TEAM, context_id="c1").stop("stopped")
    environment.clock.advance(60)
    handle = environment.submit_task("hi", agent=TEAM, context_id="c1")
    environment.clock.advance(5)
    assert "The agent in the pool team is stopped" in get_progress_texts(handle.task)[-1]


def test_unsent_task_moves_to_a_member_that_has_recovered(newer_environment):
    environment = newer_environment
    members = configure_pool(environment, STATIC)
    for member in members:
        member.stop("stopped")
    handles = [environment.submit_task("hi", agent=TEAM, context_id=name) for name in ("c1", "c2")]
    environment.clock.advance(3)
    members[0].start()
    environment.wait_until(lambda: any(handle.state is TaskState.COMPLETED for handle in handles))
    assert environment.wait_until(lambda: all(handle.task.artifacts for handle in handles)) < 15


@pytest.mark.parametrize("is_recreated", [False, True])
def test_deleted_member_is_reported_once(environment, is_recreated):
    configure_pool(environment, STATIC)
    member = get_responding_agent(environment, agent=TEAM, context_id="c1")
    assert not is_loss_reported(environment)
    environment.hub.delete_agent(member)
    if is_recreated:
        environment.hub.add_agent(environment.project, member.slug, answer_with_slug)
    assert [is_loss_reported(environment) for _ in range(2)] == [True, False]


@pytest.mark.slow
def test_template_pool_grows_with_its_queue_and_keeps_min_agents(newer_environment):
    environment = newer_environment
    configure_pool(environment, replace(ELASTIC, min_agents=1))
    assert environment.core
    environment.clock.advance(1)
    assert len(environment.hub.agents) == 2
    environment.hub.templates["dev"].launch_seconds = 60
    handles = [environment.submit_task("hi", agent=TEAM) for _ in range(2)]
    assert all(get_artifact_texts(handle.wait_for_result()) for handle in handles)
    environment.clock.advance(3600)
    phases = [agent.phase for agent in environment.hub.agents.values() if agent is not environment.agent]
    assert phases == ["running", "suspended"]


def test_missing_template_fails_a_task_after_two_members(environment):
    configure_pool(environment, replace(ELASTIC, template="dve", max_agents=20))
    task = environment.send_and_wait("hi", agent=TEAM)
    assert task.status.state is TaskState.FAILED
    assert get_progress_texts(task).count("Creating an agent from the template dve") == 2


def test_task_waits_for_an_existing_member_if_no_other_can_be_created(environment):
    configure_pool(environment, replace(ELASTIC, max_agents=20))
    member = get_responding_agent(environment, agent=TEAM)
    member.script = make_slow_script(20, "done")
    del environment.hub.templates["dev"]
    handles = [environment.submit_task("hi", agent=TEAM) for _ in range(2)]
    tasks = [handle.wait_for_result() for handle in handles]
    assert [get_artifact_texts(task) for task in tasks] == [["done"], ["done"]]
    assert get_progress_texts(tasks[1]).count("Creating an agent from the template dev") == 2


@pytest.mark.parametrize(("isolation", "expected_count"), [("shared", 1), ("caller", 2)])
def test_isolation_gives_each_caller_its_own_members(environment, isolation, expected_count):
    configure_pool(environment, replace(ELASTIC, isolation=isolation))
    members = {get_responding_agent(environment, caller, TEAM) for caller in (ALICE, BOB, ALICE)}
    assert len(members) == expected_count
    with pytest.raises(AgentNotFound):
        environment.submit_task("hi", agent=AgentRef("demo", members.pop().slug))


def test_new_contexts_suspend_idle_agents_at_the_quota(newer_environment):
    environment = configure_provisioning(newer_environment)
    environment.sections["provisioning"] = Provisioning(agents_per_caller=2)
    agents = [get_responding_agent(environment, context_id=f"c{index}") for index in range(4)]
    assert [agent.phase for agent in agents] == ["suspended", "suspended", "running", "running"]
    assert get_responding_agent(environment, context_id="c0") is agents[0]
    assert [agent.phase for agent in agents] == ["running", "suspended", "suspended", "running"]


def test_disabling_auto_provision_reports_the_lost_context(environment):
    assert not is_loss_reported(configure_provisioning(environment), HELPER)
    environment.stop_bridge()
    environment.sections["projects"] = (Project(slug="demo"),)
    assert [is_loss_reported(environment, HELPER) for _ in range(2)] == [True, False]


@pytest.mark.parametrize(
    ("pool", "expected_message"),
    [
        (replace(STATIC, name="helper"), "also in exposed_agents"),
        (replace(STATIC, name="a0"), "name of a pool"),
        (replace(STATIC, template="dev"), "either agents or template"),
        (replace(STATIC, isolation="caller"), "template: is required"),
        (replace(ELASTIC, min_agents=4), "at least min_agents"),
    ],
)
def test_invalid_pool_is_rejected(pool, expected_message):
    with pytest.raises(ConfigError, match=expected_message):
        validate_snapshot(
            Snapshot(projects=(Project(slug="demo", exposed_agents=("helper",), pools=(pool,)),))
        )


@pytest.mark.parametrize("exposed", ["helper", "team"])
def test_pushed_project_keeps_its_pools(exposed):
    overlay = parse_push({"projects_json": f'[{{"slug":"demo","exposed_agents":["{exposed}"]}}]'}, Overlay())
    snapshot = apply_overlay(Snapshot(projects=(Project(slug="demo", pools=(STATIC,)),)), overlay).snapshot
    slugs = {slug for slug in ("helper", "team", "a0") if snapshot.is_exposed(AgentRef("demo", slug))}
    assert (snapshot.find_pool(TEAM), slugs) == (STATIC, {"team", exposed})


def test_pushed_project_keeps_pools_only_without_pools():
    overlay = parse_push({"projects_json": '[{"slug":"demo"}]'}, Overlay())
    snapshot = apply_overlay(Snapshot(projects=(Project(slug="demo", pools_only=True),)), overlay).snapshot
    assert not snapshot.is_exposed(HELPER)


def test_no_timer_delays_the_next_turn_of_a_freed_member(newer_environment):
    environment, prompt_times = newer_environment, []

    async def answer_after_one_second(turn):
        prompt_times.append(environment.clock.seconds())
        await turn.sleep(1)
        turn.send_reply("done")

    environment.hub.merge_window, environment.latency = 0, lambda: 0
    for member in configure_pool(environment, STATIC):
        member.script = answer_after_one_second
    for handle in [environment.submit_task("hi", agent=TEAM) for _ in range(6)]:
        assert get_artifact_texts(handle.wait_for_result()) == ["done"]
    assert [time - prompt_times[0] for time in prompt_times] == pytest.approx([0, 0, 1, 1, 2, 2], abs=0.001)
