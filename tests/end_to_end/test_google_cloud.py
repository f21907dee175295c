"""The sweep and the OIDC proxy of a bridge process, with loopback mocks of IAP and the metadata server."""

import json
import time

import httpx
import pytest

from bridge.backends.hub.identity import Identity
from tests.support.bridge import API_KEY, HUB_KEY, get_answer_text
from tests.support.certificates import CertificateAuthority
from tests.support.metadata_server import serve_metadata
from tests.support.sockets import QuietHandler, serve_http

pytestmark = pytest.mark.slow

OPENID_PATH = "/.well-known/openid-configuration"
JWKS_PATH = "/.well-known/jwks.json"
HUB_JWKS_PATH = "/.well-known/hub-jwks.json"
HUB_KEYS = {"keys": [{"kty": "RSA", "kid": "hub"}]}
EXTERNAL_URL = "https://a2a.test"


class IapHandler(QuietHandler):
    """Requires the transport token. Serves `documents`, and forwards other requests to `hub_url`."""

    def do_GET(self):
        server = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        if self.headers["Proxy-Authorization"] != f"Bearer {server.get_token()}":
            server.rejected_paths.append(self.path)
            status, content = 401, b"Invalid IAP credentials"
        elif self.path in server.documents:
            server.document_requests.append((self.path, self.headers["Authorization"]))
            status, content = server.documents[self.path]
        elif self.path.endswith("/stream"):
            status, content = 501, b""
        else:
            url = server.hub_url + self.path
            response = server.client.request(self.command, url, headers=dict(self.headers), content=body)
            status, content = response.status_code, response.content
        self.send_response(status)
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_GET


@pytest.fixture
def hub(new_hub):
    return new_hub()


@pytest.fixture
def iap(hub):
    documents = {
        OPENID_PATH: (200, b'{"issuer": "https://hub.test", "jwks_uri": "https://hub.test/keys"}'),
        JWKS_PATH: (200, json.dumps(HUB_KEYS).encode()),
    }
    with (
        httpx.Client() as client,
        serve_metadata() as metadata,
        serve_http(IapHandler, documents=documents, document_requests=[], rejected_paths=[]) as server,
    ):
        server.client, server.hub_url, server.get_token = client, hub.server.url, lambda: metadata.token
        # A constant expiry time makes every token identical.
        started_at = time.time()
        metadata.get_time = lambda: started_at
        server.bridge_options = {
            "env": metadata.environment | {"SCION_TRANSPORT_AUDIENCE": "iap", "SCION_TRANSPORT_MODE": "iap"},
            "hub": {"endpoint": f"http://127.0.0.1:{server.server_port}"},
            "bridge": {"external_url": EXTERNAL_URL},
        }
        yield server


def mint_scheduler_token(role="service", key=HUB_KEY, age=0):
    return Identity("hub-scheduler@system", "hub-scheduler", role, key=key).get_bearer_token(
        time.time() - age
    )


def post_sweep(bridge, token):
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    return httpx.post(f"{bridge.url}/internal/sweep", headers=headers)


def test_task_and_oidc_proxy_work_behind_iap(hub, iap, new_bridge):
    bridge = new_bridge(hub, **iap.bridge_options)
    assert "hello" in get_answer_text(bridge.send_message("hello"))

    for _ in range(2):
        response = bridge.http.get(bridge.url + OPENID_PATH, headers={"Authorization": "Bearer caller"})
        assert response.json() == {"issuer": "https://hub.test", "jwks_uri": EXTERNAL_URL + JWKS_PATH}
        assert response.headers["Cache-Control"] == "public, max-age=300"
    assert [httpx.get(bridge.url + path).json() for path in (JWKS_PATH, HUB_JWKS_PATH)] == [HUB_KEYS] * 2
    assert iap.document_requests == [(OPENID_PATH, None), (JWKS_PATH, None)]
    assert iap.rejected_paths == []


def test_oidc_proxy_reports_an_unusable_document(hub, iap, new_bridge):
    iap.documents |= {OPENID_PATH: (404, b"{}"), JWKS_PATH: (200, b"[]")}
    bridge = new_bridge(hub, **iap.bridge_options)
    for path, expected_status in ((OPENID_PATH, 502), (JWKS_PATH, 500)):
        response = httpx.get(bridge.url + path)
        assert (response.status_code, response.headers["Cache-Control"]) == (expected_status, "no-store")


def test_hub_keys_and_card_key_are_in_separate_key_sets(hub, iap, new_bridge, tmp_path):
    card_key = CertificateAuthority(tmp_path).issue_certificate("cards").key
    options = iap.bridge_options | {"cards": {"signing_key": card_key}, "auth": {"scheme": "hubUAT"}}
    options["hub"]["signing_key"] = ""
    bridge = new_bridge(hub, **options)
    assert httpx.get(bridge.url + OPENID_PATH).json()["jwks_uri"] == EXTERNAL_URL + HUB_JWKS_PATH
    assert httpx.get(bridge.url + HUB_JWKS_PATH).json() == HUB_KEYS
    assert [key["kty"] for key in httpx.get(bridge.url + JWKS_PATH).json()["keys"]] == ["EC"]
    assert post_sweep(bridge, mint_scheduler_token()).status_code == 503


def test_sweep_needs_a_service_token_and_the_oidc_proxy_needs_a_transport_token(hub, new_bridge):
    bridge = new_bridge(hub, rate_limit={"enabled": True, "requests_per_sec": 0.01, "burst": 1})
    for token in ("", API_KEY, mint_scheduler_token(key=bytes(range(1, 33))), mint_scheduler_token(age=3600)):
        assert post_sweep(bridge, token).status_code == 401
    assert post_sweep(bridge, mint_scheduler_token("admin")).status_code == 403
    response = post_sweep(bridge, mint_scheduler_token())
    assert (response.status_code, response.json()) == (200, {"status": "ok"})
    assert httpx.get(f"{bridge.url}/internal/sweep").status_code == 405
    assert [httpx.get(bridge.url + path).status_code for path in (OPENID_PATH, HUB_JWKS_PATH)] == [404, 404]
