"""Real POSTs to loopback receivers. Host names use a fake resolver."""

import hashlib
import json
import socket
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import jwt
import pytest
from msgspec.structs import replace
from twisted.internet.ssl import Certificate, optionsForClientTLS

from bridge.config.snapshot import Bridge, Push
from bridge.protocol.keys import SigningKey
from bridge.protocol.model import PushAuthentication, PushConfig
from bridge.push.dispatcher import WebhookDispatcher
from bridge.push.guard import AddressGuard, parse_webhook_url
from bridge.push.sender import REQUEST_TIMEOUT, WebhookSender
from tests.support.card_samples import encode_jwk
from tests.support.certificates import CertificateAuthority
from tests.support.core import AGENT, ALICE, SNAPSHOT, ScriptedBackend, build_send_request, make_core
from tests.support.reactor import ClockedReactor, call_in_reactor, reactor
from tests.support.waiting import wait_until
from tests.support.webhook_receiver import build_guard, post_webhook, serve_receiver


@pytest.fixture
def receiver():
    with serve_receiver() as server:
        yield server


@pytest.mark.parametrize(
    ("status", "retry"), [(307, False), (303, False), (404, False), (429, True), (500, True)]
)
def test_only_2xx_acknowledges_and_no_redirect_is_followed(receiver, status, retry):
    assert post_webhook(f"{receiver.url}/{status}")[:4] == ("status", f"HTTP {status}", retry, 7)
    assert post_webhook(f"{receiver.url}/204") is None
    assert [path for path, _, _ in receiver.posts] == [f"/{status}", "/204"]


def test_dns_rebinding_to_a_forbidden_address_is_blocked(receiver):
    addresses = ["127.0.0.2"]
    rebinding_guard = build_guard(addresses, allow=("127.0.0.2/32",))
    call_in_reactor(rebinding_guard.check_url, receiver.url)
    for new_addresses, reason in (
        (["127.0.0.1"], "address"),
        (["::ffff:127.0.0.1"], "address"),
        (["127.0.0.1", "127.0.0.2"], "connection"),
    ):
        addresses[:] = new_addresses
        assert post_webhook(receiver.url, rebinding_guard).reason == reason
    assert receiver.posts == []


def test_pooled_connection_is_not_reused_after_allow_networks_changes(receiver):
    config = SimpleNamespace(current=replace(SNAPSHOT, push=Push(allow_networks=("127.0.0.0/8",))))
    sender = WebhookSender(ClockedReactor(), AddressGuard(reactor, config))
    target = parse_webhook_url(f"http://127.0.0.1:{receiver.server_port}/a")
    assert call_in_reactor(sender.post_event, target, {}, b"{}") is None
    config.current = replace(SNAPSHOT, push=Push())
    assert call_in_reactor(sender.post_event, target, {}, b"{}")[:2] == (
        "address",
        "the host has no allowed address",
    )
    assert len(receiver.posts) == 1


@pytest.mark.parametrize("host", ["my_hook.test", "ab--c.test"])
def test_host_name_invalid_for_tls_is_a_connection_failure(receiver, host):
    assert post_webhook(f"https://{host}:{receiver.server_port}/").reason == "connection"


def test_refused_connection_has_a_plain_cause_without_the_url():
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        failure = post_webhook(f"http://127.0.0.1:{bound_socket.getsockname()[1]}/secret?token=secret")
    assert failure[:2] == ("connection", "connection refused")


def test_connect_failure_falls_back_to_the_next_address(receiver):
    assert post_webhook(receiver.url, build_guard(["::1", "127.0.0.2", "127.0.0.1"])) is None
    assert receiver.posts[0][1]["Host"] == f"hook.test:{receiver.server_port}"


def test_ipv6_literal_and_url_encoding_are_preserved(receiver):
    assert post_webhook(f"http://[::ffff:127.0.0.1]:{receiver.server_port}/a") is None
    assert post_webhook(f"HTTP://my_hook.test:{receiver.server_port}/å%2F?x=a+b;c=%2B#unsent") is None
    assert [path for path, _, _ in receiver.posts] == ["/a", "/%C3%A5%2F?x=a+b;c=%2B"]


