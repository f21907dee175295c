"""Runs one prompt: applies the approval policy, records the agent's output, and decides the outcome."""

import asyncio
from contextlib import suppress
from pathlib import Path

import msgspec
from txaio.tx import make_logger

from bridge.backends.local.file_transfer import detach_contents
from bridge.backends.local.host.approval_policy import choose_policy
from bridge.backends.local.host.conversations import Conversation, Conversations
from bridge.backends.local.host.driver import AgentUnusable, Decision, PromptResult
from bridge.backends.local.host.event_log import EventLog
from bridge.backends.local.host.pending_approvals import PendingApprovals
from bridge.backends.local.host.spending import SpendingLedger
from bridge.backends.local.messages import Ended, HostError, Progress, StartPrompt
from bridge.claude_code.task_prompt import format_task_prompt
from bridge.config.snapshot import MIB
from bridge.protocol.media_types import format_output_hint
from bridge.protocol.model import JsonObject

log = make_logger()

# Seconds for an interrupted agent to end its turn, after which its process is stopped.
INTERRUPT_TIMEOUT = 10
MAX_OUTPUT_BYTES = 16 * MIB
# A status omits the input and output of a larger tool call. An approval request never does.
MAX_TOOL_CALL_BYTES = 16 * 1024
MAX_TITLE_LENGTH = 200
# A larger report is ignored, so that no sum overflows and makes the stored ledger invalid.
MAX_SESSION_COST = 1e15

_OUTBOX_NOTE = (
    "To send files with your answer, write them directly in {outbox} (plain files only: at most "
    "{agent.outbox_max_files}, of {agent.outbox_max_file_mib} MiB each and {agent.outbox_max_total_mib} MiB "
    "in all). Your last message is the answer."
)
_SESSION_LOST = "The agent could not reopen the earlier conversation, so it starts anew in the same workspace"
_WORKSPACE_LOST = "This context's workspace is on a machine that it has left, so it starts with a new one"
_DAILY_BUDGET_SPENT = "The caller's budget is spent until 00:00 UTC (max_daily_cost_per_caller)"
_FAILURE_REASONS = {
    "max_tokens": "The agent reached its limit of output tokens, so the answer is incomplete",
    "max_turn_requests": "The agent reached its limit of model requests, so the answer is incomplete",
    "cancelled": "The agent stopped before it finished",
}


