"""Secure Passport: a gateway asserts the user it acts for. Affects only the caller's name, not its access."""

import re

from msgspec import structs

from bridge.protocol.caller import Caller
from bridge.protocol.extensions import SECURE_PASSPORT
from bridge.protocol.model import Message

# Restrictive, because the name is inserted into a prompt.
_NAME_PATTERN = re.compile(r"[\w.@:+-]{1,128}", re.ASCII)


def resolve_relayed_caller(caller: Caller, message: Message) -> Caller | None:
    """Return `caller` with the relayed name, or None. The response echoes the extension only if not None."""
    match (message.metadata or {}).get(SECURE_PASSPORT):
        case {"clientId": str(client), "state": {"onBehalfOf": {"sub": str(name), **rest}}} if (
            client and client == caller.client_id and _NAME_PATTERN.fullmatch(name)
        ):
            suffix = "" if rest.get("verified") is True else " (unverified)"
            return structs.replace(caller, name=f"{name} via {client}{suffix}")
    return None
