"""What an MCP host reads to find the issuer of its OAuth token: RFC 9728 metadata, and the challenge."""

from bridge.config.snapshot import Oidc, Snapshot
from bridge.protocol.model import JsonObject

MCP_PATH = "/mcp"
METADATA_PATH = f"/.well-known/oauth-protected-resource{MCP_PATH}"


def build_metadata(snapshot: Snapshot) -> JsonObject | None:
    """Return None if no issuer is configured."""
    if not (sections := _list_sections(snapshot)):
        return None
    scopes = _list_scopes(sections[0])
    return {
        "resource": _build_url(snapshot, MCP_PATH),
        "resource_name": "scion-a2a-bridge",
        "authorization_servers": list(dict.fromkeys(section.issuer for section in sections)),
        "bearer_methods_supported": ["header"],
    } | ({"scopes_supported": scopes} if scopes else {})


def extend_challenge(snapshot: Snapshot, challenge: str) -> str:
    """Add the metadata's URL and the required scopes to a Bearer `challenge`, if an issuer is configured."""
    if not (challenge.startswith("Bearer") and (sections := _list_sections(snapshot))):
        return challenge
    if (scopes := _list_scopes(sections[0])) and " scope=" not in challenge:
        challenge += f', scope="{" ".join(scopes)}"'
    return f'{challenge}, resource_metadata="{_build_url(snapshot, METADATA_PATH)}"'


def _list_sections(snapshot: Snapshot) -> list[Oidc]:
    """Hosts use the first issuer, and request the endpoint's URL as the audience, so that section leads."""
    resource = _build_url(snapshot, MCP_PATH)
    return sorted(
        snapshot.auth.get_oidc_sections().values(), key=lambda section: section.audience != resource
    )


def _list_scopes(section: Oidc) -> list[str]:
    """A refresh token is a matter between the host and the issuer, so its scope is not advertised."""
    return [scope for scope in section.required_scopes if scope != "offline_access"]


def _build_url(snapshot: Snapshot, path: str) -> str:
    return snapshot.bridge.external_url.rstrip("/") + path
