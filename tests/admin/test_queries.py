"""The admin service's queries and pauses, on a fake clock."""

import itertools

import pytest
from msgspec.structs import replace

from bridge.admin import task_actions, task_search
from bridge.admin.errors import AdminError
from bridge.admin.model import Alert, CancelRequest, TaskQuery
from bridge.admin.settings import MASK, list_settings, mask_database_url
from bridge.admin.status import MAX_ALERTS_PER_KIND, sort_alerts
from bridge.admin.web import parse_request
from bridge.config.loader import load_config
from bridge.config.manager import ConfigManager
from bridge.protocol.model import STATE_NAMES, TaskState
from bridge.store import dispatch
from bridge.store.rows import Pool
from bridge.store.slots import join_slot_key
from tests.admin.seed import insert_tasks
from tests.support.core import AGENT, ScriptedBackend, get_text


def write(bridge, function, *args):
    return bridge.environment.get_result(bridge.core.db.write(function, *args))


def set_paused(bridge, key, is_paused):
    write(bridge, dispatch.set_paused, join_slot_key(ScriptedBackend.name, key), is_paused)


def list_running_turns(bridge):
    return sorted((turn.slot_key.rpartition("/")[2], get_text(turn.message)) for turn in bridge.open_turns)


def list_all_pages(bridge, query):
    tasks = []
    while True:
        page = bridge.environment.get_result(bridge.core.db.read_snapshot(task_search.list_tasks, query))
        tasks += page.tasks
        if not page.next_cursor:
            return tasks
        query = replace(query, cursor=page.next_cursor)


def test_each_combination_of_filters_pages_through_exactly_the_matching_tasks(bridge):
    stored = write(bridge, insert_tasks, 300, 300_000, 0, 12, 3)
    now = int(bridge.core.db.clock.get_wall_time() * 1000)
    created_at = {task.id: now - 300_000 + index * 1000 for index, task in enumerate(stored)}
    for caller, agent, state, since, until in itertools.product(
        ("", "key:c1"),
        ("", "demo/a2"),
        ("", "completed", "failed"),
        (None, now - 200_500),
        (None, now - 50_500),
    ):
        expected = [
            task
            for task in reversed(stored)
            if caller in ("", task.owner)
            and agent in ("", task.agent)
            and state in ("", STATE_NAMES[TaskState(task.state)])
            and created_at[task.id] >= (since or 0)
            and task.updated_at < (until or now + 1)
        ]
        if (caller or agent) and state != "failed":
            expected.sort(key=lambda task: (task.updated_at, task.id), reverse=True)
        query = TaskQuery(caller=caller, agent=agent, state=state, since=since, until=until, limit=7)
        assert [task.id for task in list_all_pages(bridge, query)] == [task.id for task in expected], query


def test_a_confirmed_cancel_excludes_the_tasks_created_after_its_count(bridge):
    counted_tasks = [bridge.send_message(str(index)) for index in range(task_actions.BATCH_SIZE + 2)]
    request = CancelRequest(state="open", max_task_id=task_actions.get_next_task_id(bridge.core.db))
    bridge.environment.advance_clock(1)
    later_task = bridge.send_message("later")

    async def cancel_tasks():
        return [
            each
            async for batch in task_actions.cancel_matching_tasks(bridge.core.db, request)
            for each in batch
        ]

    assert sorted(bridge.environment.get_result(cancel_tasks())) == sorted(task.id for task in counted_tasks)
    assert bridge.get_state(later_task) is TaskState.SUBMITTED


def test_the_answer_to_a_question_waits_for_resume_and_then_runs_first(bridge):
    asked = bridge.send_message("ask")
    bridge.request_input()
    set_paused(bridge, str(AGENT), True)
    bridge.send_message("other", context_id="other")
    bridge.send_message("answer", task_id=asked.id)
    assert not bridge.open_turns
    set_paused(bridge, str(AGENT), False)
    assert list_running_turns(bridge) == [(AGENT.slug, "answer")]


