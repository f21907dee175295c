"""Relays one turn between the core and a prompt in the agent host.

A prompt spans several turns if it asks for approvals. The turn that asks keeps its slot, since the agent's
process is still in use, and passes the prompt to the answer's turn in the slot's state.
"""

from contextlib import suppress
from functools import partial

import msgspec
from twisted.internet.defer import CancelledError, Deferred
from twisted.internet.interfaces import IReactorTime

from bridge.backends.local import approvals, messages
from bridge.backends.local.agent_health import AgentHealth
from bridge.backends.local.cluster import MACHINE_GONE, HostCluster
from bridge.backends.local.file_transfer import fetch_contents
from bridge.backends.local.host_client import HostClient, HostUnreachable
from bridge.backends.local.messages import (
    ApprovalRequested,
    Ended,
    HostError,
    OperatorApprovalRequested,
    Progress,
    PromptEvent,
    TextChunk,
)
from bridge.backends.local.turn_waiter import TurnWaiter
from bridge.config.snapshot import LocalAgent
from bridge.protocol.model import ANSWER_ARTIFACT_NAME, Artifact, Part
from bridge.store import approvals as stored_approvals
from bridge.store.conversations import hash_conversation_key
from bridge.store.database import Database
from bridge.store.errors import StoreUnavailable
from bridge.store.ids import generate_id
from bridge.store.input_requests import InputRequestState, get_input_request_state
from bridge.store.interrupted_usage import report_usage
from bridge.tasks.turn import StopReason, Turn

# Seconds between reads of a task that waits for an approval, and between checks of an unusable agent.
APPROVAL_POLL_INTERVAL = 0.2
CONNECT_RETRY_DELAY = 2
_HOST_OUTAGE = "the agent host is not running"


class _AgentUnavailable(Exception):
    """The agent did not start or authenticate, so the prompt has had no effect."""


class Checkpoint(msgspec.Struct):
    """Stored as JSON, as a turn's checkpoint and as a slot's state, so its field names must not change."""

    prompt_id: str
    conversation_id: str
    task_id: str
    # The index of the prompt's first event that is not in the task yet.
    cursor: int = 0
    # If set, the event before `cursor` is this request, which the caller was shown.
    approval_id: str = ""
    # The first request that this prompt showed to the caller.
    first_approval_id: str = ""
    # If set, the event before `cursor` is this request, which is in the operators' inbox.
    operator_approval_id: str = ""


