"""A Claude server with no credential accepts only its own OS user, root and `allowedUsers`."""

import re
import subprocess
import sys
from contextlib import contextmanager

import grpc
import httpx
import pytest

from tests.support.certificates import CertificateAuthority
from tests.support.os_users import NOBODY_UID, forward_as_user
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


COMMAND = [sys.executable, "-c", "from bridge.cli.main import main; main()", "claude", "--allow-anonymous"]
REJECTION = "OS user nobody (uid 65534) is not allowed. To allow it, add nobody to allowedUsers"


@pytest.fixture
def start_server(tmp_path):
    """Yields the HTTP and gRPC ports. No test sends a task, so the model's URL is a closed port."""

    @contextmanager
    def start_server(*flags):
        log = tmp_path / "server.log"
        command = [*COMMAND, "--port", "0", "--grpc-port", "0", *flags]
        # Without a model credential, `/readyz` is 503.
        environment = {
            "HOME": str(tmp_path),
            "ANTHROPIC_API_KEY": "dummy",
            "ANTHROPIC_BASE_URL": f"http://127.0.0.1:{reserve_port()}",
            "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
        }
        with (
            log.open("w") as stderr,
            subprocess.Popen(command, env=environment, cwd=tmp_path, stderr=stderr) as process,
        ):
            try:
                wait_until(lambda: "Sign-in" in log.read_text() or process.poll() is not None, 60)
                yield [re.search(rf"{name}: \S*:(\d+)", log.read_text())[1] for name in ("Card", "gRPC")]
            finally:
                process.terminate()
        assert "Traceback" not in log.read_text()

    return start_server


def list_tasks_over_http(address, scheme="http"):
    url = f"{scheme}://{address}/a2a/rest/tasks"
    return httpx.get(url, headers={"A2A-Version": "1.0"}, trust_env=False, verify=False, timeout=30)


def list_tasks_over_grpc(address):
    with grpc.insecure_channel(address) as channel:
        try:
            channel.unary_unary("/lf.a2a.v1.A2AService/ListTasks")(b"", timeout=30)
        except grpc.RpcError as error:
            return error.code()
    return grpc.StatusCode.OK


@pytest.mark.parametrize(
    ("listen_host", "host"), [("127.0.0.1", "127.0.0.1"), ("::1", "[::1]"), ("localhost", "127.0.0.1")]
)
def test_another_os_user_is_rejected_on_both_ports(start_server, tmp_path, listen_host, host):
    with start_server("--host", listen_host) as (http_port, grpc_port):
        wait_until(lambda: httpx.get(f"http://{host}:{http_port}/readyz", trust_env=False).is_success, 60)
        assert list_tasks_over_http(f"{host}:{http_port}").status_code == 200
        assert list_tasks_over_grpc(f"{host}:{grpc_port}") == grpc.StatusCode.OK
        with forward_as_user(NOBODY_UID, f"{host}:{http_port}") as address:
            response = list_tasks_over_http(address)
            assert response.status_code == 403 and REJECTION in response.text
            with httpx.Client(base_url=f"http://{address}", trust_env=False) as client:
                paths = ("/metrics", "/readyz", "/.well-known/agent-card.json")
                assert [client.get(path).status_code for path in paths] == [403, 200, 200]
        with forward_as_user(NOBODY_UID, f"{host}:{grpc_port}") as address:
            assert list_tasks_over_grpc(address) == grpc.StatusCode.PERMISSION_DENIED
    assert REJECTION in (tmp_path / "server.log").read_text()


def test_allowed_users_are_accepted_over_tls(start_server, tmp_path):
    server = CertificateAuthority(tmp_path).issue_certificate()
    flags = ("--allowed-users", "nobody", "--tls-cert", server.cert, "--tls-key", server.key)
    with start_server(*flags) as (http_port, _):
        for uid, expected_status in ((NOBODY_UID, 200), (54321, 403)):
            with forward_as_user(uid, f"127.0.0.1:{http_port}") as address:
                assert list_tasks_over_http(address, "https").status_code == expected_status


@pytest.mark.parametrize(
    ("users", "environ", "expected_error"),
    [
        ("no-such-user", {}, "allowedUsers: this machine has no OS user 'no-such-user'"),
        ("nobody", {"A2A_SERVE_API_KEY": "key"}, "allowedUsers: has no effect"),
    ],
)
def test_unusable_allowed_users_are_an_error(tmp_path, users, environ, expected_error):
    command, environ = [*COMMAND, "--allowed-users", users], environ | {"HOME": str(tmp_path)}
    result = subprocess.run(command, env=environ, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1 and expected_error in result.stderr
