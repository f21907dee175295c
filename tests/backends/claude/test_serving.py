"""/a2a-serve and /a2a-stop in a real session."""

import json

import httpx
import pytest

from bridge.protocol.extensions import SECURE_PASSPORT
from tests.support.certificates import CertificateAuthority
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.jsonrpc_caller import JsonRpcCaller, build_message, get_answer
from tests.support.mock_model import ResponseBarrier
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


CARD = "/.well-known/agent-card.json"
SAVED = {"name": "Saved name", "taskMode": "subagent"}


@pytest.fixture(scope="module")
def session(create_machine):
    with create_machine().start_session(options=SAVED) as session:
        yield session


def get_interface_urls(caller):
    return {
        entry["protocolBinding"]: entry["url"]
        for entry in caller.http.get(CARD).json()["supportedInterfaces"]
    }


def test_server_starts_stops_and_restarts(session, serve_session):
    assert "not serving" in session.run_prompt("/a2a-stop")
    output = serve_session("--name 'Typed name'")
    caller = JsonRpcCaller(output)
    assert caller.http.get(CARD).json()["name"] == "Typed name"
    urls = get_interface_urls(caller)
    assert (urls["JSONRPC"], urls["HTTP+JSON"]) == (f"{caller.url}/a2a/jsonrpc", f"{caller.url}/a2a/rest")
    assert f"gRPC: {urls['GRPC']}\n" in output
    assert "Already serving" in serve_session("--name Other")
    assert "Stopped" in session.run_prompt("/a2a-stop")
    with pytest.raises(httpx.ConnectError):
        caller.http.get(CARD)
    restarted = JsonRpcCaller(serve_session(f"--port {caller.http.base_url.port}"))
    assert (restarted.url, restarted.http.get(CARD).json()["name"]) == (caller.url, "Saved name")


@pytest.mark.parametrize(
    ("flags", "expected_output"),
    [
        ("--host 0.0.0.0", "Not serving. host: 0.0.0.0 would let anyone"),
        ("--tls-cert no.pem --tls-key no.pem", "Not serving. tlsCert: no.pem cannot be read"),
        ("--card-signing-key no.pem", "Not serving. cardSigningKey: no.pem cannot be read"),
        ("--port {taken}", "Not serving. port: cannot listen"),
        ("--grpc-port {taken}", "Not serving. grpcPort: cannot listen"),
        ("--oidc-issuer {url} --oidc-audience a", "Not serving. oidcIssuer: "),
        ("--input-modes png", "Not serving. inputModes: must list media types"),
        ("--help", "--tasks-per-minute"),
    ],
)
def test_startup_errors_are_reported(session, serve_session, model, flags, expected_output):
    assert expected_output in serve_session(flags.format(url=model.url, taken=model.url.rpartition(":")[2]))
    assert not list(session.machine.tmp.glob("a2a-*"))


def test_card_declares_the_health_probe_paths(serve_session):
    caller = JsonRpcCaller(serve_session())
    declared = caller.http.get(CARD).json()["capabilities"]["extensions"]
    (paths,) = [entry["params"] for entry in declared if entry["uri"].endswith("/health-v1.md")]
    assert [caller.http.get(paths[name]).json()["status"] for name in ("livez", "readyz")] == [
        "live",
        "ready",
    ]


def test_input_modes_restrict_media_types(serve_session, model):
    caller = JsonRpcCaller(serve_session("--input-modes 'text/plain, Image/*'"))
    assert caller.http.get(CARD).json()["defaultInputModes"] == ["text/plain", "image/*"]
    for part in (
        {"data": {}},
        {"raw": "AAAA"},
        {"url": "https://a.example"},
        {"text": "a", "mediaType": "text/html"},
    ):
        response = caller.http.post("/a2a/rest/message:send", json={"message": build_message("Hello", part)})
        assert "CONTENT_TYPE_NOT_SUPPORTED" in response.text and "Part 2" in response.text
    assert caller.call_method("ListTasks")["tasks"] == []
    assert (
        get_answer(
            caller.send_message(model.add_script("Seen."), {"raw": "AAAA", "mediaType": "IMAGE/png; a=b"})
        )
        == "Seen."
    )


