"""Shared helpers for loopback ports and HTTP servers."""

import socket
import sys
import threading
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_PROCESS_EXIT_STACK = ExitStack()


def reserve_port(exit_stack=_PROCESS_EXIT_STACK):
    """Return a port that refuses connections whenever no server is listening on it.

    Linux does not assign it as an ephemeral port, even to another process, until `exit_stack` closes.
    """
    reservation = exit_stack.enter_context(socket.socket())
    reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    reservation.bind(("127.0.0.1", 0))
    port = reservation.getsockname()[1]
    if sys.platform != "linux":  # on other platforms the reservation would block the server's bind
        reservation.close()
    return port


class QuietHandler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass


class RecordingHandler(QuietHandler):
    """Adds the path, headers and body of each POST to its server's `posts`."""

    protocol_version = "HTTP/1.1"

    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.posts.append((self.path, self.headers, body))
        self.write_response()

    def write_response(self):
        self.send_response(200)
        self.send_header("Content-Length", "0")
        self.end_headers()


@contextmanager
def serve_http(handler, tls=None, *, host="127.0.0.1", **attributes):
    """Run a threaded HTTP server. `attributes` are available to `handler` on `self.server`."""
    with ThreadingHTTPServer((host, 0), handler) as server:
        vars(server).update(attributes)
        if tls:
            server.socket = tls.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


class _StallingHandler(QuietHandler):
    def do_GET(self):
        self.server.request_received.set()
        with suppress(OSError):
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 999999999\r\n\r\n" + self.server.start)
            self.rfile.read()
        self.server.disconnected.set()


def serve_stalled_response(start):
    """Serve responses that stall after the body bytes `start`. Events signal the request and disconnect."""
    return serve_http(
        _StallingHandler, start=start, request_received=threading.Event(), disconnected=threading.Event()
    )
