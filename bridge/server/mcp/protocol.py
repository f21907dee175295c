"""Passes one request through the `mcp` package, which implements every revision of the protocol.

It calls the package's dispatcher directly: the ASGI transport would triple the CPU cost of a small call.
Importing this module takes about a second of CPU, so `McpEndpoint` imports it in a thread.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, NamedTuple, NoReturn, Protocol

import anyio
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext
from mcp.server.connection import Connection
from mcp.server.runner import ServerRunner
from mcp.shared import inbound
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.transport_context import TransportContext
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from msgspec import UNSET, json
from pydantic import ValidationError

from bridge import __version__
from bridge.protocol import jsonrpc
from bridge.scheduling.asyncio_compat import from_twisted
from bridge.server.mcp.discovery import INSTRUCTIONS, SERVER_NAME
from bridge.server.mcp.elicitation import Elicitation, UserResponse
from bridge.server.mcp.messages import JsonRpcRequest
from bridge.server.mcp.tool_specs import TOOLS
from bridge.server.mcp.tools import ToolRequest
from bridge.tools.mcp_types import convert_result, convert_tools
from bridge.tools.results import ToolResult

_INPUT_KEY = "input"
_FORM_CAPABILITY = types.ClientCapabilities(
    elicitation=types.ElicitationCapability(form=types.FormElicitationCapability())
)
_TOOL_LIST = convert_tools(TOOLS)


class ToolHandler(Protocol):
    async def call_tool(self, request: ToolRequest) -> ToolResult | Elicitation: ...

    def send_progress(self, token: str | int, message: str) -> None: ...


class Response(NamedTuple):
    status: int
    body: bytes
    error_message: str = ""


class _DispatchContext:
    """The library's view of one request. It sends nothing, because the binding streams the progress."""

    transport = TransportContext(kind="streamable-http", can_send_request=False)
    can_send_request = False
    message_metadata = None

    def __init__(self, request_id: int | str) -> None:
        self.request_id = request_id
        self.cancel_requested = anyio.Event()

    async def send_raw_request(self, method: str, *arguments: Any, **options: Any) -> NoReturn:
        raise NoBackChannelError(method)

    async def notify(self, *arguments: Any, **options: Any) -> None:
        pass

    progress = notify


def import_async_backend() -> None:
    """Make anyio import its backend now, not on the reactor. Call it in a thread with no event loop."""
    anyio.run(anyio.sleep, 0)


async def process_request(
    headers: Mapping[str, str], request: JsonRpcRequest, handler: ToolHandler
) -> Response:
    """Run it on asyncio. `request` must not be a notification."""
    version = headers.get(inbound.MCP_PROTOCOL_VERSION_HEADER, types.DEFAULT_NEGOTIATED_VERSION)
    is_handshake_version = version in HANDSHAKE_PROTOCOL_VERSIONS
    if is_handshake_version:
        connection = Connection.from_envelope(version, None, None)
    else:
        body = {"method": request.method, "params": request.params}
        route = inbound.classify_inbound_request(body, headers=headers)
        if isinstance(route, inbound.InboundLadderRejection):
            return _build_error_response(request, route.code, route.message, route.data)
        connection = Connection.from_envelope(version, route.client_info, route.client_capabilities)
    assert request.id is not UNSET
    try:
        runner = ServerRunner(_SERVER, connection, handler)
        result = await runner.on_request(_DispatchContext(request.id), request.method, request.params)
    except ValidationError:
        response = _build_error_response(request, types.INVALID_PARAMS, "Invalid request parameters")
    except MCPError as error:
        response = _build_error_response(request, error.error.code, error.error.message, error.error.data)
    else:
        return Response(200, jsonrpc.write_result(request.id, result))
    # In the handshake revisions, 404 means that the session has ended.
    return response._replace(status=200) if is_handshake_version else response


def _build_error_response(request: JsonRpcRequest, code: int, message: str, data: object = None) -> Response:
    error = {"code": code, "message": message} | ({} if data is None else {"data": data})
    body = json.encode({"jsonrpc": "2.0", "id": request.id, "error": error})
    return Response(inbound.ERROR_CODE_HTTP_STATUS.get(code, 200), body, message)


async def _list_tools(context: object, params: object) -> types.ListToolsResult:
    return _TOOL_LIST


async def _call_tool(
    context: ServerRequestContext[ToolHandler], params: types.CallToolRequestParams
) -> types.CallToolResult | types.InputRequiredResult:
    handler = context.lifespan_context
    token = (context.meta or {}).get("progress_token")
    response = (params.input_responses or {}).get(_INPUT_KEY)
    request = ToolRequest(
        params.name,
        params.arguments or {},
        # The handshake revisions declare capabilities for a session, so a stateless server sees none.
        can_elicit=context.session.check_client_capability(_FORM_CAPABILITY),
        request_state=params.request_state or "",
        user_response=UserResponse(response.action, response.content or {})
        if isinstance(response, types.ElicitResult)
        else None,
        # Every notification repeats the token.
        on_progress=partial(handler.send_progress, token)
        if token is not None and len(str(token)) <= jsonrpc.MAX_ID_CHARACTERS
        else None,
    )
    result = await from_twisted(handler.call_tool(request))
    if isinstance(result, ToolResult):
        return convert_result(result)
    form = types.ElicitRequestFormParams(message=result.message, requested_schema=result.schema)
    return types.InputRequiredResult(
        input_requests={_INPUT_KEY: types.ElicitRequest(params=form)}, request_state=result.request_state
    )


_SERVER: Server[Any] = Server(
    SERVER_NAME,
    version=__version__,
    instructions=INSTRUCTIONS,
    on_list_tools=_list_tools,
    on_call_tool=_call_tool,
)
# The gateway records the spans, without caller input.
_SERVER.middleware.clear()
