"""Selects an agent's driver. Each needs an extra, and is imported when it is first used."""

from bridge.backends.local.host.driver import AgentUnusable, Driver
from bridge.backends.local.sandbox import Directories, build_launch
from bridge.config.local_agents import describe_missing_library
from bridge.config.snapshot import LocalAgent
lazy from bridge.backends.local.host.acp_driver import AcpDriver
lazy from bridge.backends.local.host.claude_driver import ClaudeDriver


def create_driver(agent: LocalAgent, directories: Directories) -> Driver:
    """Raises HostError."""
    if error := describe_missing_library(agent.driver):
        raise AgentUnusable("The agent cannot start", f"the agent host {error}")
    if agent.driver == "claude":
        return ClaudeDriver(agent, directories)
    return AcpDriver(build_launch(agent, directories, agent.command))
