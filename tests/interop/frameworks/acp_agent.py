"""An ACP agent that streams the `Reply` that its prompt names. Usage: acp_agent.py REPLY_DIRECTORY."""

import json
import os
import re
import sys
import time
from pathlib import Path

from scripted_acp_agent import Agent, write_message

CHUNK_LENGTH = 5
# Long enough that an answer spans several of the agent host's batches.
CHUNK_INTERVAL = 0.01


class ReplyAgent(Agent):
    def run_prompt(self, request_id, prompt):
        # LiteLLM resends the conversation, so the last name is the current one.
        name = ["default", *re.findall(r"case[0-9a-f]{12}", prompt)][-1]
        reply = json.loads(Path(sys.argv[1], name).read_text())
        if reply["progress"]:
            self.send_text(reply["progress"])
            self.send_update("plan", entries=[{"content": "Look it up", "status": "pending"}])
            self.send_update("tool_call", toolCallId="1", title="Look it up", kind="search")
        time.sleep(reply["delay"])
        if reply["is_crash"]:
            os._exit(3)
        text = "\n".join(reply["pieces"])
        if reply["is_question"]:
            text = self.request_permission("edit")
        for start in range(0, len(text), CHUNK_LENGTH):
            self.send_text(text[start : start + CHUNK_LENGTH])
            time.sleep(CHUNK_INTERVAL)
        write_message(id=request_id, result={"stopReason": "end_turn"})


if __name__ == "__main__":
    agent = ReplyAgent()
    for input_line in sys.stdin:
        agent.handle_message(json.loads(input_line))
