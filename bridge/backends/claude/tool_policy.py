"""Restricts a task's tool calls and agents. By default Claude Code allows most of what this denies."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from twisted.internet.threads import deferToThreadPool

from bridge.backends.claude.attachments import filter_attachment
from bridge.backends.claude.permissions import ToolCall, check_tool_call
from bridge.backends.claude.scope import TaskScope
from bridge.backends.claude.session import Session
from bridge.protocol.model import JsonObject

_CHILD_REPORT_PREFIX = "That agent has already finished, and no notification will follow. Its report:\n\n"


class ToolPolicy:
    def __init__(self, session: Session, reactor: Any) -> None:
        self._session = session
        self._reactor = reactor
        # The private keys of the server and the client, which may be inside the project.
        self.key_files: tuple[str, ...] = ()
        session.relay.register_handler("tool.check", self._on_tool_check)
        session.relay.register_handler("prompt.attachment", self._on_attachment)
        session.relay.register_handler("agent.launched", self._on_agent_launched)

    async def _on_tool_check(self, event: JsonObject) -> JsonObject | None:
        agent_id, permission = event.get("agentId"), event["verdict"]
        directories = await self._get_task_directories(agent_id)
        if directories is None or permission["decision"] == "deny":
            return None
        rule = permission.get("rule", "") if permission["decision"] == "allow" else ""
        call = ToolCall(event["tool"], event["input"], rule, is_inline=agent_id is None)
        return await self._run_in_scope(lambda scope: check_tool_call(call, scope), event, directories)

    async def _on_attachment(self, event: JsonObject) -> JsonObject | None:
        directories = await self._get_task_directories(event["agentId"])
        if directories is None:
            return None
        text = await self._run_in_scope(lambda scope: filter_attachment(event, scope), event, directories)
        return {"text": text}

    async def _run_in_scope[T](
        self, function: Callable[[TaskScope], T], event: JsonObject, directories: tuple[Path, ...]
    ) -> T:
        """Call `function` in a thread, since a TaskScope resolves paths on the disk."""
        result: T = await deferToThreadPool(
            self._reactor,
            self._reactor.getThreadPool(),
            lambda: function(TaskScope(event["root"], event["cwd"], directories, self.key_files)),
        )
        return result

    async def _on_agent_launched(self, event: JsonObject) -> str | None:
        """Block the Agent tool call until the child agent reports, so that the task cannot complete first."""
        if event.get("status") != "async_launched":
            return None
        if await self._get_task_directories(event.get("agentId")) is None:
            return None
        report = await self._session.wait_for_child_report(event["launched"])
        return None if report is None else _CHILD_REPORT_PREFIX + report

    async def _get_task_directories(self, agent_id: str | None) -> tuple[Path, ...] | None:
        """Return the inbox and outbox of the task that `agent_id` works for, or None if it is the user's.

        An `agent_id` of None is the main conversation. The tuple is empty once a subagent's task has ended.
        """
        session = self._session
        if agent_id is None:
            return session.inline_directories
        if agent_id not in session.task_agent_ids:
            parent_ids = {
                agent["id"]: agent.get("parentId") for agent in await session.relay.send_request("agent.list")
            }
            while agent_id not in session.task_agent_ids and (parent_id := parent_ids.get(agent_id)):
                agent_id = parent_id
        if agent_id not in session.task_agent_ids:
            return session.inline_directories_by_agent.get(agent_id)
        run = session.find_run_by_agent(agent_id)
        return (run.job.inbox, run.job.outbox) if run else ()
