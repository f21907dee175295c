"""The writer's cost per task does not grow with the backlog, as measured by the database's own counters."""

import pytest
from twisted.internet.defer import Deferred, DeferredList

from bridge.protocol.errors import LimitExceeded
from bridge.protocol.model import PushConfig, TaskState
from bridge.protocol.requests import ListTasksRequest
from bridge.store import outbox, queue, replicas, retention, rows
from bridge.store.active_tasks import SENDS_PER_COUNT
from bridge.store.turn_request import TurnRequest
from tests.support.core import AGENT, ALICE, BOB, SNAPSHOT, build_send_request, get_text

BACKLOG = 5000
WEBHOOK = PushConfig("https://hook.test/")


@pytest.fixture
def environment(new_environment, tmp_path):
    return new_environment(str(tmp_path / "state.db"))


def count_vm_steps(bridge, action):
    steps = []
    connection = bridge.environment.get_result(bridge.core.db.write(lambda txn: txn._connection))
    connection.set_progress_handler(lambda: steps.append(None), 10)
    action()
    connection.set_progress_handler(None, 0)
    return len(steps) * 10


def fill_table(bridge, table, columns):
    numbers = f"WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < {BACKLOG})"
    sql = f"{numbers} INSERT INTO {table} SELECT {columns} FROM n"
    bridge.environment.get_result(bridge.core.db.write(lambda txn: txn.execute(sql)))


def fill_queue(bridge, owner):
    bridge.send_message(caller=BOB)
    fill_table(
        bridge, "bridge_queue", f"i, 'demo/echo', '{owner}', i, 1, x'', NULL, 0, '', 'demo/echo', NULL"
    )
    bridge.environment.get_result(
        bridge.core.db.write(lambda txn: txn.execute(f"UPDATE bridge_lanes SET waiting = {BACKLOG}"))
    )


def send_rejected_messages(bridge, count):
    sends = [
        bridge.service.send_message(bridge.core.config.current, ALICE, AGENT, build_send_request("hi"), "1.0")
        for _ in range(count)
    ]
    outcomes = bridge.environment.get_result(
        DeferredList(list(map(Deferred.fromCoroutine, sends)), consumeErrors=True)
    )
    assert all(failure.check(LimitExceeded) for _, failure in outcomes)


def test_rejection_does_not_scan_the_queue(bridge):
    fill_queue(bridge, "key:bob")
    bridge.update_config("limits", concurrent_tasks=1)
    assert count_vm_steps(bridge, lambda: send_rejected_messages(bridge, 1)) < BACKLOG


def test_a_caller_far_from_its_limit_never_has_its_queue_counted(bridge):
    fill_queue(bridge, "key:alice")
    bridge.update_config("limits", queued_per_agent=0)
    assert max(count_vm_steps(bridge, bridge.send_message) for _ in range(SENDS_PER_COUNT + 1)) < BACKLOG


def test_concurrent_rejections_share_one_count_query(bridge):
    fill_queue(bridge, "key:alice")
    bridge.update_config("limits", tasks_per_caller=BACKLOG)
    assert count_vm_steps(bridge, lambda: send_rejected_messages(bridge, 20)) < 2 * count_vm_steps(
        bridge, lambda: send_rejected_messages(bridge, 1)
    )


def test_webhook_claim_does_not_scan_leased_rows(environment, bridge):
    db = bridge.core.db
    fill_table(bridge, "bridge_webhooks", f"i, 'id', '1.0', x'', '', 0, 0, 1, '{db.replica}'")
    bridge.send_message(webhook=WEBHOOK)
    claimed = []
    assert (
        count_vm_steps(
            bridge, lambda: claimed.extend(environment.get_result(db.write(outbox.claim_due_webhooks)))
        )
        < BACKLOG
    )
    assert len(claimed) == 1


def test_new_task_does_not_scan_finished_tasks(environment, bridge):
    now, db = int(environment.clock.seconds() * 1000), bridge.core.db
    fill_table(
        bridge,
        "bridge_tasks",
        "'f' || i, 'key:alice', 'demo/echo', 'c', 'demo/echo', 'TASK_STATE_COMPLETED', "
        f"{now}, 0, 0, 0, '', 0",
    )

    def run_task_lifecycle():
        bridge.send_message(context_id="c", message_id="m", webhook=WEBHOOK)
        bridge.finish_turn()
        environment.get_result(db.write(retention.purge_tasks, 60_000))
        environment.get_result(db.write(replicas.write_heartbeat, 10_000, 10_000, True))

    assert count_vm_steps(bridge, run_task_lifecycle) < BACKLOG


