"""Traffic recorded between a Go host and a Go plugin on go-plugin v1.7.0. All values in it are invented.

Each file in captures/ is JSON Lines, and `dir` is `h2p` (host to plugin) or `p2h`:
- `*.tcp`: one socket read, as `hex`.
- `*.gob`: one direction of one stream, with each gob message's `hex` and its decoded `value`.
- `*.calls`: one gRPC call, with `request_hex` and the `request` as JSON.
"""

import gzip
import json

from tests.support.tools import ROOT

NETRPC = ["netrpc-old", "netrpc-new", "netrpc-reconnect", "netrpc-large"]


def _decode_tagged_value(value):
    match value:
        case {"$bytes": text} | {"$opaque": text}:
            return bytes.fromhex(text)
        case {"$badutf8": text}:
            return bytes.fromhex(text).decode(errors="replace")
    return {int(key) if key.isdigit() else key: item for key, item in value.items()}


def load_capture(name):
    [path] = (ROOT / "tests/plugin_rpc/captures").glob(f"{name}.jsonl*")
    with (gzip.open if path.suffix == ".gz" else open)(path, "rb") as lines:
        return [json.loads(line, object_hook=_decode_tagged_value) for line in lines]


def get_stream_bytes(stream):
    return b"".join(bytes.fromhex(message["hex"]) for message in stream["messages"])


def get_stream_values(stream):
    return [message["value"] for message in stream["messages"] if "value" in message]


def load_host_bytes(name):
    return b"".join(
        bytes.fromhex(read.get("hex", "")) for read in load_capture(f"{name}.tcp") if read["dir"] == "h2p"
    )


def corrupt_bytes(data, random):
    """Return `data` with 1 to 4 random bytes replaced, deleted or expanded to a repeated range."""
    data = bytearray(data)
    for _ in range(random.randint(1, 4)):
        offset = random.randrange(len(data))
        patch = random.choice([random.randbytes(1), b"", b"\xf8", b"\x00", data[offset : offset + 20]])
        data[offset : offset + 1] = patch
    return bytes(data)
