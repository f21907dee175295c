"""Uploads and downloads message attachments, and converts attachment paths to URLs."""

import re
import secrets
from collections.abc import Sequence
from pathlib import PurePosixPath
from urllib.parse import quote, unquote

from twisted.internet.interfaces import IReactorTime
from twisted.internet.task import deferLater

from bridge.backends.hub.api import HubApi
from bridge.backends.hub.errors import HubError
from bridge.backends.hub.identity import Identity
from bridge.backends.hub.records import File, HubAgent, HubMessage
from bridge.protocol.errors import ContentTypeNotSupported
from bridge.protocol.model import Part

MAX_ATTACHMENTS = 10
MAX_FILE_BYTES = 10 * 1024 * 1024
# Total duration and interval, in seconds, of download retries during an outage.
DOWNLOAD_RETRY_TIMEOUT = 60
DOWNLOAD_RETRY_INTERVAL = 2
# A Hub does not decode filenames, so escape only quotes, path separators and control characters.
_UNSAFE_IN_NAME = re.compile(r'["/\\\x00-\x1f\x7f]')


async def upload_files(api: HubApi, identity: Identity, agent: HubAgent, parts: Sequence[Part]) -> list[str]:
    """Return the attachment ids to send with the prompt. Raise if the Hub rejects any of `parts`."""
    boundary = secrets.token_hex(16)
    fields = [('name="project_id"', agent.project.encode())]
    for number, part in enumerate(parts, 1):
        name = _UNSAFE_IN_NAME.sub(lambda found: quote(found[0], safe=""), part.filename or f"file-{number}")
        fields.append((f'name="files"; filename="{name}"', part.raw or b""))
    chunks = []
    for disposition, content in fields:
        chunks += [
            f"--{boundary}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n".encode(),
            content,
            b"\r\n",
        ]
    chunks.append(f"--{boundary}--\r\n".encode())
    try:
        upload_result = await api.upload_files(
            identity, b"".join(chunks), f"multipart/form-data; boundary={boundary}"
        )
    except HubError as error:
        if error.status in (404, 405) and not error.is_from_proxy:
            # A proxy with no backend can send the same 404 as the Hub. Then this read raises too.
            await api.get_agent(identity, agent.id)
            raise ContentTypeNotSupported(
                "This Hub cannot carry a file's bytes. Send a URL instead"
            ) from None
        raise
    if upload_result.failures or len(upload_result.attachments or ()) != len(parts):
        reasons = "; ".join(f"{file.name}: {file.error}" for file in upload_result.failures or ())
        raise ContentTypeNotSupported(f"The Hub refused a file. {reasons}")
    return [file.id for file in upload_result.attachments or ()]


async def fetch_attachments(
    api: HubApi, clock: IReactorTime, identity: Identity, row: HubMessage, locations: Sequence[str]
) -> list[Part]:
    """Return URL parts for the published `locations`, and file parts for `row.attachments`."""
    parts = _build_url_parts(locations)
    deadline = clock.seconds() + DOWNLOAD_RETRY_TIMEOUT
    for file in (row.attachments or ())[:MAX_ATTACHMENTS]:
        try:
            content = await _download_file(api, clock, identity, file, deadline)
            parts.append(Part(raw=content, filename=file.name, media_type=file.mime))
        except HubError as error:
            parts.append(Part(text=f"The attached file {file.name} could not be fetched. {error}"))
    return parts


async def _download_file(
    api: HubApi, clock: IReactorTime, identity: Identity, file: File, deadline: float
) -> bytes:
    while True:
        try:
            return await api.download_file(identity, file)
        except HubError as error:
            delay = max(DOWNLOAD_RETRY_INTERVAL, error.retry_after)
            if not error.is_transient or clock.seconds() + delay > deadline:
                raise
        await deferLater(clock, delay)


def _build_url_parts(locations: Sequence[str]) -> list[Part]:
    """Hubs without file storage publish a URL, or a path on the agent's host."""
    parts = []
    for location in locations:
        url = (
            location if "://" in location else "file://" + quote(str("/workspace" / PurePosixPath(location)))
        )
        parts.append(Part(url=url, filename=unquote(url.partition("?")[0].rpartition("/")[2])))
    return parts
