"""Passes the files of a task to and from an agent that runs on this machine."""
