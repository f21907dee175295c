"""Calls other A2A agents."""
