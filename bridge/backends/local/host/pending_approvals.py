"""A prompt's requests that wait for the caller or for an operator."""

import asyncio
import secrets
import time

from bridge.backends.local.host.driver import Decision
from bridge.backends.local.host.event_log import EventLog
from bridge.backends.local.messages import ApprovalRequested, OperatorApprovalRequested
from bridge.config.snapshot import LocalAgent
from bridge.protocol.model import JsonObject


class PendingApprovals:
    def __init__(self, agent: LocalAgent, events: EventLog) -> None:
        self._agent = agent
        self._events = events
        # By approval id.
        self._decisions: dict[str, asyncio.Future[Decision]] = {}

    async def request_decision(self, tool_call: JsonObject, *, is_operator: bool) -> tuple[Decision, str]:
        """Return the decision, and its cause if it is a denial."""
        # An operator's id is longer, because it must be unique among all tasks.
        approval_id, timeout = secrets.token_hex(8 if is_operator else 4), self._agent.approval_timeout
        future = self._decisions[approval_id] = asyncio.get_running_loop().create_future()
        tool_kind, _ = self._agent.get_approval_policy(str(tool_call.get("kind")))
        self._events.append_event(
            OperatorApprovalRequested(approval_id, tool_call, tool_kind, time.time() + timeout)
            if is_operator
            else ApprovalRequested(approval_id, tool_call)
        )
        decider = "an operator" if is_operator else "the caller"
        try:
            return await asyncio.wait_for(future, timeout), f"{decider} denied it"
        except TimeoutError:
            return "deny", f"{decider} did not answer within {timeout:g} s (approval_timeout)"
        finally:
            del self._decisions[approval_id]

    def set_decision(self, approval_id: str, decision: Decision) -> None:
        if (future := self._decisions.get(approval_id)) and not future.done():
            future.set_result(decision)

    async def wait_for_decision(self, approval_id: str, timeout: float) -> bool:
        if (future := self._decisions.get(approval_id)) is None:
            return True
        await asyncio.wait([future], timeout=timeout)
        return future.done()

    def cancel_requests(self) -> None:
        for approval_id in self._decisions:
            self.set_decision(approval_id, "cancel")
