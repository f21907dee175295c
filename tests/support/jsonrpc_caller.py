"""A minimal JSON-RPC client that shares no code with the server, so that tests check the wire format."""

import json
import re
import uuid

import httpx

from tests.support.claude_session import TIMEOUT
from tests.support.waiting import wait_until

_ACTIVE_STATES = ("TASK_STATE_SUBMITTED", "TASK_STATE_WORKING")


class JsonRpcCaller:
    def __init__(self, startup_output, headers=None, verify=False):
        match = re.search(r"https?://[\w.]+:\d+", startup_output)
        assert match, startup_output
        self.url = match[0]
        headers = {"A2A-Version": "1.0", "Connection": "close", **(headers or {})}
        self.http = httpx.Client(
            base_url=self.url, headers=headers, verify=verify, timeout=TIMEOUT, trust_env=False
        )

    def call_method(self, method, **params):
        reply = self.http.post("/a2a/jsonrpc", json=_build_request(method, params)).json()
        assert "result" in reply, reply
        return reply["result"]

    def send_message(self, *parts, **fields):
        return self.call_method("SendMessage", message=build_message(*parts, **fields))["task"]

    def start_task(self, *parts, **fields):
        configuration = {"returnImmediately": True}
        return self.call_method(
            "SendMessage", message=build_message(*parts, **fields), configuration=configuration
        )["task"]["id"]

    def stream_message(self, *parts, **fields):
        request = _build_request("SendStreamingMessage", {"message": build_message(*parts, **fields)})
        with self.http.stream("POST", "/a2a/jsonrpc", json=request) as response:
            for line in response.iter_lines():
                if line.startswith("data:"):
                    yield json.loads(line[5:])["result"]

    def wait_for_task(self, task_id):
        wait_until(
            lambda: self.call_method("GetTask", id=task_id)["status"]["state"] not in _ACTIVE_STATES, TIMEOUT
        )
        return self.call_method("GetTask", id=task_id)


def build_message(*parts, **fields):
    parts = [part if isinstance(part, dict) else {"text": str(part)} for part in parts]
    return {"messageId": str(uuid.uuid4()), "role": "ROLE_USER", "parts": parts, **fields}


def get_answer(task):
    assert task["status"]["state"] == "TASK_STATE_COMPLETED", task["status"]
    assert task["artifacts"][0]["name"] == "answer"
    return task["artifacts"][0]["parts"][0]["text"]


def get_failure_text(task):
    assert task["status"]["state"] == "TASK_STATE_FAILED" and not task.get("artifacts"), task
    return task["status"]["message"]["parts"][0]["text"]


def _build_request(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
