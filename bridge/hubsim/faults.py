"""Fault injection for the Hub's responses.

A fault applies to `route` (a key of `api.ROUTES`; None matches all) for the next `times` requests (None is
unlimited). With `handled`, the route's handler runs first, so a sent message is stored and delivered.
"""

import math
from dataclasses import dataclass

from bridge.hubsim.records import ApiError, Response

_ERROR_CODES = {
    401: "unauthorized",
    403: "forbidden",
    404: "not_found",
    429: "rate_limited",
    503: "unavailable",
}


class ResponseWithheld(Exception):
    """Makes the transport wait `seconds`, then send `response`, or abort the connection if it is None."""

    def __init__(self, seconds: float, response: Response | None) -> None:
        self.seconds = seconds
        self.response = response


@dataclass(slots=True, eq=False)
class Fault:
    route: str | None
    times: int | None
    handled: bool
    seconds: float = 0
    response: Response | None = None
    drops_connection: bool = False

    def apply_to_response(self, handler_response: Response | None) -> Response:
        response = None if self.drops_connection else self.response or handler_response
        if response is None or self.seconds:
            raise ResponseWithheld(self.seconds, response)
        return response


class FaultInjector:
    def __init__(self) -> None:
        self.pending: list[Fault] = []

    def inject_error(
        self,
        route: str | None = None,
        status: int = 500,
        *,
        times: int | None = 1,
        handled: bool = False,
        retry_after: int | None = None,
        text: str | None = None,
        code: str = "",
    ) -> None:
        """Respond with `status`. The body is the Hub's JSON error, or `text` to simulate a proxy."""
        error = ApiError(status, code or _ERROR_CODES.get(status, "internal_error"), "injected failure")
        headers = {} if retry_after is None else {"Retry-After": str(retry_after)}
        response = Response(status, headers, text or error.response.body)
        self.pending.append(Fault(route, times, handled, response=response))

    def inject_hang(self, route: str | None = None, *, times: int | None = 1, handled: bool = False) -> None:
        self.pending.append(Fault(route, times, handled, math.inf, drops_connection=True))

    def inject_disconnect(
        self, route: str | None = None, *, times: int | None = 1, handled: bool = False
    ) -> None:
        self.pending.append(Fault(route, times, handled, drops_connection=True))

    def inject_delay(self, route: str | None, seconds: float, *, times: int | None = 1) -> None:
        """Run the handler immediately and respond after `seconds`, so the agent's reply can arrive first."""
        self.pending.append(Fault(route, times, True, seconds))

    def consume_fault(self, route: str) -> Fault | None:
        for fault in self.pending:
            if fault.route in (None, route):
                if fault.times is not None:
                    fault.times -= 1
                    if fault.times <= 0:
                        self.pending.remove(fault)
                return fault
        return None
