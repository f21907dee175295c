"""A mock Messages API on loopback. A keyword in the prompt selects a ScriptedResponse."""

import json
import re
import secrets
import select
import threading
from dataclasses import dataclass, field
from http.server import ThreadingHTTPServer

from tests.support.sockets import QuietHandler

UNSCRIPTED = "Nothing is scripted for this."
HTTP_ERROR = object()  # a step that responds with HTTP 400
UNAUTHORIZED = object()  # a step that responds with HTTP 401
END_BLOCK = object()  # ends the current text block
DISCONNECT = object()  # closes the connection in the middle of a response


@dataclass
class ToolUse:
    name: str
    input: dict


@dataclass
class StopReason:
    """The last item of a step. It replaces the response's default `stop_reason`."""

    value: str


def read_inbox(request):
    return ToolUse("Read", {"file_path": request.inbox_file, "limit": 3})


def write_outbox(name, content):
    return lambda request: ToolUse("Write", {"file_path": f"{request.outbox}/{name}", "content": content})


class ResponseBarrier:
    """Blocks a response at this step until the test calls `release`."""

    def __init__(self):
        self.reached = threading.Event()
        self._released = threading.Event()
        self.is_disconnected = False

    def release(self):
        self._released.set()

    def wait_until_reached(self):
        assert self.reached.wait(60), "no model request reached the barrier within 60 s"

    def block_response(self, connection):
        self.reached.set()
        while not (self._released.wait(0.01) or self.is_disconnected):
            self.is_disconnected = bool(
                select.select([connection], [], [], 0)[0]
            )  # readable only once closed


@dataclass
class Request:
    body: dict
    agent_id: str | None

    @property
    def conversation_text(self):
        return "\n".join(_iterate_strings(self.body["messages"]))

    @property
    def latest_messages(self):
        messages = self.body["messages"]
        assistant_indexes = [
            index for index, message in enumerate(messages) if message["role"] == "assistant"
        ]
        return messages[assistant_indexes[-1] + 1 :] if assistant_indexes else messages

    @property
    def latest_text(self):
        return "\n".join(_iterate_strings(self.latest_messages))

    @property
    def tool_results(self):
        blocks = [b for m in self.latest_messages if isinstance(m["content"], list) for b in m["content"]]
        return [block for block in blocks if block["type"] == "tool_result"]

    @property
    def keywords(self):
        """Keywords in priority order. A tool result may quote the keyword of another conversation."""
        quoted = "\n".join(_iterate_strings(self.tool_results))
        keywords = re.findall(r"cue[0-9a-f]{12}", self.latest_text)[::-1]
        return sorted(keywords, key=lambda keyword: (keyword in quoted, f"toolu_{keyword}" not in quoted))

    @property
    def tool_result(self):
        block = self.tool_results[0]
        content = block["content"]
        text = content if isinstance(content, str) else content[0]["text"]
        return ToolResult(text.split("\n\n<system-reminder>")[0], block.get("is_error", False))

    @property
    def tools(self):
        return {tool["name"] for tool in self.body["tools"]}

    @property
    def outbox(self):
        return re.findall(r"/\S*a2a-outbox(?:-\w+/\w+)?", self.conversation_text)[-1]

    @property
    def inbox_file(self):
        return re.findall(r" in (/\S*a2a-inbox\S+)\]", self.conversation_text)[-1]


@dataclass
class ToolResult:
    text: str
    is_error: bool


@dataclass
class ScriptedResponse:
    """One step per request: text, a ToolUse, a ResponseBarrier, a list of those, or a function of it.

    The last step repeats, since Claude Code retries.
    """

    steps: list
    keyword: str = field(default_factory=lambda: f"cue{secrets.token_hex(6)}")
    requests: list = field(default_factory=list)

    def __str__(self):
        return self.keyword


