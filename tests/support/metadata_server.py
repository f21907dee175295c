"""A mock of Google Cloud's metadata server on loopback."""

import threading
import time
from contextlib import contextmanager
from urllib.parse import parse_qsl, urlsplit

import jwt

from tests.support.sockets import QuietHandler, serve_http

_IDENTITY_PATH = "/computeMetadata/v1/instance/service-accounts/default/identity"
TOKEN_TTL = 3600


class _Handler(QuietHandler):
    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        server.queries.append(dict(parse_qsl(url.query)))
        assert server.can_respond.wait(30)
        claims = {"aud": server.queries[-1]["audience"], "exp": int(server.get_time()) + TOKEN_TTL}
        server.token = jwt.encode(claims, jwt.Key.from_secret(bytes(range(32)), "HS256"))
        is_valid = url.path == _IDENTITY_PATH and self.headers["Metadata-Flavor"] == "Google"
        self.send_response(server.status if is_valid else 404)
        self.send_header("Content-Type", "text/html")
        self.end_headers()
        self.wfile.write(server.token.encode())


@contextmanager
def serve_metadata(get_time=time.time):
    """The server's `environment` has the variables that direct google-auth to it."""
    can_respond = threading.Event()
    can_respond.set()
    with serve_http(_Handler, queries=[], status=200, get_time=get_time, can_respond=can_respond) as server:
        server.address = f"127.0.0.1:{server.server_port}"
        server.environment = dict.fromkeys(
            ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), server.address
        )
        yield server
