import pytest

from tests.security.conftest import log_records  # noqa: F401
from tests.support.mcp_client import parse_result, post_tool_call, read_result
from tests.support.server_harness import serve_http


@pytest.fixture
def server(tmp_path):
    with serve_http(tmp_path) as server:
        yield server


@pytest.fixture
def call_tool(server):
    def call_tool(name, **arguments):
        arguments = arguments if name == "list_agents" else {"agent": "demo/echo"} | arguments
        return parse_result(read_result(post_tool_call(server.client, server.url, name, arguments)))

    return call_tool
