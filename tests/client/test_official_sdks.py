"""Tests of the client against the official SDKs' servers, on every supported binding and version."""

from contextlib import closing
from urllib.parse import urlsplit

import pytest

from bridge.client.agent import user_message
from bridge.protocol.errors import A2AError, TaskNotFound
from bridge.protocol.model import Message, Part, StatusUpdate, Task, TaskState
from bridge.protocol.requests import ListTasksRequest
from bridge.protocol.text import get_message_text, text_of
from tests.support.blocking_client import (
    TRANSPORT_VERSIONS,
    get_streamed_text,
    send_message,
    start_on_reactor,
)
from tests.support.reactor import call_in_reactor
from tests.support.stub_servers import Proxy
from tests.support.waiting import wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]  # the first run installs the peers

PEERS = [(sdk, *way) for sdk in ("python_1", "js_1") for way in TRANSPORT_VERSIONS]
PEERS += [("python_0_3", *way) for way in TRANSPORT_VERSIONS if way[1] == "0.3"]
BINDINGS = {"jsonrpc": "JSONRPC", "rest": "HTTP+JSON", "grpc": "GRPC"}


@pytest.fixture(params=PEERS, ids="-".join)
def peer(request):
    return request.param


@pytest.fixture
def agent(peer, sdk_agent, make_client):
    sdk, transport, version = peer
    return call_in_reactor(make_client().connect, sdk_agent(sdk), transport=transport, version=version)


def connect_via_stub_card(agent, stub, make_client, url, streaming=True):
    """Connect to `url` with the transport and version of `agent`, through a card that `stub` serves."""
    transport, version = agent.endpoint[:2]
    card = stub.serve_card(url, BINDINGS[transport], capabilities={"streaming": streaming})
    card["supportedInterfaces"][0]["protocolVersion"] = version
    return call_in_reactor(make_client().connect, stub.url)


def test_text_data_and_files_round_trip(agent, peer):
    text, events = "héllo \u2028 🌍", []
    data = Part(data={"count": 3, "ratio": 0.5, "snake_case": [None, True]})
    file = Part(raw=bytes(range(256)), filename="all.bin", media_type="application/x-test")
    link = Part(url="https://files.invalid/a.txt", filename="a.txt", media_type="text/plain")
    if peer[1:] in [("rest", "0.3"), ("grpc", "0.3")]:
        if peer[0] == "js_1":  # its 0.3 proto has no file names
            file.filename = link.filename = ""
        else:  # the Python SDKs decode the proto's bytes field as base64 text
            file.raw = b"QUJD"

    task = send_message(agent, text, data, file, link, on_event=events.append)

    assert task.status.state is TaskState.COMPLETED
    assert get_streamed_text(events) == text_of(task.artifacts[0].parts) == f"echo: {text}"
    assert task.artifacts[1].parts == [data, file, link]
    assert [type(event) for event in events].count(Task) == 1
    assert "thinking" in [get_message_text(e.status.message) for e in events if isinstance(e, StatusUpdate)]
    assert text_of(call_in_reactor(agent.get, task.id).artifacts[0].parts) == f"echo: {text}"


def test_send_returns_a_direct_message_or_a_failed_task(agent):
    reply = send_message(agent, "direct")
    assert isinstance(reply, Message)
    assert get_message_text(reply) == "no task needed"
    failed = send_message(agent, "fail")
    assert (failed.status.state, get_message_text(failed.status.message)) == (TaskState.FAILED, "It broke")


def test_an_input_required_task_resumes_in_its_context(agent):
    interrupted = send_message(agent, "ask")
    assert (interrupted.status.state, get_message_text(interrupted.status.message)) == (
        TaskState.INPUT_REQUIRED,
        "Which colour?",
    )
    assert send_message(agent, "ask", task_id=interrupted.id).status.state is TaskState.INPUT_REQUIRED
    completed = send_message(agent, "blue", task_id=interrupted.id)
    assert (completed.id, completed.context_id, completed.status.state) == (
        interrupted.id,
        interrupted.context_id,
        TaskState.COMPLETED,
    )
    assert text_of(completed.artifacts[0].parts) == "echo: blue"