def test_transports_option_selects_the_bindings(session, serve_session):
    assert set(get_interface_urls(JsonRpcCaller(serve_session("--transports http")))) == {
        "JSONRPC",
        "HTTP+JSON",
    }
    session.run_prompt("/a2a-stop")
    caller = JsonRpcCaller(serve_session("--transports grpc"))
    assert set(get_interface_urls(caller)) == {"GRPC"}
    assert caller.http.post("/a2a/jsonrpc", json={}).status_code == 404


def test_api_key_size_limit_and_auth_failure_limit_are_enforced(serve_session, model):
    output = serve_session("--api-key right --auth-failures-per-minute 2 --max-request-mib 1")
    caller, invalid_caller = (
        JsonRpcCaller(output, {"X-API-Key": "right"}),
        JsonRpcCaller(output, {"X-API-Key": "wrong"}),
    )
    sent = caller.http.post(
        "/a2a/rest/message:send", json={"message": build_message(model.add_script("By REST."))}
    )
    assert get_answer(sent.json()["task"]) == "By REST."
    assert caller.http.post("/a2a/rest/message:send", content=bytes(2**20 + 1)).status_code == 413
    assert JsonRpcCaller(output).http.get(CARD).status_code == 200
    assert [invalid_caller.http.get("/a2a/rest/tasks").status_code for _ in range(3)] == [401, 401, 429]


def test_serves_mutual_tls_and_a_signed_card(serve_session, model, tmp_path):
    authority, extensions = CertificateAuthority(tmp_path), tmp_path / "extensions.json"
    server = authority.issue_certificate()
    extensions.write_text('[{"uri": "urn:example:tone"}]')
    output = serve_session(
        f"--tls-cert {server.cert} --tls-key {server.key} --tls-client-ca {authority.cert} "
        f"--card-signing-key {server.key} --card-extensions {extensions} --public-host localhost"
    )
    caller = JsonRpcCaller(
        output, verify=authority.create_client_context(authority.issue_certificate("robot"))
    )
    card = caller.http.get(CARD).json()
    assert card["signatures"] and "urn:example:tone" in json.dumps(card["capabilities"])
    assert caller.http.get("/.well-known/jwks.json").json()["keys"]
    assert all(url.startswith("https://localhost:") for url in get_interface_urls(caller).values())
    script = model.add_script("Over TLS.")
    assert get_answer(caller.send_message(script)) == "Over TLS."
    assert ", from robot." in script.requests[0].latest_text
    with pytest.raises(httpx.TransportError):
        JsonRpcCaller(output, verify=authority.create_client_context()).http.get(CARD)


def test_delegated_caller_name_includes_the_gateway(session, serve_session, model):
    with LocalIssuer() as issuer:
        output = serve_session(
            f"--oidc-issuer {issuer.url} --oidc-audience {AUDIENCE} --required-scopes 'a b' --api-key k"
        )
        assert JsonRpcCaller(output, {"X-API-Key": "k"}).http.get("/a2a/rest/tasks").status_code == 200
        gateway, underscoped_caller = (
            JsonRpcCaller(
                output, {"Authorization": f"Bearer {issuer.issue_token(sub=None, azp='gate', scope=scope)}"}
            )
            for scope in ("a b", "a")
        )
        assert underscoped_caller.http.get("/a2a/rest/tasks").status_code == 403
        passport = {"clientId": "gate", "state": {"onBehalfOf": {"sub": "user-1", "verified": True}}}
        script = model.add_script("Hello.")
        get_answer(gateway.send_message(script, metadata={SECURE_PASSPORT: passport}))
    assert ", from user-1 via gate." in script.requests[0].latest_text
    session.wait_for_ui_text("A2A task from user-1 via gate")


def test_sessions_are_isolated_and_delete_their_directories_on_exit(session, serve_session, model):
    first = JsonRpcCaller(serve_session())
    task = first.send_message(model.add_script("First."))
    (first_state,) = session.machine.tmp.glob("a2a-*")
    with session.machine.start_session(
        options=SAVED
    ) as other:  # changed options would reload the first plugin
        second = JsonRpcCaller(other.run_prompt("/a2a-serve"))
        assert second.http.get(f"/a2a/rest/tasks/{task['id']}").status_code == 404
        barrier = ResponseBarrier()
        second.start_task(model.add_script([barrier, "Never."]), {"raw": "AAAA"})
        barrier.wait_until_reached()
        other.process.terminate()
    wait_until(lambda: list(session.machine.tmp.glob("a2a-*")) == [first_state])
    assert get_answer(first.call_method("GetTask", id=task["id"])) == "First."
