"""Relays the playground's calls to the callers' listener, with a key that the browser never receives."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from http import HTTPStatus
from typing import Annotated, Any
from uuid import uuid4

from cachetools import LRUCache
from klein import Klein
from msgspec import Meta, json, to_builtins
from twisted.python.failure import Failure
lazy from OpenSSL import crypto
lazy from twisted.internet.ssl import CertificateOptions

from bridge.admin import operators, web
from bridge.admin.console.playground_frames import (
    Frame,
    FrameBuilder,
    build_error_frame,
    format_raw_frame,
    render_fragment,
)
from bridge.admin.console.snippets import build_agent_url, build_curl_command, build_rpc_request
from bridge.admin.errors import AdminError
from bridge.admin.keys import build_playground_name
from bridge.admin.model import AdminRequest, CreatedKey, Text
from bridge.admin.service import AdminService
from bridge.http.client_request import TransportError
from bridge.http.endpoints import EndpointFactory
from bridge.http.response_stream import ResponseStream
from bridge.http.sse_parser import SseParser
from bridge.http.treq_client import MAX_DOCUMENT_BYTES, TreqClient
from bridge.protocol.model import JsonObject, Message, Part, Role
from bridge.protocol.paths import CARD_PATH
lazy from bridge.auth.process_ca import issue_certificate

MAX_RESPONSE_BYTES = 64 * 1024 * 1024
MAX_CACHED_CLIENTS = 64
_STREAM_METHOD = "SendStreamingMessage"


class _Call(AdminRequest):
    # The pattern keeps the name inside its two path segments.
    agent: Annotated[str, Meta(max_length=256, pattern=r"(?a)\A\w[\w.-]*/\w[\w.-]*\Z")]
    task_id: Text = ""
    context_id: Text = ""
    parts: list[Part] = []  # noqa: RUF012  msgspec copies an empty default


class PlaygroundRoutes:
    """Each response is a series of `Frame`s, one on each line."""

    app = Klein()

    def __init__(self, reactor: Any, service: AdminService, bridge_url: str) -> None:
        self._service = service
        self._bridge_url = bridge_url
        self._reactor = reactor
        # By the operator's caller name, since each operator has its own client certificate.
        self._clients: LRUCache[str, TreqClient] = LRUCache(MAX_CACHED_CLIENTS)

    @app.route("/card", methods=["POST"])
    async def fetch_card(self, request: Any) -> None:
        call, key = await self._parse_call(request)
        response = await self._send_request(request, call, key, CARD_PATH)
        card = json.decode(await response.read_body(MAX_DOCUMENT_BYTES))
        html = render_fragment("card", card, self._get_external_url(call) + CARD_PATH)
        _write_frame(request, Frame(panels={"agent-card": html}))

    @app.route("/send", methods=["POST"])
    async def send_message(self, request: Any) -> None:
        call, key = await self._parse_call(request)
        message = to_builtins(Message(Role.USER, call.parts, "", call.context_id, call.task_id))
        rpc_request = build_rpc_request(_STREAM_METHOD, {"message": {"messageId": str(uuid4()), **message}})
        with _audit_call(request, "playground_send", call):
            response = await self._send_request(request, call, key, "/jsonrpc", rpc_request)
        command_parts = [
            part | {"raw": "BASE64_OF_THE_FILE"} if "raw" in part else part for part in message["parts"]
        ]
        command = build_curl_command(
            self._get_external_url(call), _STREAM_METHOD, message | {"parts": command_parts}, key
        )
        sent_parts = [
            part if part.raw is None else Part(text=f"File: {part.filename}") for part in call.parts
        ]
        messages = [render_fragment("message", "sent", sent_parts)]
        panels = {"curl": render_fragment("command", command)}
        _write_frame(request, Frame(format_raw_frame(rpc_request), messages, panels))
        await _relay_response(response, lambda frame: _write_frame(request, frame))

    @app.route("/cancel", methods=["POST"])
    async def cancel_task(self, request: Any) -> None:
        call, key = await self._parse_call(request)
        rpc_request = build_rpc_request("CancelTask", {"id": call.task_id})
        with _audit_call(request, "playground_cancel", call):
            response = await self._send_request(request, call, key, "/jsonrpc", rpc_request)
        _write_frame(request, Frame(format_raw_frame(rpc_request)))
        await _relay_response(response, lambda frame: _write_frame(request, frame))

    @app.handle_errors(Exception)
    def render_error(self, request: Any, failure: Failure) -> bytes:
        if failure.check(TransportError):
            failure = Failure(AdminError(f"The request to {self._bridge_url} failed: {failure.value}"))
        return web.render_json_error(request, failure)

    async def _parse_call(self, request: Any) -> tuple[_Call, CreatedKey | None]:
        key = await self._service.get_playground_key(web.get_operator(request))
        return web.parse_body(request, _Call), key

    def _get_external_url(self, call: _Call) -> str:
        base_url = self._service.config.current.bridge.external_url or self._bridge_url
        return build_agent_url(base_url, call.agent, self._service.is_single_agent)

    def _get_client(self, operator: operators.Operator) -> TreqClient:
        name = build_playground_name(operator)
        if name not in self._clients:
            factory = EndpointFactory(
                self._reactor, lambda host: _create_tls_options(name), allow_proxy=False
            )
            self._clients[name] = TreqClient(factory, self._reactor)
        return self._clients[name]

    async def _send_request(
        self, request: Any, call: _Call, key: CreatedKey | None, path: str, body: JsonObject | None = None
    ) -> ResponseStream:
        """GET the agent's `path`, or POST `body` to it. Raises AdminError unless the status is 200."""
        headers = {"A2A-Version": "1.0", "Content-Type": "application/json"}
        if key:
            name, _, headers[name] = key.header.partition(": ")
        response = await self._get_client(web.get_operator(request)).start_request(
            "POST" if body else "GET",
            build_agent_url(self._bridge_url, call.agent, self._service.is_single_agent) + path,
            headers,
            json.encode(body) if body else None,
        )
        if response.status != HTTPStatus.OK:
            error = json.decode(await response.read_body(MAX_DOCUMENT_BYTES))["error"]
            raise AdminError(f"The A2A endpoint answered with HTTP {response.status}: {error['message']}")
        return response


