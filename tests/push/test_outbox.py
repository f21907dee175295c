"""The webhook dispatcher with a fake clock and a fake sender, on the real core and each database."""

from urllib.parse import urlsplit

import pytest
from a2a.compat.v0_3 import types as types_0_3
from a2a.types import StreamResponse
from google.protobuf.json_format import ParseDict
from twisted.internet.defer import Deferred
from twisted.internet.task import Clock, deferLater
from twisted.logger import capturedLogs, formatEvent

from bridge.http import treq_client
from bridge.protocol.caller import AgentRef
from bridge.protocol.model import Artifact, Part, PushConfig
from bridge.push.dispatcher import POLL_INTERVAL
from bridge.push.guard import parse_webhook_url
from bridge.push.limiter import MAX_POSTS, MAX_POSTS_PER_HOST, MAX_POSTS_PER_PATH, DeliveryLimiter
from bridge.push.sender import REQUEST_TIMEOUT, DeliveryFailure
from bridge.store import outbox
from bridge.store.errors import StoreUnavailable
from bridge.store.tasks import add_late_output
from tests.support.webhook_dispatch import (
    UNAVAILABLE_FAILURE,
    WEBHOOK,
    DispatcherHarness,
)

pytestmark = pytest.mark.slow


TIMED_OUT = DeliveryFailure("timeout", "no answer")


def test_1_0_webhook_receives_events_in_order_without_user_messages(start_dispatcher):
    harness = start_dispatcher()
    task = harness.bridge.send_message(webhook=WEBHOOK)
    harness.bridge.request_input()
    harness.bridge.send_message("this one", task_id=task.id)
    harness.bridge.finish_turn()
    items = [ParseDict(post.body, StreamResponse()).WhichOneof("payload") for post in harness.posts]
    assert items == ["task", *["status_update"] * 4, "artifact_update", "status_update"]
    assert harness.posts[-1].body["statusUpdate"]["status"]["state"] == "TASK_STATE_COMPLETED"
    assert harness.get_event_ids() == sorted(set(harness.get_event_ids()))
    assert len({post.headers["X-A2A-Delivery-Id"] for post in harness.posts}) == 7
    harness.environment.advance_clock(1)
    assert (harness.get_metric("backlog"), harness.get_metric("deliveries_total", outcome="delivered")) == (
        0,
        7,
    )


def test_no_cache_retains_the_url_of_a_deleted_webhook(start_dispatcher):
    harness = start_dispatcher()
    task = harness.bridge.send_message(webhook=WEBHOOK)
    treq_client._parse_url(harness.posts[0].url)  # as the real sender does
    cached_parsers = (parse_webhook_url, treq_client._parse_url, urlsplit)
    assert all(parser.cache_info().currsize for parser in cached_parsers)
    harness.delete_webhook(task)
    harness.environment.advance_clock(POLL_INTERVAL)
    assert [parser.cache_info().currsize for parser in cached_parsers] == [0, 0, 0]


def test_0_3_webhook_receives_the_full_task_on_status_and_late_output(start_dispatcher):
    harness = start_dispatcher()
    task = harness.bridge.send_message()
    harness.register_webhook(task, "0.3")
    for _ in range(50):
        harness.bridge.turns[0].emit_artifact(Artifact("out", [Part("x")]), append=True)
        harness.environment.clock.advance(0)
    harness.bridge.finish_turn("")
    harness.environment.get_result(add_late_output(harness.core.db, task.id, Artifact("late", [Part("y")])))
    tasks = [types_0_3.Task.model_validate(post.body) for post in harness.posts]
    assert [(snapshot.status.state, [len(a.parts) for a in snapshot.artifacts]) for snapshot in tasks] == [
        ("completed", [50]),
        ("completed", [50, 1]),
    ]
    assert harness.posts[0].headers["Content-Type"] == "application/json"


