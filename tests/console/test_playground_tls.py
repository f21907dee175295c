from contextlib import closing

import pytest

from tests.admin.conftest import new_admin  # noqa: F401
from tests.support.certificates import CertificateAuthority

pytestmark = pytest.mark.slow


def test_playground_reaches_a_tls_listener_that_needs_a_bearer_key(new_hub, new_admin, tmp_path):  # noqa: F811
    certificate_path, key_path = CertificateAuthority(tmp_path).issue_certificate()
    bridge_settings = {
        "external_url": "https://a2a.example.com",
        "tls": {"cert": str(certificate_path), "key": str(key_path)},
    }
    admin = new_admin(new_hub(), bridge=bridge_settings, auth={"scheme": "bearer"})
    with closing(admin.log_in("operator")) as client:
        call = {"agent": "demo/helper", "parts": [{"text": "Hello"}]}
        frames = client.post("/playground/calls/send", json=call, timeout=60).text
    assert "<p>echo: Hello</p>" in frames
    assert "https://a2a.example.com/projects/demo/agents/helper/jsonrpc" in frames
    assert "Authorization: Bearer $A2A_KEY" in frames


@pytest.mark.parametrize(
    ("auth", "expected_prefix"),
    [({"scheme": "apiKey"}, "key:console.alice."), ({"scheme": "", "api_key": ""}, "mtls:CN=console.alice.")],
)
def test_playground_reaches_a_listener_that_needs_a_client_certificate(
    new_hub,
    new_admin,  # noqa: F811
    tmp_path,
    auth,
    expected_prefix,
):
    authority = CertificateAuthority(tmp_path)
    tls = authority.issue_certificate()._asdict() | {"client_ca": authority.cert}
    admin = new_admin(new_hub(), bridge={"external_url": "https://a2a.example.com", "tls": tls}, auth=auth)
    with closing(admin.log_in("operator")) as client:
        call = {"agent": "demo/helper", "parts": [{"text": "Hello"}]}
        assert "<p>echo: Hello</p>" in client.post("/playground/calls/send", json=call, timeout=60).text
    [task] = admin.get_json("tasks")["tasks"]
    assert task["caller"].startswith(expected_prefix)
