"""Per-request state that is independent of the binding."""

import re
from random import getrandbits

from bridge.auth.credentials import Credentials
from bridge.auth.policy import ANONYMOUS
from bridge.config.snapshot import Snapshot
from bridge.http.server_transaction import CallerConnection
from bridge.protocol.caller import AgentRef

_REQUEST_ID = re.compile(r"[\w.:=/+-]{1,128}", re.ASCII)
_TRACEPARENT = re.compile(r"(?!ff)[0-9a-f]{2}-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
NO_AGENT = AgentRef("", "")


class RequestContext:
    """Populated during processing, so that an error at any step is audited with its caller and action."""

    __slots__ = (
        "action",
        "agent",
        "caller",
        "connection",
        "credentials",
        "extensions",
        "request_id",
        "snapshot",
        "trace",
    )

    def __init__(
        self,
        snapshot: Snapshot,
        credentials: Credentials,
        request_id: str = "",
        traceparent: str = "",
        connection: CallerConnection | None = None,
    ) -> None:
        self.snapshot = snapshot
        self.credentials = credentials
        self.connection = connection
        # Both values are logged and forwarded to other servers, so malformed ones are discarded.
        is_valid = request_id and _REQUEST_ID.fullmatch(request_id)
        self.request_id = request_id if is_valid else f"{getrandbits(64):016x}"
        self.trace = traceparent if traceparent and _TRACEPARENT.fullmatch(traceparent) else ""
        self.caller = ANONYMOUS
        self.agent = NO_AGENT
        self.action = "request"
        # URIs of the activated extensions, for the response headers.
        self.extensions: list[str] = []
