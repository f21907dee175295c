"""Loopback test servers: a stub that records requests, an OAuth issuer and a fault-injecting TCP proxy."""

import base64
import hashlib
import json
import secrets
import socket
import threading
from contextlib import suppress
from http.server import ThreadingHTTPServer
from types import SimpleNamespace
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from tests.support.sockets import QuietHandler

CARD_PATH = "/.well-known/agent-card.json"
OK = {"message": {"role": "ROLE_AGENT", "messageId": "m", "parts": [{"text": "ok"}]}}


def _start_thread(target, *args):
    threading.Thread(target=target, args=args, daemon=True).start()


class StubServer:
    """A route's value is a body or (status, body, headers). A body is JSON, bytes or a bytes generator."""

    def __init__(self):
        self.routes, self.requests = {}, []
        stub = self

        class Handler(QuietHandler):
            def do_GET(self):
                with suppress(ConnectionError):
                    stub._handle_request(self)

            do_POST = do_GET

        self._server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        _start_thread(self._server.serve_forever, 0.01)

    def close(self):
        self._server.shutdown()
        self._server.server_close()

    def get_requests(self, path):
        return [request for request in self.requests if request.path == path]

    def serve_card(self, endpoint=None, binding="JSONRPC", **fields):
        interface = {
            "url": endpoint or f"{self.url}/rpc",
            "protocolBinding": binding,
            "protocolVersion": "1.0",
        }
        self.routes[CARD_PATH] = {"name": "Stub", "supportedInterfaces": [interface], **fields}
        return self.routes[CARD_PATH]

    def serve_agent(self, *schemes, accepts=lambda request: True, scopes=(), **fields):
        """Serve an agent that replies "ok" if `accepts(request)`. Each scheme is a separate requirement."""
        self.routes["/rpc"] = lambda request: build_rpc_result(OK) if accepts(request) else (401, b"", {})
        schemes_by_name = {f"s{index}": scheme for index, scheme in enumerate(schemes)}
        required = [{"schemes": {name: {"list": list(scopes)}}} for name in schemes_by_name]
        return self.serve_card(
            **{"securitySchemes": schemes_by_name, "securityRequirements": required, **fields}
        )

    def _handle_request(self, handler):
        url = urlsplit(handler.path)
        body = handler.rfile.read(int(handler.headers.get("content-length", 0)))
        request = SimpleNamespace(
            path=url.path, query=dict(parse_qsl(url.query)), headers=handler.headers, body=body
        )
        self.requests.append(request)
        route = self.routes.get(url.path, (404, b"", {}))
        reply = route(request) if callable(route) else route
        status, content, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        if isinstance(content, dict | list):
            content = json.dumps(content).encode()
        handler.send_response(status)
        for name, value in headers.items():
            handler.send_header(name, value)
        handler.end_headers()
        for chunk in [content] if isinstance(content, bytes) else content:
            handler.wfile.write(chunk)


def build_rpc_result(value):
    return {"jsonrpc": "2.0", "id": 1, "result": value}


def build_sse_response(items):
    chunks = (b"data: %b\n\n" % json.dumps(build_rpc_result(item)).encode() for item in items)
    return 200, chunks, {"Content-Type": "text/event-stream"}


def build_task(state, *artifacts, status_text=None):
    status = {"state": f"TASK_STATE_{state}"}
    if status_text:
        status["message"] = {"role": "ROLE_AGENT", "parts": [{"text": status_text}]}
    artifact_list = [{"artifactId": f"a{index}", "parts": parts} for index, parts in enumerate(artifacts)]
    return {"id": "t1", "contextId": "c1", "status": status, "artifacts": artifact_list}


