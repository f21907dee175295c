"""TLS and mutual TLS, against the official SDK's server."""

import json
import ssl
from pathlib import Path

import pytest

from bridge.client.errors import BadInput, Unreachable
from bridge.protocol.errors import InvalidAgentResponse
from bridge.protocol.model import TaskState
from tests.support import sdk_agents
from tests.support.blocking_client import send_message
from tests.support.certificates import CertificateAuthority
from tests.support.reactor import call_in_reactor
from tests.support.sockets import QuietHandler, serve_http
from tests.support.stub_servers import CARD_PATH

pytestmark = pytest.mark.slow


ANY_PORT = "tls=https://127.0.0.1:*"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return CertificateAuthority(tmp_path_factory.mktemp("ca"))


@pytest.fixture(scope="module")
def url(authority):
    with sdk_agents.start_python_1(*authority.issue_certificate("server"), authority.cert) as url:
        yield url


@pytest.fixture
def files(authority):
    cert, key = authority.issue_certificate("caller")
    return {"client_tls_ca": authority.cert, "client_tls_cert": cert, "client_tls_key": key}


@pytest.mark.parametrize("transport", ["jsonrpc", "rest", "grpc"])
def test_mutual_tls_succeeds_on_each_transport(url, make_client, files, transport):
    agent = call_in_reactor(make_client(ANY_PORT, **files).connect, url, transport=transport)
    assert send_message(agent, "hi").status.state is TaskState.COMPLETED


def test_a_combined_pem_file_with_bom_and_crlf_is_accepted(url, make_client, files, tmp_path):
    combined_pem = tmp_path / "both.pem"
    pem = Path(files.pop("client_tls_key")).read_text() + Path(files["client_tls_cert"]).read_text()
    combined_pem.write_text(pem, "utf-8-sig", newline="\r\n")
    client = make_client(ANY_PORT, **files | {"client_tls_cert": str(combined_pem)})
    assert call_in_reactor(client.connect, url).card.name == "Echo"


class CardHandler(QuietHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(self.server.card).encode())


@pytest.mark.parametrize("binding", ["JSONRPC", "GRPC"])
def test_a_tls_card_cannot_downgrade_to_a_cleartext_endpoint(make_client, authority, binding):
    """`connect` only reads the card, so nothing is sent to the endpoint."""
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(*authority.issue_certificate("card"))
    card = {"name": "Stub", "url": "http://agent.invalid", "preferredTransport": binding}
    with serve_http(CardHandler, context, card=card) as server:
        card_url = f"https://127.0.0.1:{server.server_port}"
        with pytest.raises(InvalidAgentResponse, match=r"add tls=http://agent\.invalid to credentialOrigins"):
            call_in_reactor(make_client(client_tls_ca=authority.cert).connect, card_url)
        client = make_client("tls=http://agent.invalid", client_tls_ca=authority.cert)
        assert call_in_reactor(client.connect, card_url).endpoint.url == "http://agent.invalid"


def test_the_certificate_is_sent_only_to_listed_origins(url, make_client, files):
    with pytest.raises(Unreachable, match=f"add tls={url} to credentialOrigins"):
        call_in_reactor(make_client(**files).connect, url)
    agent = call_in_reactor(make_client(url, **files).connect, url, transport="grpc")
    with pytest.raises(Unreachable, match=f"add tls={agent.endpoint.url} to credentialOrigins"):
        send_message(agent, "hi")


def test_the_certificate_follows_no_redirect(url, stub, make_client, files):
    client = make_client(ANY_PORT, **files)
    call_in_reactor(client.connect, url)  # leaves a connection with the client certificate in the pool
    stub.routes[CARD_PATH] = (302, b"", {"Location": url + CARD_PATH})
    with pytest.raises(Unreachable):
        call_in_reactor(client.connect, stub.url)


@pytest.mark.parametrize(("binding", "transport"), [("JSONRPC", "jsonrpc"), ("GRPC", "grpc")])
def test_a_server_certificate_from_an_untrusted_ca_is_rejected(
    url, stub, make_client, files, binding, transport
):
    endpoint = call_in_reactor(make_client(ANY_PORT, **files).connect, url, transport=transport).endpoint
    stub.serve_card(endpoint.url, binding)
    agent = call_in_reactor(make_client(ANY_PORT, **files | {"client_tls_ca": ""}).connect, stub.url)
    with pytest.raises(Unreachable, match=r"(?i)certificate.verify.failed"):
        send_message(agent, "hi")


def test_invalid_tls_file_errors_name_the_option(url, make_client, files, authority):
    for change, pattern in [
        ({"client_tls_ca": "missing.pem"}, "clientTlsCa.*No such file"),
        ({"client_tls_cert": files["client_tls_key"]}, "clientTlsCert.*does not hold a certificate"),
        ({"client_tls_key": authority.issue_certificate("other").key}, "clientTlsKey.*does not hold the key"),
    ]:
        with pytest.raises(BadInput, match=pattern):
            call_in_reactor(make_client(ANY_PORT, **files | change).connect, url)
