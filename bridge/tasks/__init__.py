"""The core: task lifecycle, event subscriptions, slots and limits."""
