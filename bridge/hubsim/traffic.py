"""A record of the requests that the Hub has served."""

from collections import Counter, deque
from collections.abc import Mapping
from typing import NamedTuple

MAX_LOGGED_REQUESTS = 10_000


class RequestRecord(NamedTuple):
    route: str
    path: str
    query: Mapping[str, str]
    user_id: str
    status: int  # 0 if an injected fault prevented the handler from running


class TrafficLog:
    def __init__(self) -> None:
        self.log: deque[RequestRecord] = deque(maxlen=MAX_LOGGED_REQUESTS)
        self.counts: Counter[str] = Counter()  # by route name

    def record_request(self, record: RequestRecord) -> None:
        self.log.append(record)
        self.counts[record.route] += 1

    def clear(self) -> None:
        self.log.clear()
        self.counts.clear()
