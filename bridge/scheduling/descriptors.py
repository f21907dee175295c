"""Partitions the process's file descriptors, so that no group of sockets can exhaust them."""

import resource

MIN_RESERVED_DESCRIPTORS = 32
MAX_RESERVED_DESCRIPTORS = 4096


def get_descriptor_limit() -> int:
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def get_connection_limit(configured_limit: int, port_count: int) -> int:
    """Return the connection limit of each of `port_count` A2A ports. A `configured_limit` of 0 is off."""
    share = max((get_descriptor_limit() - _get_reserved_count()) // port_count, 1)
    return min(configured_limit or share, share)


def get_accept_batch_size() -> int:
    """Return how many connections a port may accept in one reactor iteration.

    An evicted connection's descriptor closes in a later iteration, so each batch draws on the reserve.
    """
    return _get_reserved_count() // 8


def get_webhook_connection_limit() -> int:
    """Return how many webhook POSTs may be in flight."""
    return _get_reserved_count() // 4


def _get_reserved_count() -> int:
    """Return the descriptors left for the database, the Hub, the plugin port, webhooks and files."""
    return max(MIN_RESERVED_DESCRIPTORS, min(get_descriptor_limit() // 4, MAX_RESERVED_DESCRIPTORS))