def _create_tls_options(caller_name: str) -> Any:
    """The peer is not verified: it is this process's socket, whose certificate names the external host."""
    certificate, key = issue_certificate(caller_name)
    return CertificateOptions(
        crypto.PKey.from_cryptography_key(key), crypto.X509.from_cryptography(certificate)
    )


def _audit_call(request: Any, action: str, call: _Call) -> AbstractContextManager[object]:
    fields = {"agent": call.agent, "task_id": call.task_id, "context_id": call.context_id}
    return web.get_operator(request).audit_action(operators.Role.OPERATOR, action, **fields)


async def _relay_response(response: ResponseStream, on_frame: Callable[[Frame], None]) -> None:
    builder, parser = FrameBuilder(), SseParser()

    def on_chunk(chunk: bytes) -> None:
        for _, data in parser.feed(chunk):
            on_frame(builder.build_frame(data))

    try:
        if "text/event-stream" in response.get_header("content-type"):
            await response.read_chunks(MAX_RESPONSE_BYTES, on_chunk)
        else:
            on_frame(builder.build_frame(await response.read_body(MAX_RESPONSE_BYTES)))
    except TransportError as error:
        on_frame(build_error_frame(f"The stream failed: {error}. The task's page shows its state"))
    else:
        if not builder.is_final:
            on_frame(
                build_error_frame("The stream closed before the task ended. The task's page shows its state")
            )


def _write_frame(request: Any, frame: Frame) -> None:
    if not request.startedWriting:
        request.setHeader("Content-Type", "application/x-ndjson")
        # Tells nginx not to buffer the stream.
        request.setHeader("X-Accel-Buffering", "no")
    request.write(json.encode(frame) + b"\n")
