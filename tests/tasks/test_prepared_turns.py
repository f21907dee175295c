"""A checkpoint that is committed with the claim remains only if its turn has started."""

from types import SimpleNamespace

import pytest
from msgspec.structs import replace
from twisted.internet.defer import Deferred
from twisted.logger import capturedLogs

from bridge.protocol.model import TaskState
from bridge.store import lifecycle, rows, slots
from bridge.store.errors import StoreUnavailable
from bridge.store.tasks import TaskKey
from bridge.store.transaction import Transaction
from bridge.tasks.turn import StopReason
from tests.support.core import AGENT, ALICE, ScriptedBackend, build_send_request, get_text

LEASE_TTL = 10


@pytest.fixture(autouse=True)
def prepare_every_turn(monkeypatch):
    def prepare_turn(self, claim, caller):
        return SimpleNamespace(checkpoint=get_text(claim.message), caller=caller)

    monkeypatch.setattr(ScriptedBackend, "prepare_turn", prepare_turn)


def start_send(bridge, text):
    request = build_send_request(text, wait=False)
    return Deferred.fromCoroutine(
        bridge.service.send_message(bridge.core.config.current, ALICE, AGENT, request, "1.0")
    )


def call_after_next_commit(monkeypatch, callback):
    flush = Transaction.flush

    def flush_and_call(txn, statements=()):
        cursors = flush(txn, statements)
        if ("COMMIT", ()) in statements:
            monkeypatch.setattr(Transaction, "flush", flush)
            callback()
        return cursors

    monkeypatch.setattr(Transaction, "flush", flush_and_call)


def lose_acknowledgement():
    raise StoreUnavailable("the connection was reset")


def read_checkpoint(bridge):
    [(checkpoint,)] = bridge.query_rows("SELECT note FROM bridge_lanes")
    return checkpoint


def test_new_and_queued_turns_start_with_a_stored_checkpoint(bridge):
    bridge.send_message("first", replace(ALICE, forwarded_token="scion_pat_x"))
    bridge.send_message("second")
    assert (bridge.turns[0].checkpoint, read_checkpoint(bridge)) == ("first", b'"first"')
    assert bridge.turns[0].prepared.caller.forwarded_token == "scion_pat_x"
    bridge.finish_turn()
    assert (bridge.turns[1].checkpoint, read_checkpoint(bridge)) == ("second", b'"second"')


def test_started_turn_resumes_with_its_checkpoint_and_is_not_prepared_again(environment, bridge):
    bridge.send_message("sent")
    bridge.simulate_crash()
    bridge = environment.start_replica()
    environment.advance_clock(LEASE_TTL + 4)
    assert [(turn.checkpoint, turn.prepared) for turn in bridge.turns] == [("sent", None)]


def test_turn_whose_claim_was_not_acknowledged_resumes_unsent(environment, bridge, monkeypatch):
    call_after_next_commit(monkeypatch, lose_acknowledgement)
    with pytest.raises(StoreUnavailable):
        bridge.send_message("unsent")
    assert (read_checkpoint(bridge), bridge.turns) == (b'"unsent"', [])
    environment.advance_clock(LEASE_TTL)
    assert ([turn.checkpoint for turn in bridge.turns], read_checkpoint(bridge)) == ([None], None)


def test_started_turn_keeps_its_checkpoint_if_its_takeover_was_not_acknowledged(
    environment, bridge, monkeypatch
):
    bridge.send_message("sent")
    environment.get_result(
        bridge.core.db.write(lambda txn: txn.execute("UPDATE bridge_lanes SET holder = 'x', lease = 'x'"))
    )
    call_after_next_commit(monkeypatch, lose_acknowledgement)
    environment.advance_clock(LEASE_TTL)
    assert [(turn.is_resumed, turn.checkpoint) for turn in bridge.turns] == [(False, "sent"), (True, "sent")]


@pytest.mark.parametrize("is_committed", [False, True])
def test_turn_claimed_during_shutdown_resumes_unsent(environment, bridge, monkeypatch, is_committed):
    stops = []

    def start_shutdown():
        stops.append(Deferred.fromCoroutine(bridge.service._scheduler.stop(1)))

    start_send(bridge, "unsent")
    if is_committed:
        call_after_next_commit(monkeypatch, start_shutdown)
    else:
        start_shutdown()
    environment.clock.advance(0)
    assert (stops[0].called, bridge.turns) == (True, [])
    bridge.simulate_crash()
    assert [(get_text(turn.message), turn.checkpoint) for turn in environment.start_replica().turns] == [
        ("unsent", None)
    ]


