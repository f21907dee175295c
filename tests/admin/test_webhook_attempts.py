"""The attempts that are listed for a failed webhook event."""

from types import SimpleNamespace

from bridge.admin.model import WebhookQuery
from bridge.admin.webhooks import list_failures
from bridge.cli.admin.views import format_webhook_page
from bridge.store.outbox import WebhookKey
from bridge.store.webhook_failures import record_failure


def test_the_last_ten_attempts_are_listed_newest_first(bridge):
    environment, db = bridge.environment, bridge.core.db
    bridge.send_message()
    delivery = SimpleNamespace(key=WebhookKey(bridge.turns[0].task_id, "hook"), seq=1, cursor=0)
    for number in range(30):
        error = f"HTTP {500 + number}\n" + "x" * 300
        environment.get_result(db.write(record_failure, delivery, "example.com", error, False))
        environment.advance_clock(1)
    page = environment.get_result(db.read(list_failures, WebhookQuery()))
    [failure] = page.failures
    expected_errors = [f"HTTP {status} " + "x" * 191 for status in range(529, 519, -1)]
    assert [attempt.error for attempt in failure.recent_attempts] == expected_errors
    assert (failure.attempt_count, failure.last_error) == (30, expected_errors[0])
    assert failure.recent_attempts[0].failed_at == failure.last_failed_at
    assert failure.recent_attempts[0].failed_at > failure.recent_attempts[1].failed_at
    assert format_webhook_page(page).count("HTTP 5") == 10