def test_heartbeat_and_limit_check_do_not_scan_idle_slots(environment, bridge):
    fill_table(bridge, "bridge_lanes (name, phase, since, memory)", "i, 'free', 0, x''")

    def run_heartbeat():
        bridge.send_message()
        environment.get_result(bridge.core.db.write(replicas.write_heartbeat, 10_000, 10_000, True))

    assert count_vm_steps(bridge, run_heartbeat) < BACKLOG


def test_list_tasks_counts_only_for_the_first_page(environment, bridge):
    for _ in range(3):
        bridge.send_message()
    fill_table(
        bridge, "bridge_tasks", "i, 'key:alice', 'demo/echo', 'c', '', 'TASK_STATE_FAILED', 1, 0, 0, 0, '', 0"
    )
    pages = []

    def list_next_page(**filters):
        request = ListTasksRequest(
            page_size=1, page_token=pages[-1].next_page_token if pages else "", **filters
        )
        pages.append(environment.get_result(bridge.service.list_tasks(SNAPSHOT, ALICE, AGENT, request)))

    assert count_vm_steps(bridge, list_next_page) > BACKLOG > count_vm_steps(bridge, list_next_page)
    list_next_page(status=TaskState.SUBMITTED)
    assert [page.total_size for page in pages] == [BACKLOG + 3, BACKLOG + 3, 2]


def test_list_tasks_reads_no_artifact_events(environment, bridge):
    task = bridge.send_message()
    fill_table(bridge, "bridge_events", f"'{task.id}', 10 + i, 'artifactUpdate', 0, 0, x''")
    listing = bridge.service.list_tasks(bridge.core.config.current, ALICE, AGENT, ListTasksRequest())
    assert count_vm_steps(bridge, lambda: environment.get_result(listing)) < BACKLOG


@pytest.mark.parametrize("history_length", [0, 1])
def test_history_length_bounds_the_events_that_are_read(environment, bridge, history_length):
    task = bridge.send_message()
    # The empty bodies cannot be decoded.
    fill_table(bridge, "bridge_events", f"'{task.id}', 10 + i, 'statusUpdate', 0, 1, x''")
    sql = "UPDATE bridge_tasks SET last_seq = ?"
    environment.get_result(bridge.core.db.write(lambda txn: txn.execute(sql, 10 + BACKLOG)))
    for text in ("previous", "latest"):
        bridge.turns[0].emit_status(text)
    environment.clock.advance(0)
    request = ListTasksRequest(history_length=history_length)
    listing = bridge.service.list_tasks(SNAPSHOT, ALICE, AGENT, request)
    assert count_vm_steps(bridge, lambda: environment.get_result(listing)) < BACKLOG
    history = bridge.get_task(task, history_length=history_length).history
    assert list(map(get_text, history)) == ["previous"] * history_length


def test_postgres_does_not_scan_a_queue_that_was_empty_when_last_analysed(new_environment, postgres):
    environment = new_environment(postgres.create_database())
    bridge = environment.start_replica()
    for _ in range(2):
        bridge.send_message()
    bridge.finish_turn()
    environment.get_result(bridge.core.db.read(lambda txn: txn.execute("VACUUM ANALYZE")))

    def count_scanned_rows(txn):
        sql = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'bridge_queue'"
        [(before,)] = txn.fetch_all(sql)
        for number in range(100):
            queue.enqueue_turn(
                txn, rows.get_slot(txn, "lane"), None, TurnRequest(str(number), "", AGENT, ALICE), None
            )
        return txn.fetch_all(sql)[0][0] - before

    assert environment.get_result(bridge.core.db.write(count_scanned_rows)) == 0


def test_unused_slots_are_purged_when_retention_is_disabled(environment, bridge):
    bridge.update_config("state", retention=0)
    bridge.send_message()
    bridge.finish_turn()
    environment.advance_clock(61)
    assert bridge.query_rows("SELECT count(*) FROM bridge_lanes") == [(0,)]


def test_short_retention_preserves_slot_state(environment, bridge):
    bridge.update_config("state", retention=10)
    bridge.send_message()
    bridge.turns[0].slot_state = "an answer is owed"
    bridge.finish_turn()
    environment.advance_clock(61)
    bridge.send_message()
    assert bridge.turns[1].slot_state == "an answer is owed"