def test_failed_event_backs_off_blocks_later_events_and_is_then_dropped(start_dispatcher):
    harness = start_dispatcher(lambda post: UNAVAILABLE_FAILURE if "task" in post.body else None)
    with capturedLogs() as logs:
        harness.bridge.send_message(webhook=WEBHOOK)
        harness.bridge.finish_turn()
        harness.environment.advance_clock(1)
        assert harness.get_metric("backlog") == 1
        harness.environment.advance_clock(20)
    assert harness.get_event_ids() == [1, 1, 1, 1, 2, 3, 4]
    assert [post.at - harness.posts[0].at for post in harness.posts[:5]] == [0, 2, 6, 14, 14]
    assert len({post.headers["X-A2A-Delivery-Id"] for post in harness.posts[:4]}) == 1
    assert harness.get_metric("failures_total", reason="status") == 4
    assert harness.get_metric("deliveries_total", outcome="dropped") == 1
    assert any("hook.test failed: HTTP 503. Giving up" in formatEvent(line) for line in logs)
    assert "secret" not in repr(logs)


@pytest.mark.parametrize(
    ("failure", "times"),
    [
        (DeliveryFailure("status", "HTTP 404", retry=False), [0, 15]),
        (DeliveryFailure("status", "", retry_after=9), [0, 9, 18]),
    ],
)
def test_response_status_and_retry_after_determine_the_retry_schedule(start_dispatcher, failure, times):
    harness = start_dispatcher(lambda post: failure)
    harness.register_webhook(harness.bridge.send_message())
    harness.bridge.finish_turn("")
    harness.environment.advance_clock(20)
    assert [post.at - harness.posts[0].at for post in harness.posts] == times


def test_nothing_is_sent_after_a_delete(start_dispatcher):
    harness = start_dispatcher(lambda post: UNAVAILABLE_FAILURE)
    task = harness.bridge.send_message(webhook=WEBHOOK)
    harness.delete_webhook(task)
    harness.bridge.finish_turn()
    harness.environment.advance_clock(20)
    assert harness.get_event_ids() == [1]


def test_webhook_recreated_during_a_post_loses_no_events(start_dispatcher):
    pending_response = Deferred()
    harness = start_dispatcher(lambda post: pending_response if "task" in post.body else None)
    task = harness.bridge.send_message(webhook=WEBHOOK)
    harness.delete_webhook(task)
    harness.register_webhook(task)
    harness.bridge.finish_turn()
    pending_response.callback(None)
    harness.environment.clock.advance(0)
    assert harness.get_event_ids() == [1, 3, 4]


def test_a_crash_repeats_only_the_post_in_flight(start_dispatcher):
    first = start_dispatcher(lambda post: Deferred() if "artifactUpdate" in post.body else None)
    first.bridge.send_message(webhook=WEBHOOK)
    first.bridge.finish_turn()
    first.bridge.simulate_crash()
    second = start_dispatcher()
    second.environment.advance_clock(25)
    assert (first.get_event_ids(), second.get_event_ids()) == ([1, 2, 3], [3, 4])
    assert first.posts[-1][1:] == second.posts[0][1:]


def test_database_failure_loses_no_events(start_dispatcher, monkeypatch):
    def fail_once(txn, done):
        monkeypatch.undo()
        raise StoreUnavailable("the disk is full")

    harness = start_dispatcher()
    monkeypatch.setattr(outbox, "advance_cursor", fail_once)
    harness.bridge.send_message(webhook=WEBHOOK)
    harness.bridge.finish_turn()
    harness.environment.advance_clock(2)
    assert harness.get_event_ids() == [1, 1, 2, 3, 4]


def test_replica_that_lost_the_webhook_lease_cannot_advance_the_cursor(new_environment, postgres):
    environment, pending_response = new_environment(postgres.create_database()), Deferred()
    stalled = DispatcherHarness(environment, lambda post: pending_response)
    stalled.bridge.send_message(webhook=WEBHOOK)
    stalled.bridge.finish_turn()
    other = DispatcherHarness(environment, lambda post: Deferred() if "artifactUpdate" in post.body else None)
    environment.advance_clock(3)
    assert other.posts == []
    environment.get_result(stalled.bridge.service.stop())
    environment.advance_clock(3)
    pending_response.callback(None)
    environment.advance_clock(3)
    assert (stalled.get_event_ids(), other.get_event_ids()) == ([1], [1, 2, 3])
    assert other.bridge.query_rows("SELECT delivered_seq, holder FROM bridge_webhooks") == [
        (2, other.core.db.replica)
    ]


