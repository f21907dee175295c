"""The authentication methods that a snapshot enables."""

from hashlib import sha256

from msgspec.structs import replace

from bridge.config.snapshot import ApiKey, Snapshot
from bridge.protocol.caller import Caller, HubUser

ANONYMOUS = Caller("anonymous", "anonymous")
SHARED_KEY = Caller("api-key", "api-key")
# Enough to distinguish a caller's keys. The fingerprint is stored, so it must not identify a key.
FINGERPRINT_BYTES = 4


class PlaygroundKey(ApiKey):
    """A key that only the console sends. It changes neither the cards nor what callers must send."""


class Policy:
    def __init__(self, snapshot: Snapshot) -> None:
        auth = snapshot.auth
        self.snapshot = snapshot
        self.hub_scheme = auth.scheme if auth.scheme.startswith("hub") else ""
        self.oidc = tuple(auth.get_oidc_sections().values())
        self._keys = {
            compute_digest(key.key, key.key_sha256): _build_key_caller(key) for key in auth.api_keys
        }
        # A Hub scheme requires a Hub identity for each user, so a leftover shared key is ignored.
        if (auth.api_key or auth.api_key_sha256) and not self.hub_scheme:
            self._keys.setdefault(compute_digest(auth.api_key, auth.api_key_sha256), SHARED_KEY)
        # By id and fingerprint. A caller that was stored without a fingerprint matches any key of its id.
        self._key_callers = {(caller.id, ""): caller for caller in self._keys.values()}
        for digest, caller in self._keys.items():
            fingerprint = compute_fingerprint(digest)
            self._keys[digest] = self._key_callers[caller.id, fingerprint] = replace(
                caller, credential=fingerprint
            )
        self.checks_key_header = bool(self._keys) and auth.scheme != "bearer"
        self.checks_bearer_key = bool(self._keys) and auth.scheme != "apiKey"
        # The attributes below describe the callers' credentials, so they exclude playground keys.
        has_keys = len(self._keys) > sum(isinstance(key, PlaygroundKey) for key in auth.api_keys)
        self.key_in_header = has_keys and self.checks_key_header
        self.key_as_bearer = has_keys and self.checks_bearer_key
        self.needs_certificate = bool(snapshot.bridge.tls.client_ca)
        is_certificate_only = self.needs_certificate and not (auth.scheme or has_keys or self.oidc)
        self.needs_secret = auth.scheme != "none" and not is_certificate_only
        self.accepts_bearer = bool(self.key_as_bearer or self.hub_scheme or self.oidc)
        # A server with no key configured yet must not advertise anonymous access.
        self.advertises_key_header = self.key_in_header or not self.accepts_bearer

    def find_caller_by_key(self, key: bytes) -> Caller | None:
        # Only digests are compared, so timing does not reveal how much of `key` matched.
        return self._keys.get(sha256(key).digest()) if key else None

    def find_key_caller(self, stored: Caller) -> Caller | None:
        """Return the current caller for the key that authenticated `stored`, or None if it was removed."""
        return self._key_callers.get((stored.id, stored.credential))


def compute_fingerprint(digest: bytes) -> str:
    return sha256(digest).digest()[:FINGERPRINT_BYTES].hex()


def compute_digest(key: str, hex_digest: str) -> bytes:
    return bytes.fromhex(hex_digest) if hex_digest else sha256(key.encode()).digest()


def _build_key_caller(key: ApiKey) -> Caller:
    hub_user = HubUser(key.hub_user, key.hub_user_id) if key.hub_user else None
    return Caller(
        f"key:{key.name}", key.name, hub_user=hub_user, agents=key.agents, is_answer_only=key.answer_only
    )
