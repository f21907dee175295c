"""The three ways to run a task in an open session: inline, in a subagent and in a fork."""

from typing import Any

from bridge.backends.claude.job import DRAIN_TIMEOUT, Job, ModelFailed, TurnFailed
from bridge.backends.claude.options import TaskMode
from bridge.backends.claude.relay import RelayError
from bridge.backends.claude.session import Run, Session
from bridge.claude_code.answer import assemble_answer
from bridge.client.text import printable
from bridge.scheduling.coroutines import run_with_timeout

_NOT_STARTED_MESSAGE = "Claude Code did not start the task"
CONVERSATION_LOST_MESSAGE = (
    "The earlier conversation in this context is gone, so this task starts a new one.\n"
)
_INTERRUPTED_ERROR_PREFIX = "the session was stopped"


class SessionRunner:
    def __init__(self, session: Session, mode: TaskMode) -> None:
        self._session = session
        self._relay = session.relay
        self._mode = mode
        # Whether all tasks go to one conversation, and so run one at a time.
        self.has_single_conversation = mode == "inline"

    @property
    def unready_reason(self) -> str:
        return (
            "Claude Code starts no task until its user sends something"
            if self._session.is_rejecting_tasks
            else ""
        )

    async def run_job(self, job: Job) -> str:
        """Return the answer or raise A2AError. On a stop, interrupt Claude, wait, and return no text."""
        job.turn.on_stop(lambda _: self._session.notify_waiters())
        self._relay.send_notification("ui.toast", text=f"A2A task from {job.turn.caller.name}")
        if self.has_single_conversation:
            # Claude Code merges queued prompts into one turn, and a queued prompt cannot be canceled.
            await self._session.wait_until(lambda: job.turn.stop_reason or self._session.is_idle)
            if job.turn.stop_reason:
                return ""
        with self._session.track_run(job) as run:
            await (
                self._submit_prompt("prompt.submit", text=job.prompt)
                if self.has_single_conversation
                else self._resume_or_spawn_subagent(run)
            )
            await self._session.wait_until(lambda: job.turn.stop_reason or self._is_finished(run))
            if job.turn.stop_reason:
                try:
                    await run_with_timeout(self._session.clock, DRAIN_TIMEOUT, self._interrupt_run(run))
                except TimeoutError:
                    job.turn.slot_state = None  # a resumed subagent could return this answer to the next task
                return ""
        match run.reason:
            case "answer":
                return run.handback or assemble_answer(
                    run.responses, is_subagent=not self.has_single_conversation
                )
            case "aborted":
                raise TurnFailed("The session's user stopped this task")
            case "refusal":
                raise TurnFailed("Claude declined this task")
        raise ModelFailed

    async def _resume_or_spawn_subagent(self, run: Run) -> None:
        """Resume the context's subagent, or spawn one if there is none."""
        job, turn = run.job, run.job.turn
        if turn.slot_state:
            run.agent_id = turn.slot_state
            if (await self._submit_prompt("session.send", to={"agentId": turn.slot_state}, text=job.prompt))[
                "isDelivered"
            ]:
                return
        fork_arguments = {"subagentType": "fork"} if self._mode == "fork" else {}
        description = f"A2A task from {turn.caller.name}"
        spawned = await self._submit_prompt(
            "agent.spawn", prompt=job.prompt, description=description, **fork_arguments
        )
        if turn.slot_state:
            job.on_text(CONVERSATION_LOST_MESSAGE)
        turn.slot_state = run.agent_id = spawned["agentId"]
        self._session.task_agent_ids.add(spawned["agentId"])

    async def _submit_prompt(self, call: str, **args: object) -> Any:
        try:
            reply = await self._relay.send_request(call, **args)
        except RelayError as error:
            reply = {"deny": str(error)}
        if error_text := reply.get("drop") or reply.get("deny"):
            if error_text.startswith(_INTERRUPTED_ERROR_PREFIX):
                self._session.is_rejecting_tasks = True
                raise TurnFailed(
                    f"{_NOT_STARTED_MESSAGE}: the session is stopped until its user sends something"
                )
            # `error_text` can include the user's hook commands and output, so the caller must not get it.
            self._relay.send_notification(
                "ui.log", text=printable(f"An A2A task was not started: {error_text}")
            )
            raise TurnFailed(_NOT_STARTED_MESSAGE)
        return reply

    async def _interrupt_run(self, run: Run) -> None:
        if run.agent_id:
            self._relay.send_notification("agent.stop", agentId=run.agent_id)
        else:
            await self._session.wait_until(lambda: run.turn_id)
            if run.reason is None:
                self._relay.send_notification("turn.abort", turnId=run.turn_id)
        await self._session.wait_until(lambda: self._is_finished(run))

    def _is_finished(self, run: Run) -> bool:
        """A subagent's report may follow its turn's end. Wait for both, so the next task cannot get it."""
        return run.reason is not None and (self.has_single_conversation or run.report is not None)
