"""Tests of the client against a bridge process whose cards are signed and require authentication."""

from pathlib import Path

import pytest
from twisted.internet.defer import Deferred

from bridge.cli.agent_commands import send_and_stream
from bridge.cli.printer import Printer
from bridge.client.agent import user_message
from bridge.client.errors import SignInFailed
from bridge.protocol.errors import AgentNotFound, TaskNotCancelable, TooLarge
from bridge.protocol.model import Part, TaskState
from bridge.protocol.text import get_message_text
from tests.support.blocking_client import (
    TRANSPORT_VERSIONS,
    get_streamed_text,
    send_message,
    start_on_reactor,
)
from tests.support.bridge import BridgeProcess, SimulatedHub, merge_settings
from tests.support.certificates import CertificateAuthority
from tests.support.issuer import AUDIENCE, LocalIssuer
from tests.support.reactor import call_in_reactor
from tests.support.waiting import wait_until

pytestmark = pytest.mark.slow


LOOPBACK = "http://127.0.0.1:*"
# Short enough that the lockout for failed authentication applies to it.
KEY = "short-key"
pending_deferreds = []


async def run_agent_turn(turn):
    if "ask" in turn.text.split():
        turn.request_input("Which one?")
        return
    if "hold" in turn.text.split():
        turn.send_message("first")
        pending_deferreds.append(Deferred())
        await pending_deferreds[-1]
    turn.send_reply(f"echo: {turn.text}")


@pytest.fixture(scope="module")
def oidc():
    with LocalIssuer() as issuer:
        issuer.clients["robot"] = "secret"
        yield issuer


@pytest.fixture(scope="module")
def bridge(tmp_path_factory, oidc):
    directory, hub = tmp_path_factory.mktemp("bridge"), SimulatedHub(script=run_agent_turn)
    # Needs its own agent: an untagged message directly after another caller's turn would be withheld.
    hub.add_agent("unshared", run_agent_turn)
    changes = {
        "bridge": {"grpc_listen_address": "127.0.0.1:0"},
        "cards": {"signing_key": CertificateAuthority(directory).issue_certificate("cards").key},
        "auth": {
            "api_key": KEY,
            "oidc": {"issuer": oidc.url, "audience": AUDIENCE, "required_scopes": ["a2a"]},
        },
        "limits": {"request_bytes": 2**20},
    }
    bridge = BridgeProcess(directory, merge_settings(hub.build_settings(directory), changes)).start()
    bridge.write_config(
        bridge={"grpc_listen_address": f"127.0.0.1:{bridge.grpc_port}", "grpc_default_agent": "demo/helper"}
    )
    bridge.stop()
    yield bridge.start()
    bridge.stop()
    hub.stop()


@pytest.fixture
def connect(bridge, make_client):
    return lambda agent="helper", **options: call_in_reactor(
        make_client(LOOPBACK, client_api_key=KEY).connect, bridge.get_agent_url(agent), **options
    )


@pytest.mark.parametrize(("transport", "version"), TRANSPORT_VERSIONS)
def test_a_multi_turn_task_completes_on_each_binding(connect, transport, version):
    agent, events = connect(transport=transport, version=version), []
    interrupted = send_message(agent, "ask")
    assert interrupted.status.state is TaskState.INPUT_REQUIRED
    completed = send_message(agent, "blue", task_id=interrupted.id, on_event=events.append)
    assert (completed.id, completed.status.state, get_streamed_text(events)) == (
        interrupted.id,
        TaskState.COMPLETED,
        "echo: blue",
    )
    assert "resume" not in repr(events)
    assert call_in_reactor(agent.best_card).extended
    with pytest.raises(TaskNotCancelable):
        call_in_reactor(agent.cancel, completed.id)


@pytest.mark.parametrize(("transport", "version"), TRANSPORT_VERSIONS)
def test_client_verifies_the_card_and_authenticates_with_oauth(bridge, make_client, transport, version):
    client = make_client(
        LOOPBACK,
        oauth_client_id="robot",
        oauth_client_secret="secret",
        trusted_card_keys=f"{bridge.url}/.well-known/jwks.json",
        require_signed_cards=True,
    )
    agent = call_in_reactor(client.connect, bridge.get_agent_url(), transport=transport, version=version)
    assert send_message(agent, "hi").status.state is TaskState.COMPLETED
    card = call_in_reactor(agent.best_card)
    assert (card.signature, card.extended) == ("verified", version == "1.0" or transport == "jsonrpc")


@pytest.mark.parametrize("transport", ["jsonrpc", "grpc"])
def test_a_stream_resumes_after_a_server_restart(bridge, connect, transport):
    events = []
    sending = start_on_reactor(
        connect("unshared", transport=transport).send, user_message("hold"), events.append
    )
    wait_until(
        lambda: "first" in [get_message_text(e.status.message) for e in events if hasattr(e, "status")]
    )
    bridge.stop()
    call_in_reactor(pending_deferreds.pop().callback, None)
    bridge.start()
    assert sending.result(60).status.state is TaskState.COMPLETED
    assert get_streamed_text(events) == "echo: hold"


@pytest.mark.parametrize("transport", ["jsonrpc", "rest", "grpc"])
def test_a_blocking_send_follows_its_task_across_a_restart(bridge, connect, transport, capsys):
    agent = connect("unshared", transport=transport)
    agent._can_stream = False
    printer = Printer([], Path(), as_json=False)
    sending = start_on_reactor(send_and_stream, agent, printer, user_message("hold"))
    wait_until(lambda: pending_deferreds)
    bridge.stop()
    call_in_reactor(pending_deferreds.pop().callback, None)
    bridge.start()
    assert sending.result(60).status.state is TaskState.COMPLETED
    assert capsys.readouterr().out == "echo: hold\n"


@pytest.mark.parametrize("transport", ["jsonrpc", "rest", "grpc"])
def test_an_oversized_request_raises_too_large(connect, transport):
    with pytest.raises(TooLarge):
        send_message(connect(transport=transport), "hi", Part(text="x" * 2**24))


def test_connect_errors_report_their_cause(bridge, make_client):
    with pytest.raises(SignInFailed, match=f"apiKey={bridge.url} to credentialOrigins"):
        call_in_reactor(make_client(client_api_key=KEY).connect, bridge.get_agent_url())
    with pytest.raises(AgentNotFound):
        call_in_reactor(make_client().connect, bridge.get_agent_url("none"), api_key=KEY)


def test_repeated_card_requests_do_not_trigger_the_lockout(connect):
    for _ in range(25):
        assert connect().card.name
