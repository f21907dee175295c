"""Reads the endpoints of a 1.0, 0.3 or older card, and corrects common mistakes in them."""

import ipaddress
import re
import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple
from urllib.parse import urlsplit

from bridge.client.http import parse_peer_origin
from bridge.client.origins import Origin
from bridge.client.tool_specs import Transport
from bridge.protocol.cards import GRPC, JSONRPC, REST
from bridge.protocol.model import JsonObject
from bridge.protocol.versions import parse_major_minor
from bridge.protocol.wire import filter_objects

_TRANSPORTS: dict[str, Transport] = {JSONRPC: "jsonrpc", REST: "rest", GRPC: "grpc"}
# Matched in order against the letters of a nonstandard binding name.
_TRANSPORT_PATTERNS: dict[Transport, str] = {
    "jsonrpc": "jsonrpc|^(https?|sse|json|aa)?$",
    "grpc": "grpc",
    "rest": "^(http)?rest|^https?json$",
}
_GRPC_SCHEMES = {"grpc": "http", "grpcs": "https"}


class Endpoint(NamedTuple):
    transport: Transport
    version: str
    url: str
    tenant: str = ""

    @property
    def origin(self) -> Origin:
        return parse_peer_origin(self.url, "The card's endpoint")


class EndpointParser:
    def __init__(self, source: Origin, is_verified: bool, assumptions: list[str]) -> None:
        """`source` served the card. Each correction is appended to `assumptions`."""
        self._source, self._is_verified, self._assumptions = source, is_verified, assumptions

    def parse_endpoints(self, card: JsonObject) -> list[Endpoint]:
        """Return the endpoints sorted by the card's transport order, then newest version first."""
        endpoints: dict[Endpoint, None] = {}
        for interface, default_version in _iter_interfaces(card):
            binding = interface.get("protocolBinding") or interface.get("transport") or interface.get("type")
            url = interface.get("url")
            if (
                isinstance(url, str)
                and url.strip()
                and (transport := self._parse_transport(str(binding or "")))
                and (version := self._parse_version(str(interface.get("protocolVersion") or default_version)))
                and (url := self._resolve_url(transport, url.strip()))
            ):
                endpoints[Endpoint(transport, version, url, str(interface.get("tenant") or ""))] = None
        order = list(dict.fromkeys(each.transport for each in endpoints))
        return sorted(endpoints, key=lambda each: (order.index(each.transport), each.version != "1.0"))

    def _parse_transport(self, binding: str) -> Transport | None:
        if binding.upper() in _TRANSPORTS:
            return _TRANSPORTS[binding.upper()]
        letters = re.sub("[^a-z]", "", binding.lower())
        for transport, pattern in _TRANSPORT_PATTERNS.items():
            if re.search(pattern, letters):
                self._assumptions.append(f"The card's binding {binding!r} is read as {transport}")
                return transport
        return None

    def _parse_version(self, declared: str) -> str | None:
        version = {"0": "0.3", "1": "1.0"}.get(declared.strip().lstrip("vV").partition(".")[0])
        if version and version != parse_major_minor(declared):
            self._assumptions.append(f"The card's protocol version {declared!r} is read as {version}")
        return version

    def _resolve_url(self, transport: Transport, declared: str) -> str | None:
        url = normalize_grpc_address(declared, self._source) if transport == "grpc" else declared
        try:
            corrected = self._correct_url(transport, url)
        except ValueError:
            return url  # `Endpoint.origin` reports the cause if this endpoint is selected
        if corrected == url:
            return url
        # Any host can serve a copy of a signed card, so the signature does not authenticate `source`.
        if self._is_verified and urlsplit(corrected).hostname != urlsplit(url).hostname:
            self._assumptions.append(f"The signed endpoint {declared!r} is ignored: it names no usable host")
            return None
        self._assumptions.append(f"The card's endpoint {declared!r} is read as {corrected}")
        return corrected

    def _correct_url(self, transport: Transport, url: str) -> str:
        """Return `url`, or its path on the card's own host. No correction selects another host."""
        source = self._source
        if url.startswith("/") and not url.startswith("//"):
            return f"{source}{url}"
        if "://" not in url:
            absolute_url = f"{source.scheme}://{url.removeprefix('//')}"
            return absolute_url if Origin.from_url(absolute_url).host == source.host else url
        origin = Origin.from_url(url)
        address = _parse_ip_address(origin.host)
        is_misdirected = (address and address.is_unspecified) or (
            _is_local_host(origin.host) and not _is_local_host(source.host)
        )
        if transport == "grpc":
            return str(source._replace(port=origin.port)) if is_misdirected else url
        # A server behind a TLS terminator often advertises the scheme of its own listener.
        is_behind_tls = source.is_secure and origin == Origin("http", source.host, 80)
        if is_misdirected or is_behind_tls:
            return str(source) + urlsplit(url)._replace(scheme="", netloc="").geturl()
        return url


def normalize_grpc_address(address: str, source: Origin) -> str:
    """Return `address` as an http or https URL. An address without a scheme inherits that of `source`."""
    scheme, _, authority = address.removeprefix("dns:///").rpartition("://")
    if authority.startswith(":"):
        authority = f"0.0.0.0{authority}"  # Go's notation for a listener on every interface
    return f"{_GRPC_SCHEMES.get(scheme, scheme) or source.scheme}://{authority}"


def has_endpoint_url(card: JsonObject) -> bool:
    """Return whether `card` declares any URL, including one with an unsupported binding or version."""
    return any(str(interface.get("url") or "").strip() for interface, _ in _iter_interfaces(card))


def _iter_interfaces(card: JsonObject) -> Iterator[tuple[JsonObject, str]]:
    """Yield each interface, with the version that applies if it declares none."""
    for interface in filter_objects(card.get("supportedInterfaces")):
        yield interface, "1.0"
    # These fields exist only before 1.0, and the card's own `protocolVersion` is often the agent's version.
    yield {"url": card.get("url"), "transport": card.get("preferredTransport") or JSONRPC}, "0.3"
    for interface in filter_objects(card.get("additionalInterfaces")):
        yield interface, "0.3"


def _parse_ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    """Also parse the legacy IPv4 notations that resolvers accept, such as `0` and `127.1`."""
    with suppress(OSError):
        return ipaddress.IPv4Address(socket.inet_aton(host.removesuffix(".")))
    with suppress(ValueError):
        return ipaddress.IPv6Address(host)
    return None


def _is_local_host(host: str) -> bool:
    if address := _parse_ip_address(host):
        return address.is_loopback or address.is_unspecified
    return host.removesuffix(".").rpartition(".")[2] == "localhost"