def test_shutdown_after_a_lost_acknowledgement_clears_the_checkpoint(environment, bridge, monkeypatch):
    call_after_next_commit(monkeypatch, lose_acknowledgement)
    with pytest.raises(StoreUnavailable):
        bridge.send_message("unsent")
    environment.get_result(bridge.service.stop())
    assert read_checkpoint(bridge) is None


def test_reclaim_that_is_rolled_back_with_a_heartbeat_is_repeated(environment, bridge, monkeypatch):
    call_after_next_commit(monkeypatch, lose_acknowledgement)
    with pytest.raises(StoreUnavailable):
        bridge.send_message("unsent")
    [(slot_key, lease)] = bridge.query_rows("SELECT name, lease FROM bridge_lanes")
    scheduler = bridge.service._scheduler
    Deferred.fromCoroutine(scheduler._reclaim_turns({slot_key: lease})).addErrback(lambda _: None)
    Deferred.fromCoroutine(scheduler._renew_leases())
    with pytest.raises(StoreUnavailable):
        environment.get_result(bridge.core.db.write(lambda txn: lose_acknowledgement()))
    environment.advance_clock(LEASE_TTL)
    assert [turn.checkpoint for turn in bridge.turns] == [None]
    assert not scheduler._preparer.has_unstarted_claims


def cancel_only_task(txn):
    [(task_id,)] = txn.fetch_all("SELECT id FROM bridge_tasks")
    lifecycle.cancel_task(txn, TaskKey(task_id, ALICE.id, str(AGENT)))


def record_initial_stop_reasons(bridge):
    stop_reasons = []

    async def record_stop_reason(turn):
        stop_reasons.append(turn.stop_reason)

    bridge.backend.script = record_stop_reason
    return stop_reasons


def test_turn_canceled_in_the_batch_of_its_claim_is_not_prepared(environment, bridge):
    start_send(bridge, "canceled")
    environment.get_result(bridge.core.db.write(cancel_only_task))
    assert ([turn.prepared for turn in bridge.turns], read_checkpoint(bridge)) == ([None], None)


def test_turn_canceled_later_in_a_bisected_batch_starts_as_canceled(environment, bridge):
    stop_reasons = record_initial_stop_reasons(bridge)
    start_send(bridge, "canceled")
    bridge.core.db.write(lambda txn: 1 / 0).addErrback(lambda _: None)
    environment.get_result(bridge.core.db.write(cancel_only_task))
    assert (bridge.turns[0].prepared.checkpoint, stop_reasons) == ("canceled", [StopReason.CANCELED])


def test_turn_starts_as_canceled_if_that_notification_precedes_its_claim(bridge, monkeypatch):
    stop_reasons, db = record_initial_stop_reasons(bridge), bridge.core.db

    def deliver_cancel():
        [(lease,)] = bridge.query_rows("SELECT lease FROM bridge_lanes")
        db._on_notifications([(slots.CANCELED, lease)])

    call_after_next_commit(monkeypatch, deliver_cancel)
    bridge.send_message()
    assert stop_reasons == [StopReason.CANCELED]


def test_late_claim_verifies_its_lease_before_the_backend_runs(environment, bridge, monkeypatch):
    def release_slot_later():
        environment.clock.rightNow += LEASE_TTL / 2
        bridge.core.db.write(lambda txn: slots.release_slot(txn, rows.get_slot(txn, f"scripted:{AGENT}")))

    call_after_next_commit(monkeypatch, release_slot_later)
    bridge.send_message()
    assert bridge.turns == []


def test_failed_preparation_is_logged_and_the_turn_runs_without_it(bridge, monkeypatch):
    monkeypatch.setattr(ScriptedBackend, "prepare_turn", lambda *_: SimpleNamespace(checkpoint=object()))
    with capturedLogs() as logs:
        assert bridge.send_message().status.state is TaskState.WORKING
    assert [line["log_failure"].type for line in logs] == [TypeError]
    assert (bridge.turns[0].prepared, read_checkpoint(bridge)) == (None, None)
