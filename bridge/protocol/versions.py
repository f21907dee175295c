"""A2A version validation, and the dialect of each version on each binding."""

import re

from bridge.protocol import wire
from bridge.protocol.dialect import V1, Dialect
from bridge.protocol.dialect_v03_jsonrpc import V03_JSONRPC
from bridge.protocol.dialect_v03_proto import V03_PROTO
from bridge.protocol.errors import VersionNotSupported

VERSION_HEADER = "A2A-Version"
# By version: the header that requests extensions, and lists the activated ones in the response.
EXTENSION_HEADERS = {"1.0": "A2A-Extensions", "0.3": "X-A2A-Extensions"}
JSONRPC_DIALECTS: dict[str, Dialect] = {"1.0": V1, "0.3": V03_JSONRPC}
# For REST and gRPC.
PROTO_DIALECTS: dict[str, Dialect] = {"1.0": V1, "0.3": V03_PROTO}

_VERSION = re.compile(r"(\d+\.\d+)(?:\.\d+)?")


def parse_major_minor(version: str) -> str:
    """Remove the patch number. A `version` that does not parse is only stripped of whitespace."""
    match = _VERSION.fullmatch(version.strip())
    return match[1] if match else version.strip()


def check_version(requested: str) -> None:
    """Reject an unsupported version. The method name, REST path or gRPC package selects the dialect.

    These never overlap between versions, so a client still works if a gateway drops or sets the header.
    """
    if (
        requested
        and requested not in PROTO_DIALECTS
        and parse_major_minor(requested) not in ("", *PROTO_DIALECTS)
    ):
        raise VersionNotSupported(
            f"A2A version {wire.truncate_text(requested)} is not supported; use {' or '.join(PROTO_DIALECTS)}"
        )
