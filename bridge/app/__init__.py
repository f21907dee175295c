"""Builds the application from a snapshot, and starts and stops it."""
