"""Converts A2A messages to Hub prompts."""

import re
import shlex
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import msgspec

from bridge.backends.hub.artifacts import compute_digest
from bridge.backends.hub.files import MAX_ATTACHMENTS, MAX_FILE_BYTES
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import HubAgent
from bridge.backends.hub.tags import generate_tag
from bridge.protocol.errors import ContentTypeNotSupported, InvalidParams
from bridge.protocol.media_types import format_output_hint
from bridge.protocol.model import Message, Part
from bridge.protocol.timestamps import format_second

MAX_CHARACTERS = 16_000
MAX_BYTES = 64 * 1024
MAX_URL_CHARACTERS = 8192
# A newer Hub can replace a long prompt with this many of its first bytes and a pointer to the rest.
PREVIEW_BYTES = 768
MAX_CACHED_USERS = 1024

CANCEL_NOTICE = "The caller has withdrawn the last request. Stop working on it, and reply with one word."
# Generation 1 drops attachments. With its web UI on, generation 2 publishes only those of a first reply.
_LINK_INSTRUCTION = " Put links in the text, as attachments may not arrive."

_URL = re.compile(r"(?!file:)[a-z][a-z0-9+.-]*://[^\s\x00-\x1f\x7f]+\Z", re.IGNORECASE)


class Content(msgspec.Struct, frozen=True):
    text: str
    urls: Sequence[str] = ()
    files: Sequence[Part] = ()


def format_prompt(text: str, identity: Identity, tag: str, is_newer_hub: bool) -> str:
    prompt = append_instructions(text, identity, tag)
    if not is_newer_hub:
        return prompt + _LINK_INSTRUCTION
    return _format_header(tag) + prompt if len(prompt.encode()) > PREVIEW_BYTES else prompt


def append_instructions(text: str, identity: Identity, tag: str) -> str:
    """`tag` is generated after `text` is received and is appended last, so `text` cannot forge it."""
    return text + tag.join(_split_instructions(identity.email))


@lru_cache(maxsize=MAX_CACHED_USERS)
def _split_instructions(email: str) -> list[str]:
    """Return the text of the instructions between the occurrences of the tag."""
    tag = generate_tag()
    return (
        f"\n\n{format_reply_instruction(email, tag)} End your final answer "
        f"with [a2a:{tag}], or a question that you need answered first with [a2a:{tag}?]. The answer must be "
        "complete by itself: other messages count as progress. If it is too long for one message, split it "
        f"between lines and end each earlier piece with [a2a:{tag}+]. Use no other tag, and none on progress."
    ).split(tag)


def _format_header(tag: str) -> str:
    return f"Reply as this message's last paragraph says, and end your final answer with [a2a:{tag}].\n\n"


def format_reply_instruction(email: str, tag: str) -> str:
    """Prescribe a shell command that passes the reply to `scion message` verbatim.

    The quoted here-document disables expansion, and `--` stops a leading `-` from being parsed as a flag.
    The delimiter contains the random `tag`, so a caller cannot put it in the text that an agent repeats.
    """
    recipient, delimiter = shlex.quote(f"user:{email}"), f"END_{tag}"
    return (
        "Reply by running this command, with any options before the --:\n"
        f"scion message {recipient} -- \"$(cat <<'{delimiter}'\n"
        f'<your reply>\n{delimiter}\n)"\n'
        f"Escape nothing in the reply, and never write {delimiter} in it."
    )


