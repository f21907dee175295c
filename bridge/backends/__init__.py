"""One package for each implementation of `Backend`."""
