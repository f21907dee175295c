"""The production server with a backend that emits large output. Its arguments are `--config FILE`.

The agent acts on the first text part of a message:
    complete N   emits an artifact of N bytes and completes
    pause N      emits an artifact of N bytes and keeps working
    (other)      keeps working
"""

import sys
from functools import partial
from uuid import uuid4

from twisted.internet.defer import Deferred

from bridge.cli import runtime
from bridge.protocol.agent import AgentInfo
from bridge.protocol.model import Artifact, Part
from bridge.tasks.backend import Backend
from tests.support.backend_server import serve_backend


class LargeOutputBackend(Backend):
    name = "scripted"

    async def describe_agent(self, snapshot, caller, agent):
        return AgentInfo(agent, agent.slug, "An agent with large output")

    async def list_agents(self, snapshot, caller):
        return []

    async def route_message(self, snapshot, caller, agent, message, *, context_chosen):
        return uuid4().hex

    async def run_turn(self, turn):
        command, _, size = turn.message.parts[0].text.partition(" ")
        if size:
            turn.emit_artifact(Artifact("answer", [Part("x" * int(size))]))
        if command == "complete":
            turn.complete()
        else:
            stopped = Deferred()
            turn.on_stop(stopped.callback)
            await stopped


if __name__ == "__main__":
    runtime.run(partial(serve_backend, LargeOutputBackend(), sys.argv[2]))
