"""The reply matcher as a pure function, with no Hub, clock or database."""

import random
from copy import copy
from typing import get_args

import msgspec
import pytest

from bridge.backends.hub.records import HubAgent, HubMessage
from bridge.backends.hub.replies import effects, events
from bridge.backends.hub.replies.checkpoints import create_state, restore_state, write_state
from bridge.backends.hub.replies.handover import create_checkpoint
from bridge.backends.hub.replies.match_state import TurnInputs
from bridge.backends.hub.replies.phase import PHASE_TABLE, Phase
from bridge.backends.hub.replies.state import HubSlotState, TurnCheckpoint
from bridge.backends.hub.replies.transition import can_interrupt, transition
from bridge.backends.hub.tags import split_tag
from bridge.config.snapshot import Replies
from bridge.protocol.model import Message, Part, Role

TAG, OTHER_TAG, USER_ID = "aaaaaaaa", "bbbbbbbb", "user-1"
SENT_AT = 10_000
FINAL_EFFECTS = (effects.CompleteTask, effects.RequestInput, effects.FailTask)
PREVIOUS_TURNS = {
    "none": HubSlotState("agent-1"),
    "tagged": HubSlotState("agent-1", "bob", USER_ID, "tag", SENT_AT, context_id="c0", turn_count=5),
    "unfinished": HubSlotState("agent-1", "bob", USER_ID, "", SENT_AT, OTHER_TAG, [USER_ID]),
}


def build_agent(activity="working", count=0, phase="running"):
    return HubAgent("agent-1", project_id="p", phase=phase, activity=activity, current_turns=count)


def build_inputs(previous, agent):
    message = Message(Role.USER, [Part("go")], "m1")
    return TurnInputs(TAG, SENT_AT, message, "alice", "c1", USER_ID, "helper", agent, previous, Replies())


def build_message_event(text, now, message_type="instruction", recipient_id=USER_ID):
    row = HubMessage(f"row-{now}", "agent-1", recipient_id=recipient_id, msg=text, type=message_type)
    return events.MessageRead(row, split_tag(text), now)


class Matcher:
    """Applies events, and collects their effects."""

    def __init__(self, previous="none", agent=None):
        inputs = build_inputs(PREVIOUS_TURNS[previous], agent or build_agent())
        checkpoint = create_checkpoint(TAG, inputs.previous, inputs.agent, 0, inputs.settings, SENT_AT)
        self.state, self.now, self.effects = create_state(checkpoint, inputs), SENT_AT, []
        self.apply_events(events.SendStarted(), events.SendAccepted(), events.PromptLocated(SENT_AT))

    def apply_events(self, *new_events):
        for event in new_events:
            self.state, new_effects = transition(self.state, event, self.now)
            self.effects += new_effects

    def run_poll(self, activity, count, *texts, after=1):
        self.now += after
        messages = [build_message_event(text, self.now) for text in texts]
        self.apply_events(
            events.AgentObserved(build_agent(activity, count)), *messages, events.PollCompleted()
        )

    def list_answers(self):
        return [
            effect.artifact.parts[0].text
            for effect in self.effects
            if isinstance(effect, effects.EmitArtifact)
        ]


def generate_event(generator, now):
    text = generator.choice((f"text {now}", f"text {now} " + "x" * 1000))
    suffix = generator.choice(
        ("", "", "", f"[a2a:{TAG}+]", f"[a2a:{TAG}]", f"[a2a:{TAG}?]", f"[a2a:{OTHER_TAG}]")
    )
    activity = generator.choice(
        ("", "working", "thinking", "idle", "blocked", "completed", "waiting_for_input")
    )
    common_events = (
        build_message_event(f"{text} {suffix}", now),
        events.AgentObserved(build_agent(activity, generator.randrange(4, 8))),
        events.PollCompleted(),
        events.DrainChecked(),
    )
    rare_events = (
        build_message_event(text, now, generator.choice(("input-needed", "assistant-reply"))),
        build_message_event(f"private {suffix}", now, recipient_id="user-2"),
        events.AgentObserved(
            generator.choice((None, build_agent("harness_error"), build_agent(phase="halted")))
        ),
        events.ChildrenObserved((build_agent(activity),)),
        events.InterruptChanged(generator.choice(("", "cccccccc"))),
        events.DeliveryFailed("lost"),
        events.MessagesMissed(),
        events.PollFailed(),
        events.TaskEnded(),
        events.TurnAborted("forbidden"),
    )
    return generator.choice(rare_events if generator.random() < 0.1 else common_events)


def iterate_random_transitions(seed):
    """Yield the state before, the event, the time, the state after and the effects of each step."""
    generator = random.Random(seed)
    for _ in range(150):
        state, now = Matcher(generator.choice(list(PREVIOUS_TURNS))).state, SENT_AT
        for _ in range(40):
            now += generator.choice((0.125, 0.125, 1, 4, 100))
            event, before = generate_event(generator, now), copy(state)
            after, new_effects = transition(state, event, now)
            assert state == before, "transition modified its argument"
            yield before, event, now, after, new_effects
            state = after
            if state.phase == "DONE":
                break


def test_every_phase_is_reachable_and_can_reach_done():
    assert set(PHASE_TABLE) == set(get_args(Phase))
    assert {phase for row in PHASE_TABLE.values() for phase in row.values()} == set(PHASE_TABLE) - {
        "PREPARING"
    }
    assert [phase for phase, row in PHASE_TABLE.items() if "DONE" not in row.values()] == [
        "PREPARING",
        "DONE",
    ]


