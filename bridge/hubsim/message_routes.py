"""Handlers for sending, listing and streaming messages, and for attachments."""

from collections.abc import Iterable
from operator import itemgetter

import msgspec

from bridge.hubsim.agent import SimulatedAgent
from bridge.hubsim.files import File, parse_uploaded_files
from bridge.hubsim.hub import format_thread_id
from bridge.hubsim.message_index import MessageIndex
from bridge.hubsim.records import ApiError, Json, Response, build_not_found_error, build_validation_error
from bridge.hubsim.request import ApiCall, build_response
from bridge.hubsim.stream import MessageStream
from bridge.hubsim.turn import Prompt

MAX_CHARACTERS = 16_000
MAX_ATTACHMENTS = 10
MAX_FILE_BYTES = 10 * 1024 * 1024
BLOCKED_SUFFIXES = (".exe", ".html", ".js", ".sh")  # a sample of the Hub's list
MAX_METADATA_ENTRIES = 32
MAX_METADATA_KEY_BYTES = 256
MAX_METADATA_VALUE_BYTES = 4096


class Envelope(msgspec.Struct):
    msg: str = ""
    type: str = ""
    sender: str = ""
    sender_id: str = ""
    attachments: list[str] | None = None
    metadata: dict[str, str] | None = None
    raw: bool | msgspec.UnsetType | None = msgspec.UNSET


class SendMessageRequest(msgspec.Struct):
    structured_message: Envelope | None = None
    message: str = ""
    interrupt: bool = False
    notify: bool = False
    wake: bool = False
    attachment_ids: list[str] | None = None
    raw: bool | msgspec.UnsetType | None = msgspec.UNSET


def send_message(call: ApiCall, agent_id: str) -> Response:
    hub, user = call.hub, call.principal.user
    agent = call.get_authorized_agent(agent_id, hub.profile.send_scope)
    if hub.profile.only_owner_sends:
        call.require_control(agent)
    request = call.parse_body(SendMessageRequest)
    if request.structured_message is None and not request.message:
        raise build_validation_error("message or structured_message is required")
    envelope = request.structured_message or Envelope(request.message)
    if hub.profile.checks_content:
        _check_content(request, envelope)
    files = [_get_own_upload(call, id) for id in request.attachment_ids or () if hub.profile.stores_files]
    if hub.profile.checks_phase:
        _require_running(call, agent, request.wake)
    sender, sender_id = envelope.sender, envelope.sender_id
    if hub.profile.verifies_users or not sender:
        sender, sender_id = f"user:{user.email}", user.id
    if request.notify:
        agent.subscribers.setdefault(user.id, "")
    prompt = Prompt(
        envelope.msg, sender, request.interrupt, envelope.attachments or (), envelope.metadata or {}, files
    )
    row = hub.send_to_agent(agent, sender_id, prompt, envelope.type or "instruction")
    if not hub.profile.returns_receipts:
        return build_response()
    receipt = {
        "message_id": row["id"],
        "status": "deferred" if hub.delivery_delay else "delivered",
        "agent": agent.slug,
        "agent_phase": agent.phase,
    }
    if hub.profile.has_conversations:
        receipt["conversation_id"] = row["conversationId"]
    return build_response(receipt, 202 if hub.delivery_delay else 200)


def _check_content(request: SendMessageRequest, envelope: Envelope) -> None:
    if request.raw is not msgspec.UNSET or envelope.raw is not msgspec.UNSET:
        raise ApiError(422, "raw_input_removed", "raw input is no longer accepted on this route")
    if not (envelope.msg or request.attachment_ids):
        raise build_validation_error("msg is required")
    if len(envelope.msg) > MAX_CHARACTERS:
        raise build_validation_error(
            f"message exceeds {MAX_CHARACTERS} character limit (current: {len(envelope.msg)} chars)"
        )
    if len(envelope.attachments or ()) > MAX_ATTACHMENTS:
        raise build_validation_error(f"too many attachments (max {MAX_ATTACHMENTS})")
    metadata = envelope.metadata or {}
    if len(metadata) > MAX_METADATA_ENTRIES or any(
        len(key.encode()) > MAX_METADATA_KEY_BYTES or len(value.encode()) > MAX_METADATA_VALUE_BYTES
        for key, value in metadata.items()
    ):
        raise build_validation_error("metadata is too large")


