"""Redelivery rounds, on a fake clock. Each failure comes from a real POST to a loopback receiver."""

from itertools import pairwise

import pytest

from bridge.protocol.model import Artifact, Part, PushConfig
from bridge.store.tasks import add_late_output
from tests.support.sockets import reserve_port
from tests.support.webhook_dispatch import (
    WEBHOOK,
    DispatcherHarness,
)
from tests.support.webhook_receiver import post_webhook, serve_receiver

pytestmark = pytest.mark.slow


HOUR = 3600
ANSWER_AND_OUTCOME = ["artifactUpdate", "TASK_STATE_COMPLETED"]


def get_failure(status=None):
    """Return the sender's result for an HTTP `status`, or for a refused connection."""
    if status is None:
        return post_webhook(f"http://hook.test:{reserve_port()}/")
    with serve_receiver() as receiver:
        return post_webhook(f"{receiver.url}/{status}")._replace(retry_after=0)


def describe_event(request):
    [(kind, event)] = request.body.items()
    return event["status"]["state"] if kind == "statusUpdate" else kind


def restore_receiver(harness):
    """Accept every later POST, and return the list that collects their events."""
    accepted = []
    harness.get_outcome = lambda request: accepted.append(describe_event(request))
    return accepted


def advance_to_next_attempt(harness):
    [(due_at,)] = harness.bridge.query_rows("SELECT due_at FROM bridge_webhooks")
    if due_at is not None:
        harness.environment.clock.advance(due_at / 1000 - harness.core.db.clock.seconds())
    return due_at is not None


@pytest.fixture
def start_failing_harness(start_dispatcher):
    """Start a replica with one working task, whose webhook fails with `status`."""

    def start_harness(status=None):
        failure = get_failure(status)
        harness = start_dispatcher(lambda request: failure)
        harness.task = harness.bridge.send_message()
        harness.register_webhook(harness.task)
        return harness

    return start_harness


@pytest.mark.parametrize("status", [None, 302, 404, 503])
def test_recovered_receiver_gets_the_artifact_and_final_status_in_order(start_failing_harness, status):
    harness = start_failing_harness(status)
    harness.bridge.finish_turn()
    harness.environment.advance_clock(40)
    accepted = restore_receiver(harness)
    harness.environment.advance_clock(60)
    assert accepted == ANSWER_AND_OUTCOME
    assert len({request.headers["X-A2A-Delivery-Id"] for request in harness.posts}) == 2
    assert (harness.get_metric("backlog"), harness.get_metric("deliveries_total", outcome="dropped")) == (
        0,
        0,
    )


@pytest.mark.parametrize("status", [403, 413, 500])
def test_a_rejected_artifact_does_not_block_the_outcome(start_dispatcher, status):
    failure = get_failure(status)
    harness = start_dispatcher(lambda request: failure if "artifactUpdate" in request.body else None)
    harness.bridge.send_message(webhook=WEBHOOK)
    harness.bridge.finish_turn()
    harness.environment.advance_clock(14)
    assert describe_event(harness.posts[-1]) == "TASK_STATE_COMPLETED"


def test_rounds_repeat_at_growing_intervals_until_the_window_ends(start_failing_harness):
    harness = start_failing_harness(500)
    harness.bridge.finish_turn("")
    while advance_to_next_attempt(harness):
        pass
    times = [request.at - harness.posts[0].at for request in harness.posts]
    assert times[:12] == [0, 2, 6, 14, 29, 31, 35, 43, 86, 88, 92, 100]
    delays = [later - earlier for earlier, later in pairwise(times)][3::4]
    assert delays[:-1] == sorted(delays[:-1]) and max(delays) == HOUR
    assert times[-4] == 24 * HOUR
    assert harness.get_metric("deliveries_total", outcome="dropped") == 1


@pytest.mark.parametrize(("status", "window", "attempt_count"), [(410, 24 * HOUR, 1), (503, 0, 4)])
def test_410_or_a_window_of_0_prevents_redelivery(start_failing_harness, status, window, attempt_count):
    harness = start_failing_harness(status)
    harness.bridge.update_config("push", redelivery_window=window)
    harness.bridge.finish_turn("")
    harness.environment.advance_clock(60)
    assert (len(harness.posts), harness.get_metric("backlog")) == (attempt_count, 0)


