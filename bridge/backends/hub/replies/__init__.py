"""Matches an agent's messages to turns. See docs/replies.md."""
