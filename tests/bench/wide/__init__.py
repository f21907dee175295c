"""Rows with no peer or target, which time each part on small and large inputs to show the worst gap."""
