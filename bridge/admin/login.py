"""Authenticates requests by token or session cookie, and serves the routes under `/auth/`."""

import base64
import hmac
from contextlib import suppress
from html import escape
from typing import Any

import msgspec
from klein import Klein
from twisted.python.failure import Failure

from bridge.admin import web
from bridge.admin.console.rendering import get_static_url
from bridge.admin.errors import AdminError, Forbidden, NotAuthenticated, NotFound
from bridge.admin.model import AdminRequest, LoginLink
from bridge.admin.oidc import LoginAttempt, OidcLogin
from bridge.admin.operators import Operator, Role
from bridge.admin.sessions import (
    LOGIN_PATH,
    SESSION_KEY_HEADER,
    SESSION_TTL_MS,
    Session,
    SessionStore,
    SessionToken,
)
from bridge.admin.token_file import OPERATOR_HEADER
from bridge.auth.credentials import Credentials
from bridge.auth.names import sanitize_name
from bridge.store.cipher import DecryptionError, SecretCipher

CALLBACK_PATH = "/auth/callback"
LOGIN_ATTEMPT_TTL = 600

_COMMAND_PREFIX = "cli:"
_ATTEMPT_CONTEXT = "admin login"
_PAGE = """<!doctype html><html lang="en"><meta charset="utf-8">
<meta name="color-scheme" content="light dark">{head}<title>A2A bridge</title>
<p>{text}</p><p><a href="/">Open the console</a></p></html>"""


class LinkRequest(AdminRequest):
    roles: frozenset[Role] = frozenset(Role)


