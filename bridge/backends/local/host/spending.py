"""What each caller has spent with each agent on the current UTC day."""

import asyncio
from datetime import UTC, datetime
from pathlib import Path

import msgspec

from bridge.backends.local.host.storage import write_json


class _Day(msgspec.Struct):
    """Stored as JSON, so its field names must not change."""

    date: str = ""
    # By agent name, a space and caller id.
    costs: dict[str, float] = {}


class SpendingLedger:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._day = msgspec.json.decode(path.read_bytes(), type=_Day) if path.exists() else _Day()
        # The same keys, for other replicas' hosts.
        self._remote_costs: dict[str, float] = {}
        self._write_lock = asyncio.Lock()

    def add_cost(self, agent_name: str, caller_id: str, cost: float) -> float:
        """Return the caller's total for today, on all hosts."""
        key = f"{agent_name} {caller_id}"
        total = self.get_local_cost(agent_name, caller_id) + cost
        self._day.costs[key] = total
        return total + self._remote_costs.get(key, 0)

    def get_local_cost(self, agent_name: str, caller_id: str) -> float:
        self._start_current_day()
        return self._day.costs.get(f"{agent_name} {caller_id}", 0)

    def set_remote_cost(self, agent_name: str, caller_id: str, cost: float) -> None:
        self._start_current_day()
        self._remote_costs[f"{agent_name} {caller_id}"] = cost

    async def save_ledger(self) -> None:
        async with self._write_lock:
            await asyncio.to_thread(write_json, self._path, self._day)

    def _start_current_day(self) -> None:
        if self._day.date != (today := datetime.now(UTC).date().isoformat()):
            self._day, self._remote_costs = _Day(today), {}
