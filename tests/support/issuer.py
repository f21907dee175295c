"""A local OpenID Connect or OAuth 2.0 issuer, with the client-credentials grant."""

import base64
import json
import threading
import time
import uuid
from http.server import ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import jwt
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

from tests.support.sockets import QuietHandler

AUDIENCE = "a2a"

_KEY_GENERATORS = {
    "ES256": lambda: ec.generate_private_key(ec.SECP256R1()),
    "EdDSA": ed25519.Ed25519PrivateKey.generate,
    "RS256": lambda: rsa.generate_private_key(65537, 2048),
    "PS256": lambda: rsa.generate_private_key(65537, 2048),
}


class LocalIssuer:
    """Use it as a context manager. Add to `routes` and `metadata` for other flows."""

    def __init__(self, *, openid=True, path="", algorithm="ES256"):
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.issuer = self
        origin = f"http://127.0.0.1:{self._server.server_port}"
        self.url = origin + path
        self.algorithm = algorithm
        self.keys = []
        self.rotate_key()
        # Client ids and their secrets.
        self.clients = {}
        self.requests = []
        self.is_down = False
        self.metadata = {
            "issuer": self.url,
            "jwks_uri": f"{origin}/jwks",
            "token_endpoint": f"{origin}/token",
        }
        discovery = (
            f"{path}/.well-known/openid-configuration"
            if openid
            else f"/.well-known/oauth-authorization-server{path}"
        )
        # Each takes the query or form and the headers, and returns a status and a JSON value.
        self.routes = {
            discovery: lambda form, headers: (200, self.metadata),
            "/jwks": lambda form, headers: (200, {"keys": self.keys}),
            "/token": self._handle_token_request,
        }

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self._server.shutdown()
        self._server.server_close()

    def rotate_key(self, *, revoke_previous=False):
        """Generate a new signing key. `revoke_previous` removes the older keys from the key set."""
        self.key, self.key_id = _KEY_GENERATORS[self.algorithm](), uuid.uuid4().hex
        public = jwt.get_algorithm_by_name(self.algorithm).to_jwk(self.key.public_key(), as_dict=True)
        self.keys = [*([] if revoke_previous else self.keys), public | {"kid": self.key_id}]

    def build_claims(self, **claims):
        """Return the default claims merged with `claims`, omitting those whose value is None."""
        defaults = {"iss": self.url, "aud": AUDIENCE, "sub": "alice", "exp": int(time.time()) + 3600}
        return {name: value for name, value in (defaults | claims).items() if value is not None}

    def issue_token(self, **claims):
        return jwt.encode(
            self.build_claims(**claims), jwt.Key.load(self.key, self.algorithm), headers={"kid": self.key_id}
        )

    def _handle_token_request(self, form, headers):
        client, secret = form.get("client_id"), form.get("client_secret")
        if basic := headers.get("Authorization", "").partition("Basic ")[2]:
            client, _, secret = base64.b64decode(basic).decode().partition(":")
        if form.get("grant_type") != "client_credentials":
            return 400, {"error": "unsupported_grant_type"}
        if not secret or self.clients.get(client) != secret:
            return 401, {"error": "invalid_client"}
        token = self.issue_token(
            sub=None, azp=client, scope=form.get("scope"), aud=form.get("audience", AUDIENCE)
        )
        return 200, {"access_token": token, "token_type": "Bearer", "expires_in": 3600}


class _Handler(QuietHandler):
    def do_GET(self):
        issuer, url = self.server.issuer, urlsplit(self.path)
        issuer.requests.append(url.path)
        form = self.rfile.read(int(self.headers.get("Content-Length", 0))).decode() or url.query
        route = issuer.routes.get(url.path, lambda form, headers: (404, {}))
        status, value = (503, {}) if issuer.is_down else route(dict(parse_qsl(form)), self.headers)
        body = json.dumps(value).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    do_POST = do_GET
