"""Sends webhook requests to a loopback receiver."""

import ssl
import threading
from contextlib import contextmanager, suppress

from msgspec.structs import replace

from bridge.config.live import LiveConfig
from bridge.config.snapshot import Push
from bridge.push.guard import AddressGuard, parse_webhook_url
from bridge.push.sender import WebhookSender
from tests.support.core import SNAPSHOT
from tests.support.reactor import call_in_reactor, reactor
from tests.support.sockets import RecordingHandler, serve_http


class Handler(RecordingHandler):
    def write_response(self):
        if self.path == "/silent":
            self.server.request_received.set()
            with suppress(OSError):
                self.rfile.read()
            self.close_connection = True
            self.server.disconnected.set()
            return
        self.send_response(int(self.path[1:]) if self.path[1:].isdigit() else 200)
        self.send_header("Location", "/elsewhere")
        self.send_header("Retry-After", "7")
        self.send_header("Set-Cookie", "a=b")
        self.send_header("Content-Length", str(10**12 if self.path == "/endless" else 0))
        self.end_headers()
        if self.path == "/endless":
            with suppress(OSError):
                while True:
                    self.wfile.write(b"x" * 65536)
            self.close_connection = True
            self.server.disconnected.set()


@contextmanager
def serve_receiver(certificate_and_key=None):
    context = None
    if certificate_and_key:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(*certificate_and_key)
    with serve_http(
        Handler, context, posts=[], request_received=threading.Event(), disconnected=threading.Event()
    ) as server:
        server.url = f"http://hook.test:{server.server_port}"
        yield server


def build_guard(addresses=("127.0.0.1",), allow=("127.0.0.0/8", "::1/128")):
    async def resolve_host(host):
        return list(addresses)

    return AddressGuard(reactor, LiveConfig(replace(SNAPSHOT, push=Push(allow_networks=allow))), resolve_host)


def post_webhook(url, address_guard=None, tls=None):
    return call_in_reactor(
        WebhookSender(reactor, address_guard or build_guard(), tls).post_event,
        parse_webhook_url(url),
        {},
        b"{}",
    )
