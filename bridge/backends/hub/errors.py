"""Classifies failed Hub requests and converts them to A2A errors."""

from dataclasses import dataclass

from bridge.backends.hub.identity import Identity
from bridge.protocol.errors import A2AError, LimitExceeded, PermissionDenied, Unauthenticated, Unavailable

MAX_DETAIL_CHARACTERS = 300
# The body of the Hub's 404 for an unknown path.
NO_ROUTE_TEXT = "404 page not found"
# With these statuses, or a redirect, a proxy rejects a request without forwarding it.
_NOT_FORWARDED_STATUSES = (401, 403, 429, 503)

# What each operation does, and the scope that an access token needs for it.
_OPERATIONS = {
    "me": ("identify the user", ""),
    "users": ("look up a user", ""),
    "project": ("read the project", "project:read"),
    "agents": ("list the project's agents", "agent:list"),
    "agent": ("read the agent", "agent:read"),
    "messages": ("read the agent's messages", "agent:read"),
    "conversations": ("read the agent's messages", "agent:read or inbox:read"),
    "stream": ("stream the agent's messages", "agent:read"),
    "send": (
        "message the agent",
        "agent:message (agent:attach on older Hubs; also agent:lifecycle to wake it)",
    ),
    "upload": ("store a file", "agent:message"),
    "download": ("serve a file", "agent:read"),
    "settings": ("read the defaults for a new agent", "project:read"),
    "create": ("create an agent", "agent:create"),
    "start": ("start the agent", "agent:lifecycle (agent:attach on older Hubs)"),
    "suspend": ("suspend the agent", "agent:lifecycle"),
    "delete": ("delete the agent", "agent:delete"),
    "health": ("report its health", ""),
}


class TemporarilyUnavailable(Unavailable):
    """No message can be sent to the agent, so the turn waits. `outage_reason` is `Outage.reason`."""

    def __init__(self, outage_reason: str, message: str = "") -> None:
        super().__init__(message or outage_reason[0].upper() + outage_reason[1:])
        self.outage_reason = outage_reason


class AgentMissing(TemporarilyUnavailable):
    """The agent does not exist, and the bridge cannot create it."""


@dataclass(eq=False)
class HubError(Exception):
    operation: str
    identity: Identity | None
    status: int  # 0 if no response was received
    detail: str = ""
    code: str = ""  # empty unless the response is from the Hub itself, not a proxy
    retry_after: float = 0
    sent: bool = True

    def __str__(self) -> str:
        return self.to_a2a_error().message

    @property
    def is_not_found(self) -> bool:
        return self.status == 404 and bool(self.code)

    @property
    def is_unknown_route(self) -> bool:
        """The Hub responds to an unknown path with a plain-text 404."""
        return self.status == 404 and not self.code and self.detail == NO_ROUTE_TEXT

    @property
    def is_from_proxy(self) -> bool:
        """The response is in none of the Hub's formats, so `status` does not reflect the Hub's state."""
        return bool(self.status) and not self.code and not self.is_unknown_route

    @property
    def is_forbidden(self) -> bool:
        return self.status == 403 and bool(self.code)

    @property
    def is_access_denied(self) -> bool:
        return self.status in (401, 403) and bool(self.code)

    @property
    def is_too_large(self) -> bool:
        """Specific to one request, unlike a proxy's other errors."""
        return self.status == 413 and self.operation in ("send", "upload")

    @property
    def is_transient(self) -> bool:
        """The error indicates an outage, so a later retry can succeed."""
        if self.is_from_proxy:
            return not self.is_too_large
        if self.code == "no_runtime_broker":
            return True
        if self.status == 429:
            return self.code != "quota_exceeded"
        if self.status == 401 and self.code:
            # The Hub's signing key was rotated. A restart with the new key resumes the turn.
            return self.identity is not None and self.identity.key is not None
        return self.status in (0, 408) or self.status >= 500 or self.is_unknown_route

    @property
    def is_outcome_unknown(self) -> bool:
        """The Hub may have processed the request, so it must not be retried."""
        if self.is_from_proxy:
            return not (self.status in _NOT_FORWARDED_STATUSES or 300 <= self.status < 400)
        return self.sent and (self.status == 0 or (self.status >= 500 and self.status != 503))

    @property
    def may_still_launch(self) -> bool:
        """A create or start timed out, in the bridge, a proxy or the Hub, and may yet take effect."""
        return self.is_outcome_unknown and self.code in ("", "start_outcome_unknown")

    def get_outage_reason(self) -> str:
        """Return an `Outage.reason`. Unlike `to_a2a_error`, it omits caller and request details."""
        if self.status == 0:
            return "the Hub cannot be reached"
        if self.status == 429:
            return "the Hub is rate-limiting the bridge"
        if self.is_access_denied:
            return "the Hub does not accept the bridge's token"
        return "the Hub is unavailable"

    def to_a2a_error(self) -> A2AError:
        action, scope = _OPERATIONS[self.operation]
        identity = self.identity
        if self.status == 0:
            return Unavailable(f"The Hub cannot be reached: {self.detail}")
        status_text = f"HTTP {self.status}" + (
            f": {self.detail[:MAX_DETAIL_CHARACTERS]}" if self.detail else ""
        )
        if self.status == 401 and self.code and identity is not None:
            if identity.key is None:
                return Unauthenticated(f"The Hub no longer accepts this token ({status_text})")
            return Unavailable(
                f"The Hub does not accept the bridge's token for {identity.email} ({status_text}). "
                "hub.signing_key must hold the Hub's user_signing_key, and "
                + (
                    "hub.user_id the UUID of that Hub user"
                    if identity.is_service_user
                    else "that Hub user must exist"
                )
            )
        if self.is_forbidden and identity is not None:
            user_label = f"hub.user ({identity.email})" if identity.is_service_user else identity.email
            hint = f"{user_label} needs that right on the Hub"
            if identity.key is None and scope:
                hint = f"The token must be for this project, with the scope {scope}, and {hint}"
            return PermissionDenied(f"The Hub refused to {action} ({status_text}). {hint}")
        if self.status == 429:
            return LimitExceeded(
                f"The Hub refused to {action} ({status_text})", retry_after=self.retry_after or None
            )
        if self.is_too_large:
            return Unavailable(
                f"The request to {action} is too large for the Hub or its proxy ({status_text})"
            )
        if not self.code and self.status < 500:
            return Unavailable(f"hub.endpoint does not answer as a Scion Hub's API (HTTP {self.status})")
        return Unavailable(
            f"The Hub could not {action} ({status_text})", retry_after=self.retry_after or None
        )
