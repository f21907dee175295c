"""Selects the proxy for an origin from HTTP_PROXY, HTTPS_PROXY and NO_PROXY. No I/O."""

import base64
import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from ipaddress import ip_address, ip_network
from typing import NamedTuple
from urllib.parse import unquote_to_bytes

from bridge.http.origin import Origin

# Userinfo extends to the last "@", because passwords are often not percent-encoded.
_PROXY_URL = re.compile(r"(?:(?P<scheme>\w+)://)?(?:(?P<userinfo>.*)@)?(?P<address>.*)", re.DOTALL)
_HOST_AND_PORT = re.compile(r"(\[.*\]|[^:]*):([0-9]{1,5})")


class ProxyError(Exception):
    """The proxy is misconfigured, is unreachable, or rejected the request. The message has no credentials."""


class Proxy(NamedTuple):
    origin: Origin
    # The value of Proxy-Authorization, or empty.
    authorization: str

    def __repr__(self) -> str:
        return f"the proxy {self.origin.address}"


def select_proxy(origin: Origin) -> Proxy | None:
    """Return None for a direct connection. Raises `ProxyError` if the applicable variable is invalid."""
    name, url = _get_variable(f"{origin.scheme}_proxy")
    return _parse_proxy(name, url) if url and not is_proxy_bypassed(origin) else None


def is_proxy_bypassed(origin: Origin) -> bool:
    entries = re.findall(r"""[^\s,;"']+""", _get_variable("no_proxy")[1].lower())
    return origin.is_loopback or any(_is_match(entry, origin) for entry in entries)


def _get_variable(name: str) -> tuple[str, str]:
    """Return the name and value of the variable. As in curl, lower case takes precedence unless empty."""
    if not os.environ.get(name, "").strip():
        name = name.upper()
    return name, os.environ.get(name, "").strip()


def _parse_proxy(name: str, url: str) -> Proxy:
    match = _PROXY_URL.fullmatch(url)
    assert match is not None
    try:
        origin = Origin.from_url(f"{match['scheme'] or 'http'}://{match['address']}")
    except ValueError:
        raise ProxyError(f"{name} must be http://[USER:PASSWORD@]HOST:PORT, or the same with https") from None
    if not match["userinfo"]:
        return Proxy(origin, "")
    user, _, password = os.fsencode(match["userinfo"]).partition(b":")
    return Proxy(origin, "Basic " + base64.b64encode(unquote_to_bytes(user + b":" + password)).decode())


def _is_match(entry: str, origin: Origin) -> bool:
    """Return whether the NO_PROXY `entry` covers `origin`. Host names are not resolved."""
    pattern = entry.rpartition("://")[2].rstrip("/")
    if match := _HOST_AND_PORT.fullmatch(pattern):
        if int(match[2]) != origin.port:
            return False
        pattern = match[1]
    pattern, host = pattern.strip("[]"), origin.host.rstrip(".")
    try:
        address = ip_address(host)
    except ValueError:
        domain = pattern.removeprefix("*.").strip(".")
        return fnmatchcase(host, domain) or fnmatchcase(host, "*." + domain)
    with suppress(ValueError):
        return address in ip_network(pattern, strict=False)
    return fnmatchcase(host, pattern)
