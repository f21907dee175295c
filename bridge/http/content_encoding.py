"""Decodes a request body according to its Content-Encoding."""

import zlib

from bridge.protocol.errors import HttpStatusError, TooLarge

_GZIP_ENCODINGS = ("gzip", "x-gzip")
# Other values, such as `identity` or a charset that was put in the wrong header, leave the body as it is.
_COMPRESSED_ENCODINGS = frozenset({*_GZIP_ENCODINGS, "deflate", "br", "zstd", "compress"})


class UnsupportedEncoding(HttpStatusError):
    reason, http_status, grpc_status = "INVALID_REQUEST", 415, "INVALID_ARGUMENT"


class MalformedEncoding(HttpStatusError):
    reason, http_status, grpc_status = "INVALID_REQUEST", 400, "INVALID_ARGUMENT"


def decode_body(body: bytes, content_encoding: str, max_bytes: int) -> bytes:
    """Decompress no more than `max_bytes`, where 0 is no limit. Raises an `HttpStatusError`."""
    encodings = [
        name for name in content_encoding.lower().replace(",", " ").split() if name in _COMPRESSED_ENCODINGS
    ]
    if not (encodings and body):
        return body
    if len(encodings) > 1 or encodings[0] not in _GZIP_ENCODINGS:
        raise UnsupportedEncoding("Send the body uncompressed, or with Content-Encoding: gzip")
    decompressor = zlib.decompressobj(zlib.MAX_WBITS | 16)
    try:
        decoded = decompressor.decompress(body, max_bytes and max_bytes + 1)
    except zlib.error as error:
        raise MalformedEncoding(f"The body is not valid gzip: {error}") from None
    if 0 < max_bytes < len(decoded):
        raise TooLarge(f"The request is too large after decompression; the limit is {max_bytes} bytes")
    if not decompressor.eof or decompressor.unused_data:
        raise MalformedEncoding("The body must be exactly one complete gzip member")
    return decoded