class Issuer(StubServer):
    """OAuth issuer that validates the client secret, PKCE and the single use of codes."""

    CLIENT_ID, SECRET = "the client", "s3cret:+/ &"

    def __init__(self):
        super().__init__()
        self.grants, self.valid_tokens = [], set()
        self.device_poll_errors = []
        self.supports_basic = True
        self._codes, self._refresh_tokens = {}, set()
        self.metadata_url = f"{self.url}/.well-known/openid-configuration"
        self.metadata = {
            "token_endpoint": f"{self.url}/token",
            "authorization_endpoint": f"{self.url}/authorize",
        }
        device = {
            "device_code": "dc",
            "user_code": "WXYZ",
            "verification_uri": f"{self.url}/activate",
            "interval": 1,
        }
        self.routes = {
            urlsplit(self.metadata_url).path: self.metadata,
            "/token": self._handle_token,
            "/authorize": self._handle_authorize,
            "/device": device,
        }

    def build_scheme(self, flow):
        urls = {"tokenUrl": "token", "authorizationUrl": "authorize", "deviceAuthorizationUrl": "device"}
        flows = {flow: {name: f"{self.url}/{path}" for name, path in urls.items()}}
        return {"oauth2SecurityScheme": {"flows": flows}}

    def is_authorized(self, request):
        return request.headers.get("authorization", "").removeprefix("Bearer ") in self.valid_tokens

    def revoke_refresh_tokens(self):
        self._refresh_tokens.clear()

    def _handle_authorize(self, request):
        code = secrets.token_hex()
        self._codes[code] = request.query
        redirect_query = urlencode({"code": code, "state": request.query["state"]})
        return 302, b"", {"Location": f"{request.query['redirect_uri']}?{redirect_query}"}

    def _handle_token(self, request):
        form = dict(parse_qsl(request.body.decode()))
        grant = form["grant_type"].rpartition(":")[2]
        if error := getattr(self, f"_check_{grant}")(form, request):
            return 400, {"error": error}, {}
        self.grants.append((grant, form))
        token_response = {"access_token": secrets.token_hex(), "token_type": "Bearer", "expires_in": 3600}
        self.valid_tokens.add(token_response["access_token"])
        if grant != "client_credentials":
            token_response["refresh_token"] = secrets.token_hex()
            self._refresh_tokens.add(token_response["refresh_token"])
        return token_response

    def _check_client_credentials(self, form, request):
        provided = [form.get("client_id"), form.get("client_secret")]
        if self.supports_basic:
            provided = _read_basic_credentials(request)
        return provided != [self.CLIENT_ID, self.SECRET] and "invalid_client"

    def _check_device_code(self, form, request):
        if form["device_code"] != "dc":
            return "invalid_grant"
        return self.device_poll_errors.pop(0) if self.device_poll_errors else "authorization_pending"

    def _check_authorization_code(self, form, request):
        authorize_query = self._codes.pop(form["code"], {})
        digest = base64.urlsafe_b64encode(hashlib.sha256(form["code_verifier"].encode()).digest())
        client_id = form.get("client_id") or _read_basic_credentials(request)[0]
        proof = ("S256", digest.decode().rstrip("="), form["redirect_uri"], client_id)
        names = ("code_challenge_method", "code_challenge", "redirect_uri", "client_id")
        return proof != tuple(map(authorize_query.get, names)) and "invalid_grant"

    def _check_refresh_token(self, form, request):
        is_known = form["refresh_token"] in self._refresh_tokens
        self._refresh_tokens.discard(form["refresh_token"])
        return not is_known and "invalid_grant"


def _read_basic_credentials(request):
    pair = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic ")).decode()
    return [unquote(field) for field in pair.split(":")]


class Proxy:
    """Relays TCP to a loopback port. Between `disconnect` and `reconnect`, it closes every connection."""

    def __init__(self, port):
        self._port, self._sockets, self._is_disconnected = port, [], False
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.rejected_count = 0
        _start_thread(self._accept_connections)

    def disconnect(self):
        self._is_disconnected = True
        while self._sockets:
            _close_socket(self._sockets.pop())

    def reconnect(self):
        self._is_disconnected = False

    def close(self):
        self.disconnect()
        _close_socket(self._listener)

    def _accept_connections(self):
        with suppress(OSError):
            while True:
                downstream, _ = self._listener.accept()
                if self._is_disconnected:
                    self.rejected_count += 1
                    downstream.close()
                    continue
                upstream = socket.create_connection(("127.0.0.1", self._port))
                self._sockets += [downstream, upstream]
                _start_thread(_relay_bytes, downstream, upstream)
                _start_thread(_relay_bytes, upstream, downstream)


def _relay_bytes(source, sink):
    with suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
    _close_socket(sink)


def _close_socket(connection):
    with suppress(OSError), connection:
        connection.shutdown(socket.SHUT_RDWR)
