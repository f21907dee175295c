"""The error of a database outage."""

from bridge.protocol.errors import Unavailable
from bridge.scheduling.background_jobs import LoggedError

RETRY_AFTER_SECONDS = 2


class StoreUnavailable(Unavailable, LoggedError):
    """`cause` is for the operator's log only, because it can contain host names and file paths."""

    def __init__(self, cause: str) -> None:
        super().__init__("The bridge cannot use its database right now", retry_after=RETRY_AFTER_SECONDS)
        self.cause = cause
