"""An A2A gateway for Scion agents and Claude Code."""

__version__ = "1.0.0"
