"""Serves coding agents that run on this machine. The agent host, in `host`, owns their processes."""
