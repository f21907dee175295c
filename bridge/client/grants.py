"""The requests that each OAuth grant sends to its issuer."""

import secrets
from base64 import b64encode
from collections.abc import Coroutine
from typing import Annotated, Any
from urllib.parse import quote

from msgspec import Meta, Struct
from oauthlib.common import add_params_to_uri, urlencode
from oauthlib.oauth2 import DeviceClient, WebApplicationClient
from twisted.internet.defer import Deferred
from twisted.internet.error import CannotListenError
from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater
from twisted.web.resource import Resource
from twisted.web.server import Site

from bridge.client.errors import SignInFailed, Unreachable
from bridge.client.http import HttpClient, Request, Response, decode_json, parse_peer_origin
from bridge.client.notices import SignIn
from bridge.client.options import OPTIONS_BY_FIELD, ClientOptions
from bridge.client.rate_limits import DEFAULT_RETRY_TIMEOUT, parse_retry_after, retry_rate_limited
from bridge.client.tokens import Token
from bridge.protocol.errors import InvalidAgentResponse, LimitExceeded
from bridge.protocol.text import format_single_line
lazy from bridge.client.oauth import Grant

PendingGrant = tuple[SignIn, Coroutine[Any, Any, Token]]

# Renew a token this many seconds before it expires, or at half its lifetime if that is later.
RENEWAL_MARGIN = 60
# RFC 8628 specifies 5 s as both the default poll interval and the `slow_down` increment.
DEVICE_POLL_STEP = 5
_VERIFIER_LENGTH = 64


class _TokenResponse(Struct):
    access_token: Annotated[str, Meta(pattern=r"\A[!-~]+\Z")]
    refresh_token: str | None = None
    # If absent, expiry is detected by the agent's 401 response.
    expires_in: float | None = None


class _DeviceCode(Struct):
    device_code: str
    user_code: str
    verification_uri: str = ""
    verification_url: str = ""  # Google's name for verification_uri
    verification_uri_complete: str | None = None
    interval: float = DEVICE_POLL_STEP


class _ErrorResponse(Struct):
    error: str = ""
    error_description: str | None = None


class IssuerError(SignInFailed):
    def __init__(self, error_response: _ErrorResponse) -> None:
        detail = ": ".join(filter(None, [error_response.error, error_response.error_description]))
        super().__init__(f"The issuer refused the sign-in: {format_single_line(detail)}")
        self.code = error_response.error


