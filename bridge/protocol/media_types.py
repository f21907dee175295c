"""Compares the media types of a message's parts with the list in an agent's card."""

import re
from itertools import islice

from msgspec import UNSET

from bridge.protocol.errors import ContentTypeNotSupported
from bridge.protocol.model import Part
from bridge.protocol.wire import truncate_text

ANY_MEDIA_TYPE = "*/*"
BINARY_MEDIA_TYPE = "application/octet-stream"
# The first two are for clients that do not understand a wildcard.
ALL_MEDIA_TYPES = ("text/plain", "application/json", ANY_MEDIA_TYPE)
MAX_OUTPUT_MODES = 10
_MEDIA_RANGE = re.compile(r"[a-z0-9.+_-]{1,32}/(\*|[a-z0-9.+_-]{1,96})")
# What clients send by default, and every agent's answer satisfies.
_DEFAULT_OUTPUT_MODES = ({"text/plain"}, {"text/plain", "application/json"})


def check_media_types(parts: list[Part], accepted: tuple[str, ...]) -> None:
    """Raise ContentTypeNotSupported unless `accepted` covers each part, by its label or else its kind."""
    if ANY_MEDIA_TYPE in accepted:
        return
    for index, part in enumerate(parts):
        media_type = get_base_media_type(part.media_type) or _infer_media_type(part)
        if media_type not in accepted and media_type.partition("/")[0] + "/*" not in accepted:
            raise ContentTypeNotSupported(
                f"Part {index + 1} is {truncate_text(media_type)}; this agent takes {', '.join(accepted)}",
                field=f"message.parts[{index}]",
            )


def select_output_modes(accepted_output_modes: tuple[str, ...]) -> tuple[str, ...]:
    """Return the media types to tell the agent about. Other text is omitted, since they go into a prompt."""
    if not accepted_output_modes or ANY_MEDIA_TYPE in accepted_output_modes:
        return ()
    modes = dict.fromkeys(filter(_MEDIA_RANGE.fullmatch, map(get_base_media_type, accepted_output_modes)))
    return () if set(modes) in _DEFAULT_OUTPUT_MODES else tuple(islice(modes, MAX_OUTPUT_MODES))


def format_output_hint(output_modes: tuple[str, ...]) -> str:
    """Return a paragraph to append to a request, or "" if `output_modes` is empty."""
    return f"\n\nThe caller prefers these media types: {', '.join(output_modes)}." if output_modes else ""


def get_base_media_type(media_type: str) -> str:
    return media_type.partition(";")[0].strip().lower()


def _infer_media_type(part: Part) -> str:
    if part.text is not None:
        return "text/plain"
    return BINARY_MEDIA_TYPE if part.data is UNSET else "application/json"
