"""The bridge around a scripted backend, since a Hub carries no chunks or large messages. Argument: its YAML.

The agent acts on the first word it is sent:
    chunks N   streams N chunks, giving the event loop a turn after each
    held N     does the same once it is released
    release    releases held tasks, and answers as for other text
    (other)    answers with the text's length
"""

import asyncio
import sys
from functools import partial
from uuid import uuid4

from twisted.internet.defer import Deferred

from bridge.cli import runtime
from bridge.protocol.agent import AgentInfo
from bridge.protocol.caller import AgentRef
from bridge.protocol.model import Artifact, Part
from bridge.tasks.backend import Backend
from tests.support.backend_server import serve_backend


class ScriptedBackend(Backend):
    name = "scripted"

    def __init__(self):
        self._held = []

    async def describe_agent(self, snapshot, caller, agent):
        return AgentInfo(agent, agent.slug, "A scripted agent")

    async def list_agents(self, snapshot, caller):
        return [AgentInfo(AgentRef("bench", f"a{index}"), "a", "A scripted agent") for index in range(100)]

    async def route_message(self, snapshot, caller, agent, message, *, context_chosen):
        return uuid4().hex

    async def run_turn(self, turn):
        text = turn.message.parts[0].text
        word, _, count = text[:100].partition(" ")
        while word == "release" and self._held:
            self._held.pop().callback(None)
        if word == "held":
            self._held.append(released := Deferred())
            await released
        if word not in ("chunks", "held"):
            turn.complete(f"length {len(text)}")
            return
        for index in range(int(count)):
            turn.emit_artifact(
                Artifact("answer", [Part(f"chunk {index} ")]), append=index > 0, last_chunk=False
            )
            next_turn = Deferred()
            asyncio.get_running_loop().call_soon(next_turn.callback, None)
            await next_turn
        turn.complete()


if __name__ == "__main__":
    runtime.run(partial(serve_backend, ScriptedBackend(), sys.argv[1]))
