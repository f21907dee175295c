"""The pinned Claude Code as the host, and the `acp` and `claude` commands as the server."""

import json
import os
import re
import subprocess
import sys
from contextlib import closing

import pytest
from mcp import types

from tests.support import claude_service
from tests.support.bridge import COMMAND
from tests.support.claude_session import Machine, Session
from tests.support.local_agents import PYTHON, SCRIPT, LocalBridge, build_scripted_agent
from tests.support.mcp_client import parse_result, post_tool_call, read_result, run_with_official_client
from tests.support.mock_model import MockModel, ToolUse
from tests.support.server_harness import KEY
from tests.support.tools import require_program
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


class FormSession(Session):
    def submit_form(self, content):
        """Answer the next elicitation as the user, and return its message."""
        item = self._wait_for_output(lambda item: item["type"] == "control_request")
        response = {"action": "accept", "content": content}
        envelope = {"subtype": "success", "request_id": item["request_id"], "response": response}
        self._write_message({"type": "control_response", "response": envelope})
        return item["request"]["message"]


@pytest.fixture
def model():
    with closing(MockModel()) as model:
        yield model


def test_claude_code_needs_only_the_url_and_a_header(server, model, tmp_path_factory):
    machine = Machine(tmp_path_factory.mktemp("machine"), model)
    machine.run_claude(
        "mcp", "add", "--transport", "http", "agents", f"{server.url}/mcp", "--header", f"X-API-Key: {KEY}"
    )

    def send_to_listed_agent(request):
        agent = json.loads(request.tool_result.text)["agents"][0]["agent"]
        return ToolUse("mcp__agents__send", {"agent": agent, "message": "hi"})

    script = model.add_script(
        ToolUse("mcp__agents__list_agents", {}),
        send_to_listed_agent,
        ToolUse("mcp__agents__send", {"agent": "demo/echo", "message": "ask"}),
        "Done.",
    )
    with FormSession(machine, ["--allowedTools", "mcp__agents"]) as session:
        wait_for_result = session.send_input(script)
        assert session.submit_form({"answer": "blue"}) == "demo/echo: Which one?"
        wait_for_result()
    results = [json.loads(request.tool_result.text) for request in script.requests[2:]]
    assert [result["artifacts"][0]["text"] for result in results] == ["hi", "blue"]


def test_the_claude_command_serves_its_agent(model, tmp_path):
    async def run_scenario(host, call_tool):
        (entry,) = (await call_tool("list_agents"))["agents"]
        assert "There is no agent" in await call_tool("send", agent="claude/other", message="hi")
        return await call_tool(
            "send", agent=entry["agent"], message=str(model.add_script(["Forty", "-two."]))
        )

    with claude_service.run_service(Machine(tmp_path, model)) as caller:
        result = run_with_official_client(caller.url, run_scenario, headers={"X-API-Key": claude_service.KEY})
    assert (result["artifacts"], result["messages"]) == ([{"name": "answer", "text": "Forty-two."}], [])


def test_the_acp_command_asks_the_user_for_approvals(tmp_path):
    require_program("bwrap")
    decisions = iter(["allow", "deny"])

    async def answer_form(context, params):
        return types.ElicitResult(action="accept", content={"decision": next(decisions)})

    async def run_scenario(host, call_tool):
        (entry,) = (await call_tool("list_agents"))["agents"]
        return await call_tool(
            "send", agent=entry["agent"], message="ask edit\nask delete\nshell echo; cat decisions"
        )

    mounts = ["--read-only-path", sys.base_prefix, "--read-only-path", SCRIPT]
    command = [COMMAND, "acp", "--listen", "127.0.0.1:0", *mounts, "--", PYTHON, "-IS", SCRIPT]
    env = {"PATH": os.environ["PATH"], "A2A_API_KEY": KEY}
    with subprocess.Popen(command, cwd=tmp_path, env=env, stderr=subprocess.PIPE, text=True) as process:
        try:
            url = re.search(
                r"http://[\d.:]+", next(line for line in process.stderr if "Serving A2A" in line)
            )[0]
            result = run_with_official_client(
                url, run_scenario, headers={"X-API-Key": KEY}, elicitation_callback=answer_form
            )
        finally:
            process.terminate()
            process.communicate()
    assert result["artifacts"][0]["text"].split()[1:] == ["id-allow_once", "id-reject_once"], result


def test_a_model_cannot_allow_by_text_and_no_caller_can_answer_for_an_operator(tmp_path):
    agent = build_scripted_agent(approvals={"execute": "operator"})
    admin = {"listen_address": "127.0.0.1:0"}
    with closing(LocalBridge(tmp_path, [agent], admin=admin, timeouts={"send_message": "1s"})) as bridge:
        bridge.start()

        def call_tool(name, can_elicit=False, **arguments):
            arguments["agent"] = "local/helper"
            response = post_tool_call(bridge.http, bridge.url, name, arguments, can_elicit=can_elicit)
            return parse_result(read_result(response))

        def wait_for_result(task_id, text):
            return wait_until(
                lambda: text in str(result := call_tool("get_task", taskId=task_id)) and result, 60
            )

        task_id = call_tool("send", message="ask edit\nask execute")["taskId"]
        approval_id = wait_for_result(task_id, "approvalId")["approvalId"]
        for reply in ("allow", f"allow {approval_id}"):
            call_tool("send", message=reply, taskId=task_id)
            assert wait_for_result(task_id, "approvalId")["approvalId"] == approval_id
        decision = {"message": "", "taskId": task_id, "approvalId": approval_id, "userDecision": "allow"}
        call_tool("send", **decision)
        wait_for_result(task_id, "operator")
        assert "does not wait" in call_tool("send", **decision)
        assert "not waiting for input" in call_tool("send", message="allow", taskId=task_id)
        waiting = call_tool("get_task", can_elicit=True, taskId=task_id, wait=True)
        assert waiting["state"] == "working" and "approvalId" not in waiting
