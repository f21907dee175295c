"""The backend that the A2A TCK expects. The prefix of `message_id` selects the behavior."""

from uuid import uuid4

from bridge.protocol.model import Artifact, Message, Part, Role
from tests.support.core import ScriptedBackend

FILE = {"filename": "output.txt", "media_type": "text/plain"}
# The first matching prefix applies, so longer prefixes come first.
ARTIFACTS = {
    "tck-artifact-text": Part("Generated text content"),
    "tck-artifact-data": Part(data={"key": "value", "count": 42}),
    "tck-artifact-file-url": Part(url="http://127.0.0.1:9/output.txt", **FILE),
    "tck-artifact-file": Part(raw=b"Generated file content", **FILE),
}


class TckBackend(ScriptedBackend):
    def __init__(self, always_ask):
        super().__init__(self._run_scenario)
        self._always_ask = always_ask

    def get_input_modes(self, snapshot, agent):
        # With `*/*`, the TCK would skip its tests of an unsupported media type.
        return "text/plain", "application/json", "application/octet-stream"

    async def route_message(self, snapshot, caller, agent, message, *, context_chosen):
        if message.message_id.startswith("tck-message-response"):
            return Message(Role.AGENT, [Part("Direct message response")], uuid4().hex, message.context_id)
        return uuid4().hex

    async def _run_scenario(self, turn):
        message_id = turn.message.message_id
        if self._always_ask or message_id.startswith("tck-input-required"):
            turn.request_input("Please say more")
            return
        if not message_id.startswith("tck-stream-002"):
            part = next(
                (part for prefix, part in ARTIFACTS.items() if message_id.startswith(prefix)), Part("Done")
            )
            turn.emit_artifact(Artifact(uuid4().hex, [part]))
        turn.complete()
