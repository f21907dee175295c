"""Page cursors, each of which is the sort key of a page's last row."""

import base64

import msgspec

from bridge.admin.errors import AdminError


def encode_cursor(sort_key: tuple[object, ...]) -> str:
    return base64.urlsafe_b64encode(msgspec.json.encode(sort_key)).decode()


def decode_cursor[T](cursor: str, key_type: type[T]) -> T:
    try:
        return msgspec.json.decode(base64.urlsafe_b64decode(cursor), type=key_type)
    except ValueError:
        raise AdminError("cursor must be the next_cursor of the previous page") from None
