"""Extracts the messages of an A2A event for display."""

from functools import cache
from typing import NamedTuple

from markupsafe import Markup
from msgspec import convert
lazy import nh3
lazy from markdown_it import MarkdownIt

from bridge.protocol.model import (
    EVENT_MEMBERS,
    ArtifactUpdate,
    Event,
    JsonObject,
    Message,
    Part,
    Role,
    StatusUpdate,
    Task,
)

# Markdown is rendered on the reactor, at up to 2 ms for 1,000 characters. Longer text is shown verbatim.
MAX_MARKDOWN_LENGTH = 16_000

_EVENT_TYPES = {member: event_type for event_type, member in EVENT_MEMBERS.items()}


class DisplayedMessage(NamedTuple):
    # `caller`, `status` or `artifact`.
    source: str
    parts: list[Part]


def parse_event(kind: str, body: JsonObject) -> Event:
    """`kind` is a value of EVENT_MEMBERS."""
    return convert(body, _EVENT_TYPES[kind])


def list_messages(event: Event) -> list[DisplayedMessage]:
    match event:
        case Message():
            return [DisplayedMessage("caller" if event.role is Role.USER else "status", event.parts)]
        case ArtifactUpdate():
            return [DisplayedMessage("artifact", event.artifact.parts)]
        case StatusUpdate():
            return list_messages(event.status.message) if event.status.message else []
        case Task():
            prompts = [message for message in event.history if message.role is Role.USER]
            return [
                *(DisplayedMessage("caller", prompt.parts) for prompt in prompts),
                *(list_messages(event.status.message) if event.status.message else []),
                *(DisplayedMessage("artifact", artifact.parts) for artifact in event.artifacts),
            ]


def render_markdown(text: str) -> Markup:
    """HTML in `text` is escaped. Images are not rendered, and a relative link loses its target."""
    if len(text) > MAX_MARKDOWN_LENGTH:
        return Markup('<p class="verbatim">{}</p>').format(text)
    html = _get_markdown_parser().render(text)
    return Markup(nh3.clean(html, url_schemes={"http", "https", "mailto"}, url_relative="deny"))


@cache
def _get_markdown_parser() -> MarkdownIt:
    return MarkdownIt("js-default", {"breaks": True}).disable("image")
