"""An ACP agent that shares no code with the bridge. Each line of a prompt is `COMMAND ARGUMENT`."""

import json
import os
import queue
import subprocess
import sys
import threading
import time
import uuid
from pathlib import Path

HISTORY = Path.home() / "history.json"
OPTIONS = [
    {"optionId": f"id-{kind}", "name": kind, "kind": kind}
    for kind in ("allow_always", "reject_once", "allow_once")
]


def write_message(**fields):
    print(json.dumps({"jsonrpc": "2.0", **fields}), flush=True)


class Agent:
    def __init__(self):
        self.session_id, self.history = "", []
        self.responses, self.is_canceled = queue.Queue(), threading.Event()
        self.input_lock = threading.Lock()

    def send_update(self, kind, /, **fields):
        update = {"sessionUpdate": kind, **fields}
        write_message(method="session/update", params={"sessionId": self.session_id, "update": update})

    def send_text(self, text):
        self.send_update("agent_message_chunk", content={"type": "text", "text": text})

    def request_permission(self, kind, path=None, field="locations"):
        call_id = str(uuid.uuid4())
        self.send_update("tool_call", toolCallId=call_id, title=f"Use {kind}", kind=kind, rawInput={"n": 1})
        params = {"sessionId": self.session_id, "toolCall": {"toolCallId": call_id}, "options": OPTIONS}
        if path:
            params["toolCall"][field] = [{"path": os.path.join(os.getcwd(), os.path.expanduser(path))}]
        write_message(id=call_id, method="session/request_permission", params=params)
        outcome = self.responses.get()["result"]["outcome"]
        self.send_update("tool_call_update", toolCallId=call_id, status="completed")
        return outcome.get("optionId", outcome["outcome"])

    def send_large_messages(self, kind):
        """Send 96 messages of 1 MiB, without waiting for a response."""
        if kind == "unread_responses":
            self.input_lock.acquire()
        for index in range(96):
            text = "x" * 2**20
            tool_call = {"toolCallId": str(index), "kind": "edit", "rawInput": {"text": text}}
            if kind == "tool_calls":
                self.send_update("tool_call", **tool_call)
            elif kind == "permission_requests":
                params = {"sessionId": self.session_id, "toolCall": tool_call, "options": OPTIONS}
                write_message(id=index, method="session/request_permission", params=params)
            else:
                write_message(id=text, method="unknown")

    def run_prompt(self, request_id, prompt):
        self.is_canceled.clear()
        result = {"stopReason": "end_turn"}
        for line in prompt.splitlines():
            command, _, argument = line.partition(" ")
            if self.is_canceled.is_set():
                break
            match command:
                case "say":
                    self.send_text(argument)
                case "stamp":
                    chunk_count, interval = argument.split()
                    for _ in range(int(chunk_count)):
                        time.sleep(float(interval))
                        self.send_text(f"{time.monotonic()} ")
                case "surrogate":
                    self.send_text("a\ud800b")
                case "remember":
                    self.history.append(argument)
                    HISTORY.write_text(json.dumps([self.session_id, self.history]))
                case "recall":
                    self.send_text(f"history: {' '.join(self.history)}")
                case "shell":
                    self.send_text(subprocess.getoutput(argument) or "(no output)")
                case "ask":
                    option_id = self.request_permission(*argument.split())
                    with open("decisions", "a") as decisions:
                        print(option_id, file=decisions)
                    self.send_text(option_id)
                case "plan":
                    self.send_update("plan", entries=[{"content": argument, "status": "pending"}])
                case "wait":
                    while not (os.path.exists(argument) or self.is_canceled.wait(0.02)):
                        pass
                case "cost":
                    cost = {"amount": float(argument), "currency": "USD"}
                    self.send_update("usage_update", used=1, size=2, cost=cost)
                    result["usage"] = {"inputTokens": 7, "outputTokens": 3}
                case "large":
                    self.send_large_messages(argument)
                case "stop":
                    result["stopReason"] = argument
                case "crash":
                    os._exit(3)
                case "authenticate" if not os.path.exists(argument):
                    return write_message(id=request_id, error={"code": -32000, "message": "Invalid key"})
                case "error":
                    return write_message(id=request_id, error={"code": -32603, "message": argument})
        if self.is_canceled.is_set():
            Path("canceled").touch()
            result["stopReason"] = "cancelled"
        return write_message(id=request_id, result=result)

    def handle_message(self, message):
        request_id, params = message.get("id"), message.get("params")
        match message.get("method"):
            case None:
                self.responses.put(message)
            case "initialize":
                print("A log line on standard output", flush=True)
                result = {"protocolVersion": 1, "agentCapabilities": {"loadSession": True}}
                write_message(id=request_id, result=result)
            case "session/new" if os.environ.get("NO_CREDENTIAL"):
                write_message(id=request_id, error={"code": -32000, "message": "Authentication required"})
            case "session/new":
                self.session_id = str(uuid.uuid4())
                HISTORY.write_text(json.dumps([self.session_id, []]))
                write_message(id=request_id, result={"sessionId": self.session_id})
            case "session/load" if not HISTORY.exists():
                write_message(id=request_id, error={"code": -32002, "message": "Unknown session"})
            case "session/load":
                self.session_id, self.history = json.loads(HISTORY.read_text())
                assert params["sessionId"] == self.session_id
                self.send_text("replayed history")
                write_message(id=request_id, result={})
            case "session/prompt":
                arguments = request_id, params["prompt"][0]["text"]
                threading.Thread(target=self.run_prompt, args=arguments, daemon=True).start()
            case "session/cancel":
                self.is_canceled.set()


if __name__ == "__main__":
    agent = Agent()
    for input_line in sys.stdin:
        with agent.input_lock:
            agent.handle_message(json.loads(input_line))
