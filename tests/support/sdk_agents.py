"""Starts the agents that are built on the official SDKs."""

import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

from tests.support.peers import JS_1, PYTHON_0_3, install_node_packages, install_python_environment
from tests.support.tools import require_program

_AGENTS = Path(__file__).parent / "agents"


def start_python_1(*tls_files):
    return _run_agent([sys.executable, _AGENTS / "python_1.py", *tls_files])


def start_python_0_3():
    python = install_python_environment(*PYTHON_0_3, "a2a-sdk[http-server]", "uvicorn==0.59.1")
    return _run_agent([python, _AGENTS / "python_0_3.py"])


def start_js_1():
    directory = install_node_packages(
        *JS_1, "express@5.1.0", "@grpc/grpc-js@1.14.0", "@bufbuild/protobuf@2.10.2"
    )
    script = (_AGENTS / "js_1.mjs").read_text()
    return _run_agent([require_program("node"), "--input-type=module", "-e", script], cwd=directory)


@contextmanager
def _run_agent(command, cwd=None):
    with subprocess.Popen(command, cwd=cwd, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().strip()
            assert url.startswith("http"), "the agent did not start"
            yield url
        finally:
            process.kill()
