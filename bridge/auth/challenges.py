"""Builds WWW-Authenticate challenges and 401 error messages."""

from bridge.auth.credentials import Credentials
from bridge.auth.errors import InsufficientScope
from bridge.auth.policy import Policy
from bridge.protocol.errors import A2AError, Unauthenticated

_REALM = 'realm="a2a"'


def build_challenges(policy: Policy, credentials: Credentials, error: A2AError) -> list[str]:
    if isinstance(error, InsufficientScope):
        scopes = " ".join(error.required_scopes)
        return [f'Bearer {_REALM}, error="insufficient_scope", scope="{scopes}"']
    if not isinstance(error, Unauthenticated):
        return []
    bearer = f'Bearer {_REALM}, error="invalid_token"' if credentials.bearer else f"Bearer {_REALM}"
    return [bearer] * policy.accepts_bearer + [
        f'ApiKey {_REALM}, header="X-API-Key"'
    ] * policy.advertises_key_header


def format_error_message(policy: Policy, has_credential: bool) -> str:
    header_names = ["X-API-Key"] * policy.key_in_header + ["Authorization: Bearer"] * policy.accepts_bearer
    if not header_names:
        return "The bridge has no credential configured, so it refuses every caller"
    reason = "The credential was not accepted" if has_credential else "A credential is required"
    return f"{reason}; send a valid one in {' or '.join(header_names)}"
