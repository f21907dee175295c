"""A mock Chat Completions API for CrewAI's own model.

It delegates each `<prompt>` of the task in turn. Its final answer is a JSON list of the texts that it was
shown: for each prompt, the agent's last message.
"""

import json
import re

from tests.interop.frameworks.driver import resolve_prompt
from tests.support.sockets import QuietHandler


class CrewModelHandler(QuietHandler):
    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        task_text = [message["content"] for message in request["messages"] if message["role"] == "user"][-1]
        message = {"role": "assistant", "content": json.dumps(_choose_action(task_text))}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        body = {"id": "1", "object": "chat.completion", "created": 0, "model": "mock", "choices": [choice]}
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps(body).encode())


def _choose_action(task_text):
    prompts = re.findall(r"<prompt>(.*?)</prompt>", task_text) or ["Hello"]
    history = task_text.partition("<PREVIOUS_A2A_CONVERSATION>")[2].partition("</PREVIOUS_A2A_CONVERSATION>")[
        0
    ]
    replies, prompt = {}, None
    for message in map(json.loads, re.findall(r"^\{$.*?^\}$", history, re.M | re.S)):
        text = "".join(part.get("text", "") for part in message["parts"])
        if message["role"] == "user":
            prompt = text
            replies.setdefault(prompt, "")
        else:
            replies[prompt] = text
    # A model cannot reply to a question that it was not shown, so that ends the conversation.
    if len(replies) < len(prompts) and all(replies.values()):
        prompt = resolve_prompt(prompts[len(replies)], list(replies.values()))
        return {"a2a_ids": [], "is_a2a": True, "message": prompt}
    return {"a2a_ids": [], "is_a2a": False, "message": json.dumps(list(replies.values()))}
