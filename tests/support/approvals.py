"""A script for `ScriptedBackend` that requests approvals as the local backend does."""

from bridge.backends.local.approvals import build_question, parse_answer
from tests.support.core import get_text

# Every request's id starts with it.
REQUEST_ID_PREFIX = "5ec00"


class ApprovalScript:
    """Requests as many approvals as its first prompt says, and collects the decisions."""

    def __init__(self):
        self.decisions = []
        self.tool_call = {"kind": "execute", "title": "make test"}
        self._request_count = None

    async def __call__(self, turn):
        if self._request_count is None:
            self._request_count = int(get_text(turn.message))
        elif (answer := parse_answer(turn.message)) and answer[1] == self._request_id:
            self.decisions.append(answer[0])
        if len(self.decisions) == self._request_count:
            turn.complete("done")
        else:
            turn.request_input(*build_question(self._request_id, self.tool_call))

    @property
    def _request_id(self):
        return f"{REQUEST_ID_PREFIX}{len(self.decisions):03}"
