"""Serves an open Claude Code session: each task becomes a prompt, with an inbox and an outbox."""

import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from twisted.internet.interfaces import IDelayedCall, IReactorTime
from twisted.internet.threads import deferToThreadPool

from bridge.backends.claude.job import SERVER_STOPPED_MESSAGE, Job, ModelFailed, TurnFailed
from bridge.backends.claude.modes import SessionRunner
from bridge.backends.claude.options import ServerOptions
from bridge.backends.claude.server_backend import ClaudeServerBackend
from bridge.backends.claude.settings import AGENT
from bridge.backends.claude.temp_directories import DirectoryKind, TempDirectories
from bridge.claude_code.task_prompt import format_task_prompt
from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller
from bridge.protocol.media_types import format_output_hint
from bridge.protocol.model import ANSWER_ARTIFACT_NAME, Artifact, Message, Part
from bridge.store.ids import generate_id
from bridge.task_files import inbox, outbox
from bridge.tasks.turn import Turn

# Each status update is stored and sent to every subscriber, so tokens are batched for this many seconds.
BATCH_INTERVAL = 0.2


class ClaudeBackend(ClaudeServerBackend):
    def __init__(
        self,
        options: ServerOptions,
        runner: SessionRunner,
        temp_directories: TempDirectories,
        reactor: Any,
        clock: IReactorTime | None = None,
    ) -> None:
        super().__init__(options, clock or reactor)
        self._options = options
        self._runner = runner
        self._temp_directories = temp_directories
        self._reactor = reactor

    @property
    def unready_reason(self) -> str:
        return super().unready_reason or self._runner.unready_reason

    async def route_message(
        self, snapshot: Snapshot, caller: Caller, agent: AgentRef, message: Message, *, context_chosen: bool
    ) -> str:
        if self._runner.has_single_conversation:
            return str(AGENT)
        return await super().route_message(snapshot, caller, agent, message, context_chosen=context_chosen)

    async def _execute_turn(self, turn: Turn) -> None:
        # A checkpoint means the turn started before a crash. It may have had side effects, so do not retry.
        if turn.checkpoint is not None:
            raise TurnFailed(SERVER_STOPPED_MESSAGE)
        turn.checkpoint = "started"
        await turn.flush()
        batcher = _TextBatcher(turn.emit_status, self._clock)
        exit_stack = ExitStack()
        try:
            job = await self._run_in_thread(self._prepare_job, turn, exit_stack, batcher.add_text)
            answer = "" if turn.stop_reason else await self._runner.run_job(job)
            files, outbox_error = (
                ([], "")
                if turn.stop_reason
                else await self._run_in_thread(outbox.collect_artifacts, job.outbox, self._options)
            )
        except ModelFailed:
            self._failed_at = self._clock.seconds()
            raise
        finally:
            batcher.close()
            await self._run_in_thread(exit_stack.close)
        if turn.stop_reason is None:
            self._failed_at = None
            if not (answer or files or outbox_error):
                raise TurnFailed("Claude's turn ended with no text and no files")
            for name, part in [(ANSWER_ARTIFACT_NAME, Part(answer)), *files]:
                turn.emit_artifact(Artifact(generate_id(self._clock.seconds()), [part], name))
            if outbox_error:
                turn.fail(outbox_error)
            else:
                turn.complete()

    def _prepare_job(self, turn: Turn, exit_stack: ExitStack, on_text: Callable[[str], None]) -> Job:
        def create_directory(kind: DirectoryKind) -> Path:
            return Path(
                tempfile.mkdtemp(
                    prefix="", dir=exit_stack.enter_context(self._temp_directories.create_directory(kind))
                )
            )

        try:
            task_inbox, task_outbox = create_directory("inbox"), create_directory("outbox")
            request = inbox.render_parts(turn.message.parts, task_inbox)
        except OSError as error:
            raise TurnFailed(f"The task's inbox could not be written: {error.strerror}") from None
        request += format_output_hint(turn.output_modes)
        prompt = format_task_prompt(turn.task_id, turn.caller.name, request, task_outbox, self._options)
        return Job(turn, prompt, task_inbox, task_outbox, on_text)

    async def _run_in_thread(self, function: Callable[..., Any], *args: object) -> Any:
        return await deferToThreadPool(self._reactor, self._reactor.getThreadPool(), function, *args)


class _TextBatcher:
    """Sends the first text immediately, and later text in one batch per BATCH_INTERVAL."""

    def __init__(self, send: Callable[[str], None], clock: IReactorTime) -> None:
        self._send = send
        self._clock = clock
        self._buffer: list[str] = []
        self._timer: IDelayedCall | None = None

    def add_text(self, text: str) -> None:
        self._buffer.append(text)
        if self._timer is None:
            self._on_timer()

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._flush_buffer()

    def _on_timer(self) -> None:
        self._timer = self._clock.callLater(BATCH_INTERVAL, self._on_timer) if self._buffer else None
        self._flush_buffer()

    def _flush_buffer(self) -> None:
        text, self._buffer = "".join(self._buffer), []
        if text:
            self._send(text)
