"""Adapters between Deferreds and asyncio futures.

They are defined in `plugin_rpc`, which needs them too and may not import `bridge`.
"""

from plugin_rpc.asyncio_compat import from_asyncio, from_twisted

__all__ = ["from_asyncio", "from_twisted"]
