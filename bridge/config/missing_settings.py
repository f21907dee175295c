"""Lists the settings that a valid configuration still needs before an agent can be called."""

from bridge.config.snapshot import Snapshot


def list_missing_settings(snapshot: Snapshot) -> list[str]:
    """Return a message with a hint for each unset setting that is required to call an agent."""
    hub, auth = snapshot.hub, snapshot.auth
    needs_user = not auth.scheme.startswith("hub") or bool(auth.api_keys or auth.get_oidc_sections())
    needs_key = needs_user or auth.scheme == "hubJWT"
    is_missing_by_message = {
        "hub.endpoint: set it to the Hub's URL": not hub.endpoint,
        "hub.user: set it to the email of the Hub user that the bridge acts as": needs_user and not hub.user,
        "hub.signing_key: set it to a file that holds the Hub's user_signing_key": (
            needs_key and not (hub.signing_key or hub.signing_key_secret)
        ),
        "auth.api_key: no caller can authenticate; set it, export A2A_API_KEY or save a key in the Hub": (
            not _has_auth_method(snapshot)
        ),
        "projects: nothing is exposed; add a project in the YAML or in the Hub": not snapshot.projects,
    }
    return [
        message
        for message, is_missing in is_missing_by_message.items()
        if is_missing and (snapshot.uses_hub or message.startswith("auth."))
    ]


def _has_auth_method(snapshot: Snapshot) -> bool:
    auth = snapshot.auth
    if auth.has_key_or_issuer:
        return True
    return auth.scheme not in ("apiKey", "bearer") and bool(auth.scheme or snapshot.bridge.tls.client_ca)
