"""The operators' service, and its API on `admin.listen_address`."""
