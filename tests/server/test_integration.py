"""The server together with TLS, an issuer and webhook delivery."""

import json
import socket

import httpx
import pytest
from msgspec.structs import replace

from bridge.config.snapshot import Auth, Oidc, Tls
from bridge.protocol.extensions import SECURE_PASSPORT
from bridge.push.dispatcher import WebhookDispatcher
from bridge.push.guard import AddressGuard
from bridge.push.sender import WebhookSender
from tests.support.certificates import CertificateAuthority
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.reactor import call_in_reactor, reactor
from tests.support.server_harness import (
    SNAPSHOT,
    build_envelope,
    build_send_params,
    get_state,
    parse_events,
    read_until,
    serve_http,
)

pytestmark = pytest.mark.slow


def test_mutual_tls_identifies_the_caller_and_streams_large_events(tmp_path):
    authority = CertificateAuthority(tmp_path)
    server_certificate = authority.issue_certificate()
    tls = Tls(cert=server_certificate.cert, key=server_certificate.key, client_ca=authority.cert)
    with serve_http(
        tmp_path, replace(SNAPSHOT, auth=Auth(), bridge=replace(SNAPSHOT.bridge, tls=tls))
    ) as server:
        text = "x" * 3_000_000
        options = {
            "json": build_envelope("SendStreamingMessage", build_send_params(text)),
            "trust_env": False,
            "timeout": 30,
        }
        response = httpx.post(
            server.agent_url,
            verify=authority.create_client_context(authority.issue_certificate("carol")),
            **options,
        )
        *_, output, last = (item["result"] for _, item in parse_events(response.iter_lines()))
        assert output["artifactUpdate"]["artifact"]["parts"] == [{"text": text}]
        assert get_state(last["statusUpdate"]) == "COMPLETED"
        for untrusted_certificate in (
            None,
            CertificateAuthority(tmp_path, "other").issue_certificate("mallory"),
        ):
            with pytest.raises(httpx.TransportError):
                httpx.post(
                    server.agent_url, verify=authority.create_client_context(untrusted_certificate), **options
                )
        assert [turn.caller.name for turn in server.backend.turns] == ["carol"]


def test_passport_is_accepted_and_echoed_only_for_the_token_client_id(tmp_path):
    with LocalIssuer() as issuer, serve_http(tmp_path) as server:
        server.update_config("auth", api_keys=(), oidc=Oidc(issuer=issuer.url, audience=AUDIENCE))
        token = issuer.issue_token(sub="relay", azp="portal")
        headers = {"Authorization": f"Bearer {token}", "A2A-Extensions": SECURE_PASSPORT}
        echoed = []
        for client in ("portal", "impostor"):
            passport = {"clientId": client, "state": {"onBehalfOf": {"sub": "dana", "verified": True}}}
            params = build_send_params("hi", message={"metadata": {SECURE_PASSPORT: passport}})
            echoed.append(
                server.post_rpc("SendMessage", params, headers=headers).headers.get("a2a-extensions")
            )
        assert echoed == [SECURE_PASSPORT, None]
        assert [turn.caller.name for turn in server.backend.turns] == ["dana via portal", "relay"]


@pytest.fixture
def webhook_dispatcher(server):
    server.update_config("push", allow_networks=("127.0.0.1/32",))

    def start_dispatcher():
        core = server.core
        sender = WebhookSender(reactor, AddressGuard(reactor, core.config))
        dispatcher = WebhookDispatcher(
            core.db,
            core.cipher,
            core.config,
            sender,
            None,
            reactor,
            core.registry,
            core.service.get_access_error,
        )
        dispatcher.start()
        return dispatcher

    dispatcher = call_in_reactor(start_dispatcher)
    yield
    call_in_reactor(dispatcher.stop)


def test_a_webhook_gets_both_its_credential_and_its_token(server, webhook_dispatcher):
    task_id = server.start_blocked_task()
    with socket.create_server(("127.0.0.1", 0)) as receiver:
        receiver.settimeout(30)
        url = f"http://127.0.0.1:{receiver.getsockname()[1]}/hook"
        target = {
            "url": url,
            "token": "t0ken",
            "authentication": {"schemes": ["Bearer"], "credentials": "s3cret"},
        }
        server.call_method(
            "tasks/pushNotificationConfig/set", {"taskId": task_id, "pushNotificationConfig": target}
        )
        server.complete_task(task_id)
        with receiver.accept()[0] as delivery:
            head, body = read_until(delivery, b'"kind":"task"}').split(b"\r\n\r\n")
            delivery.sendall(b"HTTP/1.1 204 No Content\r\nConnection: close\r\n\r\n")
    assert {b"authorization: bearer s3cret", b"x-a2a-notification-token: t0ken"} <= set(
        head.lower().splitlines()
    )
    assert json.loads(body)["id"] == task_id
