"""Our own side processes: the simulated Hub, and the bridge around a scripted backend."""
