"""Client-side errors. An agent's error responses are raised as `bridge.protocol.errors` classes."""

from bridge.protocol.errors import A2AError, TaskNotFound


class BadInput(A2AError):
    """An option, argument or local file cannot be used."""

    reason = "BAD_INPUT"


class SignInFailed(A2AError):
    """No credential satisfies the card, the origin is not allowed, or the issuer returned an error."""

    reason = "SIGN_IN_FAILED"


class UntrustedCard(A2AError):
    """The card's signature is invalid, or is required and missing."""

    reason = "UNTRUSTED_CARD"


class Unreachable(A2AError):
    """No response was received."""

    reason = "UNREACHABLE"


class TimedOut(Unreachable):
    """The caller's timeout expired."""

    reason = "TIMED_OUT"


class NoResponse(Unreachable):
    """The request was sent, so the server may have processed it."""


class Dropped(NoResponse):
    """The connection closed or timed out in the middle of a response."""


class UnknownRoute(TaskNotFound):
    """A REST 404 that names no A2A error: either the task or the route does not exist."""
