"""Login links and browser sessions. They are stored as hashes, so that any replica serves them."""

import secrets
from hashlib import sha256
from typing import Any, NamedTuple

import msgspec
from msgspec import Struct

from bridge.admin.model import LoginLink
from bridge.admin.operators import Operator
from bridge.admin.times import get_wall_time_ms
from bridge.store.database import Database
from bridge.store.transaction import Transaction

LINK_TTL_MS = 5 * 60 * 1000
SESSION_TTL_MS = 12 * 3600 * 1000
TOKEN_BYTES = 32
LOGIN_PATH = "/auth/login"
SESSION_KEY_HEADER = "X-Session-Key"

_LINK, _SESSION = "link", "session"


class Session(Struct, frozen=True):
    operator: Operator
    # The ID token's claims, from which each request derives the roles. None for a login link.
    claims: dict[str, Any] | None = None


class SessionToken(NamedTuple):
    """A request needs both parts, because a browser also sends the cookie to other ports of the host."""

    cookie: str
    # Stored in `localStorage`, which is scoped to the origin, and sent in SESSION_KEY_HEADER.
    key: str


class SessionStore:
    def __init__(self, db: Database) -> None:
        self._db = db

    async def create_link(self, base_url: str, operator: Operator) -> LoginLink:
        token = secrets.token_urlsafe(TOKEN_BYTES)
        await self._db.write(_insert_session, _compute_digest(_LINK, token), Session(operator), LINK_TTL_MS)
        expires_at = get_wall_time_ms(self._db) + LINK_TTL_MS
        return LoginLink(f"{base_url}{LOGIN_PATH}?token={token}", expires_at)

    async def redeem_link(self, token: str) -> Session | None:
        digest = _compute_digest(_LINK, token)
        # The read keeps a request with an invalid token from causing a write.
        return await self._db.read(_read_session, digest) and await self._db.write(_delete_session, digest)

    async def create_session(self, session: Session) -> SessionToken:
        token = SessionToken(secrets.token_urlsafe(TOKEN_BYTES), secrets.token_urlsafe(TOKEN_BYTES))
        await self._db.write(_insert_session, _compute_digest(_SESSION, *token), session, SESSION_TTL_MS)
        return token

    async def find_session(self, token: SessionToken) -> Session | None:
        return await self._db.read(_read_session, _compute_digest(_SESSION, *token))

    async def delete_session(self, token: SessionToken) -> None:
        await self._db.write(_delete_session, _compute_digest(_SESSION, *token))


def _compute_digest(kind: str, *token_parts: str) -> bytes:
    """`kind` keeps a link's token from being used as a cookie, which would not consume it."""
    return sha256(" ".join((kind, *token_parts)).encode()).digest()


def _insert_session(txn: Transaction, digest: bytes, session: Session, ttl_ms: int) -> None:
    txn.acquire_lock("admin sessions")
    txn.buffer_statement("DELETE FROM bridge_admin_sessions WHERE expires_at <= ?", txn.now)
    sql = "INSERT INTO bridge_admin_sessions VALUES (?, ?, ?)"
    txn.buffer_statement(sql, digest, txn.now + ttl_ms, msgspec.json.encode(session))


def _read_session(txn: Transaction, digest: bytes) -> Session | None:
    sql = "SELECT session FROM bridge_admin_sessions WHERE digest = ? AND expires_at > ?"
    row = txn.fetch_one(sql, digest, txn.now)
    return msgspec.json.decode(row[0], type=Session) if row else None


def _delete_session(txn: Transaction, digest: bytes) -> Session | None:
    sql = "DELETE FROM bridge_admin_sessions WHERE digest = ? AND expires_at > ? RETURNING session"
    deleted_rows = txn.execute_returning(sql, digest, txn.now)
    return msgspec.json.decode(deleted_rows[0][0], type=Session) if deleted_rows else None
