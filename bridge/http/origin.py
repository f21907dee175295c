"""The scheme, host and port of a URL."""

import re
from typing import NamedTuple
from urllib.parse import SplitResult, urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}
_HOST = re.compile(r"[a-z0-9_.-]+|[0-9a-f:.]+")


class Origin(NamedTuple):
    scheme: str
    host: str
    port: int

    @classmethod
    def from_url(cls, url: str) -> Origin:
        """Parse the origin of `url`. Raises ValueError unless it is http or https with no userinfo."""
        parts = urlsplit(url)
        if parts.scheme not in _DEFAULT_PORTS:
            raise ValueError("it must start with http:// or https://")
        if "@" in parts.netloc:
            raise ValueError("it may not hold a user name or password")
        origin = cls.from_parts(parts)
        if not _HOST.fullmatch(origin.host) or parts.port == 0:
            raise ValueError("it has no valid host and port")
        return origin

    @classmethod
    def from_parts(cls, parts: SplitResult) -> Origin:
        """Return the origin of a URL that the caller has validated."""
        host = (parts.hostname or "").encode("idna").decode()
        return cls(parts.scheme, host, parts.port or _DEFAULT_PORTS.get(parts.scheme, 0))

    @property
    def is_secure(self) -> bool:
        return self.scheme == "https"

    @property
    def is_loopback(self) -> bool:
        return self.host in ("localhost", "127.0.0.1", "::1")

    @property
    def address(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def host_header(self) -> str:
        """`address` without a default port, which some routers and firewalls do not match."""
        return self.address.removesuffix(f":{_DEFAULT_PORTS.get(self.scheme)}")

    def __str__(self) -> str:
        return f"{self.scheme}://{self.host_header}"
