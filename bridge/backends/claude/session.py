"""Tracks the turns of an open Claude Code session, and correlates each with the task that started it."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from twisted.internet.defer import Deferred
from twisted.internet.interfaces import IReactorTime

from bridge.backends.claude.job import SERVER_STOPPED_MESSAGE, Job, TurnFailed
from bridge.backends.claude.relay import Relay
from bridge.claude_code.answer import ModelResponse
from bridge.protocol.model import JsonObject

# Claude Code wraps a prompt, so search for the backend's first line, which precedes the caller's text.
_TASK_LINE = re.compile(r"^A2A task ([\w-]+), from ", re.MULTILINE)
_USER_ORIGINS = ("composer", "bridge", "sdk")
_PROMPT_DROPPED_MESSAGE = (
    "Claude is answering an A2A caller, who would see what this adds to the answer. "
    "Send it again when that turn ends."
)


class Run:
    """The state that the session's events have reported for one task's prompt."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.agent_id: str | None = None
        self.turn_id: str | None = None
        # Why the latest turn ended. None before it starts and while it runs.
        self.reason: str | None = None
        self.responses: list[ModelResponse] = []
        # The streamed text of the model response in progress.
        self.chunks: list[str] = []
        # The message of a SubagentHandback call, which replaces the text of `responses`.
        self.handback: str | None = None
        self.report: str | None = None


class Session:
    def __init__(self, relay: Relay, clock: IReactorTime) -> None:
        self.relay = relay
        self.clock = clock
        self.main_turn: str | None = None
        # True after Claude Code rejects a task, as it does between the user's Esc and their next input.
        self.is_rejecting_tasks = False
        # Never pruned: an agent may resume after its task ends, and its report must not reach the user.
        self.task_agent_ids: set[str] = set()
        # The inbox and outbox of the inline task in `main_turn`. None during the user's own turn.
        self.inline_directories: tuple[Path, ...] | None = None
        # The value of `inline_directories` when each agent first started.
        self.inline_directories_by_agent: dict[str, tuple[Path, ...] | None] = {}
        self._child_agent_ids: set[str] = set()
        self._child_reports: dict[str, str | None] = {}
        self._delivered_agent_ids: set[str] = set()
        self._runs: dict[str, Run] = {}
        self._waiters: list[Deferred[None]] = []
        relay.closed.addCallback(lambda _: self.notify_waiters())
        relay.register_handler("turn.start", self._on_turn_start)
        relay.register_handler("turn.text", self._on_text)
        relay.register_handler("turn.response", self._on_response)
        relay.register_handler("turn.complete", self._on_turn_complete)
        relay.register_handler("agent.report", self._on_agent_report)
        relay.register_handler("prompt.submit", self._on_prompt_submit)

    @contextmanager
    def track_run(self, job: Job) -> Iterator[Run]:
        """Register a Run for `job`. Enter before sending the prompt: its turn may start before the reply."""
        run = self._runs[job.turn.task_id] = Run(job)
        try:
            yield run
        finally:
            del self._runs[job.turn.task_id]
            self.notify_waiters()

    @property
    def is_idle(self) -> bool:
        return self.main_turn is None and all(run.agent_id for run in self._runs.values())

    async def wait_for_child_report(self, agent_id: str) -> str | None:
        """Return the report of `agent_id`, a task's child agent, or None if it was already delivered."""
        if agent_id in self._delivered_agent_ids:
            return None
        self._child_agent_ids.add(agent_id)
        self._child_reports[agent_id] = None
        try:
            await self.wait_until(lambda: self._child_reports[agent_id] is not None)
            return self._child_reports[agent_id]
        finally:
            if self._child_reports.pop(agent_id) is None:
                self.relay.send_notification("agent.stop", agentId=agent_id)

    async def wait_until(self, condition: Callable[[], object]) -> None:
        """Wait until `condition` is true. It is evaluated after each event and `notify_waiters` call."""
        while not condition():
            if self.relay.closed.called:
                raise TurnFailed(SERVER_STOPPED_MESSAGE)
            waiter: Deferred[None] = Deferred()
            self._waiters.append(waiter)
            try:
                await waiter
            finally:
                self._waiters.remove(waiter)

    def notify_waiters(self) -> None:
        for waiter in list(self._waiters):
            if not waiter.called:
                waiter.callback(None)

    def _find_run_by_turn(self, turn_id: str | None) -> Run | None:
        return next((run for run in self._runs.values() if turn_id and run.turn_id == turn_id), None)

    def find_run_by_agent(self, agent_id: str | None) -> Run | None:
        return next((run for run in self._runs.values() if agent_id and run.agent_id == agent_id), None)

    def _on_turn_start(self, event: JsonObject) -> None:
        agent_id = event.get("agentId")
        if agent_id is None:
            self.main_turn, self.inline_directories = event["turnId"], None
        else:
            self.inline_directories_by_agent.setdefault(agent_id, self.inline_directories)
        match = _TASK_LINE.search(event["text"])
        named_run = self._runs.get(match[1]) if match else None
        if run := named_run if named_run and named_run.turn_id is None else self.find_run_by_agent(agent_id):
            run.turn_id, run.agent_id, run.reason = event["turnId"], agent_id, None
            self.is_rejecting_tasks = False
            if agent_id:
                self.task_agent_ids.add(agent_id)
            else:
                self.inline_directories = (run.job.inbox, run.job.outbox)
        self.notify_waiters()

    def _on_text(self, event: JsonObject) -> None:
        if run := self._find_run_by_turn(event["turnId"]):
            run.chunks.append(event["text"])
            run.job.on_text(event["text"])

    def _on_response(self, event: JsonObject) -> None:
        if run := self._find_run_by_turn(event["turnId"]):
            streamed_text, run.chunks = "".join(run.chunks), []
            # event["text"] lacks the whitespace around each text block, and the chunks repeat after a retry.
            is_same_text = "".join(streamed_text.split()) == "".join(event["text"].split())
            text = streamed_text if is_same_text else event["text"]
            run.responses.append(
                ModelResponse(text, event["stopReason"], event["hasToolCalls"], event["hasStopEvent"])
            )

    def _on_turn_complete(self, event: JsonObject) -> None:
        if event["turnId"] == self.main_turn:
            self.main_turn = self.inline_directories = None
        if run := self._find_run_by_turn(event["turnId"]) or self.find_run_by_agent(event.get("agentId")):
            # A report that precedes turn.complete came from SubagentHandback, and is the answer.
            run.reason, run.handback = event["reason"], run.report
        self.notify_waiters()

    def _on_agent_report(self, event: JsonObject) -> JsonObject | None:
        agent_id = event["agentId"]
        if agent_id not in self.task_agent_ids and agent_id not in self._child_agent_ids:
            self._delivered_agent_ids.add(agent_id)
            return None
        if agent_id in self._child_reports:
            self._child_reports[agent_id] = event["text"]
        elif run := self.find_run_by_agent(agent_id):
            run.report = event["text"]
        self.notify_waiters()
        return {"consumed": "it is for an A2A caller"}

    def _on_prompt_submit(self, event: JsonObject) -> JsonObject | None:
        if event["origin"] not in _USER_ORIGINS:
            return None
        self.is_rejecting_tasks = False
        return {"drop": _PROMPT_DROPPED_MESSAGE} if self._find_run_by_turn(event.get("turnId")) else None