class IssuerClient:
    def __init__(
        self, reactor: Any, clock: IReactorTime, http: HttpClient, options: ClientOptions, grant: Grant
    ) -> None:
        self._reactor, self._clock, self._http = reactor, clock, http
        self._options, self._grant = options, grant
        self._scope_params = {"scope": grant.scope, "audience": options.oauth_audience}
        self._secret_in_body = False

    async def request_client_token(self) -> Token:
        return await self._request_token(
            self._grant.token_url, grant_type="client_credentials", **self._scope_params
        )

    async def refresh_access_token(self, refresh_token: str) -> Token:
        return await self._request_token(
            self._grant.refresh_url, grant_type="refresh_token", refresh_token=refresh_token
        )

    async def start_device_flow(self) -> PendingGrant:
        device = await self._post_form(self._grant.start_url, _DeviceCode, self._scope_params)
        verification_uri = (
            device.verification_uri_complete or device.verification_uri or device.verification_url
        )
        parse_peer_origin(verification_uri, "The sign-in page")
        return SignIn(
            format_single_line(verification_uri), format_single_line(device.user_code)
        ), self._poll_device_token(device)

    async def start_authorization_code_flow(self) -> PendingGrant:
        pkce = WebApplicationClient(self._options.oauth_client_id)
        verifier = pkce.create_code_verifier(_VERIFIER_LENGTH)
        callback = _RedirectHandler()
        site = _UnloggedSite(callback)  # type: ignore[no-untyped-call]
        try:
            port = self._reactor.listenTCP(self._options.oauth_redirect_port, site, interface="127.0.0.1")
        except CannotListenError as error:
            raise SignInFailed(f"{OPTIONS_BY_FIELD['oauth_redirect_port']}: {error}") from None
        redirect_uri = f"http://127.0.0.1:{port.getHost().port}/callback"
        query = {
            "response_type": "code",
            "client_id": self._options.oauth_client_id,
            "redirect_uri": redirect_uri,
            "state": callback.state,
            "code_challenge": pkce.create_code_challenge(verifier, "S256"),
            "code_challenge_method": "S256",
            **self._scope_params,
        }

        async def exchange_code() -> Token:
            try:
                code = await callback.code
            finally:
                port.stopListening()
            return await self._redeem_user_grant(
                grant_type="authorization_code", code=code, redirect_uri=redirect_uri, code_verifier=verifier
            )

        start_url = quote(self._grant.start_url, "/?%:@&=+,[]")
        return SignIn(add_params_to_uri(start_url, _drop_empty_fields(query))), exchange_code()

    async def _poll_device_token(self, device: _DeviceCode) -> Token:
        interval = max(1, device.interval)
        while True:
            await deferLater(self._clock, interval)
            try:
                return await self._redeem_user_grant(
                    grant_type=DeviceClient.grant_type, device_code=device.device_code
                )
            except Unreachable:
                interval += DEVICE_POLL_STEP
            except IssuerError as error:
                if error.code == "slow_down":
                    interval += DEVICE_POLL_STEP
                elif error.code != "authorization_pending":
                    raise

    async def _redeem_user_grant(self, **form: str) -> Token:
        """Retry a 429 here, since a retry by the caller would make the user sign in again.

        Other requests raise LimitExceeded, which the caller retries within its own timeout.
        """
        return await retry_rate_limited(
            self._clock, DEFAULT_RETRY_TIMEOUT, lambda: self._request_token(self._grant.token_url, **form)
        )

    async def _request_token(self, url: str, **form: str) -> Token:
        token_response = await self._post_form(url, _TokenResponse, form)
        ttl = token_response.expires_in or 365 * 24 * 3600
        renew_at = self._clock.seconds() + max(ttl - RENEWAL_MARGIN, ttl / 2)
        return Token(
            token_response.access_token,
            token_response.refresh_token or form.get("refresh_token", ""),
            renew_at,
        )

    async def _post_form[T](self, url: str, response_type: type[T], form: dict[str, str]) -> T:
        client_id, secret = self._options.oauth_client_id, self._options.oauth_client_secret
        headers = {"Accept": "application/json", "Content-Type": "application/x-www-form-urlencoded"}
        use_basic = secret and not self._secret_in_body
        # RFC 6749 allows one authentication method per request, and Okta counts `client_id` as a second.
        fields = form if use_basic else {**form, "client_id": client_id, "client_secret": secret}
        if use_basic:
            pair = f"{quote(client_id, '')}:{quote(secret, '')}"
            headers["Authorization"] = f"Basic {b64encode(pair.encode()).decode()}"
        request = Request("POST", url, headers, body=urlencode(_drop_empty_fields(fields)).encode())
        response = await self._send_request(request)
        error_response = _parse_error_response(response)
        if error_response is None:
            return decode_json(response.body, response_type, "The issuer's reply")
        if use_basic and (
            error_response.error in ("invalid_client", "invalid_request") or response.code == 401
        ):
            # RFC 6749 requires Basic support, but some issuers accept the secret only in the body.
            self._secret_in_body = True
            return await self._post_form(url, response_type, form)
        raise IssuerError(error_response)

    async def _send_request(self, request: Request) -> Response:
        response = await self._http.fetch_document(request)
        if response.code == 429 and (retry_after := parse_retry_after(response)) is not None:
            raise LimitExceeded(f"The issuer at {response.url} answered HTTP 429", retry_after=retry_after)
        return response


def _drop_empty_fields(fields: dict[str, str]) -> list[tuple[str, str]]:
    return [(name, value) for name, value in fields.items() if value]


def _parse_error_response(response: Response) -> _ErrorResponse | None:
    if response.code >= 500:
        raise Unreachable(f"The issuer at {response.url} answered HTTP {response.code}")
    try:
        error_response = decode_json(response.body, _ErrorResponse, "The issuer's reply")
    except InvalidAgentResponse:
        error_response = _ErrorResponse()
    if error_response.error:  # GitHub sends these with status 200
        return error_response
    return None if response.code == 200 else _ErrorResponse(f"HTTP {response.code}")


class _RedirectHandler(Resource):
    """The redirect URI handler. Any local process can request it, so `state` must match."""

    isLeaf = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.state = secrets.token_urlsafe()
        self.code: Deferred[str] = Deferred()

    def render_GET(self, request: Any) -> bytes:
        def get_argument(name: bytes) -> bytes:
            return bytes(request.args.get(name, [b""])[0])

        request.setHeader("Content-Type", "text/plain")
        request.setHeader("Connection", "close")
        if self.code.called or not secrets.compare_digest(get_argument(b"state"), self.state.encode()):
            request.setResponseCode(400)
            return b"This is not the sign-in that is under way.\n"
        code, error, description = (
            get_argument(name).decode(errors="replace") for name in (b"code", b"error", b"error_description")
        )
        if not code:
            self.code.errback(IssuerError(_ErrorResponse(error or "no code was returned", description)))
            return b"The sign-in failed. You can close this page.\n"
        self.code.callback(code)
        return b"You can close this page and go back to the program.\n"


class _UnloggedSite(Site):
    noisy = False

    def log(self, request: Any) -> None:
        """Disable the access log, which would contain the authorization code."""
