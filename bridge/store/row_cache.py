"""The state of `rows.py` for one transaction."""

from collections import defaultdict
from typing import TYPE_CHECKING

from bridge.store.dialect import Row, Table

if TYPE_CHECKING:
    from bridge.store.rows import Slot, TaskRecord


class RowCache:
    def __init__(self) -> None:
        self.slots: dict[str, Slot] = {}
        self.groups: defaultdict[str, list[Slot]] = defaultdict(list)
        # None if the row does not exist.
        self.tasks: dict[str, TaskRecord | None] = {}
        self.rows: dict[tuple[Table, bytes], Row | None] = {}
        # The first attempt's result for each lock. A retry would validate rows that were read without it.
        self.locks: dict[str, bool] = {}
        # The slot keys and task ids whose lock another replica holds, each with that lock's name.
        self.blocked_keys: dict[str, str] = {}
        # The free slots that may take a queued turn before the commit. A new turn must not claim them.
        self.dispatch_slots: dict[str, Slot] = {}
        # Whether a statement may have changed a slot or task without updating this cache.
        self.is_bypassed = False

    def record_write(self, sql: str) -> None:
        if "bridge_lanes" in sql or "bridge_tasks" in sql:
            self.is_bypassed = True
