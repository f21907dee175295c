"""The exception raised for an invalid setting."""


class ConfigError(Exception):
    """Names the key and the fix. Operators and the Hub see the message, so it must not contain secrets."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(f"{key}: {reason}")
        self.key = key
        self.reason = reason