class MockModel:
    def __init__(self):
        self.requests = []
        self._scripts = {}
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.model = self
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, daemon=True).start()

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def add_script(self, *steps):
        script = ScriptedResponse(list(steps))
        self._scripts[script.keyword] = script
        return script

    def select_response(self, request):
        """Return the keyword and the step's items. Tool call IDs embed the keyword to route their results."""
        if not request.body.get("tools"):
            return "", ["A side request."]
        self.requests.append(request)
        script = next(map(self._scripts.get, request.keywords), None) or self._find_continued_script(request)
        if script is None:
            return "", [UNSCRIPTED]
        script.requests.append(request)
        step = script.steps[min(len(script.requests), len(script.steps)) - 1]
        step = step(request) if callable(step) else step
        return script.keyword, step if isinstance(step, list) else [step]

    def _find_continued_script(self, request):
        """Claude Code's continuation request has no keyword, so use the conversation's last one."""
        keywords = re.findall(r"cue[0-9a-f]{12}", request.conversation_text)
        script = self._scripts.get(keywords[-1]) if keywords else None
        return script if script and len(script.requests) < len(script.steps) else None


class _Handler(QuietHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.path.partition("?")[0] != "/v1/messages":
            return self.send_error(404)
        request = Request(json.loads(body), self.headers["x-claude-code-agent-id"])
        keyword, items = self.server.model.select_response(request)
        is_error = items in ([HTTP_ERROR], [UNAUTHORIZED])
        if not (is_error or request.body.get("stream")):
            return self._send_whole_message(request, items)
        self.send_response(401 if items == [UNAUTHORIZED] else 400 if is_error else 200)
        self.send_header("Content-Type", "application/json" if is_error else "text/event-stream")
        self.end_headers()
        if is_error:
            error = {"type": "invalid_request_error", "message": "private detail of the account"}
            return self.wfile.write(json.dumps({"type": "error", "error": error}).encode())
        try:
            for kind, fields in _generate_events(request, keyword, items, self.connection):
                self.wfile.write(f"event: {kind}\ndata: {json.dumps({'type': kind, **fields})}\n\n".encode())
        except ConnectionError:
            pass  # the turn was interrupted
        return None

    def _send_whole_message(self, request, items):
        """Claude Code falls back to a non-streaming request when streams keep failing."""
        _, start = next(_generate_events(request, "", [], self.connection))
        content = [{"type": "text", "text": item} for item in items if isinstance(item, str)]
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(
            json.dumps({**start["message"], "content": content, "stop_reason": "end_turn"}).encode()
        )


def _generate_events(request, keyword, items, connection):
    usage = {"input_tokens": 1, "output_tokens": 1}
    message = {"id": f"msg_{secrets.token_hex(8)}", "type": "message", "role": "assistant", "content": []}
    yield "message_start", {"message": {**message, "model": request.body["model"], "usage": usage}}
    index, in_text = 0, False
    reason = "tool_use" if any(isinstance(item, ToolUse) for item in items) else "end_turn"
    for item in items:
        if isinstance(item, ResponseBarrier):
            item.block_response(connection)
        elif item is DISCONNECT:
            return
        elif isinstance(item, StopReason):
            reason = item.value
        elif isinstance(item, str):
            if not in_text:
                yield "content_block_start", {"index": index, "content_block": {"type": "text", "text": ""}}
            in_text = True
            yield "content_block_delta", {"index": index, "delta": {"type": "text_delta", "text": item}}
        else:
            if in_text:
                yield "content_block_stop", {"index": index}
                index, in_text = index + 1, False
            if item is END_BLOCK:
                continue
            block = {"type": "tool_use", "id": f"toolu_{keyword}{secrets.token_hex(4)}", "name": item.name}
            yield "content_block_start", {"index": index, "content_block": {**block, "input": {}}}
            delta = {"type": "input_json_delta", "partial_json": json.dumps(item.input)}
            yield "content_block_delta", {"index": index, "delta": delta}
            yield "content_block_stop", {"index": index}
            index += 1
    if in_text:
        yield "content_block_stop", {"index": index}
    yield "message_delta", {"delta": {"stop_reason": reason}, "usage": usage}
    yield "message_stop", {}


def _iterate_strings(value):
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_strings(item)
