"""Go's net/rpc, with no I/O: each call and each reply is two gob values, a header and a body."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import msgspec

from plugin_rpc import gob
from plugin_rpc.errors import WireError

EMPTY = gob.Struct()
_HEADER = gob.Struct(ServiceMethod=gob.STRING, Seq=gob.UINT, Error=gob.STRING)  # Go skips Error in a call


@dataclass(frozen=True, slots=True)
class Method:
    name: str
    argument: gob.Type = EMPTY
    reply: gob.Type = EMPTY


class Header(msgspec.Struct, frozen=True, rename="pascal"):
    service_method: str = ""
    seq: int = 0
    error: str = ""


class Codec:
    """Encoder and decoder for one stream, used by both the client and the server."""

    def __init__(self) -> None:
        self._decoder = gob.Decoder()
        self._encoder = gob.Encoder()
        self._header: Header | None = None

    def receive_data(self, data: bytes) -> Iterator[tuple[Header, Any]]:
        for value in self._decoder.receive_data(data):
            if self._header is None:
                self._header = _parse_header(value)
            else:
                header, self._header = self._header, None
                yield header, value

    def encode(self, header: Header, kind: gob.Type, body: Any) -> bytes:
        return self._encoder.encode(_HEADER, msgspec.to_builtins(header)) + self._encoder.encode(kind, body)


def _parse_header(value: Any) -> Header:
    try:
        header = msgspec.convert(value, Header)
    except msgspec.ValidationError as error:
        raise WireError(f"not a net/rpc header: {error}") from None
    if header.seq < 0:
        raise WireError("not a net/rpc header: Seq is negative")
    return header
