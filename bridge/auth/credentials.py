"""The credentials and source address of a request, independent of its binding."""

from functools import lru_cache
from ipaddress import IPv6Address, IPv6Network, ip_address

from msgspec import Struct

_MAX_CACHED_ADDRESSES = 4096
# Prefix length of the smallest network assigned to one IPv6 client, which can use any address in it.
_IPV6_CLIENT_PREFIX = 64
_MAX_ADDRESS_LENGTH = 64


class Credentials(Struct, frozen=True):
    # The socket's peer, with or without a port.
    peer: str
    # Raw header values. Repeated X-Forwarded-For headers are joined with commas.
    authorization: bytes = b""
    api_key: bytes = b""
    forwarded_for: bytes = b""
    # The client certificate that the TLS handshake verified, as PEM.
    certificate: bytes = b""

    @property
    def bearer(self) -> bytes:
        value = self.authorization
        return value[7:].strip() if value[:7].lower() == b"bearer " else b""

    def get_client_address(self, trusted_hops: int) -> str:
        """Return the client address. `trusted_hops` counts from the right: the client can forge the rest."""
        if trusted_hops and self.forwarded_for:
            hops = self.forwarded_for.rsplit(b",", trusted_hops)
            if len(hops) >= trusted_hops:
                forwarded = hops[-trusted_hops].strip()[:_MAX_ADDRESS_LENGTH].decode("latin-1")
                if client := _normalize_address(forwarded):
                    return client
        return _normalize_address(self.peer) or self.peer

    def __repr__(self) -> str:
        return f"Credentials(peer={self.peer!r})"


@lru_cache(_MAX_CACHED_ADDRESSES)
def _normalize_address(text: str) -> str:
    if text.startswith("["):
        text = text[1:].partition("]")[0]
    elif text.count(":") == 1:
        text = text.partition(":")[0]
    try:
        address = ip_address(text)
    except ValueError:
        return ""
    if not isinstance(address, IPv6Address) or address.is_loopback:
        return str(address)
    return str(address.ipv4_mapped or IPv6Network((int(address), _IPV6_CLIENT_PREFIX), strict=False))