def _require_running(call: ApiCall, agent: SimulatedAgent, wake: bool) -> None:
    if wake and agent.phase == "suspended":
        call.principal.require_scope(call.hub.profile.lifecycle_scope)
        call.require_control(agent)
        agent.start()
    if agent.phase != "running":
        reason = f"Agent {agent.slug} is {agent.phase}"
        raise build_validation_error(reason) if wake else ApiError(409, "agent_not_running", reason)


def _get_own_upload(call: ApiCall, file_id: str) -> File:
    file = call.hub.files.by_id.get(file_id)
    if file is None or file.sender_id != call.principal.user.id:
        raise build_validation_error(f"attachment {file_id} is not one of your uploads")
    return file


def upload_attachments(call: ApiCall) -> Response:
    uploads = parse_uploaded_files(call.body) if isinstance(call.body, bytes) else []
    if not 0 < len(uploads) <= MAX_ATTACHMENTS:
        raise build_validation_error(f"upload between 1 and {MAX_ATTACHMENTS} files")
    stored, failures = [], []
    for name, content in uploads:
        if len(content) > MAX_FILE_BYTES:
            failures.append({"name": name, "error": f"the file is larger than {MAX_FILE_BYTES} bytes"})
        elif name.lower().endswith(BLOCKED_SUFFIXES):
            failures.append({"name": name, "error": "this kind of file is not accepted"})
        else:
            file = call.hub.files.add_file(call.hub.generate_id(), name, content, call.principal.user.id)
            stored.append(file.to_json() | {"url": f"/api/v1/chat/attachments/{file.id}"})
    return build_response({"attachments": stored, "failures": failures}, 201 if stored else 400)


def download_attachment(call: ApiCall, file_id: str) -> Response:
    file = call.hub.files.by_id.get(file_id)
    if file is None:
        raise build_not_found_error("Attachment")
    return Response(200, {"Content-Type": file.mime}, file.content)


def list_messages(call: ApiCall, agent_id: str) -> Response:
    agent = call.get_authorized_agent(agent_id, "agent:read")
    index = agent.history.all_users if _can_read_all_messages(call, agent) else _get_user_index(call, agent)
    return _build_page_response(call, index.iter_newest_first(call.parse_cursor()), index.total)


def stream_messages(call: ApiCall, agent_id: str) -> Response:
    if not call.hub.streams_enabled:
        raise ApiError(501, "not_implemented", "This Hub does not support message streams")
    agent = call.get_authorized_agent(agent_id, "agent:read")
    only_user_id = None if _can_read_all_messages(call, agent) else call.principal.user.id
    headers = {"Content-Type": "text/event-stream", "Cache-Control": "no-cache"}
    return Response(200, headers, MessageStream(call.hub.clock, agent.streams, only_user_id))


def list_conversations(call: ApiCall) -> Response:
    records = [
        {
            "id": conversation_id,
            "kind": "direct",
            "externalRef": format_thread_id(agent, call.principal.user.id),
            "dmPeer": {"kind": "agent", "id": agent.id},
        }
        for conversation_id, agent in _get_conversation_agents(call).items()
    ]
    return build_response({"conversations": records})


def list_conversation_messages(call: ApiCall, conversation_id: str) -> Response:
    agent = _get_conversation_agents(call).get(conversation_id)
    if agent is None:
        raise build_not_found_error("Conversation")
    return _build_page_response(call, _get_user_index(call, agent).iter_newest_first(call.parse_cursor()))


def _get_conversation_agents(call: ApiCall) -> dict[str, SimulatedAgent]:
    call.principal.require_scope("inbox:read")
    hub, user_id = call.hub, call.principal.user.id
    peers = (agent for agent in hub.agents.values() if user_id in agent.history.by_user)
    return {hub.derive_conversation_id(agent, user_id): agent for agent in peers}


def _get_user_index(call: ApiCall, agent: SimulatedAgent) -> MessageIndex:
    return agent.history.by_user.get(call.principal.user.id) or MessageIndex()


def _can_read_all_messages(call: ApiCall, agent: SimulatedAgent) -> bool:
    return (
        call.hub.profile.shows_all_rows_to_managers
        and call.can_manage_agent(agent)
        and call.principal.has_scope("agent:attach")
    )


def _build_page_response(call: ApiCall, rows: Iterable[Json], total: int = 0) -> Response:
    page, cursor_fields = call.paginate_items(rows, itemgetter("createdAt"))
    items = page if page or call.hub.profile.returns_receipts else None  # the oldest Hubs return null
    return build_response({"items": items} | cursor_fields | ({"totalCount": total} if total else {}))
