"""A streaming model for four providers' APIs. It obeys a conversation's last `((COMMAND ARGUMENT))`."""

import json
import re
import threading
import uuid
from contextlib import suppress
from http.server import BaseHTTPRequestHandler

_COMMAND = re.compile(r"\(\((say|recall|run|pause|truncate) ([^()]*)\)\)")
_TOOL_RESULT = re.compile(r'"role": "tool"|"functionResponse"|"function_call_output"|"tool_result"')
# A `pause` response stops after its first chunk until this is set.
resume_event = threading.Event()


class TruncatedChunks(list):
    """The response ends with the provider's stop reason for the limit of output tokens."""

    # The request's `max_tokens`, or else this model's own limit.
    token_count = 65536


def count_output_tokens(chunks):
    return chunks.token_count if isinstance(chunks, TruncatedChunks) else 5


def plan_response(conversation, has_tools):
    """Return the chunks of text, or else a shell command."""
    text = json.dumps(conversation)
    commands = list(_COMMAND.finditer(text))
    if not (commands and has_tools):
        return ["A title"], None
    match commands[-1].groups():
        case "run", _ if _TOOL_RESULT.search(text, commands[-1].end()):
            return ["The tool returned"], None
        case "run", shell_command:
            return [], shell_command
        case "recall", _:
            return ["Said:", *(f" {each[2]}" for each in commands if each[1] == "say")], None
        case "pause", _:
            return iter_paused_chunks(), None
        case "truncate", _:
            return TruncatedChunks(["partial"]), None
        case _, argument:
            return [argument[:2], argument[2:]], None


def iter_paused_chunks():
    yield "before"
    resume_event.wait(120)
    yield " after"


def iter_chat_events(chunks, shell_command):
    def build_event(delta, finish_reason=None):
        return {"id": "1", "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}]}

    for chunk in chunks:
        yield build_event({"content": chunk})
    if shell_command:
        function = {"name": "bash", "arguments": json.dumps({"command": shell_command, "description": "Run"})}
        yield build_event({"tool_calls": [{"index": 0, "id": uuid.uuid4().hex, "function": function}]})
    usage = {"prompt_tokens": 10, "completion_tokens": count_output_tokens(chunks)}
    reason = "length" if isinstance(chunks, TruncatedChunks) else "stop"
    yield build_event({}, "tool_calls" if shell_command else reason) | {"usage": usage}


def iter_gemini_events(chunks, shell_command):
    def build_event(part, **fields):
        return {"candidates": [{"content": {"role": "model", "parts": [part]}, **fields}]}

    for chunk in chunks:
        yield build_event({"text": chunk})
    call = {"functionCall": {"name": "run_shell_command", "args": {"command": shell_command}}}
    usage = {"promptTokenCount": 10, "candidatesTokenCount": count_output_tokens(chunks)}
    reason = "MAX_TOKENS" if isinstance(chunks, TruncatedChunks) else "STOP"
    yield build_event(call if shell_command else {"text": ""}, finishReason=reason) | {"usageMetadata": usage}


def iter_responses_events(chunks, shell_command):
    item_id = uuid.uuid4().hex
    yield {"type": "response.created", "response": {"id": item_id}}
    if shell_command:
        arguments = {"cmd": shell_command, "sandbox_permissions": "require_escalated", "justification": "Run"}
        item = {"type": "function_call", "call_id": item_id, "name": "exec_command"}
        item["arguments"] = json.dumps(arguments)
    else:
        item, text = {"type": "message", "id": item_id, "role": "assistant", "content": []}, ""
        yield {"type": "response.output_item.added", "item": item}
        for chunk in chunks:
            text += chunk
            yield {"type": "response.output_text.delta", "item_id": item_id, "delta": chunk}
        item["content"] = [{"type": "output_text", "text": text}]
    yield {"type": "response.output_item.done", "item": item}
    usage = {"input_tokens": 10, "output_tokens": 5, "total_tokens": 15}
    response = {"id": item_id, "usage": usage}
    if isinstance(chunks, TruncatedChunks):
        details = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        yield {"type": "response.incomplete", "response": response | details}
    else:
        yield {"type": "response.completed", "response": response}


def iter_anthropic_events(chunks, shell_command):
    message_id, usage = f"msg_{uuid.uuid4().hex}", {"input_tokens": 10, "output_tokens": 5}
    message = {"id": message_id, "type": "message", "role": "assistant", "model": "my-model", "content": []}
    yield {"type": "message_start", "message": message | {"usage": usage}}
    block, deltas = {"type": "text", "text": ""}, ({"type": "text_delta", "text": chunk} for chunk in chunks)
    if shell_command:
        block = {"type": "tool_use", "id": f"toolu_{message_id}", "name": "Bash", "input": {}}
        deltas = [{"type": "input_json_delta", "partial_json": json.dumps({"command": shell_command})}]
    yield {"type": "content_block_start", "index": 0, "content_block": block}
    for delta in deltas:
        yield {"type": "content_block_delta", "index": 0, "delta": delta}
    yield {"type": "content_block_stop", "index": 0}
    stop_reason = "tool_use" if shell_command else "end_turn"
    if isinstance(chunks, TruncatedChunks):
        stop_reason = "max_tokens"
    yield {"type": "message_delta", "delta": {"stop_reason": stop_reason}, "usage": usage}
    yield {"type": "message_stop"}


_APIS = {
    "/messages": ("messages", iter_anthropic_events),
    "/chat/completions": ("messages", iter_chat_events),
    ":streamGenerateContent": ("contents", iter_gemini_events),
    "/responses": ("input", iter_responses_events),
}


class ModelHandler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        api = next((api for suffix, api in _APIS.items() if suffix in self.path), None)
        if api is None:
            self.send_error(404)
            return
        request, (field, iter_events) = json.loads(body), api
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()
        chunks, shell_command = plan_response(request[field], bool(request.get("tools")))
        if isinstance(chunks, TruncatedChunks):
            chunks.token_count = request.get("max_tokens", chunks.token_count)
        with suppress(ConnectionError):
            for event in iter_events(chunks, shell_command):
                name_field = f"event: {event['type']}\n" if "type" in event else ""
                self.wfile.write(f"{name_field}data: {json.dumps(event)}\n\n".encode())

    def log_message(self, *_):
        pass
