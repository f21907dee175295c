"""Users, credentials and authorization."""

import base64
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import jwt
from twisted.internet.interfaces import IReactorTime

from bridge.hubsim.profile import Profile
from bridge.hubsim.records import ApiError, Json, Project, User, build_forbidden_error
from bridge.scheduling.clock import get_wall_time

ISSUER = "scion-hub"
AUDIENCE = "scion-hub-api"
TOKEN_PREFIX = "scion_pat_"
CLOCK_SKEW = 60
JWT_TTL = 15 * 60
TOKEN_TTL = 90 * 24 * 3600


@dataclass(frozen=True, slots=True)
class Principal:
    """An authenticated user. `scopes` and `project` are set only for an access token."""

    user: User
    scopes: frozenset[str] | None = None
    project: Project | None = None

    def can_access_project(self, project: Project) -> bool:
        is_member = project.members is None or self.user.id in project.members
        return self.project in (None, project) and (is_member or self.user.role == "admin")

    def has_scope(self, scope: str, project: Project | None = None) -> bool:
        return (self.scopes is None or scope in self.scopes) and (
            project is None or self.can_access_project(project)
        )

    def require_scope(self, scope: str, project: Project | None = None) -> None:
        if not self.has_scope(scope, project):
            raise build_forbidden_error("Access denied")


def _build_unauthorized_error(reason: str) -> ApiError:
    return ApiError(401, "unauthorized", reason)


@lru_cache(maxsize=1024)
def _decode_claims(token: str, key: bytes) -> Json:
    # Times are checked by the caller, against the simulator's clock.
    options: Any = {"verify_exp": False, "verify_nbf": False, "verify_iat": False}
    return jwt.decode(token, jwt.Key.from_secret(key), ["HS256"], options, audience=AUDIENCE, issuer=ISSUER)


class Accounts:
    def __init__(self, clock: IReactorTime, profile: Profile, signing_key: bytes) -> None:
        self._clock = clock
        self._profile = profile
        self.signing_key = signing_key
        self.users: dict[str, User] = {}
        self._by_email: dict[str, User] = {}
        self._tokens: dict[str, tuple[Principal, float]] = {}

    @property
    def key_file_text(self) -> str:
        """The signing key in base64, which is the format of the key file."""
        return base64.b64encode(self.signing_key).decode()

    def add_user(self, user: User) -> None:
        self.users[user.id] = self._by_email[user.email.lower()] = user

    def find_user(self, address: str) -> User | None:
        """Resolve `user:<email or id>`."""
        name = address.removeprefix("user:")
        return self._by_email.get(name.lower()) or self.users.get(name)

    def mint_jwt(self, user: User, lifetime: float = JWT_TTL, **overrides: object) -> str:
        now = int(get_wall_time(self._clock))
        claims = {
            "iss": ISSUER,
            "aud": [AUDIENCE],
            "sub": user.id,
            "uid": user.id,
            "email": user.email,
            "name": user.name,
            "role": user.role,
            "type": "access",
            "client": "api",
            "iat": now,
            "nbf": now,
            "exp": int(now + lifetime),
        }
        return jwt.encode(claims | overrides, jwt.Key.from_secret(self.signing_key, "HS256"))

    def issue_token(
        self,
        user: User,
        project: Project | None = None,
        scopes: Iterable[str] | None = None,
        lifetime: float = TOKEN_TTL,
    ) -> str:
        """Return a user access token, by default with the scopes to read and message agents."""
        granted = frozenset(("agent:read", self._profile.send_scope) if scopes is None else scopes)
        token = TOKEN_PREFIX + secrets.token_urlsafe(32)
        self._tokens[token] = Principal(user, granted, project), self._clock.seconds() + lifetime
        return token

    def revoke_token(self, token: str) -> None:
        del self._tokens[token]

    def authenticate(self, token: str | None) -> Principal:
        if not token:
            raise _build_unauthorized_error("missing authorization header")
        principal = (
            self._authenticate_access_token(token)
            if token.startswith(TOKEN_PREFIX)
            else self._authenticate_jwt(token)
        )
        if principal.user.suspended and self._profile.verifies_users:
            raise ApiError(403, "user_suspended", "this account is suspended")
        return principal

    def _authenticate_access_token(self, token: str) -> Principal:
        principal, expires_at = self._tokens.get(token, (None, 0))
        if principal is None or self._clock.seconds() > expires_at:
            raise _build_unauthorized_error("invalid access token")
        return principal

    def _authenticate_jwt(self, token: str) -> Principal:
        try:
            claims = _decode_claims(token, self.signing_key)
        except jwt.InvalidTokenError as error:
            raise _build_unauthorized_error(f"invalid access token: {error}") from None
        now = get_wall_time(self._clock)
        if not claims.get("nbf", now) - CLOCK_SKEW <= now <= claims.get("exp", now) + CLOCK_SKEW:
            raise _build_unauthorized_error("invalid access token: expired or not valid yet")
        user_id = claims.get("uid", "")
        if not self._profile.verifies_users:
            return Principal(User(user_id, *(claims.get(name, "") for name in ("email", "name", "role"))))
        user = self.users.get(user_id)
        if user is None:
            raise _build_unauthorized_error("user not found")
        return Principal(user)
