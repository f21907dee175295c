"""Paginates one caller's tasks. A page token is encrypted and bound to its caller and agent."""

import base64
import math
from datetime import UTC
from typing import NamedTuple

import msgspec

from bridge.protocol.errors import InvalidParams
from bridge.protocol.model import TaskState
from bridge.protocol.requests import DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE, ListTasksRequest, TaskPage
from bridge.store import tasks
from bridge.store.cipher import DecryptionError, SecretCipher
from bridge.store.database import Database
from bridge.store.tasks import ListQuery
from bridge.tasks.access import check_id


class _PageToken(NamedTuple):
    position: tuple[int, str]
    # The first page's count, and the filters for which it is valid.
    total: int
    filters: tuple[str, TaskState | None, int | None]


async def list_tasks(
    db: Database,
    cipher: SecretCipher,
    owner: str,
    agent: str,
    request: ListTasksRequest,
    *,
    is_accessible: bool,
) -> TaskPage:
    size = DEFAULT_PAGE_SIZE if request.page_size is None else request.page_size
    if not 1 <= size <= MAX_PAGE_SIZE:
        raise InvalidParams(f"pageSize must be from 1 to {MAX_PAGE_SIZE}", field="pageSize")
    check_id(request.context_id, "contextId")
    token_context = f"page {agent} {owner}"
    since = request.status_timestamp_after
    if since is not None and since.tzinfo is None:
        since = since.replace(tzinfo=UTC)
    query = ListQuery(
        owner=owner,
        agent=agent,
        context_id=request.context_id,
        state=None if request.status is TaskState.UNSPECIFIED else request.status,
        updated_since=None if since is None else math.ceil(round(since.timestamp() * 1000, 3)),
        page_size=size,
        before=None,
        include_artifacts=request.include_artifacts,
        history_length=request.history_length,
    )
    filters = query.context_id, query.state, query.updated_since
    if request.page_token:
        previous = _decode_page_token(cipher, request.page_token, token_context)
        query.before, query.total = previous.position, previous.total if previous.filters == filters else None
    if not is_accessible:
        return TaskPage([], "", size, 0)
    folds, total, position = await db.read_snapshot(tasks.read_task_page, query)
    token = (
        base64.urlsafe_b64encode(
            cipher.encrypt(msgspec.json.encode(_PageToken(position, total, filters)), token_context)
        )
        if position
        else b""
    )
    return TaskPage([fold.build_task(request.history_length) for fold in folds], token.decode(), size, total)


def _decode_page_token(cipher: SecretCipher, token: str, context: str) -> _PageToken:
    try:
        return msgspec.json.decode(cipher.decrypt(base64.urlsafe_b64decode(token), context), type=_PageToken)
    except ValueError, DecryptionError:
        raise InvalidParams("pageToken was not issued for this caller and agent", field="pageToken") from None
