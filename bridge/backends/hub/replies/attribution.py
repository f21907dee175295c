"""The state machine that says whether an untagged message can belong to the slot's previous turn."""

from typing import Literal

from msgspec import Struct

AttributionKind = Literal["PREVIOUS_UNFINISHED", "TRAILING_WINDOW", "EXCLUSIVE"]
AttributionTrigger = Literal["previous_replied", "previous_ended", "own_message"]

# A trigger that a row lacks leaves the state unchanged. Several turns can be unfinished, so the end of one
# does not leave PREVIOUS_UNFINISHED.
ATTRIBUTION_TABLE: dict[AttributionKind, dict[AttributionTrigger, AttributionKind]] = {
    "PREVIOUS_UNFINISHED": {"previous_replied": "TRAILING_WINDOW", "own_message": "EXCLUSIVE"},
    "TRAILING_WINDOW": {"previous_ended": "EXCLUSIVE", "own_message": "EXCLUSIVE"},
    "EXCLUSIVE": {},
}


class Attribution(Struct, frozen=True, gc=False):
    kind: AttributionKind = "EXCLUSIVE"
    # In PREVIOUS_UNFINISHED: the tag of the unfinished turn.
    tag: str = ""
    # In TRAILING_WINDOW: the end of the window, in seconds after this turn's prompt.
    until: float = 0


EXCLUSIVE = Attribution()


def advance_attribution(
    attribution: Attribution, trigger: AttributionTrigger, until: float = 0
) -> Attribution:
    kind = ATTRIBUTION_TABLE[attribution.kind].get(trigger)
    if kind is None:
        return attribution
    return Attribution(kind, until=until) if kind == "TRAILING_WINDOW" and until > 0 else EXCLUSIVE


def is_exclusive_at(attribution: Attribution, seconds_after_prompt: float) -> bool:
    if attribution.kind == "TRAILING_WINDOW":
        return seconds_after_prompt >= attribution.until
    return attribution.kind == "EXCLUSIVE"