@pytest.mark.parametrize("seed", range(3))
def test_invariants_hold_for_random_events(seed):
    phases = set()
    for before, event, now, after, new_effects in iterate_random_transitions(seed):
        phases.add(after.phase)
        assert transition(before, event, now) == (after, new_effects)
        assert "private" not in repr(new_effects)
        assert "[a2a:" not in repr(new_effects)
        final_count = sum(isinstance(effect, FINAL_EFFECTS) for effect in new_effects)
        if before.is_task_final or isinstance(event, events.TaskEnded | events.InterruptChanged):
            assert not final_count
            assert not any(isinstance(effect, effects.EmitStatus) for effect in new_effects)
        else:
            assert final_count == after.is_task_final
        assert after.is_task_final or after.phase != "DONE"
        assert before.attribution.kind != "EXCLUSIVE" or after.attribution.kind == "EXCLUSIVE"
        assert before.activity.kind != "FAILED" or after.activity.kind == "FAILED"
        if after.attribution.kind != "EXCLUSIVE":
            assert "text " not in repr(new_effects)
        if after.attribution.kind == "PREVIOUS_UNFINISHED" or after.ending.signal:
            assert not can_interrupt(after, now)
    assert phases == {"AWAITING_REPLY", "INTERRUPTING", "DRAINING", "DONE"}


def test_checkpoint_preserves_the_state_that_a_poll_cannot_recover():
    for _, _, _, state, _ in iterate_random_transitions(7):
        checkpoint = TurnCheckpoint(TAG, "agent-1", SENT_AT)
        write_state(state, checkpoint)
        stored = msgspec.json.decode(msgspec.json.encode(checkpoint), type=TurnCheckpoint)
        restored = restore_state(stored, state.inputs)
        assert (restored.attribution, restored.output.draft, restored.counter.base, restored.has_asked) == (
            state.attribution,
            state.output.draft,
            state.counter.base,
            state.has_asked,
        )
        assert state.phase in (restored.phase, "DONE")


@pytest.mark.parametrize(
    ("stored_fields", "expected"),
    [
        ({}, ("DELIVERY_UNKNOWN", "EXCLUSIVE")),
        ({"anchor": 1, "gap": 2}, ("AWAITING_REPLY", "TRAILING_WINDOW")),
        ({"anchor": 1, "gap": 2, "sure": True}, ("AWAITING_REPLY", "EXCLUSIVE")),
        ({"anchor": 1, "owed": OTHER_TAG}, ("AWAITING_REPLY", "PREVIOUS_UNFINISHED")),
        ({"anchor": 1, "interrupt_tag": OTHER_TAG}, ("INTERRUPTING", "EXCLUSIVE")),
        ({"closure": "tag", "closed_at": 2, "given": [["00", 0]], "copied": True}, ("DRAINING", "EXCLUSIVE")),
    ],
)
def test_checkpoint_of_an_earlier_release_is_converted(stored_fields, expected):
    stored = {"tag": TAG, "agent_id": "agent-1", "sent_at": SENT_AT, "stale_row_ids": ["r"], **stored_fields}
    inputs = build_inputs(PREVIOUS_TURNS["none"], build_agent())
    state = restore_state(msgspec.convert(stored, TurnCheckpoint), inputs)
    assert (state.phase, state.attribution.kind) == expected


def test_increment_in_the_same_poll_as_the_first_message_is_the_previous_turns():
    matcher = Matcher("tagged")
    matcher.run_poll("thinking", 4, after=11)
    matcher.run_poll("working", 5, "progress")
    matcher.run_poll("working", 5)
    assert matcher.state.phase == "AWAITING_REPLY"
    matcher.run_poll("working", 6, "result")
    assert (matcher.state.phase, matcher.list_answers()) == ("DONE", ["progress\nresult"])


def test_prompt_that_joins_the_previous_turn_ends_with_its_one_increment():
    matcher = Matcher("tagged")
    matcher.run_poll("thinking", 4, "result", after=11)
    matcher.run_poll("thinking", 4)
    matcher.run_poll("working", 5)
    assert matcher.list_answers() == ["result"]


def test_increment_that_precedes_the_activity_report_is_not_lost():
    matcher = Matcher(agent=build_agent(count=4))
    matcher.run_poll("thinking", 4, "result")
    matcher.run_poll("thinking", 5)
    matcher.run_poll("thinking", 5, after=0.1)
    matcher.run_poll("working", 5, after=0.1)
    assert matcher.list_answers() == ["result"]


def test_another_users_turn_and_a_restart_do_not_end_the_turn():
    matcher = Matcher(agent=build_agent(count=4))
    matcher.run_poll("working", 5)
    matcher.run_poll("working", 5, "result")
    matcher.run_poll("working", 0)
    assert matcher.state.phase == "AWAITING_REPLY"
    matcher.run_poll("working", 1)
    assert matcher.list_answers() == ["result"]


def test_waiting_activity_from_before_the_prompt_is_not_a_question():
    matcher = Matcher()
    matcher.run_poll("waiting_for_input", 0)
    matcher.run_poll("working", 1, "result")
    assert matcher.list_answers() == ["result"]
