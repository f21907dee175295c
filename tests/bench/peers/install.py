"""Installs or builds each peer from pinned versions, once, and says how to run it."""

import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.support.peers import install_locked_node_project, install_python_environment
from tests.support.tools import CACHE, require_program

PEERS_DIRECTORY = Path(__file__).parent
PYTHON_PACKAGES = (
    "a2a-sdk[http-server,sqlite]==1.4.1",
    "aiohttp==3.14.5",
    "sqlalchemy==2.1.11",
    "aiosqlite==0.22.1",
    "uvicorn==0.59.1",
    "uvloop==0.24.0",
    "httptools==0.9.0",
)


class InstalledPeer(NamedTuple):
    command: list
    versions: str
    # For a peer that does not make its own tables.
    empty_database: Path | None = None


def _run_command(*command, **options):
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True, **options).stdout.strip()


@functools.cache
def install_python_peer():
    return InstalledPeer(
        [install_python_environment(*PYTHON_PACKAGES), PEERS_DIRECTORY / "python_peer.py"],
        ", ".join(PYTHON_PACKAGES),
    )


@functools.cache
def install_js_peer():
    node, directory = (
        Path(require_program("node")).resolve(),
        install_locked_node_project(PEERS_DIRECTORY / "js"),
    )
    database = directory / "empty.db"
    if not database.exists():
        # Built against this Node's own headers, so that nothing but the locked packages is downloaded.
        build = {"npm_config_build_from_source": "true", "npm_config_nodedir": str(node.parents[1])}
        _run_command(
            require_program("npm"),
            "rebuild",
            "--silent",
            "better-sqlite3",
            cwd=directory,
            env=os.environ | build,
        )
        _run_command(
            node, "node_modules/.bin/a2a-db", "upgrade", "--url", f"sqlite:{database}", cwd=directory
        )
    packages = json.loads((directory / "package.json").read_text())["dependencies"] | {
        "node": _run_command(node, "--version")
    }
    versions = ", ".join(f"{name} {version}" for name, version in packages.items())
    return InstalledPeer([node, shutil.copy(PEERS_DIRECTORY / "js/peer.mjs", directory)], versions, database)


@functools.cache
def build_go_peer():
    program, binary = require_program("go"), CACHE / "bench-go-peer"
    _run_command(program, "build", "-o", binary, ".", cwd=PEERS_DIRECTORY / "go")
    modules = re.findall(r"(a2a-go/v2 \S+|go-sqlite3 \S+)", (PEERS_DIRECTORY / "go/go.mod").read_text())
    return InstalledPeer([binary], ", ".join([*modules, _run_command(program, "env", "GOVERSION")]))


PEERS = {"python": install_python_peer, "js": install_js_peer, "go": build_go_peer}
