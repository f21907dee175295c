import os
import subprocess

import pytest

from tests.support.bridge import COMMAND
from tests.support.sockets import RecordingHandler, serve_http


@pytest.fixture
def run_command(tmp_path):
    """Run the real command, assert exit `status` and no traceback, and return its combined output."""

    def execute_command(*arguments, status=0, env=None, cwd=tmp_path):
        result = subprocess.run(
            [COMMAND, *map(str, arguments)],
            env={"PATH": os.environ["PATH"], "HOME": str(tmp_path)} | (env or {}),
            cwd=cwd,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=60,
        )
        assert result.returncode == status and "Traceback" not in result.stdout, result.stdout
        return result.stdout

    return execute_command


@pytest.fixture
def receiver():
    """A fake webhook or collector. `posts` lists the path, headers and body of each POST."""
    with serve_http(RecordingHandler, posts=[]) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        yield server
