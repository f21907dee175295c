"""A real PostgreSQL server on loopback, for one test session."""

import glob
import os
import shutil
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg

from tests.support.sockets import reserve_port
from tests.support.tools import require_program

# Debian does not install the server's programs on the PATH.
SEARCH_PATH = os.pathsep.join(
    [os.environ["PATH"], *sorted(glob.glob("/usr/lib/postgresql/*/bin"), reverse=True)]
)


class PostgresServer:
    def __init__(self):
        self._bin_directory = Path(require_program("pg_ctl", SEARCH_PATH)).resolve().parent
        # PostgreSQL does not run as root.
        self._user = "nobody" if os.geteuid() == 0 else None
        self._directory = tempfile.mkdtemp(prefix="bridge-postgres-")
        if self._user:
            shutil.chown(self._directory, self._user)
        self.port = reserve_port()
        self.run_program("initdb", "-D", "data", "-U", "bridge", "-A", "trust", "-E", "UTF8", "--no-sync")
        self.start()

    def run_program(self, program, *arguments):
        command = [self._bin_directory / program, *arguments]
        return subprocess.run(
            command, user=self._user, cwd=self._directory, check=True, capture_output=True
        ).stdout

    def start(self):
        options = f"-p {self.port} -c listen_addresses=127.0.0.1 -c unix_socket_directories=''"
        self.run_program("pg_ctl", "-D", "data", "-l", "log", "-o", options, "-w", "start")

    def stop(self, mode="fast"):
        self.run_program("pg_ctl", "-D", "data", "-m", mode, "-w", "stop")

    def get_pid(self):
        return int(Path(self._directory, "data", "postmaster.pid").read_text().split()[0])

    def destroy_cluster(self):
        self.stop("immediate")
        shutil.rmtree(self._directory)

    def create_database(self):
        name = f"test_{uuid.uuid4().hex}"
        with psycopg.connect(self._build_url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self._build_url(name)

    def _build_url(self, name):
        return f"postgresql://bridge@127.0.0.1:{self.port}/{name}"
