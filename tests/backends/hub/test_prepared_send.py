"""A turn that needs nothing before its send takes two transactions. Any other is unsent until it is ready."""

import msgspec
import pytest

from bridge.protocol.model import Part, TaskState
from bridge.store import rows, slots
from tests.support.core import ALICE, get_result, get_text
from tests.support.hub_environment import HELPER, HubEnvironment, make_token_caller


@pytest.fixture
def turn_updates(monkeypatch):
    updates, apply_turn_update = [], slots.apply_turn_update

    def record_update(txn, update):
        updates.append(update)
        return apply_turn_update(txn, update)

    monkeypatch.setattr(slots, "apply_turn_update", record_update)
    return updates


def read_checkpoint(environment):
    async def read_slot():
        return await environment.core.db.read(lambda txn: txn.fetch_one("SELECT note FROM bridge_lanes"))

    return environment.run_coroutine(read_slot())[0]


@pytest.fixture
def environment(make_environment, profile):
    return make_environment(profile, merge_window=0)


@pytest.mark.parametrize("uses_token", [False, True])
def test_consecutive_turns_write_no_separate_checkpoint(environment, turn_updates, uses_token):
    hub = environment.hub
    environment.push_project_ids()
    caller = make_token_caller(hub, hub.admin, environment.project) if uses_token else ALICE
    environment.send_and_wait("first", caller, context_id="c")
    assert [update.release for update in turn_updates] == [False, True]
    turn_updates.clear()
    handles = [environment.submit_task(text, caller, context_id="c") for text in ("new", "queued")]
    assert [get_text(handle.wait_for_result()) for handle in handles] == ["echo: new", "echo: queued"]
    assert [update.release for update in turn_updates] == [True, True]


@pytest.mark.parametrize("end_bridge", [HubEnvironment.kill_bridge, HubEnvironment.stop_bridge])
def test_prepared_turn_is_not_sent_again_after_a_restart(environment, end_bridge):
    environment.live_lag = 0.5
    environment.send_and_wait("first", context_id="c")
    handle = environment.submit_task("second", context_id="c")
    environment.clock.advance(environment.latency())
    end_bridge(environment)
    assert get_text(handle.wait_for_result()) == "echo: second"
    assert environment.hub.traffic.counts["send"] == 2


def test_prepared_turn_that_the_hub_did_not_receive_survives_a_crash(environment):
    environment.send_and_wait("first", context_id="c")
    environment.is_hub_down = True
    handle = environment.submit_task("second", context_id="c")
    environment.kill_bridge()
    environment.is_hub_down = False
    assert get_text(handle.wait_for_result()) == "echo: second"


def test_turn_that_uploads_a_file_has_no_checkpoint_meanwhile(newer_environment):
    environment = newer_environment
    environment.send_and_wait("first", context_id="c")
    environment.latency = lambda: 1
    handle = environment.submit_task("second", context_id="c", parts=[Part(raw=b"data", filename="a.txt")])
    assert read_checkpoint(environment) is None
    assert handle.wait_for_result().status.state is TaskState.COMPLETED


@pytest.mark.parametrize(
    "changes", [{"owed": "abcdefgh"}, {"replaced_at": 1}, {"agent_id": "other"}, {"closure": "sign"}], ids=str
)
def test_turn_is_not_prepared_if_the_previous_turn_requires_a_check(environment, turn_updates, changes):
    def update_slot_state(txn):
        slot = rows.get_slot(txn, f"hub:{HELPER}")
        slot.state = msgspec.json.encode(msgspec.json.decode(slot.state) | changes)
        rows.save_slot(txn, slot)

    environment.send_and_wait("first", context_id="c")
    get_result(environment.clock, environment.core.db.write(update_slot_state))
    turn_updates.clear()
    environment.send_and_wait("second", context_id="other" if "closure" in changes else "c")
    checkpoint_updates = [update for update in turn_updates if update.checkpoint]
    assert "anchor" not in msgspec.json.decode(checkpoint_updates[0].checkpoint)  # written before the send
