"""Stored messages, indexed so that reading a page is O(page size), and trimmed to bound memory."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from operator import itemgetter

from bridge.hubsim.records import Json

MAX_RETAINED_ROWS = 1000
_TRIM_STEP = 100
_get_created_at = itemgetter("createdAt")


class MessageIndex:
    """The newest rows of one listing. `createdAt` is unique, so it is used as the cursor."""

    def __init__(self) -> None:
        self.rows: list[Json] = []
        self.total = 0

    def add_row(self, row: Json) -> None:
        self.rows.append(row)
        self.total += 1
        if len(self.rows) > MAX_RETAINED_ROWS + _TRIM_STEP:
            del self.rows[:_TRIM_STEP]

    def iter_newest_first(self, before: str = "") -> Iterator[Json]:
        end = bisect_left(self.rows, before, key=_get_created_at) if before else len(self.rows)
        return (self.rows[index] for index in range(end - 1, -1, -1))


class History:
    """One agent's messages: an index of all rows, and an index for each user id."""

    def __init__(self) -> None:
        self.all_users = MessageIndex()
        self.by_user: defaultdict[str, MessageIndex] = defaultdict(MessageIndex)

    def add_row(self, row: Json, user_id: str) -> None:
        self.all_users.add_row(row)
        self.by_user[user_id].add_row(row)
