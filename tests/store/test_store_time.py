"""Durations that are derived from stored times ignore steps of the wall clock."""

from datetime import UTC, datetime

import pytest

from bridge.protocol.errors import TaskNotFound
from bridge.protocol.model import TaskState
from bridge.protocol.requests import ListTasksRequest
from bridge.scheduling.clock import Uptime, get_wall_time
from tests.support.core import AGENT, ALICE, BOB, SNAPSHOT
from tests.support.wall_clock import DAY, HOUR, YEAR, step_wall_clock
from tests.support.webhook_dispatch import UNAVAILABLE_FAILURE, WEBHOOK, DispatcherHarness

LEASE_TTL = SNAPSHOT.state.lease
INPUT_RESERVATION_TIMEOUT = SNAPSHOT.timeouts.input_reservation_timeout
RETRY_WINDOW = SNAPSHOT.timeouts.retry_window

parametrize_direction = pytest.mark.parametrize("step", [YEAR, -YEAR], ids=["forwards", "backwards"])


@pytest.fixture(params=["running", "restart", "down", "reboot"])
def apply_step(request, environment):
    """Step the wall clock at one of four points of the process lifecycle. Return the running bridge."""

    def step_clock(bridge, step):
        if request.param != "down":
            step_wall_clock(environment.clock, step)
        environment.advance_clock(2)
        if request.param == "running":
            return bridge
        bridge.simulate_crash()
        if request.param == "down":
            step_wall_clock(environment.clock, step)
        if request.param == "reboot":
            set_boot_id(environment, "second boot")
        return environment.start_replica()

    return step_clock


def set_boot_id(environment, boot_id):
    booted_at = environment.clock.seconds()
    environment.clock.get_uptime = lambda: Uptime(boot_id, environment.clock.seconds() - booted_at)


