"""A real PgBouncer on loopback, in front of a `PostgresServer`."""

import os
import socket
import subprocess
from contextlib import contextmanager

from tests.support.sockets import reserve_port
from tests.support.tools import require_program
from tests.support.waiting import wait_until

# Round robin makes consecutive transactions change server sessions, as they do in a busy pool.
_SETTINGS = """
[databases]
* = host=127.0.0.1 port={server_port}
[pgbouncer]
listen_addr = 127.0.0.1
listen_port = {port}
unix_socket_dir =
auth_type = trust
auth_file = {directory}/users.txt
pool_mode = {pool_mode}
server_round_robin = 1
"""


def is_listening(port):
    with socket.socket() as client:
        return client.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def run_pgbouncer(postgres, pool_mode, directory):
    """Yield a function that converts a URL of `postgres` into one that goes through the pooler."""
    program = require_program("pgbouncer", os.environ["PATH"] + os.pathsep + "/usr/sbin")
    port, settings_path = reserve_port(), directory / "pgbouncer.ini"
    (directory / "users.txt").write_text('"bridge" ""\n')
    settings_path.write_text(
        _SETTINGS.format(server_port=postgres.port, port=port, directory=directory, pool_mode=pool_mode)
    )
    # PgBouncer does not run as root. It reads its files before it changes user.
    user = ["--user", "nobody"] if os.geteuid() == 0 else []
    with (directory / "pgbouncer.log").open("w") as log:
        process = subprocess.Popen([program, *user, settings_path], stdout=log, stderr=log)
    try:
        wait_until(lambda: is_listening(port))
        yield lambda url: url.replace(f":{postgres.port}/", f":{port}/")
    finally:
        process.kill()
        process.wait()
