"""Agents behind a bridge process, one class for each backend. A test scripts them only through `Reply`."""

import json
import re
import secrets
import sys
import uuid
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path

import httpx

from tests.support import claude_service
from tests.support.bridge import API_KEY, BridgeProcess, SimulatedHub
from tests.support.claude_session import Machine
from tests.support.local_agents import PYTHON, SCRIPT, LocalBridge, build_scripted_agent
from tests.support.mock_model import MockModel, write_outbox
from tests.support.reactor import call_in_reactor


@dataclass(frozen=True)
class Reply:
    """What an agent does in one turn."""

    # The agent sends each piece separately. Each is a whole line, since a Hub joins them with newlines.
    pieces: tuple[str, ...]
    progress: str = ""
    delay: float = 0
    is_question: bool = False
    # The agent crashes instead of sending `pieces`.
    is_crash: bool = False

    @property
    def text(self):
        return "\n".join(self.pieces)


DEFAULT_REPLY = Reply(("Hello, caller.",))
ANSWER_ONLY_KEY = f"answer-only-{API_KEY}"


def generate_prompt():
    return f"case{secrets.token_hex(6)}"


def build_overrides(send_timeout):
    """Return the settings that the cases need. The keys have one name, so each can list the other's tasks."""
    keys = [{"name": "test", "key": API_KEY}, {"name": "test", "key": ANSWER_ONLY_KEY, "answer_only": True}]
    return {"auth": {"api_keys": keys}, "timeouts": {"send_message": f"{send_timeout}s"}}


class Agent:
    """A subclass has `script_reply(reply)`, which returns a prompt that causes `reply`."""

    def __init__(self, url, key):
        self.url, self.key = url, key

    def restart(self):
        """Call after a crash, for a backend that does not restart its agent."""

    def start_task(self, prompt):
        message = {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": [{"text": prompt}]}
        self._call_method("SendMessage", message=message, configuration={"returnImmediately": True})

    def find_task(self, prompt):
        """Return the newest task that has `prompt` in its history."""
        tasks = self._call_method("ListTasks", pageSize=10, historyLength=100)["tasks"]
        return next(task for task in tasks if prompt in str(task["history"]))

    def _call_method(self, method, **params):
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        response = httpx.post(self.url, json=request, headers={"X-API-Key": self.key}, trust_env=False).json()
        assert "result" in response, response
        return response["result"]


class HubAgent(Agent):
    def __init__(self, url, key, hub, replies):
        super().__init__(url, key)
        self._hub = hub
        self._replies = replies

    def restart(self):
        call_in_reactor(self._hub.agent.start)

    def script_reply(self, reply):
        self._replies[prompt := generate_prompt()] = reply
        return prompt


class LocalAgent(Agent):
    """With `is_question` it asks for an approval, and answers with the id of the selected option."""

    def __init__(self, url, key, reply_directory):
        super().__init__(url, key)
        self._reply_directory = reply_directory

    def script_reply(self, reply, prompt=None):
        prompt = prompt or generate_prompt()
        (self._reply_directory / prompt).write_text(json.dumps(asdict(reply)))
        return prompt


class ClaudeAgent(Agent):
    """Reports `progress` before a tool call that writes a file. Ignores the later fields of `Reply`."""

    def __init__(self, url, key, model):
        super().__init__(url, key)
        self._model = model

    def script_reply(self, reply):
        write_file = write_outbox("notes.txt", "These are notes.")
        steps = [lambda request: [reply.progress, write_file(request)]] if reply.progress else []
        return str(self._model.add_script(*steps, reply.text.splitlines(keepends=True)))


@contextmanager
def serve_hub_agent(directory, send_timeout):
    replies = {}

    async def run_turn(turn):
        # LiteLLM resends the conversation, so the last prompt is the current one.
        prompts = re.findall(r"case[0-9a-f]{12}", turn.text)
        reply = replies[prompts[-1]] if prompts else DEFAULT_REPLY
        if reply.progress:
            turn.send_message(reply.progress)
        await turn.sleep(reply.delay)
        if reply.is_crash:
            turn.simulate_crash()
        *first_pieces, last_piece = reply.pieces
        for piece in first_pieces:
            turn.send_piece(piece)
        (turn.request_input if reply.is_question else turn.send_reply)(last_piece)

    hub = SimulatedHub(script=run_turn)
    bridge = BridgeProcess(directory, hub.build_settings(directory) | build_overrides(send_timeout))
    try:
        hub.dial_bridge(bridge.start())
        yield HubAgent(bridge.get_agent_url(), API_KEY, hub, replies)
        assert "traceback" not in bridge.log.lower(), bridge.log
    finally:
        bridge.close()
        hub.stop()


@contextmanager
def serve_local_agent(directory, send_timeout):
    (reply_directory := directory / "replies").mkdir()
    script = str(Path(__file__).with_name("acp_agent.py"))
    # With one process, a task waits in the queue behind another.
    settings = build_scripted_agent(
        command=[PYTHON, "-S", script, str(reply_directory)],
        env={"PYTHONPATH": str(Path(SCRIPT).parent)},
        read_only_paths=[sys.base_prefix, SCRIPT, script, str(reply_directory)],
        max_processes=1,
    )
    base_settings = {
        "bridge": {"listen_address": "127.0.0.1:0"},
        "auth": {"scheme": "apiKey"},
        "state": {"database": str(directory / "state.db")},
    }
    bridge = LocalBridge(directory, [settings], base_settings, **build_overrides(send_timeout))
    try:
        agent = LocalAgent(bridge.start().get_agent_url(), API_KEY, reply_directory)
        agent.script_reply(DEFAULT_REPLY, "default")
        yield agent
        assert "traceback" not in bridge.log.lower(), bridge.log
        bridge.stop()
    finally:
        bridge.close()


@contextmanager
def serve_claude_agent(directory):
    model = MockModel()
    try:
        with claude_service.run_service(Machine(directory, model)) as caller:
            yield ClaudeAgent(f"{caller.url}/a2a/jsonrpc", claude_service.KEY, model)
    finally:
        model.close()
