"""The Scion backend."""
