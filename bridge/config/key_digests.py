"""The form in which API keys are stored and compared."""

from hashlib import sha256


def compute_key_sha256(key: str) -> str:
    """Return the digest in lower-case hex, as in the setting `key_sha256`. An empty `key` has none."""
    return key and sha256(key.encode()).hexdigest()