def test_redelivery_continues_after_a_crash(start_failing_harness, start_dispatcher):
    first = start_failing_harness()
    first.bridge.finish_turn()
    first.environment.advance_clock(50)
    first.bridge.simulate_crash()
    second = start_dispatcher()
    second.environment.advance_clock(60)
    assert [describe_event(request) for request in second.posts] == ANSWER_AND_OUTCOME


def test_replicas_share_one_schedule(new_environment, postgres):
    environment, failure = new_environment(postgres.create_database()), get_failure()
    first = DispatcherHarness(environment, lambda request: failure)
    first.register_webhook(first.bridge.send_message())
    first.bridge.finish_turn("")
    second = DispatcherHarness(environment, lambda request: failure)
    environment.advance_clock(50)
    times = sorted(request.at - first.posts[0].at for request in first.posts + second.posts)
    assert times == [0, 2, 6, 14, 29, 31, 35, 43]
    first.bridge.simulate_crash()
    accepted = restore_receiver(second)
    environment.advance_clock(40)
    assert accepted == ["TASK_STATE_COMPLETED"]


def test_pending_input_request_is_redelivered(start_failing_harness):
    harness = start_failing_harness()
    harness.bridge.request_input()
    harness.environment.advance_clock(15)
    accepted = restore_receiver(harness)
    harness.environment.advance_clock(15)
    assert accepted == ["TASK_STATE_INPUT_REQUIRED"]


def test_answered_input_request_does_not_delay_later_events(start_failing_harness):
    harness = start_failing_harness()
    harness.bridge.request_input()
    harness.environment.advance_clock(50)
    failure = harness.get_outcome(None)
    harness.get_outcome = lambda request: failure if "INPUT_REQUIRED" in describe_event(request) else None
    harness.bridge.send_message("this one", task_id=harness.task.id)
    harness.bridge.finish_turn()
    harness.environment.advance_clock(14)
    assert describe_event(harness.posts[-1]) == "TASK_STATE_COMPLETED"


def test_late_output_is_redelivered(start_dispatcher):
    harness = start_dispatcher()
    task = harness.bridge.send_message(webhook=WEBHOOK)
    harness.bridge.finish_turn()
    failure = get_failure(500)
    harness.get_outcome = lambda request: failure
    harness.environment.get_result(add_late_output(harness.core.db, task.id, Artifact("late", [Part("y")])))
    harness.environment.advance_clock(15)
    accepted = restore_receiver(harness)
    harness.environment.advance_clock(15)
    assert accepted == ["artifactUpdate"]


def test_0_3_redelivers_the_whole_finished_task(start_dispatcher):
    failure = get_failure()
    harness = start_dispatcher(lambda request: failure)
    harness.register_webhook(harness.bridge.send_message(), "0.3")
    harness.bridge.finish_turn()
    harness.environment.advance_clock(15)
    harness.posts.clear()
    harness.get_outcome = lambda request: None
    harness.environment.advance_clock(15)
    [request] = harness.posts
    assert (request.body["status"]["state"], len(request.body["artifacts"])) == ("completed", 1)


def test_registering_again_starts_the_next_round_immediately(start_failing_harness):
    harness = start_failing_harness()
    harness.bridge.finish_turn()
    harness.environment.advance_clock(50)
    accepted = restore_receiver(harness)
    harness.register_webhook(harness.task)
    harness.environment.advance_clock(1)
    assert accepted == ANSWER_AND_OUTCOME


def test_a_webhook_registered_after_its_task_ended_gets_the_outcome_once(start_dispatcher):
    harness = start_dispatcher()
    task = harness.bridge.send_message()
    harness.bridge.finish_turn()
    for _ in range(2):
        harness.register_webhook(task)
        harness.environment.advance_clock(2)
    assert [describe_event(request) for request in harness.posts] == ANSWER_AND_OUTCOME


def test_webhook_registered_with_a_follow_up_skips_the_input_request(start_dispatcher):
    harness = start_dispatcher()
    task = harness.bridge.send_message()
    harness.bridge.request_input()
    harness.bridge.send_message("this one", task_id=task.id, webhook=PushConfig(WEBHOOK.url))
    assert describe_event(harness.posts[0]) == "TASK_STATE_SUBMITTED"
