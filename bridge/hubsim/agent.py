"""A simulated agent: its API record, its lifecycle and its outgoing messages."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

from bridge.hubsim.message_index import History
from bridge.hubsim.records import Json, Project, User, format_timestamp
from bridge.hubsim.scripts import echo_prompt, ignore_prompt
from bridge.hubsim.stream import MessageStream
from bridge.hubsim.terminal import Terminal
from bridge.hubsim.turn import Prompt, Script
lazy from bridge.hubsim.hub import Hub

MAX_RECORDED_PROMPTS = 1000
STICKY_ACTIVITIES = frozenset(
    {"waiting_for_input", "blocked", "completed", "limits_exceeded", "harness_error"}
)
LAUNCH_PHASES = ("provisioning", "cloning", "starting")
LAUNCH_TIMEOUT = 300

_NOTIFICATION_TEXTS = {
    "COMPLETED": "has reached a state of COMPLETED",
    "ERROR": "has reached a state of ERROR",
    "LIMITS_EXCEEDED": "has reached a state of LIMITS_EXCEEDED",
    "WAITING_FOR_INPUT": "is WAITING_FOR_INPUT",
    "STALLED": "has STALLED",
}


@dataclass(slots=True, kw_only=True)
class Template:
    """How agents created through the API behave."""

    script: Script = echo_prompt
    launch_seconds: float = 0.0  # duration of an asynchronous launch
    launch_error: str = ""
    max_turns: int = 0


@dataclass(eq=False, kw_only=True)
class SimulatedAgent:
    """Every setting may be changed while the agent runs."""

    hub: Hub = field(repr=False)
    id: str
    slug: str
    project: Project
    owner: User
    script: Script = echo_prompt
    on_interrupt: Script = ignore_prompt
    shared: bool = False  # older Hubs let only the owner and admins send, unless a policy says otherwise
    sends_end_of_turn: bool = True  # only some harnesses report a turn's last text
    template: str = "default"
    labels: dict[str, str] = field(default_factory=dict)
    annotations: dict[str, str] = field(default_factory=dict)
    workspace: dict[str, bytes] = field(default_factory=dict)  # attachable file contents, by path
    parent: SimulatedAgent | None = None  # the agent that started this one
    phase: str = "running"
    task_summary: str = ""
    inline_max_turns: int = 0  # from the create request or the project; the only limit in the agent's record
    inherited_max_turns: int = 0  # from the template or the Hub's default

    def __post_init__(self) -> None:
        self.activity = self.hub.profile.idle_activity if self.phase == "running" else ""
        self.message = ""
        self.created = format_timestamp(self.hub.clock.seconds())
        self.launch: Json | None = None
        self.prompts: deque[Prompt] = deque(maxlen=MAX_RECORDED_PROMPTS)
        self.prompt_count = 0
        self.current_turns = 0
        self.history = History()
        self.streams: list[MessageStream] = []
        self.subscribers: dict[str, str] = {}  # user id -> the status last notified
        self.terminal = Terminal(self)

    @property
    def max_turns(self) -> int:
        return self.inline_max_turns or self.inherited_max_turns

    def receive_prompt(self, prompt: Prompt) -> None:
        if self.phase == "running":
            self.prompts.append(prompt)
            self.prompt_count += 1
            self.terminal.enqueue_prompt(prompt)

    def send_message(
        self, to: User | str, text: str, *, type: str = "instruction", attachments: Sequence[str] = ()
    ) -> None:
        """Send `text` to user `to`, split at `max_reply_characters`. Needs no running turn."""
        if self.activity == "waiting_for_input" and type == "instruction":
            self.report_activity("idle")  # the tool call that sends the message clears it
        limit = self.hub.profile.max_reply_characters
        while limit and len(text) > limit:
            # Send the shortest chunk first, so that the tag at the end of `text` is never split.
            split_index = len(text) % limit or limit
            self.hub.send_to_user(self, to, text[:split_index], type)
            text = text[split_index:]
        self.hub.send_to_user(self, to, text, type, attachments)

    def report_activity(self, activity: str, detail: str = "") -> None:
        self.activity = self.hub.profile.idle_activity if activity == "idle" else activity
        if activity == "completed":
            self.task_summary = detail
        else:
            self.message = detail
        self._notify_subscribers(activity.upper(), detail)

    def finish_turn(self, final_text: str) -> None:
        if final_text and self.sends_end_of_turn and self.hub.profile.sends_end_of_turn_to_owner:
            self.send_message(self.owner, final_text, type="assistant-reply")
        is_declared_idle = self.activity == "idle" and self.hub.profile.idle_activity != "idle"
        if self.activity not in STICKY_ACTIVITIES and not is_declared_idle:
            self.report_activity("idle", "Ready")
        if self.max_turns:
            self.current_turns += 1

    def start(self) -> None:
        self.phase, self.current_turns = "running", 0
        self.report_activity("idle")

    def stop(self, phase: str = "stopped") -> None:
        """Set `phase` and reset the terminal. `activity` is unchanged, as on a real Hub."""
        self.phase = phase
        self.terminal.reset()

    def simulate_crash(self, reason: str = "the agent crashed") -> None:
        self.stop("error")
        self.message = reason
        self._notify_subscribers("ERROR", reason)

    def advance_launch(self, template: Template, step: int = 0) -> None:
        """Enter LAUNCH_PHASES[step]. End the launch if `phase` was changed since the previous step."""
        if step == 0:
            self.launch = {"id": self.hub.generate_id(), "active": True, "remainingSeconds": LAUNCH_TIMEOUT}
        assert self.launch is not None
        if step and self.phase != LAUNCH_PHASES[step - 1]:
            self.launch.update(active=False, endReason="superseded")
        elif step < len(LAUNCH_PHASES):
            self.phase = self.launch["step"] = LAUNCH_PHASES[step]
            self.activity = ""
            step_delay = template.launch_seconds / len(LAUNCH_PHASES)
            self.hub.clock.callLater(step_delay, self.advance_launch, template, step + 1)
        elif template.launch_error:
            self.launch.update(active=False, endReason="failed", error=template.launch_error)
            self.simulate_crash(template.launch_error)
        else:
            self.launch.update(active=False, endReason="succeeded")
            self.start()

    def list_ancestor_ids(self) -> list[str]:
        return [*self.parent.list_ancestor_ids(), self.parent.id] if self.parent else [self.owner.id]

    def to_json(self) -> Json:
        record = {
            "id": self.id,
            "slug": self.slug,
            "name": self.slug,
            "template": self.template,
            **self.hub.build_project_fields(self.project),
            "ownerId": self.owner.id,
            "created": self.created,
            "labels": dict(self.labels),
            "annotations": dict(self.annotations),
            "phase": self.phase,
            "activity": self.activity,
            "currentTurns": self.current_turns,
            "ancestry": self.list_ancestor_ids(),
            "taskSummary": self.task_summary,
            "message": self.message,
            "launch": self.launch and dict(self.launch),
            "appliedConfig": self.inline_max_turns and {"inlineConfig": {"max_turns": self.inline_max_turns}},
        }
        return {key: value for key, value in record.items() if value}

    def _notify_subscribers(self, status: str, detail: str) -> None:
        if status not in _NOTIFICATION_TEXTS:
            return
        text = f"{self.slug} {_NOTIFICATION_TEXTS[status]}" + (f": {detail}" if detail else "")
        for user_id, last_status in list(self.subscribers.items()):
            if status != last_status:
                self.subscribers[user_id] = status
                self.hub.notify_user(self, user_id, status, text)
