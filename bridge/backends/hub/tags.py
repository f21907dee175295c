"""Generates and parses the tag that correlates a reply with its prompt."""

import base64
import re
from typing import NamedTuple

from bridge.store.ids import get_random_bytes

# Agents often append a period, a quote or Markdown to the tag.
_TAG = re.compile(r"\[a2a:([a-z0-9]{8})([?+]?)\][\s.`*\"']*\Z")
_ANY_TAG = re.compile(r"\[a2a:([a-z0-9]{8})\]")
_MAX_TAG_SUFFIX_LENGTH = 64


class ParsedReply(NamedTuple):
    text: str
    tag: str  # empty if there is none
    # The character after the tag's id: "?", "+" or none.
    suffix: str = ""

    @property
    def is_question(self) -> bool:
        return self.suffix == "?"

    @property
    def is_piece(self) -> bool:
        return self.suffix == "+"


def generate_tag() -> str:
    return base64.b32encode(get_random_bytes(5)).decode().lower()


def split_tag(message: str) -> ParsedReply:
    tag_start = message.rfind("[a2a:", max(len(message.rstrip()) - _MAX_TAG_SUFFIX_LENGTH, 0))
    if tag_start < 0 or not (tag_match := _TAG.match(message, tag_start)):
        return ParsedReply(message, "")
    text = message[:tag_start].rstrip("`*")
    # Markdown delimiters before the tag wrap it only if they also follow it. Otherwise they belong to `text`.
    if (delimiters := message[len(text) : tag_start]) not in tag_match[0]:
        text += delimiters
    return ParsedReply(text.rstrip(), tag_match[1], tag_match[2])


def find_tags(message: str) -> list[str]:
    return _ANY_TAG.findall(message)
