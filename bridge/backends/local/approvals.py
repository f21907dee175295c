"""Formats an approval request as text and in the Structured Input extension, and parses the answer."""

import re

import msgspec

from bridge.protocol.extensions import STRUCTURED_INPUT
from bridge.protocol.model import JsonObject, Message, Part

MAX_SHOWN_INPUT_LENGTH = 2000
_OPTIONS = {"allow": True, "deny": False}


def build_question(approval_id: str, tool_call: JsonObject) -> tuple[str, Part, Part]:
    """Return the text, the schema of the answer, and the whole tool call."""
    lines = [f"The agent asks to use a tool ({tool_call.get('kind', 'other')}): {tool_call.get('title', '')}"]
    if raw_input := tool_call.get("rawInput"):
        text = msgspec.json.encode(raw_input).decode()
        suffix = " (truncated; the data part has all of it)" if len(text) > MAX_SHOWN_INPUT_LENGTH else ""
        lines.append(f"Input: {text[:MAX_SHOWN_INPUT_LENGTH]}{suffix}")
    schema = {
        "type": "object",
        "description": lines[0],
        "properties": {"option": {"type": "string", "enum": list(_OPTIONS)}},
        "required": ["option"],
    }
    lines.append(f'Reply "allow {approval_id}" or "deny {approval_id}".')
    metadata = {STRUCTURED_INPUT: {"type": "input_schema", "id": approval_id}}
    return (
        "\n".join(lines),
        Part(data=schema, media_type="application/schema+json", metadata=metadata),
        Part(data={"toolCall": tool_call}),
    )


def parse_answer(message: Message) -> tuple[bool, str] | None:
    """Return whether `message` allows a request, and that request's id or "". None if it is no answer."""
    for part in message.parts:
        match (part.metadata or {}).get(STRUCTURED_INPUT), part.data:
            case {"type": "structured_input", "id": str(answered_id)}, {"option": "allow" | "deny" as option}:
                return _OPTIONS[option], answered_id
    text = " ".join(part.text or "" for part in message.parts).strip(" \t\r\n\"'`.").lower()
    answer = re.fullmatch(r"(allow|deny)(?:\s+([0-9a-f]{8}))?", text)
    return answer and (_OPTIONS[answer[1]], answer[2] or "")
