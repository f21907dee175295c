"""A Hub user's identity and bearer token."""

from dataclasses import dataclass, field

import jwt

ISSUER = "scion-hub"
AUDIENCE = "scion-hub-api"
TOKEN_TTL = 5 * 60
RENEWAL_MARGIN = 60


@dataclass(slots=True, eq=False)
class Identity:
    """Holds either a caller's own token, or the key with which to mint one."""

    email: str
    id: str
    role: str = ""
    token: str = field(default="", repr=False)
    key: bytes | None = field(default=None, repr=False)
    # True for the identity of `hub.user`.
    is_service_user: bool = False
    # An older Hub accepts an unregistered user, but stores no replies for that user.
    is_registered: bool = True
    renew_at: float = 0

    def get_bearer_token(self, now: float) -> str:
        """`now` is wall time. A backward clock step invalidates `nbf`, so it also renews the token."""
        if self.key is not None and not 0 < self.renew_at - now <= TOKEN_TTL - RENEWAL_MARGIN:
            issued_at = int(now)
            claims = {
                "iss": ISSUER,
                "aud": [AUDIENCE],
                "sub": self.id,
                "uid": self.id,
                "email": self.email,
                "role": self.role,
                "type": "access",
                "client": "api",
                "iat": issued_at,
                "nbf": issued_at,
                "exp": issued_at + TOKEN_TTL,
            }
            self.token = jwt.encode(claims, jwt.Key.from_secret(self.key, "HS256"))
            self.renew_at = issued_at + TOKEN_TTL - RENEWAL_MARGIN
        return self.token
