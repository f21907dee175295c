"""Settings of the plugin port."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from plugin_rpc.errors import PortError

WireProtocol = Literal["netrpc", "grpc"]

GOOGLE_KEYS_URL = "https://www.googleapis.com/oauth2/v3/certs"


@dataclass(frozen=True, slots=True, kw_only=True)
class PortSettings:
    address: str = "localhost:9090"
    allow_remote: bool = False
    allowed_peers: tuple[str, ...] = ()
    """Addresses or CIDR ranges. If empty, every address is allowed."""
    allowed_users: tuple[str, ...] = ()
    """Names or uids of the local OS users that may connect, besides this process's user and root."""
    sandboxed_uid: int | None = None
    """The OS user of sandboxed processes on this machine, which must not connect."""
    tls_cert_file: str | Path | None = None
    tls_key_file: str | Path | None = None
    tls_client_ca_file: str | Path | None = None
    id_token_audience: str = ""
    """If set, a Google ID token is required. net/rpc cannot send one, so it is rejected."""
    id_token_subjects: tuple[str, ...] = ()
    """The allowed accounts, by verified email address or numeric id."""
    id_token_keys_url: str = GOOGLE_KEYS_URL
    fetch_document: Callable[[Any, str, float], Awaitable[bytes]] | None = None
    """Takes the reactor, a URL and a timeout, and returns the body. Required with `id_token_audience`."""
    grpc_only: bool = False

    @property
    def requires_credential(self) -> bool:
        """Whether every peer needs a client certificate or an ID token, which replace the OS user check."""
        return bool(self.tls_client_ca_file or self.id_token_audience)


def split_address(address: str) -> tuple[str, int]:
    """Parse Go's HOST:PORT, where an empty host means every interface."""
    host, colon, port = address.strip().rpartition(":")
    if not (colon and port.isdecimal() and len(port) <= 5 and int(port) <= 65535):
        raise PortError(f"the plugin address {address!r} is not HOST:PORT, such as localhost:9090")
    return host.removeprefix("[").removesuffix("]"), int(port)
