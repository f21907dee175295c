"""Authenticates a request's credentials and returns its `Caller`."""
