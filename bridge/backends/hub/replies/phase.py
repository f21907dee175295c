"""The turn's state machine."""

from typing import Literal

Phase = Literal[
    "PREPARING", "SENDING", "DELIVERY_UNKNOWN", "AWAITING_REPLY", "INTERRUPTING", "DRAINING", "DONE"
]
PhaseTrigger = Literal[
    "send_started", "delivered", "send_uncertain", "interrupted", "interrupt_rejected", "replied", "released"
]

_OPEN: dict[PhaseTrigger, Phase] = {"replied": "DRAINING", "released": "DONE"}
# A trigger that a row lacks leaves the phase unchanged.
PHASE_TABLE: dict[Phase, dict[PhaseTrigger, Phase]] = {
    "PREPARING": {"send_started": "SENDING"},
    "SENDING": {"delivered": "AWAITING_REPLY", "send_uncertain": "DELIVERY_UNKNOWN", **_OPEN},
    "DELIVERY_UNKNOWN": {"delivered": "AWAITING_REPLY", "interrupted": "INTERRUPTING", **_OPEN},
    "AWAITING_REPLY": {"interrupted": "INTERRUPTING", **_OPEN},
    "INTERRUPTING": {"interrupt_rejected": "AWAITING_REPLY", **_OPEN},
    "DRAINING": {"released": "DONE"},
    "DONE": {},
}


def advance_phase(phase: Phase, trigger: PhaseTrigger) -> Phase:
    return PHASE_TABLE[phase].get(trigger, phase)
