"""The state machine of the agent's activity, which is derived from its Hub record."""

from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from bridge.backends.hub.records import LAUNCH_PHASES, HubAgent, parse_timestamp

# Seconds to wait for the prompt to clear an unavailable activity before the turn fails.
UNAVAILABLE_TIMEOUT = 4
# Polls that fail for this many seconds indicate an outage, in which the agent cannot report its activity.
POLL_OUTAGE_THRESHOLD = 5

ActivityKind = Literal["UNKNOWN", "BUSY", "IDLE", "BLOCKED", "FAILED"]

BUSY_ACTIVITIES = frozenset({"thinking", "executing"})
HARNESS_ERROR = "harness_error"
# The next state by the record's `activity`, from any state but FAILED. Any other activity leads to IDLE.
ACTIVITY_TABLE: dict[str, ActivityKind] = {
    "": "UNKNOWN",
    "initializing": "UNKNOWN",
    "blocked": "BLOCKED",
    **dict.fromkeys(BUSY_ACTIVITIES, "BUSY"),
}
_UNAVAILABLE_ACTIVITIES = {
    "limits_exceeded": "has exceeded its limits",
    "offline": "is offline",
    "crashed": "crashed",
}


class Activity(Struct, frozen=True, gc=False):
    """Activities are sticky and agent-wide, so only a change is evidence about the current turn."""

    kind: ActivityKind = "UNKNOWN"
    # The time of the last change, message or outage.
    since: float = 0
    name: str = ""
    # The record's message or, for `completed`, its summary. In FAILED, the reason.
    detail: str = ""
    # The fields of the last record, which are compared with the next.
    status: tuple[str, ...] | None = None
    initial_summary: str = ""
    # False if the activity was reported before the prompt was stored.
    is_fresh: bool = True
    # The activity is known to have been reported during this turn.
    is_new: bool = False
    # When the agent was last observed to be active, or 0.
    last_active_at: float = 0
    first_poll_failure_at: float | None = None


def get_phase_failure(name: str, agent: HubAgent | None) -> str:
    """Return why `agent` cannot reply, or an empty string if it is running or launching."""
    if agent is None:
        return f"The agent {name} was deleted"
    if agent.phase == "running" or agent.phase in LAUNCH_PHASES:
        return ""
    if agent.phase == "error":
        cause = (agent.launch and agent.launch.error) or agent.message
        return f"The agent {name} failed" + (f": {cause}" if cause else "")
    return f"The agent {name} is {agent.phase}"


def get_inactive_state(agent: HubAgent) -> str:
    """Return the state that operators see for an `agent` that cannot work now, or an empty string."""
    if agent.phase != "running":
        return "crashed" if agent.phase == "error" else agent.phase
    return agent.activity.replace("_", " ") if agent.activity in _UNAVAILABLE_ACTIVITIES else ""


def get_activity_failure(name: str, agent: HubAgent) -> str:
    """Return a clause that says why the running `agent` cannot work, or an empty string."""
    return (
        f"the agent {name} {_UNAVAILABLE_ACTIVITIES[agent.activity]}"
        if agent.activity in _UNAVAILABLE_ACTIVITIES
        else ""
    )


def is_idle(agent: HubAgent) -> bool:
    """Whether `agent` is idle now. Agents are also idle between the steps of one turn."""
    return agent.activity not in ACTIVITY_TABLE


def is_finished_activity(name: str, agent: HubAgent) -> bool:
    """Before generation 3, `idle` is also reported between the steps of a turn."""
    return name == "completed" or (name == "idle" and agent.is_on_newer_hub)


def get_status(agent: HubAgent) -> tuple[str, ...]:
    return agent.activity, agent.last_activity_event, agent.message, agent.task_summary


def advance_activity(
    previous: Activity,
    agent_name: str,
    agent: HubAgent | None,
    prompt_created_at: float | None,
    now: float,
    *,
    is_exclusive: bool,
) -> Activity:
    """`is_exclusive` is False while the record can still describe the previous turn."""
    if previous.kind == "FAILED":
        return previous
    if agent is None:
        return replace(previous, kind="FAILED", detail=get_phase_failure(agent_name, None))
    status, reported_at = get_status(agent), parse_timestamp(agent.last_activity_event)
    kind, is_first = ACTIVITY_TABLE.get(agent.activity, "IDLE"), previous.status is None
    has_changed = not is_first and status != previous.status and agent.activity != "stalled"
    follows_prompt = bool(prompt_created_at and reported_at >= prompt_created_at)
    is_active = has_changed or kind == "BUSY" or (follows_prompt and not previous.last_active_at)
    since = now if has_changed or is_first else previous.since
    is_new = is_exclusive and (has_changed or (follows_prompt and is_first))
    initial_summary = agent.task_summary if is_first else previous.initial_summary
    detail = agent.message
    if agent.activity == "completed":
        # The Hub retains the previous `task_summary`, which can describe another caller's task.
        detail = agent.task_summary if agent.task_summary != initial_summary else ""
    if failure := _get_failure(agent_name, agent, is_new, now - since):
        kind, detail = "FAILED", failure
    return Activity(
        kind,
        since,
        agent.activity,
        detail,
        status,
        initial_summary,
        is_fresh=not reported_at or prompt_created_at is None or follows_prompt,
        is_new=is_new,
        last_active_at=now if is_active else previous.last_active_at,
    )


def record_poll_failure(activity: Activity, now: float) -> Activity:
    if activity.first_poll_failure_at is None:
        return replace(activity, first_poll_failure_at=now)
    is_outage = now - activity.first_poll_failure_at >= POLL_OUTAGE_THRESHOLD
    return replace(activity, since=now) if is_outage else activity


def has_lasted(activity: Activity, kind: ActivityKind, seconds: float, now: float) -> bool:
    return activity.kind == kind and now - activity.since >= seconds


def _get_failure(agent_name: str, agent: HubAgent, is_new: bool, unchanged_seconds: float) -> str:
    if failure := get_phase_failure(agent_name, agent):
        return failure
    has_persisted = unchanged_seconds >= UNAVAILABLE_TIMEOUT
    if agent.activity == HARNESS_ERROR and (is_new or has_persisted):
        return f"The harness of the agent {agent_name} failed" + (
            f": {agent.message}" if agent.message else ""
        )
    if agent.activity in _UNAVAILABLE_ACTIVITIES and has_persisted:
        return f"The agent {agent_name} {_UNAVAILABLE_ACTIVITIES[agent.activity]}"
    return ""
