"""Version 7 UUIDs. They sort by creation time, so new rows share index pages and retention needs no index."""

import os
import struct
from functools import lru_cache

_BLOCK_BYTES = 10
_BLOCKS_PER_READ = 256

# `list.pop` is atomic, so no two threads get the same block.
_random_blocks: list[tuple[bytes]] = []
os.register_at_fork(after_in_child=_random_blocks.clear)


def get_random_bytes(count: int) -> bytes:
    """Like `os.urandom` for at most 10 bytes, without a system call and a release of the GIL each time."""
    assert count <= _BLOCK_BYTES
    while True:
        try:
            return _random_blocks.pop()[0][:count]
        except IndexError:
            data = os.urandom(_BLOCK_BYTES * _BLOCKS_PER_READ)
            _random_blocks.extend(struct.iter_unpack(f"{_BLOCK_BYTES}s", data))


def generate_id(now: float) -> str:
    random = get_random_bytes(10).hex()
    variant = "89ab"[int(random[3], 16) & 3]
    return f"{get_min_id_at(int(now * 1000))}-7{random[:3]}-{variant}{random[4:7]}-{random[7:19]}"


@lru_cache(maxsize=1)
def get_min_id_at(milliseconds: int) -> str:
    """Return an id prefix that sorts after every id generated before `milliseconds`."""
    digits = f"{max(milliseconds, 0):012x}"
    return f"{digits[:8]}-{digits[8:]}"
