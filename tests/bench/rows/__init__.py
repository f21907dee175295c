"""The rows that have targets."""