def test_oversized_response_is_aborted_and_its_status_is_used(receiver):
    assert post_webhook(f"{receiver.url}/endless") is None
    assert receiver.disconnected.wait(15)


def test_unresponsive_receiver_times_out_and_is_disconnected(receiver):
    clock, target = ClockedReactor(), parse_webhook_url(f"{receiver.url}/silent")
    failure = clock.run_past_timeout(
        receiver.request_received,
        REQUEST_TIMEOUT,
        WebhookSender(clock, build_guard()).post_event,
        target,
        {},
        b"{}",
    )
    assert failure.reason == "timeout"
    assert receiver.disconnected.wait(15)


def test_tls_certificate_is_verified_against_the_host_name(tmp_path):
    authority = CertificateAuthority(tmp_path)
    tls_policy = partial(
        optionsForClientTLS, trustRoot=Certificate.loadPEM(Path(authority.cert).read_bytes())
    )
    with serve_receiver(authority.issue_certificate()) as receiver:
        port = receiver.server_port
        failure = post_webhook(f"https://localhost:{port}/untrusted")
        assert failure[:2] == ("connection", "TLS handshake or certificate verification failed")
        assert post_webhook(f"https://hook.test:{port}/misnamed", tls=tls_policy).reason == "connection"
        assert post_webhook(f"https://localhost:{port}/good", tls=tls_policy) is None
        assert [path for path, _, _ in receiver.posts] == ["/good"]


@pytest.mark.parametrize(
    ("authentication", "authorization"),
    [(PushAuthentication("Basic", "YTpi"), "Basic YTpi"), (None, "Bearer mine")],
)
def test_a_delivery_has_its_credentials_and_a_signature_over_its_body(
    receiver, tmp_path, authentication, authorization
):
    key, address_guard = SigningKey(encode_jwk("EdDSA")), build_guard()
    webhook = PushConfig(f"{receiver.url}/hook?a=b%20c", token="mine", authentication=authentication)

    async def start_core_and_dispatcher():
        settings = replace(SNAPSHOT, bridge=Bridge(external_url="https://a2a.test/"))
        core = await make_core(ScriptedBackend(), settings, directory=tmp_path, guard=address_guard.check_url)
        dispatcher = WebhookDispatcher(
            core.db,
            core.cipher,
            core.config,
            WebhookSender(reactor, address_guard),
            key,
            reactor,
            core.registry,
            core.service.get_access_error,
        )
        dispatcher.start()
        return core, dispatcher

    core, dispatcher = call_in_reactor(start_core_and_dispatcher)
    try:
        task = call_in_reactor(
            core.service.send_message,
            core.config.current,
            ALICE,
            AGENT,
            build_send_request("hé", webhook=webhook),
            "1.0",
        )
        wait_until(lambda: len(receiver.posts) == 4)
    finally:
        call_in_reactor(dispatcher.stop)
        call_in_reactor(core.stop)
    assert json.loads(receiver.posts[2][2])["artifactUpdate"]["artifact"]["parts"] == [{"text": "echo: hé"}]
    for path, headers, body in receiver.posts:
        assert (path, headers["Content-Type"], headers["Cookie"]) == (
            "/hook?a=b%20c",
            "application/a2a+json",
            None,
        )
        assert (headers["Authorization"], headers["X-A2A-Notification-Token"]) == (authorization, "mine")
        token = headers["X-A2A-Signature"]
        public = jwt.PyJWKSet.from_dict(key.jwks)[jwt.get_unverified_header(token)["kid"]]
        claims = jwt.decode(token, public, audience=webhook.url, issuer="https://a2a.test")
        assert claims["request_body_sha256"] == hashlib.sha256(body).hexdigest()
        assert (claims["jti"], claims["taskId"]) == (headers["X-A2A-Delivery-Id"], task.id)
