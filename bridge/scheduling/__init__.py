"""The reactor, clocks, timers and background jobs, and the limits and metrics that depend on the reactor."""