def test_a_pool_and_its_members_are_paused_separately(bridge, monkeypatch):
    pools = {str(AGENT): Pool(("demo/a", "demo/b"), fills_in_order=True)}
    monkeypatch.setattr(ScriptedBackend, "get_pool", lambda self, snapshot, key: pools.get(key))
    set_paused(bridge, "demo/a", True)
    for text in "123":
        bridge.send_message(text)
    assert list_running_turns(bridge) == [("b", "1")]
    set_paused(bridge, str(AGENT), True)
    set_paused(bridge, "demo/a", False)
    bridge.finish_turn()
    bridge.send_message("4")
    assert not bridge.open_turns
    set_paused(bridge, str(AGENT), False)
    assert list_running_turns(bridge) == [("a", "2"), ("b", "3")]


def test_errors_come_first_and_each_kind_of_alert_is_limited():
    alerts = sort_alerts([*[Alert("warning", "paused", "paused")] * 25, Alert("error", "hub", "unreachable")])
    assert (alerts[0].kind, len(alerts)) == ("hub", MAX_ALERTS_PER_KIND + 2)
    assert alerts[-1].text.endswith(": 15")


@pytest.mark.parametrize(
    "url",
    [
        "postgresql://user:hunter2@db/state",
        "postgresql://db/state?password=hunter2",
        "postgresql://user:a/hunter2@db/state",
        "postgresql://db/state?password=a@hunter2",
        "postgresql://user:[hunter2@db/state",
    ],
)
def test_a_database_password_is_masked(url):
    assert "hunter2" not in mask_database_url(url)


def test_the_arguments_and_variables_of_a_local_agent_are_masked(tmp_path):
    (tmp_path / "bridge.yaml").write_text(
        "local_agents: [{name: coder, command: [agent, --api-key, hunter2], env: {TOKEN: hunter2},"
        " wrapper: [docker, -eTOKEN=hunter2]}]"
    )
    manager = ConfigManager(lambda: load_config(tmp_path / "bridge.yaml", {}))
    values = {setting.name: setting.value for setting in list_settings(manager)}
    assert "hunter2" not in str(values)
    assert values["local_agents[0].command"] == ("agent", MASK)


def test_yaml_value_equal_to_the_default_has_the_source_yaml(tmp_path):
    path = tmp_path / "bridge.yaml"
    path.write_text("timeouts: {question_hold: 120s}")
    manager = ConfigManager(lambda: load_config(path, {}))

    def list_yaml_names():
        return {setting.name for setting in list_settings(manager) if setting.source == "yaml"}

    assert "timeouts.question_hold" in list_yaml_names()
    path.write_text("timeouts: {}")
    manager.reload_config()
    assert "timeouts.question_hold" not in list_yaml_names()


def test_default_inside_a_list_entry_has_the_source_default(tmp_path):
    path = tmp_path / "bridge.yaml"
    path.write_text(
        "projects: [{slug: a}, {slug: b, auto_provision: false, pools: [{name: p, agents: [x]}]}]"
    )
    sources = {each.name: each.source for each in list_settings(ConfigManager(lambda: load_config(path, {})))}
    assert {name for name, source in sources.items() if source == "yaml" and "projects" in name} == {
        "projects[0].slug",
        "projects[1].slug",
        "projects[1].auto_provision",
        "projects[1].pools[0].name",
        "projects[1].pools[0].agents",
    }


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"since": "yesterday"}, "since must be a whole number"),
        ({"limit": "0"}, "limit must be at least 1"),
        ({"state": "stuck"}, "state cannot be 'stuck'"),
        ({"id": "x" * 2000}, "id must have at most 1024 characters"),
        ({"caller": "\0"}, "caller has an invalid format or character"),
        ({"agnet": "x"}, "there is no field agnet"),
    ],
)
def test_request_error_names_the_field_and_no_python_type(fields, expected):
    with pytest.raises(AdminError) as raised:
        parse_request(fields, TaskQuery)
    assert raised.value.message == f"Invalid request: {expected}"