def test_unresponsive_endpoint_does_not_delay_others_on_the_same_host(start_dispatcher):
    harness = start_dispatcher(lambda post: Deferred() if post.url == WEBHOOK.url else None)
    for _ in range(MAX_POSTS_PER_HOST + 5):
        harness.bridge.send_message(webhook=WEBHOOK)
    harness.bridge.send_message(
        agent=AgentRef("demo", "other"), webhook=PushConfig("https://hook.test:443/alive")
    )
    harness.bridge.finish_turn()
    urls = [post.url for post in harness.posts]
    assert (urls.count(WEBHOOK.url), urls.count("https://hook.test:443/alive")) == (MAX_POSTS_PER_PATH, 4)


def time_out_dead_endpoints(harness):
    def get_outcome(post):
        return (
            deferLater(harness.environment.clock, REQUEST_TIMEOUT, lambda: TIMED_OUT)
            if "dead" in post.url
            else None
        )

    harness.get_outcome = get_outcome


def measure_delivery_delay(harness, url):
    """Return the delay until the first event of a new task is posted to `url`."""
    started_at = harness.environment.clock.seconds()
    task = harness.bridge.send_message(webhook=PushConfig(url))
    harness.environment.advance_clock(3 * REQUEST_TIMEOUT)
    return (
        next(post.at for post in harness.posts if post.body.get("task", {}).get("id") == task.id) - started_at
    )


@pytest.mark.parametrize("dead", ["https://dead{}.test/", "https://hook.test/dead{}"])
def test_unresponsive_endpoints_at_the_limit_do_not_delay_responsive_ones(
    start_dispatcher, monkeypatch, dead
):
    monkeypatch.setattr("bridge.push.limiter.MAX_POSTS", 8)
    monkeypatch.setattr("bridge.push.limiter.MAX_POSTS_PER_HOST", 4)
    harness = start_dispatcher()
    time_out_dead_endpoints(harness)
    assert measure_delivery_delay(harness, "https://hook.test/known") == 0
    for number in range(40):
        harness.bridge.send_message(webhook=PushConfig(dead.format(number % 2) + f"?{number}"))
    assert measure_delivery_delay(harness, "https://hook.test/known") == 0
    assert measure_delivery_delay(harness, "https://hook.test/new") == 0
    assert measure_delivery_delay(harness, "https://new.test/") == 0


@pytest.mark.parametrize(
    ("url", "limit"), [("http://one.test/{}", MAX_POSTS_PER_HOST), ("http://h{}.test/", MAX_POSTS)]
)
def test_posts_in_flight_are_bounded(url, limit):
    limiter, in_flight = DeliveryLimiter(Clock()), []

    async def block_post():
        in_flight.append(Deferred())
        await in_flight[-1]

    for number in range(limit + 10):
        limiter.run_delivery(parse_webhook_url(url.format(number)), block_post)
    assert len(in_flight) == limit
    for post in in_flight:
        post.callback(None)
    assert len(in_flight) == limit + 10


def test_queued_posts_are_reclassified_when_their_host_is_slow():
    clock, in_flight = Clock(), []
    limiter = DeliveryLimiter(clock)

    async def block_post():
        in_flight.append(Deferred())
        await in_flight[-1]

    results = []
    for number in range(2000):
        limiter.run_delivery(parse_webhook_url(f"http://one.test/{number}"), block_post).addCallback(
            results.append
        )
    limiter.record_latency(parse_webhook_url("http://one.test/0"), REQUEST_TIMEOUT)
    for post in in_flight:
        post.callback(None)
    clock.advance(0)
    assert (len(in_flight), results.count(True)) == (MAX_POSTS_PER_HOST, 2000 - MAX_POSTS_PER_HOST)


def test_shutdown_records_the_post_in_flight_and_starts_no_new_post(start_dispatcher):
    pending_response = Deferred()
    harness = start_dispatcher(lambda post: pending_response)
    harness.bridge.send_message(webhook=WEBHOOK)
    stopped = harness.environment.start_call(harness.dispatcher.stop())
    assert not stopped
    pending_response.callback(None)
    harness.environment.advance_clock(2)
    assert (stopped, harness.get_event_ids()) == ([None], [1])
    assert harness.bridge.query_rows("SELECT delivered_seq FROM bridge_webhooks") == [(1,)]