class LoginRoutes:
    app = Klein()

    def __init__(
        self,
        sessions: SessionStore,
        cipher: SecretCipher,
        oidc: OidcLogin | None,
        base_url: str,
        command_token: str,
        metrics_token: str,
    ) -> None:
        self._sessions = sessions
        self._cipher = cipher
        self._oidc = oidc
        self._base_url = base_url
        self._command_token = command_token.encode()
        self._metrics_token = metrics_token.encode()
        self._is_secure = base_url.startswith("https:")
        # Cookies ignore ports, so each installation has its own name. The prefix excludes sibling domains.
        self._cookie_name = f"{'__Host-' * self._is_secure}a2a-admin-{cipher.fingerprint[:8]}"
        self._attempt_cookie_name = f"{self._cookie_name}-login"

    async def authenticate_request(self, request: Any) -> None:
        """Set `request.operator` or `request.has_metrics_token`, if the request has a valid credential."""
        if token := Credentials("", (request.getHeader(b"Authorization") or b"")).bearer:
            request.has_metrics_token = hmac.compare_digest(token, self._metrics_token)
            if hmac.compare_digest(token, self._command_token):
                name = sanitize_name(web.get_header(request, OPERATOR_HEADER)) or "unknown"
                request.operator = Operator(_COMMAND_PREFIX + name, name, frozenset(Role))
        elif all(session_token := self._get_session_token(request)) and (
            session := await self._sessions.find_session(session_token)
        ):
            with suppress(AdminError):
                request.operator = self._get_session_operator(session)

    async def create_link(self, name: str, roles: frozenset[Role] = frozenset(Role)) -> LoginLink:
        return await self._sessions.create_link(self._base_url, Operator(f"link:{name}", name, roles))

    @app.route("/auth/link", methods=["POST"])
    async def serve_link(self, request: Any) -> bytes:
        operator = web.get_operator(request)
        # A session could otherwise renew itself for ever, and add roles.
        if not operator.id.startswith(_COMMAND_PREFIX):
            raise Forbidden("Only `scion-a2a-bridge admin login` can create a login link")
        if not (roles := web.parse_body(request, LinkRequest).roles):
            raise AdminError("roles must not be empty")
        link = await self.create_link(operator.name, roles)
        operator.write_audit_log("create_link", roles=",".join(sorted(roles)))
        return web.render_json(request, link)

    @app.route(LOGIN_PATH, methods=["GET"])
    async def redeem_link(self, request: Any) -> bytes:
        if request.method == b"HEAD":  # a link checker must not consume the link
            return b""
        session = await self._sessions.redeem_link(web.get_query(request).get("token", ""))
        if session is None:
            raise NotAuthenticated(
                "This link was used or has expired. Run `scion-a2a-bridge admin login` again"
            )
        return await self._start_session(request, session)

    @app.route("/auth/oidc", methods=["GET"])
    async def start_oidc_login(self, request: Any) -> bytes:
        url, attempt = await self._get_oidc().start_login(self._base_url + CALLBACK_PATH)
        cookie = base64.urlsafe_b64encode(
            self._cipher.encrypt(msgspec.json.encode(attempt), _ATTEMPT_CONTEXT)
        )
        # The issuer's redirect is a cross-site navigation, which would not carry a strict cookie.
        self._set_cookie(request, self._attempt_cookie_name, cookie.decode(), LOGIN_ATTEMPT_TTL, "lax")
        request.redirect(url.encode())
        return b""

    @app.route(CALLBACK_PATH, methods=["GET"])
    async def finish_oidc_login(self, request: Any) -> bytes:
        oidc, query, attempt = self._get_oidc(), web.get_query(request), self._read_attempt(request)
        if attempt is None or not hmac.compare_digest(
            attempt.state.encode(), query.get("state", "").encode()
        ):
            raise NotAuthenticated("This login has expired, or was started in another browser. Log in again")
        self._set_cookie(request, self._attempt_cookie_name, "", 0, "lax")
        if "code" not in query:
            raise NotAuthenticated(f"The issuer rejected the login: {sanitize_name(query.get('error'))}")
        claims = await oidc.finish_login(attempt, query["code"])
        return await self._start_session(request, Session(oidc.build_operator(claims), claims))

    @app.route("/auth/logout", methods=["POST"])
    async def end_session(self, request: Any) -> bytes:
        if request.operator is not None and all(token := self._get_session_token(request)):
            await self._sessions.delete_session(token)
            request.operator.write_audit_log("logout")
        self._set_cookie(request, self._cookie_name, "", 0)
        return web.render_json(request, {"message": "Logged out", "location": "/"})

    @app.handle_errors(Exception)
    def render_error(self, request: Any, failure: Failure) -> bytes:
        if request.method == b"POST":
            return web.render_json_error(request, failure)
        status, message = web.describe_failure(failure)
        request.setResponseCode(status)
        return _render_page(request, message)

    async def _start_session(self, request: Any, session: Session) -> bytes:
        token, operator = await self._sessions.create_session(session), session.operator
        operator.write_audit_log("login", name=operator.name, roles=",".join(sorted(operator.roles)))
        self._set_cookie(request, self._cookie_name, token.cookie, SESSION_TTL_MS // 1000)
        script = f'<script src="{get_static_url("login.js")}" data-session-key="{token.key}"></script>'
        return _render_page(request, "You are logged in. The console needs JavaScript.", script)

    def _get_session_operator(self, session: Session) -> Operator:
        return session.operator if session.claims is None else self._get_oidc().build_operator(session.claims)

    def _get_oidc(self) -> OidcLogin:
        if self._oidc is None:
            raise NotFound("admin.oidc is not set")
        return self._oidc

    def _read_attempt(self, request: Any) -> LoginAttempt | None:
        try:
            ciphertext = base64.urlsafe_b64decode(
                request.getCookie(self._attempt_cookie_name.encode()) or b""
            )
            return msgspec.json.decode(self._cipher.decrypt(ciphertext, _ATTEMPT_CONTEXT), type=LoginAttempt)
        except DecryptionError, ValueError:
            return None

    def _get_session_token(self, request: Any) -> SessionToken:
        cookie = request.getCookie(self._cookie_name.encode()) or b""
        return SessionToken(cookie.decode(errors="replace"), web.get_header(request, SESSION_KEY_HEADER))

    def _set_cookie(
        self, request: Any, name: str, value: str, max_age: int, same_site: str = "strict"
    ) -> None:
        request.addCookie(
            name,
            value,
            path="/",
            max_age=str(max_age),
            secure=self._is_secure,
            httpOnly=True,
            sameSite=same_site,
        )


def _render_page(request: Any, text: str, head: str = "") -> bytes:
    request.setHeader("Content-Type", "text/html; charset=utf-8")
    return _PAGE.format(head=head, text=escape(text)).encode()
