"""The A2A bindings, health and metrics."""
