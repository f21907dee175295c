"""Passes the outbox's files from the host to the bridge in pieces, so that no decode blocks either loop."""

import msgspec
from msgspec import UNSET
from msgspec.structs import replace

from bridge.backends.local.host_client import HostClient
from bridge.backends.local.messages import Ended, ReadFile
from bridge.protocol.model import Part


def detach_contents(ended: Ended) -> list[bytes]:
    """Remove the bytes or the JSON from each of `ended.files`, and return them."""
    contents = [msgspec.json.encode(part.data) if part.raw is None else part.raw for _, part in ended.files]
    ended.file_sizes = list(map(len, contents))
    ended.files = [
        (name, replace(part, data={}) if part.raw is None else replace(part, raw=b""))
        for name, part in ended.files
    ]
    return contents


async def fetch_contents(host: HostClient, prompt_id: str, ended: Ended) -> None:
    """Reverse `detach_contents`. Raises HostError."""
    for index, size_bytes in enumerate(ended.file_sizes):
        pieces: list[bytes] = []
        offset = 0
        while offset < size_bytes:
            pieces.append(await host.send_request(ReadFile(prompt_id, index, offset), bytes))
            offset += len(pieces[-1])
        name, part = ended.files[index]
        ended.files[index] = name, _attach_content(part, b"".join(pieces))


def _attach_content(part: Part, content: bytes) -> Part:
    return (
        replace(part, raw=content) if part.data is UNSET else replace(part, data=msgspec.json.decode(content))
    )
