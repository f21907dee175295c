"""Classifies the Hub's stored messages by their `type`."""

import re

from bridge.backends.hub.records import HubMessage

# A generation 1 Hub's copy of the harness's last text, addressed to the agent's owner.
END_OF_TURN = "assistant-reply"
APPROVAL_TYPES = frozenset({"secret-request", "command-request"})
QUESTION_TYPES = APPROVAL_TYPES | {"input-needed", "decision-prompt"}
_AGENT_MESSAGE_TYPES = QUESTION_TYPES | {"instruction", "reply", "chat", "group-set", "", END_OF_TURN}
_WAITING_NOTICE = re.compile(r"\S+ is WAITING_FOR_INPUT(:|\Z)")


def is_agent_message(row: HubMessage) -> bool:
    """False for Hub-generated notifications, some of which have the type `input-needed`."""
    if row.type == "input-needed":
        is_notification = row.conversation_id or row.recipient == f"user:{row.recipient_id}"
        return bool(row.thread_id) or not (is_notification or _WAITING_NOTICE.match(row.msg))
    return row.type in _AGENT_MESSAGE_TYPES
