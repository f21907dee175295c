"""The declared A2A extensions and their per-request activation."""

from collections.abc import Iterable

from bridge.protocol.errors import ExtensionSupportRequired
from bridge.protocol.model import JsonObject, Model

SECURE_PASSPORT = (
    "https://github.com/a2aproject/a2a-samples/tree/main/samples/python/extensions/secure-passport"
)
STRUCTURED_INPUT = "https://github.com/a2aproject/experimental-ext-structured-input/tree/main/v1"
# In the extended card, this extension's `params` list the limits.
LIMITS = "urn:scion-a2a-bridge:limits:v1"
# gRPC has no event id field. When active, each stream item has its id as a string in `metadata[RESUME]`.
RESUME = "urn:scion-a2a-bridge:resume:v1"
# When active, a stream has no progress text, and its answer is in the last status instead of an artifact.
ANSWER_ONLY = "urn:scion-a2a-bridge:answer-only:v1"


class Extension(Model):
    uri: str
    description: str = ""
    required: bool = False
    params: JsonObject | None = None


def activate_extensions(declared: Iterable[Extension], requested: Iterable[str]) -> list[str]:
    """Return the `declared` URIs that occur in the `requested` header values. Other URIs are ignored."""
    requested_uris = {uri.strip() for value in requested for uri in value.split(",")}
    active = []
    for extension in declared:
        if extension.uri in requested_uris:
            active.append(extension.uri)
        elif extension.required:
            raise ExtensionSupportRequired(
                f"This agent requires the extension {extension.uri}; name it in A2A-Extensions"
            )
    return active
