"""HTTP proxies on loopback."""

import select
import socket
import subprocess
from contextlib import contextmanager, suppress

from tests.support.sockets import QuietHandler, reserve_port, serve_http
from tests.support.tools import require_program
from tests.support.waiting import wait_until


class _ProxyHandler(QuietHandler):
    def do_CONNECT(self):
        self.server.requests.append((self.requestline.removesuffix(" HTTP/1.1"), self.headers))
        self.send_response(self.server.status)
        self.end_headers()
        if self.command == "CONNECT" and self.server.status == 200:
            self._relay_bytes()

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        self.do_CONNECT()

    do_GET = do_CONNECT

    def _relay_bytes(self):
        with (
            suppress(OSError),
            socket.create_connection(("127.0.0.1", self.server.upstream_port)) as upstream,
        ):
            peers = {self.connection: upstream, upstream: self.connection}
            while True:
                for source in select.select(list(peers), [], [])[0]:
                    if not (data := source.recv(65536)):
                        return
                    peers[source].sendall(data)


@contextmanager
def serve_recording_proxy(upstream_port=None, tls=None):
    """Record `requests` and answer with `status`. Every tunnel leads to `upstream_port` on loopback."""
    with serve_http(_ProxyHandler, tls, requests=[], status=200, upstream_port=upstream_port) as proxy:
        proxy.address = f"127.0.0.1:{proxy.server_port}"
        yield proxy


@contextmanager
def run_tinyproxy(directory, user, password):
    """Yield the address of a tinyproxy process that requires the credentials, and the path of its log."""
    port, config_path, log_path = reserve_port(), directory / "tinyproxy.conf", directory / "tinyproxy.log"
    config_path.write_text(
        f"Listen 127.0.0.1\nPort {port}\nTimeout 30\nBasicAuth {user} {password}\n"
        f'LogLevel Info\nLogFile "{log_path}"\n'
    )
    with subprocess.Popen([require_program("tinyproxy"), "-d", "-c", config_path]) as process:
        try:
            wait_until(lambda: log_path.exists() and "Accepting connections" in log_path.read_text())
            yield f"127.0.0.1:{port}", log_path
        finally:
            process.kill()