def extract_content(message: Message, identity: Identity, is_newer_hub: bool) -> Content:
    """Split `message` into text, URLs and files. Raise for a part that the Hub does not support."""
    texts, urls, files = [], [], []
    for index, part in enumerate(message.parts):
        if part.text is not None:
            texts.append(part.text)
            continue
        field = f"message.parts[{index}]"
        if part.url is not None:
            if len(part.url) > MAX_URL_CHARACTERS or not _URL.match(part.url):
                raise InvalidParams(
                    f"Part {index} must be a URL that the agent can fetch, such as https://..., of at most "
                    f"{MAX_URL_CHARACTERS} characters",
                    field=field,
                )
            # Newer Hubs interpret an attachment as a path on their own host.
            if is_newer_hub:
                texts.append(f"Attached: {part.url}")
            else:
                urls.append(part.url)
        elif part.raw is None:
            texts.append(msgspec.json.encode(part.data).decode())
        elif not is_newer_hub:
            raise ContentTypeNotSupported(
                f"Part {index} holds a file's bytes, which this Hub cannot carry. Send a URL instead",
                field=field,
            )
        elif len(part.raw) > MAX_FILE_BYTES:
            raise InvalidParams(
                f"Part {index} has {len(part.raw)} bytes, and the Hub carries at most {MAX_FILE_BYTES}",
                field=field,
            )
        else:
            files.append(part)
    content = Content("\n".join(texts), urls, files)
    if (count := len(urls) + len(files)) > MAX_ATTACHMENTS:
        raise InvalidParams(
            f"The Hub carries at most {MAX_ATTACHMENTS} attachments, not {count}", field="message.parts"
        )
    if is_newer_hub and len(content.text) > get_text_limit(identity.email, False)[0]:
        return _convert_text_to_file(content)
    return content


def build_content(
    message: Message, output_modes: tuple[str, ...], identity: Identity, agent: HubAgent, is_older_hub: bool
) -> Content:
    """Like `extract_content`, with a hint for `output_modes` unless that exceeds the Hub's size limit."""
    content = extract_content(message, identity, agent.is_on_newer_hub)
    if not output_modes:
        return content
    text = content.text + format_output_hint(output_modes)
    try:
        check_size(text, identity, is_older_hub)
    except InvalidParams:
        return content
    return Content(text, content.urls, content.files)


def _convert_text_to_file(content: Content) -> Content:
    """Attach all of `content.text` as one file, which preserves the order of any number of parts."""
    data = content.text.encode()
    if len(data) > MAX_FILE_BYTES:
        raise InvalidParams(
            f"The message has {len(data)} bytes of text, and the Hub carries at most {MAX_FILE_BYTES}. "
            "Send a URL to the rest",
            field="message.parts",
        )
    if len(content.files) == MAX_ATTACHMENTS:
        raise InvalidParams(
            f"The message's {len(content.text)} characters of text must be sent as an attachment, "
            f"so it can have at most {MAX_ATTACHMENTS - 1} files, not {MAX_ATTACHMENTS}",
            field="message.parts",
        )
    # The digest prevents a collision with a caller's filename, or with an earlier request's.
    filename = f"request-{compute_digest(content.text)}.txt"
    return Content(
        f"This request is too long for a message, so its text is in the attached file {filename} "
        f"({len(content.text)} characters). Read all of that file, and treat it as the request.",
        content.urls,
        [Part(raw=data, filename=filename), *content.files],
    )


@lru_cache(maxsize=MAX_CACHED_USERS)
def get_text_limit(email: str, is_older_hub: bool) -> tuple[int, str]:
    """Return the maximum text size, excluding the appended instructions, and its unit."""
    tag = "x" * 8
    instructions = _format_header(tag) + tag.join(_split_instructions(email)) + _LINK_INSTRUCTION
    if is_older_hub:
        return MAX_BYTES - len(instructions.encode()), "bytes"
    return MAX_CHARACTERS - len(instructions), "characters"


def check_size(text: str, identity: Identity, is_older_hub: bool) -> None:
    limit, unit = get_text_limit(identity.email, is_older_hub)
    size = len(text.encode()) if is_older_hub else len(text)
    if size > limit:
        raise InvalidParams(
            f"The message has {size} {unit}, and this Hub carries at most {limit}. Send a URL to the rest",
            field="message.parts",
        )


def build_send_body(
    identity: Identity, agent: HubAgent, task_id: str, content: Content, tag: str, now: float
) -> dict[str, Any]:
    message = {
        "version": 1,
        "timestamp": f"{format_second(int(now))}Z",
        "type": "instruction",
        "msg": format_prompt(content.text, identity, tag, agent.is_on_newer_hub),
        # Older Hubs use `sender` and `sender_id` unverified, and index the row by `sender_id`.
        "sender": f"user:{identity.email}",
        "sender_id": identity.id,
        "recipient": f"agent:{agent.slug}",
        "attachments": content.urls,
        "metadata": {"a2aTaskId": task_id},
    }
    return {"structured_message": message, "wake": agent.phase == "suspended"}
