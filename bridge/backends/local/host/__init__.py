"""The agent host: a separate asyncio process, so that agents and their output outlive the bridge."""
