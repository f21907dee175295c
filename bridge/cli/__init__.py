"""CLI commands. Only this package starts applications and installs the reactor."""
