"""Token errors that a client can resolve by requesting another token."""

from bridge.protocol.errors import PermissionDenied, Unauthenticated


class InsufficientScope(PermissionDenied):
    """The only 403 error that a client can resolve by requesting another token from the issuer."""

    def __init__(self, message: str, required_scopes: tuple[str, ...]) -> None:
        super().__init__(message)
        self.required_scopes = required_scopes


class TokenExpired(Unauthenticated):
    """The token's signature is valid, so it is not a guess, and its client must get a 401 to refresh it."""
