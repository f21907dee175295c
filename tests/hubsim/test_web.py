import json

import httpx
import pytest

from bridge.hubsim.hub import Hub
from bridge.hubsim.web import start_server
from tests.support.reactor import call_in_reactor, reactor
from tests.support.sockets import reserve_port
from tests.support.waiting import wait_until


@pytest.fixture
def server():
    server = call_in_reactor(start_server, reactor, Hub(reactor, merge_window=0), reserve_port())
    yield server
    call_in_reactor(server.stop)


@pytest.fixture
def agent(server):
    return server.hub.add_agent(server.hub.add_project("demo"), "helper")


@pytest.fixture
def client(server, agent):
    headers = {"Authorization": f"Bearer {server.hub.accounts.mint_jwt(server.hub.admin)}"}
    base_url = f"{server.url}/api/v1/agents/{agent.id}"
    with httpx.Client(base_url=base_url, headers=headers, trust_env=False, timeout=15) as client:
        yield client


def test_stream_emits_reply_and_is_removed_on_client_disconnect(client, agent):
    with client.stream("GET", "/messages/stream") as stream:
        assert stream.headers["content-type"] == "text/event-stream"
        receipt = client.post("/message", json={"message": "héllo"}).json()
        rows = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
        assert next(rows)["id"] == receipt["message_id"]
        assert next(rows)["msg"] == "echo: héllo"
    wait_until(lambda: not agent.streams)


def test_the_hub_can_end_a_stream(client, server, agent):
    with client.stream("GET", "/messages/stream") as stream:
        call_in_reactor(server.hub.end_streams)
        assert stream.read() == b""


def test_invalid_requests_return_errors(client, server):
    assert client.post("/message", content=b"{\xff").json()["error"]["code"] == "invalid_request"
    assert client.post("/message", content=b" " * (3 << 20)).status_code == 413
    assert client.get("/messages", headers={"Authorization": "Basic eA=="}).status_code == 401
    assert client.get(f"{server.url}/api/v1/groves").text == "404 page not found\n"


def test_injected_error_sets_retry_after_header(client, server, agent):
    server.hub.faults.inject_error("send", 429, retry_after=7)
    response = client.post("/message", json={"message": "hi"})
    assert (response.status_code, response.headers["retry-after"], agent.prompt_count) == (429, "7", 0)
    assert client.post("/message", json={"message": "hi"}).status_code == 200


@pytest.mark.parametrize("handled", [False, True])
def test_a_dropped_send_is_delivered_only_if_handled(client, server, agent, handled):
    server.hub.faults.inject_disconnect("send", handled=handled)
    with pytest.raises(httpx.TransportError):
        client.post("/message", json={"message": "hi"})
    assert agent.prompt_count == handled


def test_injected_hang_times_out_and_injected_delay_responds(client, server):
    server.hub.faults.inject_hang("messages")
    with pytest.raises(httpx.ReadTimeout):
        client.get("/messages", timeout=0.1)
    server.hub.faults.inject_delay("send", 0.01)
    assert client.post("/message", json={"message": "hi"}).json()["status"] == "delivered"


def test_restart_aborts_connections_and_preserves_port_and_state(client, server):
    client.post("/message", json={"message": "hi"})
    with client.stream("GET", "/messages/stream") as stream:
        call_in_reactor(server.stop)
        with pytest.raises(httpx.TransportError):
            stream.read()
    with pytest.raises(httpx.ConnectError):
        client.get("/messages")
    call_in_reactor(server.start)
    assert [row["msg"] for row in client.get("/messages").json()["items"]] == ["echo: hi", "hi"]


def test_attachment_upload_and_download_round_trip(client, server, agent):
    content = bytes(range(256)) + b"\r\n\n\r"

    async def echo_attachment(turn):
        agent.workspace["/out.png"] = turn.prompts[0].files[0].content
        turn.send_message("here", attachments=["/out.png"])

    agent.script = echo_attachment
    url = f"{server.url}/api/v1/chat/attachments"
    (upload,) = client.post(url, files={"files": ("in.bin", content)}).json()["attachments"]
    assert client.post(url, files={"files": ("run.sh", b"")}).json()["failures"][0]["name"] == "run.sh"
    assert client.post(url, content=b"not a form").status_code == 400
    assert client.post("/message", json={"message": "hi", "attachment_ids": ["x"]}).status_code == 400
    with client.stream("GET", "/messages/stream") as stream:
        client.post("/message", json={"message": "hi", "attachment_ids": [upload["id"]]})
        reply = next(json.loads(line[6:]) for line in stream.iter_lines() if '"here"' in line)
    download = client.get(f"{url}/{reply['attachments'][0]['id']}")
    assert (download.headers["content-type"], download.content) == ("image/png", content)
