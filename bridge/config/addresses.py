"""Parses the listen addresses and URLs in settings."""

from ipaddress import ip_address
from urllib.parse import urlsplit

_MAX_PORT = 65535


def is_postgres_url(database: str) -> bool:
    return database.startswith(("postgresql://", "postgres://"))


def split_address(address: str) -> tuple[str, int]:
    """Read `host:port`, `[::1]:port` or `:port`. An empty host means every interface."""
    host, colon, port = address.rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    if not (colon and port.isdecimal() and int(port) <= _MAX_PORT) or (":" in host and not is_bracketed):
        raise ValueError(f'{address!r} is not an address; write "host:port", "[::1]:port" or ":port"')
    return host[1:-1] if is_bracketed else host, int(port)


def is_loopback(host: str) -> bool:
    try:
        return ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_http_host(url: str) -> str:
    """The host of an http or https URL, or an empty string for anything else."""
    try:
        parts = urlsplit(url)
        is_valid = (
            parts.scheme in ("http", "https") and parts.port != 0 and url.isprintable() and " " not in url
        )
    except ValueError:
        return ""
    return (is_valid and parts.hostname) or ""


def is_safe_for_secrets(url: str) -> bool:
    """Whether `url` is https or loopback, so that its traffic cannot be intercepted or modified."""
    host = parse_http_host(url)
    return bool(host) and (urlsplit(url).scheme == "https" or is_loopback(host))