class TurnRelay:
    def __init__(
        self,
        turn: Turn,
        agent: LocalAgent | None,
        host: HostClient,
        db: Database,
        clock: IReactorTime,
        health: AgentHealth,
        cluster: HostCluster,
    ) -> None:
        """`agent` is None if it was removed from the settings. Its running prompt still finishes."""
        self._turn = turn
        self._agent = agent
        self._host = host
        self._db = db
        self._clock = clock
        self._health = health
        self._cluster = cluster
        self._waiter = TurnWaiter(turn, clock)
        # If set, a successful probe does not end the outage, since a probe does not call the model.
        self._is_credential_rejected = False

    async def run_turn(self, abandon_timeout: float) -> None:
        turn, is_handed_over = self._turn, False
        try:
            is_handed_over = await self._run_prompt(abandon_timeout)
        except CancelledError:
            if turn.stop_reason is None:
                raise
        except HostUnreachable:
            turn.fail(messages.PROMPT_LOST_REASON)
        except HostError as error:
            turn.fail(error.reason)
        if turn.checkpoint is None or is_handed_over or turn.stop_reason is StopReason.PREEMPTED:
            return
        await turn.flush()  # the host keeps the outcome until it is stored
        await close_prompt(self._host, self._db, turn.checkpoint)
        if approval_id := turn.checkpoint.operator_approval_id:
            with suppress(StoreUnavailable):
                await self._db.write(stored_approvals.delete_request, approval_id)
        await self._publish_cost()  # an interrupted prompt has cost something too

    async def _run_prompt(self, abandon_timeout: float) -> bool:
        """Return True if the next turn of the slot continues the prompt."""
        turn = self._turn
        while True:
            if turn.checkpoint is None and not (turn.is_final or await self._answer_approval()):
                await self._start_prompt(abandon_timeout)
            if turn.checkpoint is None:
                return False
            turn.checkpoint = msgspec.convert(turn.checkpoint, Checkpoint)
            if not self._is_credential_rejected:
                turn.outage.report_recovery()
            try:
                return await self._relay_events(turn.checkpoint)
            except _AgentUnavailable:
                turn.checkpoint = None
                await turn.flush()

    async def _answer_approval(self) -> bool:
        """Continue the prompt that the slot's last turn passed on, if this turn's message belongs to it."""
        turn = self._turn
        answer = approvals.parse_answer(turn.message)
        if turn.is_context_lost and answer and answer[1]:
            raise HostError(MACHINE_GONE)
        if turn.slot_state is None:
            return False
        checkpoint = msgspec.convert(turn.slot_state, Checkpoint)
        # A client that cannot send a taskId answers with a new task in the same context.
        if checkpoint.conversation_id != compute_conversation_id(turn) or (
            answer is None and checkpoint.task_id != turn.task_id
        ):
            return False
        # A denial with no id can be a repeat of an earlier one, so it applies only to the first request.
        if answer == (False, ""):
            answer = False, checkpoint.first_approval_id
        if answer and answer[1] == checkpoint.approval_id:
            await self._host.send_request(
                messages.DecideApproval(checkpoint.prompt_id, checkpoint.approval_id, answer[0])
            )
        else:
            checkpoint.cursor -= 1  # repeats the question
        checkpoint.task_id, checkpoint.approval_id = turn.task_id, ""
        turn.checkpoint, turn.slot_state = checkpoint, None
        await turn.flush()
        return True

    async def _start_prompt(self, abandon_timeout: float) -> None:
        turn, agent = self._turn, self._agent
        await self._wait_for_agent()
        assert agent is not None  # `require_access` has checked that it is exposed
        remote_cost = await self._waiter.retry_query(
            partial(self._cluster.read_remote_cost, agent, turn.caller.id)
        )
        if turn.slot_state is not None:  # a prompt that waits for an approval, which this one replaces
            await close_prompt(self._host, self._db, msgspec.convert(turn.slot_state, Checkpoint))
        checkpoint = Checkpoint(
            generate_id(self._clock.seconds()), compute_conversation_id(turn), turn.task_id
        )
        # Stored first, so that a turn that resumes after a crash never sends the prompt again.
        turn.checkpoint, turn.slot_state = checkpoint, None
        await turn.flush()
        if not turn.is_final:
            await self._host.send_request(
                messages.StartPrompt(
                    checkpoint.prompt_id,
                    turn.slot_key,
                    checkpoint.conversation_id,
                    turn.caller.id,
                    agent,
                    turn.message.parts,
                    abandon_timeout,
                    remote_cost,
                    self._db.shared and turn.is_context_lost,
                    turn.task_id,
                    turn.caller.name,
                    turn.output_modes,
                )
            )

    async def _wait_for_agent(self) -> None:
        turn = self._turn
        while reason := await self._find_outage_reason():
            if self._db.shared and turn.context_bound_at is None:
                await turn.move_to_another_slot()
            self._waiter.report_outage(reason)
            await self._waiter.sleep(CONNECT_RETRY_DELAY)
        if not self._is_credential_rejected:
            self._end_outage()

    def _end_outage(self) -> None:
        if self._turn.outage.get_active_outage():
            self._turn.outage.report_recovery()
            self._turn.restart_timeout()

    async def _find_outage_reason(self) -> str:
        """Return a clause that says why the prompt cannot be sent now, or ""."""
        name = self._turn.agent.slug
        try:
            await self._waiter.wait_for(Deferred.fromCoroutine(self._host.connect()))
            if self._health.is_probe_due(name):
                await self._waiter.wait_for(self._health.probe_agent(name))
            reason = self._health.get_failure_reason(name)
        except HostError:
            reason = _HOST_OUTAGE
        self._turn.require_access()
        return reason[:1].lower() + reason[1:]

    async def _relay_events(self, checkpoint: Checkpoint) -> bool:
        """Return True if the next turn of the slot continues the prompt."""
        turn = self._turn
        while turn.stop_reason is None:
            if turn.is_final:
                if not checkpoint.approval_id:
                    break
                state = await self._wait_for_answer(checkpoint)
                if state is InputRequestState.ANSWERED:
                    turn.slot_state = checkpoint
                    return True
                if state is InputRequestState.CANCELED:
                    break
                continue
            if checkpoint.operator_approval_id:
                await self._wait_for_operator(checkpoint)
            checkpoint.approval_id = ""
            request = messages.ReadEvents(checkpoint.prompt_id, checkpoint.cursor)
            for event in await self._waiter.wait_for(self._host.send_request(request, list[PromptEvent])):
                is_current = await self._prepare_event(event, checkpoint)
                # The cursor and the event are stored in one write, so nothing is awaited between them.
                checkpoint.cursor += 1
                if is_current:
                    self._emit_event(event, checkpoint)
                if turn.is_final or checkpoint.operator_approval_id:
                    break
            await turn.flush()
        return False

    async def _prepare_event(self, event: PromptEvent, checkpoint: Checkpoint) -> bool:
        """Return False for a request that is already decided. It runs again after a crash."""
        match event:
            case ApprovalRequested() | OperatorApprovalRequested():
                if await self._wait_for_decision(checkpoint.prompt_id, event.approval_id, 0):
                    return False
                if isinstance(event, OperatorApprovalRequested):
                    await self._store_operator_request(event)
            case Ended(is_prompt_unsent=True) if self._agent is not None:
                # If a new conversation starts, the fault is this conversation's, and fails only its task.
                if not await self._waiter.wait_for(self._health.probe_agent(self._agent.name)):
                    raise _AgentUnavailable
            # The first such task fails, so that a wrong key shows at once. The others wait for a valid one.
            case Ended(is_prompt_unused=True) if self._health.has_failed(self._turn.agent.slug):
                self._health.record_outcome(self._turn.agent.slug, event)
                self._is_credential_rejected = True
                raise _AgentUnavailable
            case Ended():
                await fetch_contents(self._host, checkpoint.prompt_id, event)
                await self._publish_cost()  # before the caller can send its next task to another replica
        return True

    async def _store_operator_request(self, event: OperatorApprovalRequested) -> None:
        timeout_ms = int((event.expires_at - self._db.clock.get_wall_time()) * 1000)
        tool_call = msgspec.json.encode(event.tool_call)
        row = event.approval_id, self._turn.task_id, event.tool_kind, tool_call, timeout_ms
        await self._waiter.retry_query(lambda: self._db.write(stored_approvals.insert_request, *row))

    async def _wait_for_operator(self, checkpoint: Checkpoint) -> None:
        """The task stays `working`, so the core rejects any answer from the caller."""
        prompt_id, approval_id = checkpoint.prompt_id, checkpoint.operator_approval_id
        while not await self._wait_for_decision(prompt_id, approval_id, APPROVAL_POLL_INTERVAL):
            with suppress(StoreUnavailable):
                is_allowed = await self._db.read(stored_approvals.read_decision, approval_id)
                if is_allowed is not None and self._turn.stop_reason is None:
                    await self._host.send_request(messages.DecideApproval(prompt_id, approval_id, is_allowed))
        await self._waiter.retry_query(lambda: self._db.write(stored_approvals.delete_request, approval_id))
        checkpoint.operator_approval_id = ""

    async def _wait_for_answer(self, checkpoint: Checkpoint) -> InputRequestState:
        """Return PENDING after withdrawing a request that the host no longer waits for."""
        turn = self._turn
        while True:
            is_decided = True
            with suppress(HostError):  # the next read of events reports it
                is_decided = await self._wait_for_decision(
                    checkpoint.prompt_id, checkpoint.approval_id, APPROVAL_POLL_INTERVAL
                )
            try:
                if is_decided and await turn.withdraw_input_request():
                    return InputRequestState.PENDING
                state = await self._db.read(get_input_request_state, turn.task_id)
            except StoreUnavailable:
                await self._waiter.sleep(APPROVAL_POLL_INTERVAL)
            else:
                if state is not InputRequestState.PENDING:
                    return state

    async def _wait_for_decision(self, prompt_id: str, approval_id: str, timeout: float) -> bool:
        request = messages.WaitForDecision(prompt_id, approval_id, timeout)
        return bool(await self._waiter.wait_for(self._host.send_request(request)))

    def _emit_event(self, event: PromptEvent, checkpoint: Checkpoint) -> None:
        turn = self._turn
        if self._is_credential_rejected:
            self._is_credential_rejected = False
            self._end_outage()
        match event:
            case TextChunk(text) | Progress(text, None):
                turn.emit_status(text)
            case Progress(text, data):
                turn.emit_status(text, Part(data=data))
            case ApprovalRequested(approval_id, tool_call):
                checkpoint.approval_id = approval_id
                checkpoint.first_approval_id = checkpoint.first_approval_id or approval_id
                turn.request_input(*approvals.build_question(approval_id, tool_call))
            case OperatorApprovalRequested(approval_id, tool_call, tool_kind):
                checkpoint.operator_approval_id = approval_id
                text = (
                    f"Waiting for an operator to approve a tool ({tool_kind}): {tool_call.get('title', '')}"
                )
                turn.emit_status(text, Part(data={"toolCall": tool_call}))
            case Ended():
                self._end_task(event)

    def _end_task(self, ended: Ended) -> None:
        turn = self._turn
        self._health.record_outcome(turn.agent.slug, ended)
        if ended.answer or ended.files:
            for name, part in [(ANSWER_ARTIFACT_NAME, Part(ended.answer)), *ended.files]:
                turn.emit_artifact(Artifact(generate_id(self._clock.seconds()), [part], name))
        if ended.usage:
            turn.metadata = {"usage": ended.usage}
        match ended.state:
            case "completed":
                turn.complete()
            case "rejected":
                turn.reject(ended.reason)
            case "failed":
                turn.fail(ended.reason)

    async def _publish_cost(self) -> None:
        if self._agent is not None:
            await self._cluster.publish_cost(self._agent, self._turn.caller.id)


async def close_prompt(host: HostClient, db: Database, checkpoint: Checkpoint) -> None:
    """If that interrupts the prompt, add its usage to the totals, since its task has already ended."""
    with suppress(HostError, StoreUnavailable):
        if usage := await host.send_request(messages.ClosePrompt(checkpoint.prompt_id)):
            await db.write(report_usage, checkpoint.task_id, {"usage": usage})


def compute_conversation_id(turn: Turn) -> str:
    return hash_conversation_key(turn.agent.slug, turn.caller.id, turn.context_id)