def test_a_started_task_is_watched_and_canceled(agent, tmp_path):
    events = []
    started = call_in_reactor(agent.start, user_message(f"hold {tmp_path}"))
    wait_until(lambda: call_in_reactor(agent.get, started.id).artifacts)
    watching = start_on_reactor(agent.watch, started.id, events.append)
    wait_until(lambda: get_streamed_text(events) == "one ")
    assert call_in_reactor(agent.cancel, started.id).status.state is TaskState.CANCELED
    assert watching.result(30).status.state is TaskState.CANCELED


def test_a_missing_task_raises_task_not_found(agent):
    with pytest.raises(TaskNotFound):
        call_in_reactor(agent.get, "missing")


@pytest.mark.parametrize("completes_while_disconnected", [False, True])
def test_a_dropped_stream_delivers_each_chunk_exactly_once(
    agent, peer, stub, make_client, cleanup, tmp_path, completes_while_disconnected
):
    url, events = urlsplit(agent.endpoint.url), []
    proxy = cleanup.enter_context(closing(Proxy(url.port)))
    proxied = connect_via_stub_card(agent, stub, make_client, f"http://127.0.0.1:{proxy.port}{url.path}")
    sending = start_on_reactor(proxied.send, user_message(f"hold {tmp_path}"), events.append)
    wait_until(lambda: get_streamed_text(events) == "one ")

    proxy.disconnect()
    (tmp_path / "1").touch()
    wait_until(lambda: "two" in text_of(call_in_reactor(agent.get, events[0].id).artifacts[0].parts))
    if completes_while_disconnected:
        (tmp_path / "2").touch()
        wait_until(lambda: call_in_reactor(agent.get, events[0].id).status.state is TaskState.COMPLETED)
    wait_until(lambda: proxy.rejected_count)
    proxy.reconnect()
    if not completes_while_disconnected:
        wait_until(lambda: get_streamed_text(events) == "one two ")
        (tmp_path / "2").touch()

    task = sending.result(30)
    assert task.status.state is TaskState.COMPLETED
    assert get_streamed_text(events) == text_of(call_in_reactor(agent.get, task.id).artifacts[0].parts)
    # The 0.3 SDK itself stores a chunk once for each subscription.
    assert get_streamed_text(events) in ["one two three", *["one two threethree"] * (peer[0] == "python_0_3")]


def test_an_agent_that_does_not_stream_is_polled(agent, stub, make_client):
    polled, events = connect_via_stub_card(agent, stub, make_client, agent.endpoint.url, streaming=False), []
    interrupted = send_message(polled, "ask")
    assert (
        send_message(polled, "red", task_id=interrupted.id, on_event=events.append).status.state
        is TaskState.COMPLETED
    )
    assert get_streamed_text(events) == "echo: red"


@pytest.mark.parametrize("sdk", ["python_1", "js_1"])
@pytest.mark.parametrize("transport", BINDINGS)
def test_list_tasks_paginates(sdk_agent, make_client, sdk, transport):
    agent = call_in_reactor(make_client().connect, sdk_agent(sdk), transport=transport)
    first = send_message(agent, "a")
    second = send_message(agent, "b", context_id=first.context_id)
    page = call_in_reactor(agent.list_tasks, ListTasksRequest(first.context_id, page_size=1))
    next_page = call_in_reactor(
        agent.list_tasks, ListTasksRequest(first.context_id, page_token=page.next_page_token)
    )
    assert sorted(task.id for task in page.tasks + next_page.tasks) == sorted([first.id, second.id])


def test_grpc_0_3_cannot_list(sdk_agent, make_client):
    agent = call_in_reactor(make_client().connect, sdk_agent("python_1"), transport="grpc", version="0.3")
    with pytest.raises(A2AError, match="no ListTasks"):
        call_in_reactor(agent.list_tasks)


@pytest.mark.parametrize(("transport", "version"), TRANSPORT_VERSIONS)
def test_best_card_returns_the_extended_card(sdk_agent, make_client, transport, version):
    agent = call_in_reactor(
        make_client().connect, sdk_agent("python_1"), transport=transport, version=version
    )
    card = call_in_reactor(agent.best_card)
    assert (card.extended, card.json["description"]) == (True, "Extended")
