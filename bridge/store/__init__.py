"""SQL storage of tasks, events, slots and webhooks."""
