"""SSRF protection: restricts webhooks to public addresses and `push.allow_networks`."""

import re
import string
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from typing import Any, NamedTuple
from urllib.parse import quote, urlsplit

from twisted.internet import defer

from bridge.config.addresses import parse_http_host
from bridge.config.live import LiveConfig
from bridge.http.url_cache import cache_url_parser
from bridge.protocol.errors import InvalidParams
from bridge.push.resolver import Resolver, SystemResolver

MAX_URL_LENGTH = 8192
LOOKUP_TIMEOUT = 5

Address = IPv4Address | IPv6Address

_HOST = re.compile(r"[\w.:-]+", re.ASCII)
_NAT64 = ip_network("64:ff9b::/96")
_GLOBAL_UNICAST = ip_network("2000::/3")
# `is_global` is true for these networks, on some or all versions of Python.
_NOT_PUBLIC = tuple(
    map(
        ip_network,
        (
            "168.63.129.16/32",  # Azure's host services
            "192.0.0.0/24",
            "192.88.99.0/24",
            "224.0.0.0/3",
            "2001::/23",  # includes Teredo
            "2002::/16",  # 6to4
            "3fff::/20",
        ),
    )
)


class NoPublicAddress(Exception):
    """Raised for both private and unknown hosts, so that callers cannot enumerate internal names."""


class Target(NamedTuple):
    # All strings are ASCII.
    url: str = ""
    host: str = ""
    port: int = 0
    path: str = ""


@cache_url_parser
def parse_webhook_url(url: str) -> Target:
    """Parse `url`. Validation and delivery share this parser, so they agree. Raises `InvalidParams`."""
    with suppress(ValueError):
        host = parse_http_host(url).encode("idna").decode() if len(url) <= MAX_URL_LENGTH else ""
        if _HOST.fullmatch(host):
            parts = urlsplit(url)
            if parts.username is not None:
                raise InvalidParams("Put a webhook's password in `authentication`, not its URL", field="url")
            port = parts.port or (443 if parts.scheme == "https" else 80)
            address = f"[{IPv6Address(host)}]:{port}" if ":" in host else f"{host}:{port}"
            normalized_url = parts._replace(netloc=address, fragment="").geturl()
            return Target(quote(normalized_url, safe=string.punctuation), host, port, parts.path)
    raise InvalidParams(
        f"A webhook needs an http or https URL of at most {MAX_URL_LENGTH} characters", field="url"
    )


class AddressGuard:
    def __init__(self, reactor: Any, config: LiveConfig, resolver: Resolver | None = None) -> None:
        self._reactor = reactor
        self._config = config
        # Separate resolvers, so that hanging lookups during registration do not delay deliveries.
        self._registration_resolver = resolver or SystemResolver(reactor)
        self._delivery_resolver = resolver or SystemResolver(reactor)

    @property
    def allowed_networks(self) -> tuple[str, ...]:
        return self._config.current.push.allow_networks

    async def check_url(self, url: str) -> None:
        """Validate `url` at registration. Raises `InvalidParams`."""
        lookup = self._resolve_allowed_addresses(parse_webhook_url(url).host, self._registration_resolver)
        try:
            await defer.Deferred.fromCoroutine(lookup).addTimeout(LOOKUP_TIMEOUT, self._reactor)
        except NoPublicAddress, defer.TimeoutError:
            raise InvalidParams(
                "The webhook's host does not resolve to public addresses. "
                "The operator can allow others in push.allow_networks",
                field="url",
            ) from None

    async def resolve_host(self, host: str) -> list[Address]:
        """Return the allowed addresses of `host`. Connect to these, never to the host name."""
        return await self._resolve_allowed_addresses(host, self._delivery_resolver)

    async def _resolve_allowed_addresses(self, host: str, resolver: Resolver) -> list[Address]:
        try:
            addresses = [ip_address(host)]
        except ValueError:
            addresses = [ip_address(resolved) for resolved in await resolver(host)]
        allowed = [address for address in addresses if self._is_allowed(address)]
        if not allowed:
            raise NoPublicAddress("the host has no allowed address")
        return allowed

    def _is_allowed(self, address: Address) -> bool:
        effective_address = _unwrap_ipv4_address(address)
        networks = (ip_network(cidr, strict=False) for cidr in self.allowed_networks)
        return _is_public(effective_address) or any(effective_address in network for network in networks)


def _unwrap_ipv4_address(address: Address) -> Address:
    if isinstance(address, IPv6Address) and (address.ipv4_mapped or address in _NAT64):
        return IPv4Address(address.packed[-4:])
    return address


def _is_public(address: Address) -> bool:
    return (
        address.is_global
        and (address.version == 4 or address in _GLOBAL_UNICAST)
        and not any(address in network for network in _NOT_PUBLIC)
    )
