"""The official clients run one scenario against our server, on each binding and in each version."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bridge.protocol.extensions import LIMITS
from bridge.protocol.keys import SigningKey
from bridge.server.grpc_server import GrpcServer
from tests.support.card_samples import PRIVATE_KEYS, encode_pem
from tests.support.peers import PYTHON_0_3, install_locked_node_project, install_python_environment
from tests.support.reactor import call_in_reactor
from tests.support.server_harness import KEY, serve_http
from tests.support.tools import require_program

INTEROP_DIRECTORY = Path(__file__).parent
TEXT = "one\u2028two 日本語"

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run installs the clients


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    key = SigningKey(encode_pem(PRIVATE_KEYS["ES256"]))
    with serve_http(tmp_path_factory.mktemp("interop"), signing_key=key) as server:
        grpc_server = call_in_reactor(GrpcServer, server.gateway, server.core.registry, server.get_readiness)
        port = call_in_reactor(grpc_server.listen, "127.0.0.1:0")
        server.update_config(
            "bridge", grpc_listen_address=f"127.0.0.1:{port}", grpc_default_agent="demo/echo"
        )
        server.update_config("timeouts", sse_keepalive=0.02)
        yield server
        call_in_reactor(grpc_server.drain, 0)


def build_command(client, directory):
    if client == "python-1":
        return [sys.executable, INTEROP_DIRECTORY / "python/client_1.py"]
    if client == "python-0.3":
        return [install_python_environment(*PYTHON_0_3), INTEROP_DIRECTORY / "python/client_0_3.py"]
    (directory / "node_modules").symlink_to(
        install_locked_node_project(INTEROP_DIRECTORY / "node") / "node_modules"
    )
    return [
        require_program("node"),
        shutil.copy(INTEROP_DIRECTORY / f"node/client_{'1' if client == 'js-1' else '0_3'}.mjs", directory),
    ]


@pytest.mark.parametrize("binding", ["JSONRPC", "HTTP+JSON", "GRPC"])
@pytest.mark.parametrize(
    ("client", "version"),
    [
        ("python-1", "1.0"),
        ("python-1", "0.3"),
        ("python-0.3", "0.3"),
        ("js-1", "1.0"),
        ("js-1", "0.3"),
        ("js-0.3", "0.3"),
    ],
)
def test_official_client_completes_the_scenario(server, tmp_path, client, version, binding):
    arguments = [f"{server.agent_url}/", KEY, binding, version, TEXT]
    first_turn = len(server.backend.turns)
    run = subprocess.run(
        [*build_command(client, tmp_path), *arguments],
        capture_output=True,
        env={"LANG": "C.UTF-8"},
        timeout=120,
    )
    assert run.returncode == 0, run.stderr.decode()[-2000:]
    report = json.loads(run.stdout)
    # These clients put base64 text in the proto's bytes field. If that changes, delete the manual's warning.
    sends_text = client.startswith("python") and version == "0.3" and binding != "JSONRPC"
    assert server.backend.turns[first_turn].message.parts[3].raw == (
        b"/wD+" if sends_text else b"\xff\x00\xfe"
    )
    assert LIMITS in report.pop("extensions")
    missing = report.pop("missing")
    assert any(marker in missing for marker in ("TaskNotFound", "-32001", "404", "NOT_FOUND")), missing
    assert report == {
        "answer": ["completed", TEXT, {"n": "one"}, "https://example.com/a"],
        "stream": ["submitted", "working", TEXT, "completed"],
        "question": ["input-required", "completed"],
        "webhook": "http://127.0.0.1:1/hook",
        "cancel": ["canceled", "canceled"],
    }