def advance_time(environment, seconds):
    environment.clock.pump([5] * (seconds // 5))


@parametrize_direction
def test_task_timeout_ignores_clock_step(environment, bridge, apply_step, step):
    bridge.update_config("timeouts", task=200)
    task = bridge.send_message()
    bridge = apply_step(bridge, step)
    advance_time(environment, 190)
    assert bridge.get_state(task) is TaskState.WORKING
    advance_time(environment, 15)
    assert bridge.get_state(task) is TaskState.FAILED


@parametrize_direction
def test_time_before_input_request_counts_towards_task_timeout(environment, bridge, step):
    bridge.update_config("timeouts", task=100)
    task = bridge.send_message()
    advance_time(environment, 40)
    step_wall_clock(environment.clock, step)
    bridge.request_input()
    bridge.send_message("answer", task_id=task.id)
    advance_time(environment, 55)
    assert bridge.get_state(task) is TaskState.WORKING
    advance_time(environment, 10)
    assert bridge.get_state(task) is TaskState.FAILED


@parametrize_direction
def test_input_reservation_ignores_clock_step(environment, bridge, apply_step, step):
    bridge.send_message()
    bridge.request_input()
    queued = bridge.send_message(caller=BOB)
    bridge = apply_step(bridge, step)
    advance_time(environment, INPUT_RESERVATION_TIMEOUT - 10)
    assert bridge.get_state(queued, BOB) is TaskState.SUBMITTED
    advance_time(environment, 15)
    assert bridge.get_state(queued, BOB) is TaskState.WORKING


@parametrize_direction
def test_retry_window_ignores_clock_step(environment, bridge, apply_step, step):
    task = bridge.send_message(message_id="m")
    bridge.finish_turn()
    bridge = apply_step(bridge, step)
    environment.clock.advance(RETRY_WINDOW - 10)
    assert bridge.send_message(message_id="m").id == task.id
    environment.clock.advance(15)
    assert bridge.send_message(message_id="m").id != task.id


@parametrize_direction
def test_retention_ignores_clock_step(environment, bridge, apply_step, step):
    earlier = bridge.send_message()
    bridge.finish_turn()
    bridge = apply_step(bridge, step)
    later = bridge.send_message()
    bridge.finish_turn()
    environment.clock.advance(30 * DAY - HOUR)
    assert [bridge.get_state(task) for task in (earlier, later)] == [TaskState.COMPLETED] * 2
    environment.clock.advance(2 * HOUR)
    for task in (earlier, later):
        with pytest.raises(TaskNotFound):
            bridge.get_task(task)


@parametrize_direction
def test_retention_counts_from_the_end_of_an_old_task(environment, bridge, step):
    task = bridge.send_message()
    bridge.request_input()
    environment.clock.advance(29 * DAY)
    bridge.send_message("answer", task_id=task.id)
    bridge.finish_turn()
    step_wall_clock(environment.clock, step)
    environment.clock.advance(29 * DAY)
    assert bridge.get_state(task) is TaskState.COMPLETED
    environment.clock.advance(2 * DAY)
    with pytest.raises(TaskNotFound):
        bridge.get_task(task)


@parametrize_direction
def test_webhook_retry_delays_ignore_clock_step(environment, step):
    site = DispatcherHarness(environment, lambda post: UNAVAILABLE_FAILURE)
    site.bridge.send_message(webhook=WEBHOOK)
    step_wall_clock(environment.clock, step)
    environment.advance_clock(14)
    assert [post.at - site.posts[0].at for post in site.posts[:4]] == [0, 2, 6, 14]


@parametrize_direction
def test_timestamps_follow_the_wall_clock(environment, bridge, step):
    task = bridge.send_message()
    step_wall_clock(environment.clock, step)
    bridge.finish_turn()
    status = bridge.get_task(task).status
    wall_time = datetime.fromtimestamp(get_wall_time(environment.clock), UTC)
    assert datetime.fromisoformat(status.timestamp) == wall_time
    request = ListTasksRequest(status_timestamp_after=wall_time)
    [listed] = environment.get_result(
        bridge.service.list_tasks(bridge.core.config.current, ALICE, AGENT, request)
    ).tasks
    assert listed.status == status


@pytest.mark.parametrize("has_rebooted", [False, True])
def test_downtime_counts_towards_retention(new_environment, tmp_path, has_rebooted):
    environment = new_environment(str(tmp_path / "state.db"))
    bridge = environment.start_replica()
    task = bridge.send_message()
    bridge.finish_turn()
    bridge.simulate_crash()
    environment.clock.advance(31 * DAY)
    if has_rebooted:
        set_boot_id(environment, "second boot")
    bridge = environment.start_replica()
    environment.clock.advance(60)
    with pytest.raises(TaskNotFound):
        bridge.get_task(task)


def test_store_time_does_not_go_back_when_a_machine_boots_with_an_earlier_clock(new_environment, tmp_path):
    environment = new_environment(str(tmp_path / "state.db"))
    bridge = environment.start_replica()
    stored_time = bridge.core.db.clock.seconds()
    bridge.simulate_crash()
    step_wall_clock(environment.clock, -YEAR)
    set_boot_id(environment, "second boot")
    assert environment.start_replica().core.db.clock.seconds() == stored_time


@parametrize_direction
def test_a_lease_lasts_while_its_replica_is_alive_and_then_expires(new_environment, postgres, step):
    environment = new_environment(postgres.create_database())
    owner = environment.start_replica()
    owner.send_message()
    other_environment = new_environment(environment.database)
    set_boot_id(other_environment, "second machine")
    step_wall_clock(other_environment.clock, step)
    other = other_environment.start_replica()

    def advance_both_clocks(seconds):
        for _ in range(seconds):
            environment.advance_clock(1)
            other_environment.advance_clock(1)

    advance_both_clocks(2 * LEASE_TTL)
    step_wall_clock(other_environment.clock, step)
    advance_both_clocks(2 * LEASE_TTL)
    assert other.turns == []
    owner.simulate_crash()
    advance_both_clocks(LEASE_TTL - 4)
    assert other.turns == []
    advance_both_clocks(8)
    assert len(other.turns) == 1


def test_store_time_resynchronizes_after_monotonic_clock_pause(new_environment, postgres):
    environment = new_environment(postgres.create_database())
    paused_environment = new_environment(environment.database)
    running, paused = environment.start_replica(), paused_environment.start_replica()
    environment.advance_clock(60)
    paused_environment.advance_clock(2)
    assert paused.core.db.clock.seconds() == pytest.approx(running.core.db.clock.seconds(), abs=2)


def test_database_stall_without_query_errors_causes_no_failover(new_environment, postgres):
    environment = new_environment(postgres.create_database())
    first, second = environment.start_replica(), environment.start_replica()
    second.send_message()
    environment.advance_clock(2 * LEASE_TTL + 1)
    stalled_jobs = []
    for replica in (first, second):
        replica.core.executor.submit_write = stalled_jobs.append
    environment.advance_clock(LEASE_TTL)
    for replica in (first, second):
        del replica.core.executor.submit_write
    for job in stalled_jobs:
        job()
    environment.advance_clock(2 * LEASE_TTL)
    assert (first.turns, first.core.db.write_error) == ([], "")
