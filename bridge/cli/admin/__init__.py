"""The `admin` commands."""
