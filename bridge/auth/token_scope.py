"""Prevents a Hub token scoped to one project from accessing the same user's tasks in another project."""

from collections.abc import Awaitable, Callable
from hashlib import sha256

from cachetools import FIFOCache

from bridge.auth.cache import create_cache
from bridge.config.snapshot import Snapshot
from bridge.protocol.caller import AgentRef, Caller


class TokenScopeChecker:
    """The Hub reports a token's user but not its project, so each token is checked by reading the agent once.

    A token's project never changes, and caching the result keeps tasks readable after their agent is deleted.
    """

    def __init__(self, read_agent: Callable[[Snapshot, Caller, AgentRef], Awaitable[object]]) -> None:
        self._read_agent = read_agent
        self._verified: FIFOCache[tuple[bytes, AgentRef], bool] = create_cache()

    async def check_scope(self, snapshot: Snapshot, caller: Caller, agent: AgentRef) -> None:
        """Propagates any exception from `read_agent`."""
        if caller.forwarded_token is None:
            return
        cache_key = sha256(caller.forwarded_token.encode()).digest(), agent
        if not self._verified.get(cache_key):
            await self._read_agent(snapshot, caller, agent)
        self._verified[cache_key] = True