class Prompt:
    def __init__(
        self,
        request: StartPrompt,
        conversations: Conversations,
        ledger: SpendingLedger,
        replaced: list[Prompt],
    ) -> None:
        """The prompt starts once those in `replaced` have ended."""
        self.request = request
        self.events = EventLog()
        self.approvals = PendingApprovals(request.agent, self.events)
        # The content of each of `Ended.files`.
        self.file_contents: list[bytes] = []
        self._agent = request.agent
        self._ledger = ledger
        self._conversation: Conversation | None = None
        self._has_earlier_session = self._is_sent = self._is_unused = False
        # The text since the last tool call started, and the last non-empty text before that.
        self._answer_chunks: list[str] = []
        self._earlier_text = ""
        self._tool_call_ids: set[str] = set()
        self._last_denial = ""
        self._usage: JsonObject = {}
        # Requests are shown one at a time.
        self._approval_lock = asyncio.Lock()
        self._abort_reason = ""
        self._abort_task: asyncio.Task[None] | None = None
        self._task = asyncio.create_task(self._run_prompt(conversations, replaced))

    async def close(self, reason: str = "The prompt was interrupted") -> JsonObject | None:
        """If the prompt is running, interrupt the agent, wait for the end, and return the usage."""
        if self._task.done():
            return None
        self._abort_prompt(reason)
        await asyncio.wait([self._task])
        return self._usage

    # The methods of PromptListener.

    def on_text(self, text: str) -> None:
        if text and self._can_add_output():
            self._answer_chunks.append(text)
            self.events.append_text(text)

    def on_tool_call(self, tool_call: JsonObject) -> None:
        if not self._can_add_output():
            return
        self._start_next_segment(tool_call)
        if len(msgspec.json.encode(tool_call)) > MAX_TOOL_CALL_BYTES:
            tool_call = {key: tool_call[key] for key in tool_call.keys() - {"rawInput", "content"}}
        self.events.append_event(Progress("", {"toolCall": tool_call}))

    def on_plan(self, entries: list[JsonObject]) -> None:
        if self._can_add_output():
            self.events.append_event(Progress("", {"plan": entries}))

    def on_notice(self, text: str) -> None:
        """A notice can quote the model provider, so callers do not get it."""
        log.debug("Local agent {agent} reports: {notice}", agent=self._agent.name, notice=text)

    def on_cost(self, session_total: float, currency: str) -> None:
        assert self._conversation is not None
        if not 0 <= session_total <= MAX_SESSION_COST:
            return
        record = self._conversation.record
        # A lower total means that the agent restarted its count when it reopened the session.
        increase = session_total - record.cost if session_total >= record.cost else session_total
        record.cost = session_total
        self._usage |= {"cost": round(self._usage.get("cost", 0) + increase, 9), "currency": currency}
        daily_cost = self._ledger.add_cost(self._agent.name, self.request.caller_id, increase)
        if 0 < self._agent.max_cost_per_task < self._usage["cost"]:
            self._abort_prompt(
                f"The task cost more than {self._agent.max_cost_per_task:g} (max_cost_per_task)"
            )
        elif 0 < self._agent.max_daily_cost_per_caller < daily_cost:
            self._abort_prompt(_DAILY_BUDGET_SPENT)

    async def request_approval(self, tool_call: JsonObject) -> Decision:
        async with self._approval_lock:
            if not self._can_add_output():
                return "cancel"
            self._start_next_segment(tool_call)
            assert self._conversation is not None
            policy, cause = choose_policy(
                self._agent, tool_call, self._conversation.files.directories.workspace
            )
            decision: Decision = "allow" if policy == "allow" else "deny"
            if policy in ("caller", "operator"):
                decision, cause = await self.approvals.request_decision(
                    tool_call, is_operator=policy == "operator"
                )
            title = str(tool_call.get("title", tool_call.get("kind", "other")))[:MAX_TITLE_LENGTH]
            if decision == "allow" and policy == "operator":
                self.events.append_event(Progress(f"An operator allowed the tool call {title!r}"))
            elif decision == "deny":
                self._last_denial = f"The tool call {title!r} was denied: {cause}"
                self.events.append_event(Progress(self._last_denial))
            return decision

    def _start_next_segment(self, tool_call: JsonObject) -> None:
        if (call_id := str(tool_call.get("toolCallId"))) not in self._tool_call_ids:
            self._tool_call_ids.add(call_id)
            self._earlier_text = "".join(self._answer_chunks).strip() or self._earlier_text
            self._answer_chunks.clear()

    def _can_add_output(self) -> bool:
        if self.events.size_bytes > MAX_OUTPUT_BYTES:
            self._abort_prompt(f"The agent's output exceeded {MAX_OUTPUT_BYTES // MIB} MiB")
        return not (self._abort_reason or self._task.done())

    def _abort_prompt(self, reason: str) -> None:
        if not self._abort_reason and not self._task.done():
            self._abort_reason = reason
            self._abort_task = asyncio.create_task(self._interrupt_agent())

    async def _interrupt_agent(self) -> None:
        if self._conversation and self._conversation.driver:
            await self._conversation.driver.interrupt_prompt()
        self.approvals.cancel_requests()
        await asyncio.wait([self._task], timeout=INTERRUPT_TIMEOUT)
        self._task.cancel()

    async def _run_prompt(self, conversations: Conversations, replaced: list[Prompt]) -> None:
        ended = Ended("failed", "The agent host failed while running this task")
        try:
            for prompt in replaced:
                await prompt.close()
            daily_cost = self._ledger.add_cost(self._agent.name, self.request.caller_id, 0)
            if 0 < self._agent.max_daily_cost_per_caller <= daily_cost:
                ended = Ended("rejected", _DAILY_BUDGET_SPENT)
                return
            async with conversations.use_conversation(
                self.request.conversation_id, self._agent
            ) as conversation:
                self._conversation = conversation
                try:
                    ended = await self._send_prompt(conversation)
                except BaseException:
                    await conversation.stop_process()
                    raise
                finally:
                    with suppress(OSError):
                        if conversation.record.session_id:
                            await conversation.save_record()
                        if "cost" in self._usage:
                            await self._ledger.save_ledger()
        except HostError as error:
            self._log_error(error)
            # A conversation that has run before can have broken its own HOME, which affects no other.
            is_unusable = isinstance(error, AgentUnusable) and not self._has_earlier_session
            ended = Ended(
                "failed", error.reason, is_agent_unusable=is_unusable, is_prompt_unsent=not self._is_sent
            )
            ended.is_prompt_unused = self._is_unused and not self._abort_reason
        except OSError as error:
            log.warn("A workspace of {agent} failed: {problem}", agent=self._agent.name, problem=str(error))
            ended = Ended("failed", f"The workspace cannot be used: {error.strerror or 'a copy failed'}")
            ended.is_prompt_unsent = not self._is_sent
        except Exception:
            log.failure("A prompt failed unexpectedly")
        finally:
            self.approvals.cancel_requests()
            if self._abort_reason:
                ended.state, ended.reason, ended.is_prompt_unsent = "failed", self._abort_reason, False
            ended.answer = ended.answer or "".join(self._answer_chunks)
            ended.usage = self._usage
            self.file_contents = detach_contents(ended)
            self.events.append_event(ended)

    def _log_error(self, error: HostError) -> None:
        log.warn("Local agent {agent} failed. {problem}", agent=self._agent.name, problem=str(error))

    def _format_prompt(self, text: str, outbox: Path) -> str:
        """A caller's text never comes first, where it would run as one of the agent's slash commands."""
        request, agent = self.request, self._agent
        text += format_output_hint(request.output_modes)
        if agent.driver == "claude":
            return format_task_prompt(request.task_id, request.caller_name, text, outbox, agent)
        return f"[{_OUTBOX_NOTE.format(outbox=outbox, agent=agent)}]\n\n{text}"

    async def _call_driver(self, conversation: Conversation, text: str) -> PromptResult:
        assert conversation.driver is not None
        self._is_sent, initial_size_bytes = True, self.events.size_bytes
        try:
            return await conversation.driver.run_prompt(text, self)
        except AgentUnusable:
            if not self._has_earlier_session and self.events.size_bytes == initial_size_bytes:
                await conversation.reset_files()
                self._is_unused = True
            raise

    async def _send_prompt(self, conversation: Conversation) -> Ended:
        files, request = conversation.files, self.request
        self._has_earlier_session = await asyncio.to_thread(files.has_record)
        if await conversation.open_session():
            self.events.append_event(Progress(_SESSION_LOST))
        elif request.is_context_lost and not self._has_earlier_session:
            self.events.append_event(Progress(_WORKSPACE_LOST))
        text = await asyncio.to_thread(files.prepare_request, request.parts, request.prompt_id)
        if self._abort_reason:
            return Ended("failed")
        result = await self._call_driver(conversation, self._format_prompt(text, files.directories.outbox))
        self._usage |= result.token_counts
        if error := result.error:
            self._log_error(error)
            self._answer_chunks.clear()
            return Ended("failed", error.reason)
        artifacts, outbox_error = await asyncio.to_thread(files.collect_files, self._agent)
        answer = "".join(self._answer_chunks) if result.answer is None else result.answer
        if result.answer is None and not answer.strip():
            # After a denial, earlier text only announces work that was not done.
            answer = "" if self._last_denial else self._earlier_text
        if result.stop_reason == "refusal":
            return Ended("rejected", "The agent refused the request", answer, artifacts)
        reason = outbox_error
        if result.stop_reason != "end_turn":
            reason = _FAILURE_REASONS.get(result.stop_reason, "The agent stopped for an unknown reason")
        elif _has_reached_limit(result.token_counts, self._agent.output_token_limit):
            reason = _FAILURE_REASONS["max_tokens"]
        elif not (answer or artifacts or reason):
            reason = "The agent's turn ended with no text and no files"
        if reason and self._last_denial:
            reason = f"{reason}. {self._last_denial}"
        return Ended("failed" if reason else "completed", reason, answer, artifacts)


def _has_reached_limit(token_counts: dict[str, int], limit: int) -> bool:
    """Some agents add up a turn's responses, so only a count that equals `limit` shows a truncated one."""
    output_count = token_counts.get("outputTokens", 0)
    return limit > 0 and limit in (output_count, output_count + token_counts.get("thoughtTokens", 0))
